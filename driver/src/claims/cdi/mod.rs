//! Builds a claim's spec for the Container Device Interface (CDI). The spec tells the container
//! runtime which device nodes, mounts, variables and hooks to add to each container that names the
//! claim. This module does no I/O.

mod devices;
mod edits;
mod spec;

pub use devices::{CdiDevice, cdi_devices};
pub(crate) use edits::{CompatLibraries, ContainerEdits, MountMode};
pub use spec::Spec;
pub(crate) use spec::{DeviceSetup, ReportedTotal, build_spec};
