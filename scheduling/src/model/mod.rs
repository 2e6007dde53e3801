//! This module owns our view of single API objects. Each type keeps only the fields that a
//! decision needs, so that a large cluster fits in memory.

mod annotations;
mod capacity;
mod claim;
mod claim_spec;
mod class;
mod device;
mod gpu_request;
mod key;
mod node;
mod node_constraints;
mod pod;
mod quota;
mod resources;
mod sizes;
mod taint;
mod time;

pub use annotations::{
    PLACEMENT_ANNOTATION, REQUESTS_ANNOTATION, SCHEDULING_GATE, SIZES_ANNOTATION, Strategy,
};
pub use capacity::{Amounts, CapacityName, ConsumedCapacity, RequestPolicy, parse_quantity};
pub use claim::{AllocatedDevice, Claim, Template};
pub use claim_spec::{ClaimSpec, Constraint, Request, SubRequest, api_sub_requests};
pub use class::Class;
pub use device::{Attribute, DeviceInfo, Gpu, GpuModel, IDENTITY_ATTRIBUTES};
pub use gpu_request::{Amount, Filter, GpuRequest, read_gpu_requests};
pub use key::{ObjectKey, fingerprint, in_namespace};
pub(crate) use node::Slice;
pub use node::{Node, NodeInfo};
pub use node_constraints::NodeConstraints;
pub use pod::{ClaimRef, Pod, Waiting};
pub use quota::gpu_memory_limit;
pub use resources::Resources;
pub use sizes::GpuSizes;
pub use taint::{Taint, Toleration, untolerated_taint};
pub use time::Now;
