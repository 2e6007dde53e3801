//! Describes the GPUs and MIG instances of a simulated node, and builds them from the chart's
//! values or from a list of models.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tranche_api::{
    device::Version,
    products::{self, GpuProduct, made_up_uuid},
    topology::{Nvlink, Topology},
    units::Bytes,
};

const MAX_GPUS: usize = 32;
pub(crate) const MAX_MIG_INSTANCES: u32 = 7;
const MEMORY_SLICES_PER_GPU: u32 = 8;
/// A GPU that is given by name and memory takes its other figures from this model.
const FALLBACK_MODEL: &str = "l4";

/// One entry of a pool's `gpus` in the chart's values.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Group {
    pub model: Option<String>,
    pub name: Option<String>,
    /// A number, with or without quotes. The default is 1.
    pub count: Option<serde_json::Value>,
    pub memory: Option<String>,
    /// Profiles of the MIG instances on each GPU.
    pub mig: Vec<String>,
    /// How the GPUs of this entry are connected to each other.
    pub nvlink: Nvlink,
}

/// A simulated GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub brand: String,
    pub total: Bytes,
    pub reserved: Bytes,
    /// Whether the GPU uses the host's memory. NVML reports no memory for such a GPU.
    pub unified: bool,
    pub sm_count: u32,
    pub compute_capability: Version,
    /// The minor number of its device node.
    pub minor: u32,
    pub instances: Vec<Instance>,
    pub topology: Topology,
}

/// A MIG instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instance {
    pub uuid: String,
    pub profile: String,
    pub memory: Bytes,
    pub sm_count: u32,
    pub id: u32,
}

impl Instance {
    /// The minors of the GPU instance's and the compute instance's capability nodes.
    pub fn capabilities(&self, gpu_minor: u32) -> [u32; 2] {
        // NVIDIA's driver numbers from 3, with 135 minors for each GPU and 9 for each instance.
        let first = 3 + gpu_minor * 135 + self.id * 9;
        [first, first + 1]
    }
}

struct MigProfile {
    name: &'static str,
    sm_count: u32,
    memory: Bytes,
    /// How many of the GPU's eight memory slices it takes.
    memory_slices: u32,
}

impl MigProfile {
    const fn new(name: &'static str, sm_count: u32, memory: Bytes, memory_slices: u32) -> Self {
        Self {
            name,
            sm_count,
            memory,
            memory_slices,
        }
    }
}

const A100_PROFILES: [MigProfile; 6] = [
    MigProfile::new("1g.5gb", 14, Bytes::mib(4864), 1),
    MigProfile::new("1g.10gb", 14, Bytes::mib(9856), 2),
    MigProfile::new("2g.10gb", 28, Bytes::mib(9856), 2),
    MigProfile::new("3g.20gb", 42, Bytes::mib(19968), 4),
    MigProfile::new("4g.20gb", 56, Bytes::mib(19968), 4),
    MigProfile::new("7g.40gb", 98, Bytes::mib(40192), 8),
];

const H100_PROFILES: [MigProfile; 6] = [
    MigProfile::new("1g.10gb", 16, Bytes::mib(9984), 1),
    MigProfile::new("1g.20gb", 26, Bytes::mib(20096), 2),
    MigProfile::new("2g.20gb", 32, Bytes::mib(20096), 2),
    MigProfile::new("3g.40gb", 60, Bytes::mib(40448), 4),
    MigProfile::new("4g.40gb", 64, Bytes::mib(40448), 4),
    MigProfile::new("7g.80gb", 132, Bytes::mib(81152), 8),
];

fn find_mig_profile(model: &str, name: &str) -> Option<&'static MigProfile> {
    let profiles = match model {
        "a100" => &A100_PROFILES,
        "h100" => &H100_PROFILES,
        _ => return None,
    };
    profiles.iter().find(|profile| profile.name == name)
}

/// Builds a node's GPUs from either a list such as `t4:2,h100` or a JSON list of groups.
pub fn parse(node: &str, text: &str) -> Result<Vec<Gpu>> {
    let mut gpus = Vec::new();
    for group in &parse_groups(text)? {
        let count = gpu_count(group)?;
        ensure!(
            count <= MAX_GPUS - gpus.len(),
            "a simulated node has at most {MAX_GPUS} GPUs"
        );
        let first = gpus.len();
        for _ in 0..count {
            gpus.push(build_gpu(node, gpus.len() as u32, group)?);
        }
        let uuids: Vec<&str> = gpus[first..].iter().map(|gpu| &*gpu.uuid).collect();
        let topologies = group.nvlink.lay_out(&uuids);
        for (gpu, topology) in gpus[first..].iter_mut().zip(topologies) {
            gpu.topology = topology;
        }
    }
    Ok(gpus)
}

