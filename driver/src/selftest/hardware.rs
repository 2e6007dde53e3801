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
    check_gpu,
    frameworks::{self, Runner},
    mps_server::MpsServer,
    report::Report,
    shim_checks::Share,
    target::Target,
};
use crate::{
    config::Config,
    enforce::shim::{
        self, Libraries, Standalone,
        trial::{self, GpuAccess},
    },
    host::filesystem::Host,
};

/// The frameworks get what is left of this, so that the whole check ends within five minutes.
const TIME_LIMIT: Duration = Duration::from_secs(285);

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
        check_frameworks(&target, &share, &options.python, deadline, &mut report)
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

fn describe_trial(context: Option<Bytes>, sm_count: u32) -> String {
    let estimate = shim::estimated_context(sm_count);
    match context {
        Some(context) => format!("a context takes {context}; the estimate is {estimate}"),
        None => format!("NVML gives no figure for a context; the estimate is {estimate}"),
    }
}

fn check_shim<'a>(target: &'a Target, is_idle: bool, report: &mut Report) -> Result<Share<'a>> {
    let gpu = &target.device.published;
    let dir = target.scratch_dir();
    let libraries = Libraries::install(&dir.join("shim"), &target.host, &target.root)?;
    let trial =
        |access: &GpuAccess| trial::run(dir, &target.host, &target.root, &libraries, access);
    let describe = |context| describe_trial(context, gpu.sm_count);

    let without_mps = trial(&GpuAccess::without_mps(&gpu.uuid));
    let context = without_mps.as_ref().ok().copied().flatten();
    report.check("shim: trial", without_mps.map(describe));
    if is_idle && target.has_mps() {
        let server = MpsServer::start(target, "trial");
        let with_mps = server.and_then(|server| trial(&server.access()));
        report.check("shim: trial under MPS", with_mps.map(describe));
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

fn check_frameworks(
    target: &Target,
    share: &Share,
    python: &Path,
    deadline: Instant,
    report: &mut Report,
) -> Result<()> {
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
    for framework in &frameworks::ALL {
        eprintln!("Trying {}", framework.name);
        report.check(framework.name, runner.check(framework));
    }
    Ok(())
}
