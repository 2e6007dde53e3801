//! NVML's functions that list the processes on a GPU and report its utilization.

use std::time::SystemTime;

use nvml_wrapper_sys::bindings as sys;
use tranche_api::device::VOLTA;

use super::{
    handles::{Handle, processes_on, query},
    output::{write_list, write_out},
};
use crate::{
    ffi::exports,
    wire::{
        Code, GpuView, Process, Role,
        nvml_error::{NOT_FOUND, NOT_SUPPORTED},
    },
};

/// NVML lists the clients of MPS separately from all other processes.
fn list_processes(
    view: &GpuView,
    handle: Handle,
    mps_clients: bool,
) -> Vec<sys::nvmlProcessInfo_t> {
    processes_on(view, handle)
        .filter(|process| matches!(process.role, Role::Client { .. }) == mps_clients)
        .map(process_info)
        .collect()
}

fn process_info(process: &Process) -> sys::nvmlProcessInfo_t {
    sys::nvmlProcessInfo_t {
        pid: process.pid,
        usedGpuMemory: process.used.0,
        gpuInstanceId: u32::MAX,
        computeInstanceId: u32::MAX,
    }
}

/// A sample for each process that is keeping the GPU busy.
fn utilization_samples(view: &GpuView) -> Vec<sys::nvmlProcessUtilizationSample_t> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let sample = |process: &Process| sys::nvmlProcessUtilizationSample_t {
        pid: process.pid,
        timeStamp: now.as_micros() as u64,
        smUtil: process.sm_percent,
        memUtil: 0,
        encUtil: 0,
        decUtil: 0,
    };
    let busy = view
        .processes
        .iter()
        .filter(|process| process.sm_percent > 0);
    busy.map(sample).collect()
}

exports!(
    fn nvmlDeviceGetUtilizationRates(
        handle: Handle,
        out: *mut sys::nvmlUtilization_t,
    ) -> Result<(), Code> {
        let view = query(handle, "utilization")?;
        if !view.gpu.instances.is_empty() {
            return Err(NOT_SUPPORTED);
        }
        write_out(
            out,
            sys::nvmlUtilization_t {
                gpu: view.utilization(),
                memory: 0,
            },
        )
    }

    fn nvmlDeviceGetProcessUtilization(
        handle: Handle,
        out: *mut sys::nvmlProcessUtilizationSample_t,
        count: Option<&mut u32>,
        _since: u64,
    ) -> Result<(), Code> {
        let samples = utilization_samples(&query(handle, "utilization")?);
        if samples.is_empty() {
            return Err(NOT_FOUND);
        }
        write_list(out, count, samples)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(
        handle: Handle,
        count: Option<&mut u32>,
        out: *mut sys::nvmlProcessInfo_t,
    ) -> Result<(), Code> {
        let view = query(handle, "processes")?;
        write_list(out, count, list_processes(&view, handle, false))
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(
        handle: Handle,
        count: Option<&mut u32>,
        out: *mut sys::nvmlProcessInfo_t,
    ) -> Result<(), Code> {
        let view = query(handle, "processes")?;
        if view.gpu.compute_capability < VOLTA {
            return Err(NOT_SUPPORTED);
        }
        write_list(out, count, list_processes(&view, handle, true))
    }
);
