//! Asks NVML which processes use a GPU or a MIG instance, and how much.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use nvml_wrapper::{
    Device,
    enums::device::UsedGpuMemory,
    struct_wrappers::device::{ProcessInfo, ProcessUtilizationSample},
};
use tranche_api::{status::Usage, units::Bytes};

use super::{Error, Library, optional};
use crate::host::gpu::{Sample, SampledProcess};

/// A process that did no work within this time counts as idle.
const UTILIZATION_WINDOW: Duration = Duration::from_secs(2);

/// NVML's three lists of processes. Each is `None` if NVML does not give it.
struct ProcessLists {
    compute: Option<Vec<ProcessInfo>>,
    graphics: Option<Vec<ProcessInfo>>,
    mps_clients: Option<Vec<ProcessInfo>>,
}

impl Library {
    pub fn sample(&self, uuid: &str) -> Result<Sample, Error> {
        let device = self.device(uuid)?;
        // The list of MPS clients has no spare room, so it fails when a client arrives between the
        // call that counts them and the call that fetches them.
        let mps_clients = device
            .mps_running_compute_processes()
            .or_else(|_| device.mps_running_compute_processes());
        let lists = ProcessLists {
            compute: optional(device.running_compute_processes())?,
            graphics: optional(device.running_graphics_processes())?,
            mps_clients: optional(mps_clients)?,
        };
        Ok(Sample {
            used: Usage {
                memory_bytes: optional(device.memory_info())?.map(|memory| Bytes(memory.used)),
                sm_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            },
            // Many healthy GPUs lack one of the other two lists.
            lacks_processes: lists.compute.is_none(),
            lacks_mps_clients: lists.mps_clients.is_none(),
            processes: merge(lists, recent_utilization(&device).as_deref()),
        })
    }
}

/// Returns `None` if the GPU does not tell how much each process works.
fn recent_utilization(device: &Device) -> Option<Vec<ProcessUtilizationSample>> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = now.saturating_sub(UTILIZATION_WINDOW);
    match device.process_utilization_stats(since.as_micros() as u64) {
        // This is NVML's answer when no process did any work.
        Err(Error::NotFound) => Some(Vec::new()),
        samples => samples.ok(),
    }
}

/// A process can be in several lists. Each shows all of its memory, so the figures are not added.
fn merge(
    lists: ProcessLists,
    utilization: Option<&[ProcessUtilizationSample]>,
) -> Vec<SampledProcess> {
    let mut by_pid = BTreeMap::new();
    for (list, mps_client, draws) in [
        (lists.compute, false, false),
        (lists.graphics, false, true),
        (lists.mps_clients, true, false),
    ] {
        for ProcessInfo {
            pid,
            used_gpu_memory,
            ..
        } in list.unwrap_or_default()
        {
            let process = by_pid.entry(pid).or_insert(SampledProcess {
                pid,
                used: Usage::default(),
                mps_client,
                draws,
                video_percent: 0,
            });
            process.mps_client |= mps_client;
            process.draws |= draws;
            if let UsedGpuMemory::Used(bytes) = used_gpu_memory {
                process.used.memory_bytes = process.used.memory_bytes.max(Some(Bytes(bytes)));
            }
            process.used.sm_percent = utilization.and_then(|samples| sm_percent(process, samples));
            let own = utilization
                .into_iter()
                .flatten()
                .filter(|sample| sample.pid == pid);
            process.video_percent = own
                .map(|sample| sample.enc_util.max(sample.dec_util))
                .max()
                .unwrap_or(0);
        }
    }
    by_pid.into_values().collect()
}

/// A process without a sample is idle, unless it is an MPS client. NVML charges the work of those
/// to their server.
fn sm_percent(process: &SampledProcess, samples: &[ProcessUtilizationSample]) -> Option<u32> {
    let own = samples.iter().filter(|sample| sample.pid == process.pid);
    match own.max_by_key(|sample| sample.timestamp) {
        Some(newest) => Some(newest.sm_util),
        None if process.mps_client => None,
        None => Some(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_computes_and_draws_is_counted_once() {
        let list = |pid, bytes| {
            Some(vec![ProcessInfo {
                pid,
                used_gpu_memory: UsedGpuMemory::Used(bytes),
                gpu_instance_id: None,
                compute_instance_id: None,
            }])
        };
        let lists = ProcessLists {
            compute: list(1, 100),
            graphics: list(1, 120),
            mps_clients: list(2, 50),
        };
        let usage: Vec<_> = merge(lists, Some(&[]))
            .iter()
            .map(|process| (process.used.memory_bytes, process.used.sm_percent))
            .collect();
        assert_eq!(
            usage,
            [(Some(Bytes(120)), Some(0)), (Some(Bytes(50)), None)]
        );
    }
}
