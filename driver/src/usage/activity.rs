//! Decides from each sample how active a claim was, and whether it is idle. It does no I/O.
//!
//! NVML's figure is used where it has one. Under MPS it has only that of the server, so the shim's
//! count is used. The shim cannot see a kernel for which nobody waits. The server's load shows such a
//! kernel, and a claim that it could belong to is not called idle.

use std::time::Duration;

use jiff::Timestamp;

/// NVML's figures lag by up to so long.
const NVML_LAG: Duration = Duration::from_secs(3);
/// The shim counts a wait when it ends, which can be in a later sample.
const MAX_BACKLOG: Duration = Duration::from_secs(2);
/// After a longer gap between samples, nothing is known of the time between.
const MAX_GAP: Duration = Duration::from_secs(30);
const SMOOTHING_TIME: Duration = Duration::from_secs(15);

/// What one sample shows of one claim.
#[derive(Clone, Debug, Default)]
pub struct Signs {
    /// The sum of the figures that NVML has for its processes.
    pub nvml_percent: u32,
    /// Whether there is a process for which NVML has none.
    pub relies_on_shim: bool,
    /// All that the shim has counted so far.
    pub shim_active: Duration,
    pub has_unfinished_work: bool,
    /// A program may draw too seldom for any sample to show it.
    pub draws: bool,
    /// A hash of its containers and the memory that they hold. A claim in which that changes is in use.
    pub shape: u64,
}

/// The work on a GPU that NVML does not divide among processes.
#[derive(Clone, Copy, Default)]
pub struct SharedLoad {
    pub sm_percent: Option<u32>,
    pub has_video: bool,
}

/// A mean over the recent time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    value: f64,
    observed: Duration,
}

impl Mean {
    pub fn add(&mut self, value: f64, elapsed: Duration) {
        self.observed = (self.observed + elapsed).min(SMOOTHING_TIME.max(elapsed));
        if !elapsed.is_zero() {
            self.value += (value - self.value) * elapsed.div_duration_f64(self.observed);
        }
    }

    pub fn percent(self) -> u32 {
        (self.value * 100.0).round() as u32
    }
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// `None` while the claim cannot be seen.
    last: Option<Signs>,
    total: Duration,
    mean: Mean,
    backlog: Duration,
    /// Since the shim last counted anything.
    quiet_for: Duration,
    /// Whether the GPU has had no work at some time since then.
    is_drained: bool,
    /// For how long the samples have not told whether it works.
    unknown_for: Duration,
    /// Since when it has done nothing. It is `None` if that is not certain.
    idle_since: Option<Timestamp>,
}

enum Work {
    /// The part of the time, from 0 to 1.
    Some(f64),
    None,
    Unknown,
}

impl Activity {
    /// A moment's doubt between two pieces of work does not count.
    fn is_known(&self) -> bool {
        self.last.is_some() && self.unknown_for <= NVML_LAG
    }

    pub fn total(&self) -> Option<Duration> {
        self.is_known().then_some(self.total)
    }

    pub fn percent(&self) -> Option<u32> {
        self.is_known().then(|| self.mean.percent())
    }

    pub fn idle_since(&self) -> Option<Timestamp> {
        self.idle_since
    }

    /// Takes in the shim's count, and returns the part of the time that it stands for.
    fn count_shim(&mut self, signs: &Signs, load: SharedLoad, elapsed: Duration) -> f64 {
        let before = self
            .last
            .as_ref()
            .map_or(signs.shim_active, |last| last.shim_active);
        if signs.shim_active == before && self.last.is_some() {
            self.quiet_for += elapsed;
            self.is_drained |= self.quiet_for >= NVML_LAG && load.sm_percent == Some(0);
        } else {
            (self.quiet_for, self.is_drained) = (Duration::ZERO, false);
        }
        let new = signs.shim_active.saturating_sub(before);
        let due = self.backlog.saturating_add(new).min(elapsed + MAX_BACKLOG);
        self.backlog = due.saturating_sub(elapsed);
        due.min(elapsed).div_duration_f64(elapsed)
    }

