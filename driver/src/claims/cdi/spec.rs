//! Puts a claim's CDI spec together from NVIDIA's files and from what the enforcers have added.

use std::path::Path;

use serde::Serialize;
use tranche_api::{
    names::DRIVER,
    units::{Bytes, CONTEXT_ALLOWANCE},
};

use super::{
    devices::CdiDevice,
    edits::{CompatLibraries, ContainerEdits, LIBRARY_DIR, MountMode, system_library_dirs},
};
use crate::{
    claims::ledger::Access,
    host::{cdi_hook::ENABLE_CUDA_COMPAT, root::DriverRoot},
    inventory::Device,
};

/// What CUDA tells a program about the total memory of its GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReportedTotal {
    WholeGpu,
    Limit,
    /// CUDA reports the limit less this much for a context, and NVML reports the limit.
    LimitLessContext(Bytes),
}

/// One CDI device while its claim is being prepared. Each enforcer adds to it.
pub struct DeviceSetup<'a> {
    pub cdi: CdiDevice,
    pub gpu: &'a Device,
    pub edits: ContainerEdits,
    pub reported_total: ReportedTotal,
}

impl<'a> DeviceSetup<'a> {
    pub fn new(cdi: CdiDevice, gpu: &'a Device) -> Self {
        Self {
            cdi,
            gpu,
            edits: ContainerEdits::default(),
            reported_total: ReportedTotal::WholeGpu,
        }
    }

    /// The part of the reported total that a program can allocate, with room left for its context
    /// and its modules.
    fn memory_fraction(&self) -> f64 {
        let limit = self.cdi.prepared.memory_limit();
        // A context grows by about 3 MiB with each SM.
        let large_context = Bytes::mib(256 + 3 * u64::from(self.gpu.published.sm_count));
        let allowance = CONTEXT_ALLOWANCE.max(large_context);
        let allocatable = (limit - allowance).max(Bytes(limit.0 / 2));
        let ratio = |part: Bytes, whole: Bytes| part.0 as f64 / whole.0.max(1) as f64;
        let fraction = match self.reported_total {
            ReportedTotal::WholeGpu => ratio(allocatable, self.gpu.total_memory.max(limit)),
            ReportedTotal::Limit => ratio(allocatable, limit),
            // A program may multiply the fraction by either of the two totals.
            ReportedTotal::LimitLessContext(context) => {
                let cuda_total = limit - context;
                ratio(allocatable, cuda_total).min(ratio(cuda_total, limit))
            }
        };
        (fraction * 1000.0).floor() / 1000.0
    }