fn parse_groups(text: &str) -> Result<Vec<Group>> {
    if text.trim_start().starts_with('[') {
        return serde_json::from_str(text).context("reading the pool's gpus");
    }
    let group_of_one = |card: &GpuProduct| Group {
        model: Some(card.model.into()),
        ..Group::default()
    };
    Ok(products::parse_list(text)?
        .iter()
        .map(group_of_one)
        .collect())
}

fn gpu_count(group: &Group) -> Result<usize> {
    let Some(count) = &group.count else {
        return Ok(1);
    };
    let count = count.to_string().replace('"', "");
    count
        .parse()
        .with_context(|| format!("count {count} is not a whole number"))
}

fn build_gpu(node: &str, index: u32, group: &Group) -> Result<Gpu> {
    if group.model.is_none() && (group.name.is_none() || group.memory.is_none()) {
        bail!("each entry of gpus needs a model, or a name and a memory size");
    }
    let card = products::find(group.model.as_deref().unwrap_or(FALLBACK_MODEL))?;
    let name = group
        .name
        .clone()
        .unwrap_or_else(|| card.product_name.into());
    let mut total = card.total;
    let mut reserved = card.reserved;
    if let Some(memory) = &group.memory {
        total = memory.parse()?;
        reserved = Bytes(0);
    }
    ensure!(
        total >= Bytes::mib(512),
        "{name} has a memory of {total}; give a unit, as in 16Gi"
    );
    let seed = format!("{node}/{index}/{name}");
    let instances = build_instances(card.model, &name, &seed, &group.mig)?;
    Ok(Gpu {
        uuid: format!("GPU-{}", made_up_uuid(&seed)),
        name,
        brand: card.brand.into(),
        total,
        reserved,
        unified: card.model == "gb10",
        sm_count: card.sm_count,
        compute_capability: card.compute_capability,
        minor: index,
        instances,
        topology: Topology::default(),
    })
}

fn build_instances(
    model: &str,
    gpu_name: &str,
    seed: &str,
    profile_names: &[String],
) -> Result<Vec<Instance>> {
    let mut instances = Vec::new();
    let mut used_slices = 0;
    for (id, name) in (1..).zip(profile_names) {
        let profile = find_mig_profile(model, name)
            .with_context(|| format!("{gpu_name} has no MIG profile {name:?}"))?;
        used_slices += profile.memory_slices;
        ensure!(
            used_slices <= MEMORY_SLICES_PER_GPU && id <= MAX_MIG_INSTANCES,
            "the MIG instances {profile_names:?} do not fit one {gpu_name}"
        );
        instances.push(Instance {
            uuid: format!("MIG-{}", made_up_uuid(&format!("{seed}/{id}/{name}"))),
            profile: name.clone(),
            memory: profile.memory,
            sm_count: profile.sm_count,
            id,
        });
    }
    Ok(instances)
}

/// The PCI bus of the GPU at this position in the node.
pub(crate) fn pci_bus(position: usize) -> u32 {
    0x3b + position as u32
}

pub(crate) fn pci_bus_id(position: usize) -> String {
    format!("00000000:{:02X}:00.0", pci_bus(position))
}

/// What a context takes before its first allocation. From Hopper on it grows with the SMs that the
/// process may use.
pub(crate) fn context_size(compute_capability: Version, sm_count: u32) -> Bytes {
    let mib_per_sm = if compute_capability.major() >= 9 {
        3
    } else {
        0
    };
    Bytes::mib(104).max(Bytes::mib(mib_per_sm * u64::from(sm_count)))
}

/// The version of CUDA that a driver version supports, in NVML's form: 12080 means 12.8.
pub fn cuda_version(driver: &str) -> i32 {
    match Version::lenient(driver).major() {
        615.. => 13040,
        595.. => 13020,
        590.. => 13010,
        580.. => 13000,
        570.. => 12080,
        555.. => 12050,
        550.. => 12040,
        _ => 12020,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_takes_known_models_and_made_up_ones() {
        let gpus = parse(
            "n",
            r#"[{"model": "t4", "count": "2"}, {"name": "Tesla K80", "memory": "11441Mi"}]"#,
        )
        .unwrap();
        let totals: Vec<u64> = gpus.iter().map(|gpu| gpu.total.floor_mib()).collect();
        assert_eq!(totals, [15360, 15360, 11441]);
        assert_ne!(gpus[0].uuid, gpus[1].uuid);
    }

    #[test]
    fn impossible_hardware_is_refused() {
        for text in [
            r#"[{"name": "x"}]"#,
            r#"[{"model": "t4", "mig": ["1g.5gb"]}]"#,
            r#"[{"model": "t4", "memory": "16"}]"#,
            "t4:32,t4",
        ] {
            assert!(parse("n", text).is_err(), "{text}");
        }
    }
}
