//! This module owns our view of single API objects. Each type keeps only the fields that a
//! decision needs, so that a large cluster fits in memory.

mod annotations;
mod autosized;
mod capacity;
mod claim;
mod claim_spec;
mod claim_usage;
mod class;
mod destination;
mod device;
mod disruption_budget;
mod eviction;
mod expected_node;
mod gpu_request;
mod idle_after;
pub mod json;
mod key;
mod learned_size;
mod limit_range;
mod mobility;
mod namespace;
mod node;
mod node_constraints;
mod owner;
mod pod;
mod pod_group;
mod preemptor;
mod preferences;
mod quota;
pub mod quota_usage;
mod read_ahead;
mod recent_sizes;
mod reclaim;
pub mod resource_names;
mod resources;
mod sizes;
mod taint;
mod taint_rule;
mod time;
mod volume;

pub use annotations::{
    CLAIM_PREFIX, FIELD_MANAGER, FREE_GPU_TAINT, GPU_PLACEMENT_ANNOTATION, GpuStrategy,
    HAMI_GPU_POLICY_ANNOTATION, LIMITS_ANNOTATION, MOVED_FROM_ANNOTATION, OLD_TAINT,
    PLACEMENT_ANNOTATION, POD_GROUP_ANNOTATION, REQUESTS_ANNOTATION, SCHEDULING_GATE,
    SIZES_ANNOTATION, Strategy, WAKE_LABEL,
};
pub use autosized::{
    AUTOSIZE_ANNOTATION, Autosize, Autosized, GIVEN_SIZES_ANNOTATION, GivenSize, GivenSizes,
    SizedContainer,
};
pub use capacity::{Amounts, CapacityName, ConsumedCapacity, RequestPolicy, parse_quantity};
pub use claim::{AllocatedDevice, Claim, OwnerPod, Template};
pub use claim_spec::{
    ClaimSpec, Constraint, Request, SAME_MODEL, SubRequest, api_sub_requests, min_index_selector,
};
pub use claim_usage::ClaimUsage;
pub use class::Class;
pub use destination::Destination;
pub(crate) use device::Device;
pub use device::{Attribute, DeviceInfo, Gpu, GpuModel, IDENTITY_ATTRIBUTES};
pub use disruption_budget::{Disruption, DisruptionBudget};
pub use eviction::Eviction;
pub use expected_node::ExpectedNode;
pub use gpu_request::{Amount, Filter, GpuRequest, Mig, read_gpu_requests};
pub use idle_after::{IDLE_AFTER_ANNOTATION, IdleAfter};
pub use key::{ObjectKey, fingerprint, in_namespace};
pub use learned_size::{ContainerSize, Learned, LearnedSize};
pub use limit_range::GpuLimit;
pub use mobility::{Mobility, is_pinned};
pub use namespace::Namespace;
pub(crate) use node::Slice;
pub use node::{Node, NodeInfo, PodWithClaims};
pub use node_constraints::NodeConstraints;
pub use owner::OwnerId;
pub use pod::{ClaimRef, Deletion, Pod, PodRole, Waiting, untranslated_resource};
pub use pod_group::PodGroup;
pub use preemptor::Preemptor;
pub use preferences::Preferences;
pub use quota::{Budget, BudgetResource, GpuQuota, Scopes, ignored_lines};
pub(crate) use read_ahead::{read_ahead, touch_text, touch_waiting_pod};
pub use recent_sizes::{HeldSizes, RECENT_SIZES_CONFIG_MAP, RecentSizes};
pub use reclaim::Reclaim;
pub use resources::Resources;
pub use sizes::GpuSizes;
pub use taint::{Taint, Toleration, untolerated_taint};
pub use taint_rule::TaintRule;
pub use time::Now;
pub use volume::{StorageClass, Volume, VolumeClaim};
