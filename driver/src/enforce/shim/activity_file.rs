//! Reads a share's activity file. [`format::Activity`] describes it.

use std::{io, mem::offset_of, time::Duration};

use fs_err::{self as fs, File, os::unix::fs::FileExt};
use nix::time::{ClockId, clock_gettime};
use tranche_api::{units::Bytes, usage::Refused};
use tranche_shim::format::{self, LONG_WAIT_NANOSECONDS};

use super::share_files::{ShareFiles, read_words};
use crate::host::process::NamespacedPid;

type Totals = format::ActivityTotals<u64>;

#[derive(Clone, Debug, Default)]
pub struct ActivityReading {
    /// Since the share was prepared. It includes a long wait that has not ended yet.
    pub active: Duration,
    /// Whether a process may have work that it has not seen the end of.
    pub has_unfinished_work: bool,
    /// The running processes that count their activity.
    pub processes: Vec<NamespacedPid>,
    /// The most that one process has held since the last reading.
    pub peak: Bytes,
    pub reads_total: bool,
    pub refused: Refused,
    pub has_untold_refusals: bool,
}

impl ShareFiles {
    fn open_activity(&self) -> io::Result<File> {
        fs::OpenOptions::new()
            .read(true)
            .write(true)
            .open(&self.activity)
    }

    pub fn read_activity(&self) -> io::Result<ActivityReading> {
        let file = self.open_activity()?;
        let [
            active,
            counted_until,
            peak,
            reads_total,
            count,
            held,
            asked,
            told,
        ] = read_words(&file, 0)?;
        if peak > 0 {
            file.write_all_at(&0_u64.to_ne_bytes(), offset_of!(Totals, peak) as u64)?;
        }
        let mut reading = ActivityReading {
            peak: Bytes(peak),
            reads_total: reads_total != 0,
            refused: Refused {
                count,
                held_bytes: Bytes(held),
                asked_bytes: Bytes(asked),
            },
            has_untold_refusals: count != told,
            ..ActivityReading::default()
        };
        let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?).as_nanos() as u64;
        let mut uncounted = 0;
        for (index, slot) in self.live_slots()? {
            let offset = offset_of!(format::Activity<u64>, slots)
                + index * size_of::<format::ActivitySlot<u64>>();
            let [pid, waiting, waiting_since, unfinished] = read_words(&file, offset as u64)?;
            if pid != slot.pid {
                continue;
            }
            reading.processes.push(NamespacedPid {
                pid,
                namespace: slot.pid_namespace,
            });
            reading.has_unfinished_work |= unfinished != 0;
            if waiting != 0 && now.saturating_sub(waiting_since) >= LONG_WAIT_NANOSECONDS {
                uncounted = uncounted.max(now.saturating_sub(waiting_since.max(counted_until)));
            }
        }
        reading.active = Duration::from_nanos(active.saturating_add(uncounted));
        Ok(reading)
    }

    /// It is kept in the file, so that the next driver neither repeats an Event nor misses one.
    pub fn set_refusals_told(&self, count: u64) -> io::Result<()> {
        self.open_activity()?.write_all_at(
            &count.to_ne_bytes(),
            offset_of!(Totals, refusals_told) as u64,
        )
    }
}
