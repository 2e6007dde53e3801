//! The driver's side of the shim, a library that is mounted in front of NVIDIA's `libcuda` and
//! NVML. It shows a program its share as the whole card, and refuses allocations beyond that.

mod activity_file;
mod enforcer;
mod exports;
mod leftovers;
mod libraries;
mod measure;
mod share_files;
mod standalone;
pub(crate) mod trial;
mod trial_cache;

pub use tranche_shim::format::Limit;

pub(crate) use self::{
    activity_file::ActivityReading,
    enforcer::{Reports, Shim, estimated_context},
    leftovers::Leftovers,
    measure::{Measurer, Sampled},
};
pub use self::{
    libraries::Libraries,
    share_files::{Header, ShareFiles},
    standalone::Standalone,
};
