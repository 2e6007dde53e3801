//! The CDI spec of a claim: what the runtime adds to each container that names it. No I/O.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Serialize;
use tranche_api::{
    config::Priority,
    names::DRIVER,
    units::{Bytes, CONTEXT_ALLOWANCE},
};

use crate::{
    ledger::{Access, Entry, Grant},
    root::{DriverRoot, Library, triplet},
};

/// Not `/tmp/nvidia-mps`, where NVIDIA's toolkit mounts the host's own.
pub const PIPE_DIR: &str = "/run/tranche-mps";
const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
/// The request of a sum. No request can have this name, so only a container that names the whole
/// claim gets it.
const WHOLE_CLAIM: &str = "@all";
/// CUDA needs the first two.
pub const COMMON_NODES: [&str; 4] = [
    "nvidiactl",
    "nvidia-uvm",
    "nvidia-uvm-tools",
    "nvidia-modeset",
];

/// One CDI device of a claim.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// Runtimes cache specs, so no name is ever used for two claims.
    pub name: String,
    pub grant: Grant,
    pub is_sum: bool,
}

impl Part {
    pub fn id(&self) -> String {
        format!("{DRIVER}/claim={}", self.name)
    }
}

/// One part for each grant. Shares of one GPU are followed by their sum, whose variables then win.
pub fn parts(entry: &Entry) -> Vec<Part> {
    let mut grants: Vec<(Grant, bool)> = entry
        .grants
        .iter()
        .map(|grant| (grant.clone(), false))
        .collect();
    let shares = || {
        entry
            .grants
            .iter()
            .filter(|grant| grant.access.sharing().is_some())
    };
    for (at, first) in shares().enumerate() {
        let same: Vec<&Grant> = shares()
            .filter(|other| other.device == first.device)
            .collect();
        if same.len() > 1 && shares().position(|other| other.device == first.device) == Some(at) {
            let mut sum = Grant {
                request: WHOLE_CLAIM.into(),
                booked: same.iter().map(|grant| grant.booked).sum(),
                ..first.clone()
            };
            if same.iter().any(|grant| grant.booked.sm_percent == 0) {
                sum.booked.sm_percent = 0;
            }
            grants.push((sum, true));
        }
    }
    grants
        .into_iter()
        .enumerate()
        .map(|(n, (grant, is_sum))| Part {
            name: format!("{}-{n}", entry.uid),
            grant,
            is_sum,
        })
        .collect()
}

/// What the node has ready for one part.
#[derive(Clone, Debug, Default)]
pub struct Supply {
    pub nodes: Vec<String>,
    pub total_memory: Bytes,
    /// The daemon's pipe directory and its `/dev/shm`.
    pub mps: Option<(PathBuf, PathBuf)>,
    /// The command that sets the hard limit.
    pub limit_hook: Option<Vec<String>>,
    /// Whether that command is expected to succeed. CUDA then reports the limit as the total.
    pub cgroup_limit_expected: bool,
    pub sm_count: u32,
    #[doc(hidden)]
    pub shim: ShimEdits,
}

/// What the shim adds to a container. The paths that are values are the host's.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct ShimEdits {
    /// With the shim: by how much the total that CUDA reports is less than the share.
    pub context: Option<Bytes>,
    /// By soname: the file that is mounted in place of NVIDIA's library.
    pub in_place_of: BTreeMap<&'static str, PathBuf>,
    /// By container path.
    pub read_only: BTreeMap<PathBuf, PathBuf>,
    pub writable: BTreeMap<PathBuf, PathBuf>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: &'static str,
    kind: String,
    devices: Vec<Device>,
    container_edits: Edits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<Node>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: PathBuf,
    host_path: PathBuf,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
    options: [&'static str; 5],
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: &'static str,
    path: String,
    args: Vec<String>,
    timeout: u32,
}

fn mount(host_path: &Path, container_path: impl Into<PathBuf>, mode: &'static str) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: container_path.into(),
        options: [mode, "nosuid", "nodev", "rbind", "rprivate"],
    }
}

fn hook(hook_name: &'static str, args: Vec<String>) -> Hook {
    Hook {
        hook_name,
        path: args.first().cloned().unwrap_or_default(),
        args,
        timeout: 30,
    }
}

fn nodes(root: &DriverRoot, names: &[String]) -> Vec<Node> {
    names
        .iter()
        .map(|name| Node {
            path: Path::new("/dev").join(name),
            host_path: root.dev.join(name),
        })
        .collect()
}

