//! Compares a share's activity, as the driver would report it, with what a framework really does.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::{
    framework_process::FrameworkProcess,
    frameworks::{Framework, Runner},
    target::Target,
};
use crate::{
    enforce::shim::{ShareFiles, trial::GpuAccess},
    usage::{Activity, SharedLoad, Signs, judge},
};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// NVML's figure has to fall after the work with which the program starts.
const REST_SECONDS: u64 = 5;
const WORK_SECONDS: u64 = 4;
const TOLERANCE_PERCENT: f64 = 10.0;

struct Observer<'a> {
    target: &'a Target,
    files: &'a ShareFiles,
    activity: Activity,
    last_sample: Instant,
}

impl Observer<'_> {
    /// It leaves NVML's figure for the process aside, because under MPS there is none.
    fn sample(&mut self) -> Result<()> {
        let reading = self.files.read_activity()?;
        ensure!(
            !reading.processes.is_empty(),
            "the shim does not count the process's activity"
        );
        let signs = Signs {
            relies_on_shim: true,
            shim_active: reading.active,
            has_unfinished_work: reading.has_unfinished_work,
            ..Signs::default()
        };
        let gpu = self
            .target
            .nvml
            .sample(&self.target.device.published.uuid)?;
        let load = SharedLoad {
            sm_percent: gpu.used.sm_percent,
            has_video: false,
        };
        let elapsed = std::mem::replace(&mut self.last_sample, Instant::now()).elapsed();
        judge(
            // Beside a tenant that cannot be seen, the GPU's load does not stand in for the shim's count.
            vec![
                (&mut self.activity, Some(signs)),
                (&mut Activity::default(), None),
            ],
            load,
            elapsed,
            Timestamp::now(),
        );
        Ok(())
    }

    fn compare(
        &mut self,
        process: &mut FrameworkProcess,
        (request, seconds): (&str, u64),
        name: &str,
    ) -> Result<String> {
        self.sample()?;
        let (started, before) = (Instant::now(), self.activity.total().unwrap_or_default());
        process.ask(request, seconds)?;
        let busy_seconds: f64 = loop {
            let answer = process.answer_within(SAMPLE_INTERVAL)?;
            self.sample()?;
            if let Some(answer) = answer {
                break answer;
            }
        };
        let duration = started.elapsed();
        // The first second of a wait is counted late.
        for _ in 0..3 {
            std::thread::sleep(SAMPLE_INTERVAL);
            self.sample()?;
        }
        let percent = |seconds: f64| 100.0 * seconds / duration.as_secs_f64();
        let reported = percent((self.activity.total().unwrap_or_default() - before).as_secs_f64());
        let truth = percent(busy_seconds);
        let comparison = format!("{name} {reported:.0}% for {truth:.0}%");
        ensure!(
            (reported - truth).abs() <= TOLERANCE_PERCENT,
            "it reports {comparison}"
        );
        Ok(comparison)
    }
}

pub fn check(
    target: &Target,
    runner: &Runner,
    framework: &Framework,
    access: &GpuAccess,
) -> Result<String> {
    let mut process = FrameworkProcess::start(runner, framework, &runner.share.files, access)?;
    let mut observer = Observer {
        target,
        files: &runner.share.counts,
        activity: Activity::default(),
        last_sample: Instant::now(),
    };
    let idle = observer.compare(&mut process, ("rest", REST_SECONDS), "idle")?;
    ensure!(
        observer.activity.idle_since().is_some(),
        "after {REST_SECONDS} s of rest, it is not known to be idle"
    );
    let busy = observer.compare(&mut process, ("work-half", WORK_SECONDS), "busy")?;
    let long = observer.compare(
        &mut process,
        ("one-kernel", WORK_SECONDS),
        "one long kernel",
    )?;
    Ok(format!("it reports {idle}, {busy}, and {long}"))
}
