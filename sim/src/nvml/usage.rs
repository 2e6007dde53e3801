//! NVML's functions that list the processes on a GPU and report its utilization.

use std::{collections::BTreeMap, time::SystemTime};

use nvml_wrapper_sys::bindings as sys;
use tranche_api::{device::VOLTA, units::Bytes};

use super::{
    handles::{Handle, processes_on, query},
    output::{write_list, write_out},
};
use crate::{
    ffi::exports,
    wire::{
        Code, GpuView, Role,
        nvml_error::{NOT_FOUND, NOT_SUPPORTED},
    },
};

/// `NVML_VALUE_NOT_AVAILABLE`.
const NOT_AVAILABLE: u64 = u64::MAX;

/// NVML has three lists of processes, and a process that both computes and draws is in two.
fn list_processes(
    view: &GpuView,
    handle: Handle,
    is_in_list: fn(Role) -> bool,
) -> Vec<sys::nvmlProcessInfo_t> {
    processes_on(view, handle)
        .filter(|process| is_in_list(process.role))
        .map(|process| sys::nvmlProcessInfo_t {
            pid: process.pid,
            usedGpuMemory: memory_of(view, process.pid),
            gpuInstanceId: u32::MAX,
            computeInstanceId: u32::MAX,
        })
        .collect()
}

/// Each list shows all the memory of a process.
fn memory_of(view: &GpuView, pid: u32) -> u64 {
    if view
        .unsupported
        .iter()
        .any(|field| field == "process-memory")
    {
        return NOT_AVAILABLE;
    }
    let own = view.processes.iter().filter(|process| process.pid == pid);
    let used: Bytes = own.map(|process| process.used).sum();
    (used + view.skew).0
}

/// A sample for each process that is keeping the GPU busy. The work of an MPS client counts as its
/// server's.
fn utilization_samples(view: &GpuView) -> Vec<sys::nvmlProcessUtilizationSample_t> {
    let mut load_by_pid: BTreeMap<u32, (u32, u32)> = BTreeMap::new();
    for process in view
        .processes
        .iter()
        .filter(|process| process.sm_percent > 0 || process.encoder_percent > 0)
    {
        let pid = match process.role {
            Role::Client { server, .. } => server,
            _ => process.pid,
        };
        let (sms, encoder) = load_by_pid.entry(pid).or_default();
        *sms += process.sm_percent;
        *encoder += process.encoder_percent;
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let sample = |(pid, (sms, encoder)): (u32, (u32, u32))| sys::nvmlProcessUtilizationSample_t {
        pid,
        timeStamp: now.as_micros() as u64,
        smUtil: sms.min(100),
        memUtil: 0,
        encUtil: encoder.min(100),
        decUtil: 0,
    };
    load_by_pid.into_iter().map(sample).collect()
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
        let computes = |role| matches!(role, Role::Plain | Role::Server);
        write_list(out, count, list_processes(&view, handle, computes))
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(
        handle: Handle,
        count: Option<&mut u32>,
        out: *mut sys::nvmlProcessInfo_t,
    ) -> Result<(), Code> {
        let view = query(handle, "processes")?;
        let draws = |role| role == Role::Graphics;
        write_list(out, count, list_processes(&view, handle, draws))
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
        let is_client = |role| matches!(role, Role::Client { .. });
        write_list(out, count, list_processes(&view, handle, is_client))
    }
);
