//! Tells which process NVML means by a PID, also after that process has ended. Its memory stays
//! until the last forked child has closed its descriptors, and NVML lists it for so long.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::attribution::Process;
use crate::host::{
    gpu::SampledProcess,
    process::{self, ProcessId},
};

/// Any process may still be in a sample that was taken as it ended.
const EXIT_TIME: Duration = Duration::from_secs(2);

struct Known {
    process: Process,
    ended_at: Option<Instant>,
}

/// The processes of one device's latest sample, by PID.
#[derive(Default)]
pub struct Identities(HashMap<u32, Known>);

impl Identities {
    pub fn identify<'a>(
        &mut self,
        sample: impl Iterator<Item = &'a SampledProcess>,
        now: Instant,
    ) -> Vec<Process> {
        let mut earlier = std::mem::take(&mut self.0);
        let mut processes = Vec::new();
        for sampled in sample {
            let known = match read(sampled) {
                Some(process) => Known {
                    process,
                    ended_at: None,
                },
                None => after_end(earlier.remove(&sampled.pid), sampled, now),
            };
            // A process that nothing is known of would count as one outside any claim.
            if !known.process.cgroup.is_empty()
                || known.ended_at.is_none_or(|time| now - time >= EXIT_TIME)
            {
                processes.push(known.process.clone());
            }
            self.0.insert(sampled.pid, known);
        }
        processes
    }

    /// Whether the process has ended too long ago for its memory to be on its way out.
    pub fn has_left_memory_behind(&self, process: &Process, now: Instant) -> bool {
        let ended_at = self.0.get(&process.id.pid).and_then(|known| known.ended_at);
        ended_at.is_some_and(|time| now - time >= EXIT_TIME)
    }
}

fn after_end(earlier: Option<Known>, sampled: &SampledProcess, now: Instant) -> Known {
    let ended_at = earlier
        .as_ref()
        .and_then(|known| known.ended_at)
        .or(Some(now));
    let (id, cgroup) = match earlier {
        Some(Known { process, .. }) => (process.id, process.cgroup),
        None => (
            ProcessId {
                pid: sampled.pid,
                start_time: 0,
            },
            String::new(),
        ),
    };
    let process = Process {
        id,
        cgroup,
        used: sampled.used,
        mps_client: sampled.mps_client,
        draws: sampled.draws,
        video_percent: sampled.video_percent,
        has_ended: true,
    };
    Known { process, ended_at }
}

/// Returns `None` if the process has ended, or if its PID changed hands while it was being read.
fn read(sampled: &SampledProcess) -> Option<Process> {
    let id = ProcessId::of(sampled.pid)?;
    let cgroup = process::read_cgroup(sampled.pid).ok()?.unwrap_or_default();
    id.exists().then_some(Process {
        id,
        cgroup,
        used: sampled.used,
        mps_client: sampled.mps_client,
        draws: sampled.draws,
        video_percent: sampled.video_percent,
        has_ended: false,
    })
}
