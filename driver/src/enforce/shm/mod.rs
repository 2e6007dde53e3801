//! Gives a pod with a share a `/dev/shm` that is large enough for data loaders.
//!
//! The runtime makes a tmpfs of 64Mi for each pod, which is private and goes with the pod. A hook
//! enlarges that one. A CDI mount could not do this, since it would also replace a pod's own volume.

mod enforcer;
pub mod hook;

pub(crate) use self::enforcer::ShmSize;
