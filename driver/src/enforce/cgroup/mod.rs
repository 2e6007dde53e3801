//! Sets a hard GPU memory limit on a container's cgroup, which NVIDIA's driver can do from version
//! 615. The cgroup does not exist yet when a claim is prepared, so the limit is set by a hook that
//! the container runtime calls.

mod enforcer;
pub mod hook;
pub mod records;

pub(crate) use enforcer::CgroupLimit;
