//! Defines the three files that Tranche's driver and the shim use for each share. Containers can only
//! read the limit file. All the share's processes map the usage file and the activity file, and
//! write to them.
//!
//! A container keeps the shim that it started with while the driver is upgraded. So the limit file
//! may only gain lines, and a slot may only gain fields in its unused space.

use alloc::{format, string::String};
use core::ffi::CStr;

/// Where a container has NVIDIA's two libraries and the directory of its shares.
pub const CONTAINER_DIR: &str = "/usr/lib/tranche";
/// The names under which the shim needs NVIDIA's libraries. Under their own names it would find
/// itself.
pub const REAL_CUDA: &CStr = c"libcuda.real.so";
pub const REAL_NVML: &CStr = c"libnvidia-ml.real.so";

/// In that directory, the variables that make a process a client of MPS, as lines of `NAME=value`.
pub const MPS_ENVIRONMENT: &str = "mps.env";

/// The function that stands for all that the shim does not define.
pub const FORWARDED: &str = "tranche_forwarded";

pub const SHARES_DIR: &str = "shares";
pub const LIMIT_SUFFIX: &str = ".limit";
pub const USAGE_SUFFIX: &str = ".usage";
pub const ACTIVITY_SUFFIX: &str = ".activity";

const LIMIT_HEADER: &str = "tranche-share 1";
pub const MIB: u64 = 1 << 20;

/// How far a share may pass `size` with memory that no allocating call shows, such as its kernels.
/// Nothing reserves this, so the driver takes it back when a neighbour needs it.
pub fn margin(size: u64) -> u64 {
    (size / 4).min(512 * MIB)
}

/// The content of a limit file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// As NVML writes it, starting with `GPU-`.
    pub gpu_uuid: String,
    /// The share's request.
    pub memory_bytes: u64,
    /// What it may use of memory that nobody has booked, if that is more.
    pub burst_bytes: Option<u64>,
    /// What a CUDA context takes on this GPU before its program allocates anything.
    pub context_bytes: u64,
    /// Whether a driver answers the questions in the usage file. None does outside a container.
    pub has_driver: bool,
}

impl Limit {
    pub fn encode(&self) -> String {
        let Self {
            gpu_uuid,
            memory_bytes,
            burst_bytes,
            context_bytes,
            has_driver,
        } = self;
        let driver = if *has_driver { "driver 1\n" } else { "" };
        let burst = burst_bytes
            .map(|bytes| format!("burst {bytes}\n"))
            .unwrap_or_default();
        format!(
            "{LIMIT_HEADER}\ngpu {gpu_uuid}\nmemory {memory_bytes}\ncontext {context_bytes}\n{burst}{driver}"
        )
    }

    pub fn decode(text: &str) -> Option<Self> {
        if text.lines().next()? != LIMIT_HEADER {
            return None;
        }
        let field = |name: &str| {
            text.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
        };
        Some(Self {
            gpu_uuid: field("gpu")?.into(),
            memory_bytes: field("memory")?.parse().ok()?,
            burst_bytes: field("burst").and_then(|text| text.parse().ok()),
            context_bytes: field("context")?.parse().ok()?,
            has_driver: field("driver").is_some(),
        })
    }
}

/// The most processes of one share that are counted together.
pub const SLOTS: usize = 1023;

/// The content of a usage file, which starts as zeros. `Word` is `AtomicU64` in the shim and `u64`
/// in the driver.
#[repr(C)]
pub struct Usage<Word> {
    /// No slot from this one on has ever been taken, so a sum can stop here.
    pub slots_taken: Word,
    /// What the share may hold without asking the driver, or 0 for its request. It is above the
    /// request during a burst. Only the driver of 0.2.0 has set it lower.
    pub allowance: Word,
    /// A process raises this once it has written its slot's `wanted`, or to have itself measured.
    pub asked: Word,
    /// The value of `asked` for which the driver has done what it can.
    pub answered: Word,
    /// For a share that may burst: the allowance that it would get now, or 0 if that is not known.
    pub available: Word,
    /// What processes that have ended still hold, as when a forked child keeps their descriptors.
    pub left_behind: Word,
    /// What the GPU's tenants hold of each other's requests. The driver takes it back when asked.
    pub overdrawn: Word,
    unused: Word,
    pub slots: [Slot<Word>; SLOTS],
}

/// What one process holds of a share. The driver writes `measured`, and the process all the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Slot<Word> {
    /// Bytes that the process got from allocating calls.
    pub allocated: Word,
    /// Bytes for its contexts, until the driver has measured them.
    pub contexts: Word,
    /// Goes up when the slot changes hands, or a context starts or ends. That outdates `measured`.
    pub generation: Word,
    /// What NVML shows for the process beyond `allocated`: contexts, modules and stacks. See
    /// [`measurement`].
    pub measured: Word,
    /// Goes up whenever `allocated` changes, so that the driver can tell that it stood still
    /// during a measurement.
    pub changes: Word,
    /// The process's own view of its PID, and the inode of its PID namespace.
    pub pid: Word,
    pub pid_namespace: Word,
    /// While the process waits for memory: what the whole share would then hold.
    pub wanted: Word,
}

/// A wait that takes this long has waited for work, whatever came before it.
pub const LONG_WAIT_NANOSECONDS: u64 = 1_000_000_000;