pub fn spec(root: &DriverRoot, common_nodes: &[String], parts: &[(Part, Supply)]) -> Spec {
    let device = |(part, supply): &(Part, Supply)| Device {
        name: part.name.clone(),
        container_edits: own_edits(root, &part.grant, supply),
    };
    Spec {
        cdi_version: "0.5.0",
        kind: format!("{DRIVER}/claim"),
        devices: parts.iter().map(device).collect(),
        container_edits: Edits {
            device_nodes: nodes(root, common_nodes),
            ..driver_edits(root)
        },
    }
}

/// Mounts `file` under each name of `library`, wherever the container will look for it.
fn library_mounts(root: &DriverRoot, library: &Library, file: &Path) -> Vec<Mount> {
    // Without the ld cache, a library has to lie where the image's loader looks, and that depends
    // on the image.
    let dirs = [
        LIBRARY_DIR.into(),
        format!("/usr/lib/{}", triplet()),
        "/usr/lib64".into(),
    ];
    let dirs = if root.cdi_hook.is_some() {
        &dirs[..1]
    } else {
        &dirs[..]
    };
    let places = dirs.iter().flat_map(|dir| {
        library
            .names
            .iter()
            .map(move |name| Path::new(dir).join(name))
    });
    places.map(|place| mount(file, place, "ro")).collect()
}

/// A device's mounts replace the claim's common ones at the same path, so only a share's containers
/// get the shim.
fn shim_mounts(root: &DriverRoot, shim: &ShimEdits) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for library in &root.libraries {
        if let Some(file) = library
            .names
            .iter()
            .find_map(|name| shim.in_place_of.get(name.as_str()))
        {
            mounts.extend(library_mounts(root, library, file));
        }
    }
    mounts.extend(
        shim.read_only
            .iter()
            .map(|(container, host)| mount(host, container, "ro")),
    );
    mounts.extend(
        shim.writable
            .iter()
            .map(|(container, host)| mount(host, container, "rw")),
    );
    mounts
}

/// The part of the reported total that a program can allocate, with room left for its context and
/// its modules.
fn memory_fraction(limit: Bytes, supply: &Supply) -> f64 {
    // A context grows by about 3 MiB with each SM.
    let allowance = CONTEXT_ALLOWANCE.max(Bytes::mib(256 + 3 * u64::from(supply.sm_count)));
    let allocatable = (limit - allowance).max(Bytes(limit.0 / 2));
    let ratio = |part: Bytes, whole: Bytes| part.0 as f64 / whole.0.max(1) as f64;
    let fraction = match supply.shim.context {
        // NVML's total is the limit, and CUDA's is less by a context. The fraction has to fit with
        // either.
        Some(context) => ratio(allocatable, limit - context).min(ratio(limit - context, limit)),
        None if supply.cgroup_limit_expected => ratio(allocatable, limit),
        None => ratio(allocatable, supply.total_memory.max(limit)),
    };
    (fraction * 1000.0).floor() / 1000.0
}

/// What makes a process a client of the daemon at `pipe`, within its share.
pub(crate) fn mps_environment(grant: &Grant, pipe: &Path) -> Vec<(&'static str, String)> {
    let percent = if grant.booked.sm_percent == 0 {
        100
    } else {
        grant.booked.sm_percent
    };
    vec![
        ("CUDA_MPS_PIPE_DIRECTORY", pipe.display().to_string()),
        (
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
            format!("0={}M", grant.memory_limit().floor_mib()),
        ),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percent.to_string()),
        (
            "CUDA_MPS_CLIENT_PRIORITY",
            u8::from(grant.priority == Priority::Low).to_string(),
        ),
    ]
}

fn driver_edits(root: &DriverRoot) -> Edits {
    // CUDA images ask for all GPUs, and NVIDIA's runtime would oblige.
    let mut edits = Edits {
        env: vec!["NVIDIA_VISIBLE_DEVICES=void".into()],
        ..Edits::default()
    };
    edits.mounts.extend(
        root.smi
            .iter()
            .map(|smi| mount(smi, "/usr/bin/nvidia-smi", "ro")),
    );
    edits.mounts.extend(
        root.sockets
            .iter()
            .map(|(host, container)| mount(host, container, "ro")),
    );
    for library in &root.libraries {
        edits
            .mounts
            .extend(library_mounts(root, library, &library.path));
    }
    match &root.cdi_hook {
        Some(path) => {
            let command = [
                &path.to_string_lossy(),
                "update-ldcache",
                "--folder",
                LIBRARY_DIR,
            ];
            edits
                .hooks
                .push(hook("createContainer", command.map(Into::into).into()));
        }
        // Triton, and so torch.compile and vLLM, would ask the ld cache.
        None => edits.env.push(format!("TRITON_LIBCUDA_PATH={LIBRARY_DIR}")),
    }
    edits
}

