//! The hardware check runs the self-test, the shim's checks and real frameworks, and writes one
//! report. It changes no setting of the GPU.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{sys::utsname::uname, unistd::geteuid};
use tranche_api::units::Bytes;
use tranche_cuda::AllocationMethod;

use super::{
    activity_checks, check_gpu,
    frameworks::{self, Runner},
    mps_server::MpsServer,
    parking_checks,
    report::Report,
    shim_checks::Share,
    target::Target,
};
use crate::{
    config::Config,
    enforce::shim::{
        self, Libraries, Standalone,
        trial::{self, Findings, GpuAccess},
    },
    host::filesystem::Host,
};

/// The frameworks get what is left of this, so that the whole check ends within eight minutes.
const TIME_LIMIT: Duration = Duration::from_secs(460);

/// With this much free, the checks of a 4Gi share leave room for the GPU's other processes.
const ROOM_BESIDE_OTHERS: Bytes = Bytes::gib(8);

#[derive(clap::Args)]
pub struct Options {
    /// An index or a UUID. The default is the first GPU
    #[arg(long)]
    gpu: Option<String>,
    /// The Python that has PyTorch, JAX, Triton or CuPy
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    #[arg(long)]
    pub json: bool,
}

pub fn run(host: &Host, config: Config, options: &Options) -> Result<Report> {
    let deadline = Instant::now() + TIME_LIMIT;
    let target = Target::find(host, config, options.gpu.as_deref())?;
    let idle = target.ensure_idle();
    if let Err(busy) = &idle {
        ensure!(target.free_memory()? >= ROOM_BESIDE_OTHERS, "{busy}");
    }
    let mut report = Report::new(target.device.published.simulated);
    report.note("machine", describe_machine(&target));

    match &idle {
        Ok(()) => {
            eprintln!("Running the self-test");
            check_gpu(&target, &mut report);
        }
        Err(busy) => report.skip("self-test", &busy.to_string()),
    }
    eprintln!("Checking the shim");
    let share = check_shim(&target, idle.is_ok(), &mut report);
    let checked = share.and_then(|share| {
        let runner = prepare_frameworks(&target, &share, &options.python, deadline)?;
        for framework in &frameworks::ALL {
            eprintln!("Trying {}", framework.name);
            report.check(framework.name, runner.check(framework));
        }
        match &idle {
            Ok(()) => check_activity_and_parking(&target, &runner, &mut report),
            Err(busy) => report.skip("activity and parking", &busy.to_string()),
        }
        Ok(())
    });
    if let Err(error) = checked {
        report.check("shim: files", Err(error));
    }
    Ok(report)
}

fn describe_machine(target: &Target) -> Result<String> {
    let system = uname()?;
    Ok(format!(
        "Tranche {} as UID {} on Linux {} {}; NVML is {}",
        env!("CARGO_PKG_VERSION"),
        geteuid(),
        system.release().display(),
        system.machine().display(),
        target.root.nvml.display()
    ))
}

fn describe_trial(findings: Findings, sm_count: u32) -> Result<String> {
    ensure!(
        findings.sees_work,
        "the shim holds the limit, but does not see the trial's work"
    );
    let estimate = shim::estimated_context(sm_count);
    Ok(match findings.context {
        Some(context) => format!("a context takes {context}; the estimate is {estimate}"),
        None => format!("NVML gives no figure for a context; the estimate is {estimate}"),
    })
}

fn check_shim<'a>(target: &'a Target, is_idle: bool, report: &mut Report) -> Result<Share<'a>> {
    let gpu = &target.device.published;
    let dir = target.scratch_dir();
    let libraries = Libraries::install(&dir.join("shim"), &target.host, &target.root)?;
    let trial =
        |access: &GpuAccess| trial::run(dir, &target.host, &target.root, &libraries, access);
    let describe = |findings| describe_trial(findings, gpu.sm_count);

    let without_mps = trial(&GpuAccess::without_mps(&gpu.uuid));
    let context = without_mps
        .as_ref()
        .ok()
        .and_then(|findings| findings.context);
    report.check("shim: trial", without_mps.and_then(describe));
    if is_idle && target.has_mps() {
        let server = MpsServer::start(target, "trial");
        let with_mps = server.and_then(|server| trial(&server.access()));
        report.check("shim: trial under MPS", with_mps.and_then(describe));
    }

    let share = Share::create(target, &dir.join("share"), &libraries, context)?;
    report.check("shim: totals", share.totals());
    report.check("shim: nvidia-smi", share.nvidia_smi());
    report.check("shim: 90% of the total", share.ninety_percent());
    report.check("shim: second process", share.second_process());
    report.note("shim: how much loaded code is missed?", share.loaded_code());
    for method in AllocationMethod::ALL {
        report.check(
            &format!("shim: {}", method.function()),
            share.allocation_method(method),
        );
    }
    Ok(share)
}

fn prepare_frameworks<'a>(
    target: &Target,
    share: &'a Share,
    python: &'a Path,
    deadline: Instant,
) -> Result<Runner<'a>> {
    let dir = target.scratch_dir();
    let without_shim =
        Standalone::create(&dir.join("without-shim"), &target.host, &target.root, None)?;
    let runner = Runner {
        python,
        share,
        without_shim,
        dir: dir.into(),
        deadline,
    };
    runner.write_programs()?;
    Ok(runner)
}

fn check_activity_and_parking(target: &Target, runner: &Runner, report: &mut Report) {
    eprintln!("Checking activity and parking");
    // The self-test has reported it if MPS does not start.
    let server = target
        .has_mps()
        .then(|| MpsServer::start(target, "activity").ok())
        .flatten();
    let under_mps = server.as_ref().map(MpsServer::access);
    let without_mps = &runner.share.access;
    for framework in [frameworks::PYTORCH, frameworks::JAX, frameworks::CUPY] {
        let place = if under_mps.is_some() {
            " under MPS"
        } else {
            ""
        };
        let result = activity_checks::check(
            target,
            runner,
            &framework,
            under_mps.as_ref().unwrap_or(without_mps),
        );
        report.check(&format!("activity: {}{place}", framework.name), result);
    }
    for (access, place) in [
        (Some(without_mps), "without MPS"),
        (under_mps.as_ref(), "under MPS"),
    ] {
        let Some(access) = access else { continue };
        for (has_shim, shim) in [(false, "without"), (true, "with")] {
            let answer = parking_checks::try_parking(target, runner, has_shim, access);
            report.note(&format!("parking: {place}, {shim} the shim?"), answer);
        }
    }
}