/// The content of an activity file, which starts as zeros. Times are nanoseconds of the monotonic
/// clock. A process has the same slot as in the usage file.
#[repr(C)]
pub struct Activity<Word> {
    pub totals: ActivityTotals<Word>,
    pub slots: [ActivitySlot<Word>; SLOTS],
}

/// A call that asks for more is a probe or a mistake, and says nothing of what a program needs.
pub const LARGEST_NEED: u64 = 1 << 40;

#[repr(C)]
pub struct ActivityTotals<Word> {
    /// For how long any process has submitted work, or waited for it.
    pub active: Word,
    pub counted_until: Word,
    /// The most that one process has held since the driver last set this to 0.
    pub peak: Word,
    /// 1 once a process has read its total before it took much of it.
    pub reads_total: Word,
    /// How many calls have failed for lack of memory.
    pub refusals: Word,
    /// What the share held at the refusal that needed the most, and what was asked for beyond that.
    pub refused_held: Word,
    pub refused_asked: Word,
    /// The value of `refusals` of which the driver has told the pod.
    pub refusals_told: Word,
    unused: [Word; 8],
}

#[repr(C)]
pub struct ActivitySlot<Word> {
    /// It equals the PID in the usage file only if that process counts its activity.
    pub pid: Word,
    /// How many of its threads are in a call that may wait, and since when any has been.
    pub waiting: Word,
    pub waiting_since: Word,
    /// 1 if it has not waited for the work that it last submitted.
    pub unfinished: Word,
}

/// Packs whole MiB and the slot's generation into one word, so that a single write publishes both.
pub fn measurement(bytes: u64, generation: u64) -> u64 {
    bytes.div_ceil(MIB).saturating_mul(MIB) | (generation % MIB)
}

/// What a process is charged beyond its allocations. Managed memory on the host makes a measurement
/// too low, so it never lowers the charge for the contexts.
pub fn overhead(contexts: u64, generation: u64, measured: u64) -> u64 {
    let is_current = measured != 0 && measured % MIB == generation % MIB;
    if is_current {
        contexts.max(measured - measured % MIB)
    } else {
        contexts
    }
}

/// The byte of the usage file that a process locks to take a slot.
pub fn ownership_byte(slot: usize) -> i64 {
    2 * slot as i64
}

/// The byte that it locks once it has emptied the slot. A slot counts only while this one is
/// locked.
pub fn liveness_byte(slot: usize) -> i64 {
    ownership_byte(slot) + 1
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    const LIMIT_V1: &str = include_str!("../fixtures/limit-v1");

    #[test]
    fn a_limit_of_format_1_opens_and_is_written_the_same() {
        let limit = Limit::decode(LIMIT_V1).unwrap();
        assert_eq!(
            (limit.memory_bytes, limit.context_bytes),
            (4096 * MIB, 104 * MIB)
        );
        assert_eq!(limit.encode(), LIMIT_V1);
        assert_eq!(Limit::decode(&format!("{LIMIT_V1}later 1\n")), Some(limit));
    }

    #[test]
    fn the_usage_layout_never_moves() {
        assert_eq!(
            (size_of::<Usage<u64>>(), offset_of!(Usage<u64>, slots)),
            (65536, 64)
        );
        let offsets = [
            offset_of!(Slot<u64>, allocated),
            offset_of!(Slot<u64>, contexts),
            offset_of!(Slot<u64>, generation),
            offset_of!(Slot<u64>, measured),
            offset_of!(Slot<u64>, changes),
            offset_of!(Slot<u64>, pid),
            offset_of!(Slot<u64>, pid_namespace),
            offset_of!(Slot<u64>, wanted),
        ];
        assert_eq!(offsets, [0, 8, 16, 24, 32, 40, 48, 56]);
        let header = [
            offset_of!(Usage<u64>, allowance),
            offset_of!(Usage<u64>, asked),
            offset_of!(Usage<u64>, answered),
            offset_of!(Usage<u64>, available),
            offset_of!(Usage<u64>, left_behind),
            offset_of!(Usage<u64>, overdrawn),
        ];
        assert_eq!(header, [8, 16, 24, 32, 40, 48]);
    }

    #[test]
    fn a_measurement_counts_only_in_its_own_generation() {
        let measured = measurement(300 * MIB - 1, 7);
        assert_eq!(overhead(104, 7, measured), 300 * MIB);
        assert_eq!(overhead(400 * MIB, 7, measured), 400 * MIB);
        assert_eq!(overhead(104, 8, measured), 104);
        assert_eq!(overhead(104, MIB, 0), 104);
    }

    #[test]
    fn the_activity_layout_never_moves() {
        type Totals = ActivityTotals<u64>;
        type Slot = ActivitySlot<u64>;
        assert_eq!(
            (size_of::<Activity<u64>>(), offset_of!(Activity<u64>, slots)),
            (32864, 128)
        );
        let totals = [
            offset_of!(Totals, active),
            offset_of!(Totals, counted_until),
            offset_of!(Totals, peak),
            offset_of!(Totals, reads_total),
            offset_of!(Totals, refusals),
            offset_of!(Totals, refused_held),
            offset_of!(Totals, refused_asked),
            offset_of!(Totals, refusals_told),
        ];
        assert_eq!(totals, [0, 8, 16, 24, 32, 40, 48, 56]);
        let slot = [
            offset_of!(Slot, pid),
            offset_of!(Slot, waiting),
            offset_of!(Slot, waiting_since),
            offset_of!(Slot, unfinished),
        ];
        assert_eq!(slot, [0, 8, 16, 24]);
    }
}
