//! Asks NVML which GPUs are linked to each other.

use std::time::{Duration, Instant};

use nvml_wrapper::{
    Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
    error::NvmlError,
};
use tranche_api::topology::groups;

use crate::host::gpu::PhysicalGpu;

/// It takes two calls for each pair, so the answer is kept. It can change when Fabric Manager starts.
const MAX_AGE: Duration = Duration::from_secs(60);

/// Each list has an entry for each GPU.
pub(super) struct Links {
    read_at: Instant,
    uuids: Vec<String>,
    nvlink_groups: Vec<Option<String>>,
    pcie_switches: Vec<Option<String>>,
}

impl Links {
    pub(super) fn add_to(gpus: &mut [PhysicalGpu], nvml: &Nvml, known: &mut Option<Self>) {
        known.take_if(|links| {
            links.read_at.elapsed() > MAX_AGE || !gpus.iter().map(|gpu| &gpu.uuid).eq(&links.uuids)
        });
        let links = known.get_or_insert_with(|| Self::read(nvml, gpus));
        for (position, gpu) in gpus.iter_mut().enumerate() {
            gpu.nvlink_group.clone_from(&links.nvlink_groups[position]);
            gpu.pcie_switch.clone_from(&links.pcie_switches[position]);
        }
    }

    /// A pair about which NVML does not answer counts as not linked.
    fn read(nvml: &Nvml, gpus: &[PhysicalGpu]) -> Self {
        let uuids: Vec<&str> = gpus.iter().map(|gpu| &*gpu.uuid).collect();
        let device = |position: usize| nvml.device_by_index(gpus[position].index);
        let has_nvlink = |first, second| {
            let status =
                device(first)?.p2p_status(&device(second)?, P2pCapabilitiesIndex::NvLink)?;
            Ok::<_, NvmlError>(status == P2pStatus::Ok)
        };
        let shares_switch = |first, second| {
            let level = device(first)?.topology_common_ancestor(device(second)?)?;
            Ok::<_, NvmlError>(matches!(
                level,
                TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple
            ))
        };
        Self {
            read_at: Instant::now(),
            nvlink_groups: groups(&uuids, |first, second| {
                has_nvlink(first, second).unwrap_or(false)
            }),
            pcie_switches: groups(&uuids, |first, second| {
                shares_switch(first, second).unwrap_or(false)
            }),
            uuids: uuids.into_iter().map(Into::into).collect(),
        }
    }
}