    fn may_have_work(&self, signs: &Signs) -> bool {
        signs.relies_on_shim && signs.has_unfinished_work && !self.is_drained
    }

    fn could_cause_load(&self, signs: Option<&Signs>) -> bool {
        signs.is_none_or(|signs| {
            let was_just_active = self.quiet_for <= NVML_LAG && signs.relies_on_shim;
            was_just_active || self.may_have_work(signs)
        })
    }

    /// `causes` is the number of claims, this one included, that the shared load could come from.
    fn work(&self, signs: &Signs, by_shim: f64, load: SharedLoad, causes: usize) -> Work {
        let by_nvml = f64::from(signs.nvml_percent.min(100)) / 100.0;
        let seen = match signs.relies_on_shim || by_nvml == 0.0 {
            true => by_nvml.max(by_shim),
            false => by_nvml,
        };
        let shared = load
            .sm_percent
            .map(|percent| f64::from(percent.min(100)) / 100.0);
        if self.may_have_work(signs) {
            return match shared.filter(|_| causes == 1) {
                Some(shared) => Work::Some(seen.max(shared)),
                None if seen > 0.0 => Work::Some(seen),
                None => Work::Unknown,
            };
        }
        let is_unexplained = load.has_video || (causes == 0 && shared > Some(0.0));
        if seen > 0.0 {
            Work::Some(seen)
        } else if signs.draws || (signs.relies_on_shim && is_unexplained) {
            Work::Unknown
        } else {
            Work::None
        }
    }

    fn record(&mut self, signs: Signs, work: Work, elapsed: Duration, now: Timestamp) {
        let part = if let Work::Some(part) = work {
            part
        } else {
            0.0
        };
        self.total += elapsed.mul_f64(part);
        self.mean.add(part, elapsed);
        self.unknown_for = match work {
            Work::Unknown => self.unknown_for + elapsed,
            Work::None | Work::Some(_) => Duration::ZERO,
        };
        let is_unchanged = elapsed < MAX_GAP
            && self
                .last
                .as_ref()
                .is_some_and(|last| last.shape == signs.shape);
        self.idle_since = match work {
            Work::Unknown => None,
            Work::None if is_unchanged => self.idle_since.or(Some(now)),
            Work::None | Work::Some(_) => Some(now),
        };
        self.last = Some(signs);
    }
}