fn own_edits(root: &DriverRoot, grant: &Grant, supply: &Supply) -> Edits {
    let mut edits = Edits {
        device_nodes: nodes(root, &supply.nodes),
        ..Edits::default()
    };
    if grant.access == Access::Admin {
        return edits;
    }
    let limit = grant.memory_limit();
    let fraction = memory_fraction(limit, supply);
    edits.env = vec![
        format!("TRANCHE_GPU_MEMORY_BYTES={}", limit.0),
        format!("TRANCHE_GPU_MEMORY_FRACTION={fraction:.3}"),
    ];
    if let Some((pipe, shm)) = &supply.mps {
        edits.mounts = vec![mount(pipe, PIPE_DIR, "rw"), mount(shm, "/dev/shm", "rw")];
        let variables = mps_environment(grant, Path::new(PIPE_DIR));
        edits.env.extend(
            variables
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
        );
    }
    edits.mounts.extend(shim_mounts(root, &supply.shim));
    edits.hooks.extend(
        supply
            .limit_hook
            .clone()
            .map(|command| hook("createRuntime", command)),
    );
    edits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry() -> Entry {
        Entry::decode(include_bytes!("../fixtures/ledger-v1")).unwrap()
    }

    fn root(hook: Option<&str>) -> DriverRoot {
        let names = vec!["libcuda.so.580.65.06".into(), "libcuda.so.1".into()];
        DriverRoot {
            libraries: vec![Library {
                path: "/x/libcuda".into(),
                names,
            }],
            cdi_hook: hook.map(Into::into),
            ..DriverRoot::default()
        }
    }

    #[test]
    fn a_share_gets_its_limits_and_a_fraction_that_leaves_room_for_the_context() {
        let supply = Supply {
            total_memory: Bytes::mib(15360),
            mps: Some(("/p".into(), "/s".into())),
            ..Supply::default()
        };
        let edits = own_edits(&root(None), &entry().grants[0], &supply);
        for variable in [
            "TRANCHE_GPU_MEMORY_FRACTION=0.166",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=3072M",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25",
            "CUDA_MPS_CLIENT_PRIORITY=1",
        ] {
            assert!(
                edits.env.iter().any(|set| set == variable),
                "{variable} in {:?}",
                edits.env
            );
        }
    }

    #[test]
    fn the_fraction_fits_whichever_total_a_program_sees() {
        let t4 = Supply {
            total_memory: Bytes::mib(15360),
            sm_count: 40,
            ..Supply::default()
        };
        let shim = |context| ShimEdits {
            context: Some(Bytes::mib(context)),
            ..ShimEdits::default()
        };
        let cases = [
            (t4.clone(), 0.166),
            (
                Supply {
                    cgroup_limit_expected: true,
                    ..t4.clone()
                },
                0.833,
            ),
            (
                Supply {
                    shim: shim(104),
                    ..t4.clone()
                },
                0.862,
            ),
            // A large context leaves less of NVML's total than the allowance does of CUDA's.
            (
                Supply {
                    shim: shim(555),
                    sm_count: 132,
                    ..t4.clone()
                },
                0.819,
            ),
            (
                Supply {
                    shim: shim(4000),
                    ..t4
                },
                0.0,
            ),
        ];
        for (supply, fraction) in cases {
            assert_eq!(
                memory_fraction(Bytes::gib(3), &supply),
                fraction,
                "{supply:?}"
            );
        }
    }

    #[test]
    fn libraries_go_through_the_hook_where_there_is_one_and_to_every_loader_directory_where_not() {
        let (with, without) = (
            driver_edits(&root(Some("/usr/bin/nvidia-cdi-hook"))),
            driver_edits(&root(None)),
        );
        assert_eq!(
            with.hooks[0].args,
            [
                "/usr/bin/nvidia-cdi-hook",
                "update-ldcache",
                "--folder",
                "/usr/local/nvidia/lib64"
            ]
        );
        assert_eq!(
            (with.mounts.len(), without.mounts.len(), without.hooks.len()),
            (2, 6, 0)
        );
        assert!(
            without
                .mounts
                .iter()
                .any(|mount| mount.container_path == Path::new("/usr/lib64/libcuda.so.1"))
        );
    }

    #[test]
    fn shares_of_one_gpu_add_up_for_a_container_that_has_them_all() {
        let mut entry = entry();
        assert_eq!(parts(&entry).len(), 4);
        entry.grants.push(entry.grants[0].clone());
        let sum = parts(&entry).pop().unwrap();
        assert_eq!(
            (
                sum.is_sum,
                sum.grant.booked.memory,
                sum.grant.booked.sm_percent
            ),
            (true, Bytes::gib(6), 50)
        );
    }
}
