//! The reasons why a node offers no GPU at all, each with its message for the administrator.

use std::{fmt, path::PathBuf, time::Duration};

use super::devices::{Inventory, problem};
use crate::host::nvml;

#[derive(Debug)]
pub enum Unavailable {
    /// The node has no NVIDIA GPU, which is not a problem.
    NoGpu,
    NoDriver {
        searched: Vec<PathBuf>,
    },
    DeviceNodes(anyhow::Error),
    Nvml(nvml::Error),
    NvmlHangs(Duration),
    Outdated(Mismatch),
    Paused,
}

/// The versions of NVIDIA's files and of its loaded kernel module, after a package upgrade.
#[derive(Debug)]
pub struct Mismatch {
    pub files: Option<String>,
    pub module: Option<String>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = self.files.as_deref().unwrap_or("unknown");
        let module = self.module.as_deref().unwrap_or("unknown");
        write!(
            f,
            "NVIDIA's files (version {files}) no longer match the loaded kernel module \
             ({module}), so tenants run on but no container can start with a GPU; drain the node \
             and reboot it"
        )
    }
}

/// NVML runs on the image's glibc, so it can fail here although nvidia-smi works on the node.
fn fix_for_nvml(error: &nvml::Error) -> &'static str {
    match error {
        nvml::Error::LibloadingError(cause) if cause.to_string().contains("GLIBC_") => {
            "it needs a newer glibc than Tranche's image has, so upgrade Tranche, or build the \
             image from its Dockerfile"
        }
        _ => "check that nvidia-smi works on the node",
    }
}

impl From<Unavailable> for Inventory {
    fn from(unavailable: Unavailable) -> Self {
        let (reason, message) = match unavailable {
            Unavailable::NoGpu => return Self::default(),
            Unavailable::NoDriver { searched } => {
                let roots: Vec<_> = searched.iter().map(|root| root.to_string_lossy()).collect();
                let message = format!(
                    "no libnvidia-ml.so.1 under {}, so no GPU is offered; install NVIDIA's \
                     driver, or set driver.config.driverRoots",
                    roots.join(", ")
                );
                ("NoNvidiaDriver", message)
            }
            Unavailable::DeviceNodes(error) => (
                "NoDeviceNodes",
                format!(
                    "{error:#}, so no GPU is offered; check that modprobe nvidia-uvm works on the \
                     node"
                ),
            ),
            Unavailable::Nvml(error) => {
                let fix = fix_for_nvml(&error);
                let message = format!("NVML fails ({error}), so no GPU is offered; {fix}");
                ("NvmlFailed", message)
            }
            Unavailable::NvmlHangs(timeout) => (
                "NvmlHanging",
                format!(
                    "NVML has not answered for {timeout:?}, so no GPU is offered; see the kernel \
                     log"
                ),
            ),
            Unavailable::Outdated(mismatch) => ("RebootNeeded", mismatch.to_string()),
            Unavailable::Paused => (
                "PausedByGpuOperator",
                "the GPU Operator has paused its clients on this node, so no GPU is offered or \
                 watched; wait until it has finished"
                    .into(),
            ),
        };
        Self::empty(vec![problem(reason, message)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_blamed_only_if_the_loader_names_a_glibc_version() {
        // The loader's message holds the file's name, which stands in for a missing version here.
        let fix = |file: &str| {
            let error = nvml::Loaded::load(file.as_ref()).err().unwrap();
            let inventory = Inventory::from(Unavailable::Nvml(error));
            let (_, fix) = inventory.problems[0].message.rsplit_once("; ").unwrap();
            fix.to_owned()
        };
        assert!(fix("/missing/GLIBC_2.99").starts_with("it needs a newer glibc"));
        assert!(fix("/missing/libnvidia-ml.so.1").starts_with("check that nvidia-smi works"));
    }
}
