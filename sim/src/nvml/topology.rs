//! NVML's functions that say how two GPUs are connected.

use nvml_wrapper_sys::bindings as sys;
use tranche_api::topology::Topology;

use super::{
    handles::{Handle, gpu_position, query, query_node},
    output::write_out,
};
use crate::{
    ffi::exports,
    wire::{Code, nvml_error::INVALID_ARGUMENT},
};

fn topologies(first: Handle, second: Handle) -> Result<(Topology, Topology), Code> {
    let gpus = query_node()?.gpus;
    let second = gpus.get(gpu_position(second)).ok_or(INVALID_ARGUMENT)?;
    Ok((
        query(first, "topology")?.gpu.topology,
        second.topology.clone(),
    ))
}

exports!(
    fn nvmlDeviceGetP2PStatus(
        first: Handle,
        second: Handle,
        capability: u32,
        out: *mut u32,
    ) -> Result<(), Code> {
        let (first, second) = topologies(first, second)?;
        let has_nvlink = first.nvlink_group.is_some() && first.nvlink_group == second.nvlink_group;
        let is_about_nvlink =
            capability == sys::nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_NVLINK;
        let status = if has_nvlink || !is_about_nvlink {
            sys::nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK
        } else {
            sys::nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED
        };
        write_out(out, status)
    }

    fn nvmlDeviceGetTopologyCommonAncestor(
        first: Handle,
        second: Handle,
        out: *mut u32,
    ) -> Result<(), Code> {
        let (first, second) = topologies(first, second)?;
        let level = if first.pcie_switch.is_some() && first.pcie_switch == second.pcie_switch {
            sys::nvmlGpuLevel_enum_NVML_TOPOLOGY_SINGLE
        } else if first.numa_node != second.numa_node {
            sys::nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM
        } else if first.numa_node.is_some() {
            sys::nvmlGpuLevel_enum_NVML_TOPOLOGY_NODE
        } else {
            sys::nvmlGpuLevel_enum_NVML_TOPOLOGY_HOSTBRIDGE
        };
        write_out(out, level)
    }
);
