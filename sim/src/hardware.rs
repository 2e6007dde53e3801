//! The cards in a simulated node.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tranche_api::{
    cards::{self, made_up_uuid},
    device::Version,
    units::Bytes,
};

/// One entry of a pool's `gpus` in the chart's values.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Group {
    pub model: Option<String>,
    pub name: Option<String>,
    pub count: Option<serde_json::Value>,
    pub memory: Option<String>,
    /// Profiles of the MIG instances on each GPU.
    pub mig: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub brand: String,
    pub total: Bytes,
    pub reserved: Bytes,
    /// NVML reports no memory for such a GPU.
    pub unified: bool,
    pub sm_count: u32,
    pub compute_capability: Version,
    pub minor: u32,
    pub instances: Vec<Instance>,
}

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
        let first = 3 + gpu_minor * 135 + self.id * 9;
        [first, first + 1]
    }
}

/// Model, profile, SMs, MiB and memory slices out of 8.
const PROFILES: [(&str, &str, u32, u64, u32); 12] = [
    ("a100", "1g.5gb", 14, 4864, 1),
    ("a100", "1g.10gb", 14, 9856, 2),
    ("a100", "2g.10gb", 28, 9856, 2),
    ("a100", "3g.20gb", 42, 19968, 4),
    ("a100", "4g.20gb", 56, 19968, 4),
    ("a100", "7g.40gb", 98, 40192, 8),
    ("h100", "1g.10gb", 16, 9984, 1),
    ("h100", "1g.20gb", 26, 20096, 2),
    ("h100", "2g.20gb", 32, 20096, 2),
    ("h100", "3g.40gb", 60, 40448, 4),
    ("h100", "4g.40gb", 64, 40448, 4),
    ("h100", "7g.80gb", 132, 81152, 8),
];

/// Reads either `t4:2,h100` or a JSON list of groups.
pub fn parse(node: &str, text: &str) -> Result<Vec<Gpu>> {
    let groups: Vec<Group> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text).context("reading the pool's gpus")?
    } else {
        cards::parse_list(text)?
            .iter()
            .map(|card| Group {
                model: Some(card.model.into()),
                ..Group::default()
            })
            .collect()
    };
    let mut gpus = Vec::new();
    for group in &groups {
        let count = group
            .count
            .as_ref()
            .map_or_else(|| "1".into(), |count| count.to_string().replace('"', ""));
        let count: usize = count
            .parse()
            .with_context(|| format!("count {count} is not a whole number"))?;
        ensure!(
            count <= 32 - gpus.len(),
            "a simulated node has at most 32 GPUs"
        );
        for _ in 0..count {
            gpus.push(gpu(node, gpus.len() as u32, group)?);
        }
    }
    Ok(gpus)
}

fn gpu(node: &str, index: u32, group: &Group) -> Result<Gpu> {
    if group.model.is_none() && (group.name.is_none() || group.memory.is_none()) {
        bail!("each entry of gpus needs a model, or a name and a memory size");
    }
    let card = cards::find(group.model.as_deref().unwrap_or("l4"))?;
    let name = group
        .name
        .clone()
        .unwrap_or_else(|| card.product_name.into());
    let (total, reserved) = match &group.memory {
        Some(memory) => (memory.parse()?, Bytes(0)),
        None => (card.total, card.reserved),
    };
    ensure!(
        total >= Bytes::mib(512),
        "{name} has a memory of {total}; give a unit, as in 16Gi"
    );
    let seed = format!("{node}/{index}/{name}");
    let (mut instances, mut slices) = (Vec::new(), 0);
    for (id, profile) in (1..).zip(&group.mig) {
        let known = PROFILES
            .iter()
            .find(|known| known.0 == card.model && known.1 == profile);
        let &(.., sm_count, mib, size) =
            known.with_context(|| format!("{name} has no MIG profile {profile:?}"))?;
        slices += size;
        ensure!(
            slices <= 8 && id <= 7,
            "the MIG instances {:?} do not fit one {name}",
            group.mig
        );
        let uuid = format!("MIG-{}", made_up_uuid(&format!("{seed}/{id}/{profile}")));
        instances.push(Instance {
            uuid,
            profile: profile.clone(),
            memory: Bytes::mib(mib),
            sm_count,
            id,
        });
    }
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
    })
}

/// What a context takes before its first allocation. From Hopper on it grows with the SMs that the
/// process may use.
pub(crate) fn context_size(compute_capability: Version, sm_count: u32) -> Bytes {
    let per_sm = if compute_capability.0 >= 9 { 3 } else { 0 };
    Bytes::mib(104).max(Bytes::mib(per_sm * u64::from(sm_count)))
}

/// `nvmlSystemGetCudaDriverVersion` for a driver branch.
pub fn cuda_version(driver: &str) -> i32 {
    let known = [
        (615, 13040),
        (595, 13020),
        (590, 13010),
        (580, 13000),
        (570, 12080),
        (555, 12050),
        (550, 12040),
    ];
    known
        .iter()
        .find(|(branch, _)| Version::lenient(driver).0 >= *branch)
        .map_or(12020, |(_, cuda)| *cuda)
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
        assert_eq!(
            gpus.iter()
                .map(|gpu| gpu.total.floor_mib())
                .collect::<Vec<_>>(),
            [15360, 15360, 11441]
        );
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