    fn into_spec_device(mut self, root: &DriverRoot) -> SpecDevice {
        for node in &self.gpu.nodes {
            self.edits.add_device_node(root, node);
        }
        if self.cdi.prepared.access != Access::Admin {
            let fraction = format!("{:.3}", self.memory_fraction());
            self.edits.set_env(
                "TRANCHE_GPU_MEMORY_BYTES",
                self.cdi.prepared.memory_limit().0,
            );
            self.edits.set_env("TRANCHE_GPU_MEMORY_FRACTION", &fraction);
            // Programs written for the KAI scheduler take this part of the total that they see.
            self.edits.set_env("GPU_PORTION", fraction);
        }
        SpecDevice {
            name: self.cdi.name,
            container_edits: self.edits,
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: &'static str,
    kind: String,
    devices: Vec<SpecDevice>,
    /// These apply to every container that has any of the devices. A device's own mount replaces
    /// one of these that has the same path.
    container_edits: ContainerEdits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct SpecDevice {
    name: String,
    container_edits: ContainerEdits,
}

pub fn build_spec(
    root: &DriverRoot,
    common_nodes: &[&str],
    compat: CompatLibraries,
    devices: Vec<DeviceSetup>,
) -> Spec {
    Spec {
        cdi_version: "0.5.0",
        kind: format!("{DRIVER}/claim"),
        devices: devices
            .into_iter()
            .map(|device| device.into_spec_device(root))
            .collect(),
        container_edits: driver_edits(root, common_nodes, compat),
    }
}

/// Gives a container NVIDIA's libraries, tools and other files, and the common device nodes.
fn driver_edits(
    root: &DriverRoot,
    common_nodes: &[&str],
    compat: CompatLibraries,
) -> ContainerEdits {
    let mut edits = ContainerEdits::default();
    // CUDA images ask for all GPUs in this variable, and NVIDIA's runtime would add them.
    edits.set_env("NVIDIA_VISIBLE_DEVICES", "void");
    for node in common_nodes {
        edits.add_device_node(root, node);
    }
    if let Some(smi) = &root.smi {
        edits.mount(smi, "/usr/bin/nvidia-smi", MountMode::ReadOnly);
    }
    for (on_host, in_container) in &root.sockets {
        edits.mount(on_host, in_container, MountMode::ReadOnly);
    }
    for file in &root.files {
        edits.mount(&file.on_host, &file.in_container, MountMode::ReadOnly);
    }
    for library in &root.libraries {
        edits.mount_library(library, &library.path, compat, Path::new("/"));
    }
    match &root.cdi_hook {
        Some(hook) => add_nvidia_hooks(&mut edits, hook, root, compat),
        // Triton, which torch.compile and vLLM use, would look for libcuda in the ld cache.
        None => edits.set_env("TRITON_LIBCUDA_PATH", LIBRARY_DIR),
    }
    edits
}

fn add_nvidia_hooks(
    edits: &mut ContainerEdits,
    hook: &Path,
    root: &DriverRoot,
    compat: CompatLibraries,
) {
    let command = |name: &str| vec![hook.to_string_lossy().into_owned(), name.into()];
    let mut library_dirs = vec![LIBRARY_DIR.into()];
    if compat == CompatLibraries::LeftToHook {
        let mut enable_compat = command(ENABLE_CUDA_COMPAT);
        enable_compat.extend(
            root.version()
                .map(|version| format!("--host-driver-version={version}")),
        );
        edits.add_hook("createContainer", enable_compat);
        // Only these have the host's libcuda then.
        library_dirs.extend(system_library_dirs());
    }
    let mut update_cache = command("update-ldcache");
    for dir in library_dirs {
        update_cache.extend(["--folder".into(), dir.to_string_lossy().into_owned()]);
    }
    edits.add_hook("createContainer", update_cache);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        claims::{cdi::cdi_devices, ledger::PreparedClaim},
        host::root::Library,
    };

    fn root(cdi_hook: Option<&str>) -> DriverRoot {
        let names = vec!["libcuda.so.580.65.06".into(), "libcuda.so.1".into()];
        DriverRoot {
            libraries: vec![Library {
                path: "/x/libcuda".into(),
                names,
            }],
            cdi_hook: cdi_hook.map(Into::into),
            ..DriverRoot::default()
        }
    }

    #[test]
    fn the_fraction_of_a_3gi_share_fits_whichever_total_a_program_sees() {
        let less_context = |mib| ReportedTotal::LimitLessContext(Bytes::mib(mib));
        for (reported_total, sm_count, fraction) in [
            (ReportedTotal::WholeGpu, 40, "0.166"),
            (ReportedTotal::Limit, 40, "0.833"),
            (less_context(104), 40, "0.862"),
            // A large context leaves less of NVML's total than the allowance does of CUDA's.
            (less_context(555), 132, "0.819"),
            (less_context(4000), 40, "0.000"),
        ] {
            let mut gpu = Device {
                total_memory: Bytes::mib(15360),
                ..Device::default()
            };
            gpu.published.sm_count = sm_count;
            let cdi = cdi_devices(&PreparedClaim::example("a")).remove(0);
            let device = DeviceSetup {
                reported_total,
                ..DeviceSetup::new(cdi, &gpu)
            };

            let spec = json!(build_spec(
                &root(None),
                &[],
                CompatLibraries::Covered,
                vec![device]
            ));
            let expected = [
                "TRANCHE_GPU_MEMORY_BYTES=3221225472".to_owned(),
                format!("TRANCHE_GPU_MEMORY_FRACTION={fraction}"),
                format!("GPU_PORTION={fraction}"),
            ];
            assert_eq!(spec["devices"][0]["containerEdits"]["env"], json!(expected));
        }
    }

    #[test]
    fn the_hosts_libcuda_is_everywhere_unless_the_hook_may_choose_the_images() {
        let root = root(Some("/usr/bin/nvidia-cdi-hook"));
        for (compat, is_everywhere, first_hook) in [
            (CompatLibraries::Covered, true, "update-ldcache"),
            (CompatLibraries::LeftToHook, false, "enable-cuda-compat"),
        ] {
            let edits = driver_edits(&root, &[], compat);
            let has_libcuda = |dir| edits.mounted_at(&format!("{dir}/libcuda.so.1")).is_some();
            assert!(has_libcuda("/usr/lib64"));
            assert_eq!(has_libcuda("/usr/local/nvidia/lib64"), is_everywhere);
            assert_eq!(has_libcuda("/usr/local/cuda/compat"), is_everywhere);
            assert_eq!(json!(edits)["hooks"][0]["args"][1], first_hook);
        }
    }
}