/// Takes all claims of one GPU. A claim has no signs if it cannot be seen.
pub fn judge(
    mut claims: Vec<(&mut Activity, Option<Signs>)>,
    load: SharedLoad,
    elapsed: Duration,
    now: Timestamp,
) {
    let elapsed = elapsed.max(Duration::from_millis(1));
    let count = |(activity, signs): &mut (&mut Activity, Option<Signs>)| {
        signs
            .as_ref()
            .map_or(0.0, |signs| activity.count_shim(signs, load, elapsed))
    };
    let by_shim: Vec<f64> = claims.iter_mut().map(count).collect();
    let causes = claims
        .iter()
        .filter(|(activity, signs)| activity.could_cause_load(signs.as_ref()))
        .count();
    for ((activity, signs), by_shim) in claims.into_iter().zip(by_shim) {
        match signs {
            Some(signs) => {
                let work = activity.work(&signs, by_shim, load, causes);
                activity.record(signs, work, elapsed, now);
            }
            None => (activity.last, activity.idle_since) = (None, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signs of a claim in each second.
    type Claim = fn(u64) -> Option<Signs>;

    fn client(active_millis: u64) -> Signs {
        Signs {
            relies_on_shim: true,
            shim_active: Duration::from_millis(active_millis),
            ..Signs::default()
        }
    }

    const IDLE: Claim = |_| Some(client(0));
    const BUSY: Claim = |second| Some(client(300 * second));
    const NEVER_WAITS: Claim = |_| {
        Some(Signs {
            has_unfinished_work: true,
            ..client(4)
        })
    };

    /// Returns each claim's percentage after a minute, and for how many seconds it has been idle.
    fn after_a_minute<const N: usize>(
        claims: [Claim; N],
        load: impl Fn(u64) -> SharedLoad,
    ) -> [(Option<u32>, Option<i64>); N] {
        let mut activities = claims.map(|_| Activity::default());
        for second in 0..=60 {
            let signs = activities
                .iter_mut()
                .zip(claims)
                .map(|(activity, claim)| (activity, claim(second)));
            judge(
                signs.collect(),
                load(second),
                Duration::from_secs(1),
                Timestamp::from_second(second as i64).unwrap(),
            );
        }
        activities.map(|each| {
            (
                each.percent(),
                each.idle_since().map(|since| 60 - since.as_second()),
            )
        })
    }

    fn load(percent: u32) -> SharedLoad {
        SharedLoad {
            sm_percent: Some(percent),
            has_video: false,
        }
    }

    #[test]
    fn each_client_of_mps_has_its_own_figure_and_one_that_cannot_be_seen_has_none() {
        assert_eq!(
            after_a_minute([IDLE, BUSY, |_| None], |_| load(30)),
            [(Some(0), Some(60)), (Some(30), Some(0)), (None, None)]
        );
    }

    #[test]
    fn a_wait_that_is_counted_late_is_not_lost() {
        let [(percent, _)] =
            after_a_minute([|second| Some(client(second / 2 * 1800))], |_| load(90));
        assert!((88..=92).contains(&percent.unwrap()), "{percent:?}");
    }

    #[test]
    fn nvmls_own_figure_comes_first_and_a_small_kernel_that_it_misses_is_still_work() {
        let measured: Claim = |second| {
            Some(Signs {
                nvml_percent: 50,
                relies_on_shim: false,
                ..client(900 * second)
            })
        };
        let missed: Claim = |second| {
            Some(Signs {
                relies_on_shim: false,
                ..client(4 * second)
            })
        };
        assert_eq!(
            after_a_minute([measured, missed], |_| load(50)),
            [(Some(50), Some(0)), (Some(0), Some(0))]
        );
    }

    #[test]
    fn a_kernel_for_which_nobody_waits_is_never_idle() {
        assert_eq!(
            after_a_minute([NEVER_WAITS, IDLE], |_| load(100)),
            [(Some(99), Some(0)), (Some(0), Some(60))]
        );
        assert_eq!(
            after_a_minute([NEVER_WAITS, BUSY], |_| load(100))[0],
            (None, None)
        );
        assert_eq!(
            after_a_minute([NEVER_WAITS], |_| SharedLoad::default())[0].1,
            None
        );
        // Once the GPU has been quiet, that kernel has ended.
        let with_pause = |second| load(if second == 20 { 0 } else { 30 });
        assert_eq!(
            after_a_minute([NEVER_WAITS, BUSY], with_pause)[0].1,
            Some(40)
        );
    }

    #[test]
    fn nobody_is_idle_who_could_be_the_cause_of_work_that_is_not_explained() {
        assert_eq!(after_a_minute([IDLE], |_| load(100))[0].1, None);
        assert_eq!(
            after_a_minute([IDLE], |_| SharedLoad {
                has_video: true,
                ..load(0)
            })[0]
                .1,
            None
        );
        assert_eq!(
            after_a_minute(
                [|_| Some(Signs {
                    draws: true,
                    ..Signs::default()
                })],
                |_| load(0)
            )[0]
            .1,
            None
        );
    }

    #[test]
    fn a_new_container_or_an_unseen_moment_starts_the_idle_time_anew() {
        let restarts: Claim = |second| {
            Some(Signs {
                shape: second / 50,
                ..client(0)
            })
        };
        let hidden: Claim = |second| (second != 39).then(|| client(0));
        assert_eq!(
            after_a_minute([restarts, hidden], |_| load(0)).map(|(_, idle)| idle),
            [Some(10), Some(20)]
        );
    }

    #[test]
    fn a_damaged_count_gives_no_more_than_all_of_the_time() {
        let [(percent, _)] = after_a_minute(
            [|second| Some(client(u64::MAX / 1_000_000 * (second % 2)))],
            |_| load(0),
        );
        assert!(percent <= Some(100));
    }
}
