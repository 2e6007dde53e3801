//! Confirms on one GPU, with no cluster, what Tranche relies on.

mod checks;
pub mod tenant;

use std::{fmt, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tranche_api::device::{Kind, VOLTA};

use self::checks::{Bench, Mps};
use crate::{config::Config, monitor::Monitor, nvml::Library, root::Host};

#[derive(clap::Args)]
pub struct Options {
    /// An index or a UUID. The default is the first GPU
    #[arg(long)]
    gpu: Option<String>,
    /// Also try EXCLUSIVE_PROCESS, and restore the compute mode afterwards
    #[arg(long)]
    change_compute_mode: bool,
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Pass,
    Fail,
    Skip,
    /// The answer to a question that NVIDIA's documentation leaves open. Tranche works either way.
    Note,
}

#[derive(Serialize)]
struct Line {
    check: &'static str,
    outcome: Outcome,
    detail: String,
}

#[derive(Serialize)]
pub struct Report {
    simulated: bool,
    checks: Vec<Line>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|line| line.outcome != Outcome::Fail)
    }

    fn check(&mut self, check: &'static str, result: Result<String>) {
        let (outcome, detail) =
            result.map_or_else(|error| (Outcome::Fail, format!("{error:#}")), |seen| (Outcome::Pass, seen));
        self.checks.push(Line { check, outcome, detail });
    }

    fn note(&mut self, check: &'static str, result: Result<String>) {
        self.checks.push(Line {
            check,
            outcome: Outcome::Note,
            detail: result.unwrap_or_else(|error| format!("{error:#}")),
        });
    }

    fn skip(&mut self, check: &'static str, why: &str) {
        self.checks.push(Line { check, outcome: Outcome::Skip, detail: why.into() });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Line { check, outcome, detail } in &self.checks {
            writeln!(f, "{}  {check:<44}{detail}", format!("{outcome:?}").to_uppercase())?;
        }
        if self.simulated {
            writeln!(f, "\nThis GPU is simulated: the results say nothing about hardware.")?;
        }
        Ok(())
    }
}

pub fn run(host: &Host, config: Config, options: &Options) -> Result<Report> {
    let inventory = Monitor::new("", host.clone(), Arc::new(config), Default::default).discover();
    let why = inventory
        .problems
        .first()
        .map_or("no NVIDIA driver was found; name its root with --driver-root", |problem| &problem.message);
    let mut gpus = inventory.devices.iter().filter(|device| device.offer.kind == Kind::Gpu);
    let device = match &options.gpu {
        Some(id) => gpus
            .find(|d| d.offer.uuid == *id || d.offer.index.to_string() == *id)
            .with_context(|| format!("there is no shareable GPU {id}"))?,
        None => gpus.next().with_context(|| format!("there is no shareable GPU: {why}"))?,
    };
    let (gpu, root) = (&device.offer, inventory.root.as_ref().context("no driver root")?);
    let nvml = Library::open(&host.local(&root.nvml))?;
    let busy = nvml.sample(&gpu.uuid)?.processes.len();
    ensure!(
        busy == 0,
        "GPU {} is busy with {busy} compute process(es), which the test could disturb; stop them, or choose another with --gpu",
        gpu.index
    );

    let dir = tempfile::tempdir()?;
    let bench = Bench { host, root, nvml: &nvml, gpu, dir: dir.path() };
    let mut report = Report { simulated: gpu.simulated, checks: Vec::new() };
    let found = format!(
        "{}, {}, driver {}; {}: {}",
        gpu.product_name,
        gpu.capacity.memory,
        gpu.driver_version,
        gpu.sharing.as_str(),
        device.sharing_reason
    );
    report.check("discovery", Ok(found));
    report.check("CUDA", bench.cuda());
    report.check("memory per process", bench.accounting());
    report.note("cgroup memory limits", Ok(device.no_cgroup_limit.clone().unwrap_or("NVML has the calls".into())));
    if gpu.compute_capability < VOLTA || root.mps_control.is_none() {
        report.skip("MPS", &device.sharing_reason);
        return Ok(report);
    }
    match bench.mps("main") {
        Ok(mps) => with_mps(&bench, mps, &mut report),
        Err(error) => report.check("MPS in use", Err(error)),
    }
    if options.change_compute_mode {
        report.note("does an idle server keep others out?", bench.idle_server_keeps_others_out());
    } else {
        report.skip("does an idle server keep others out?", "needs --change-compute-mode");
    }
    Ok(report)
}

fn with_mps(bench: &Bench, mps: Mps, report: &mut Report) {
    report.check("MPS in use", bench.mps_in_use(&mps));
    report.check("memory limit", bench.memory_limit(&mps));
    report.check("SM cap", bench.sm_cap(&mps));
    report.check("unequal tenants", bench.unequal_tenants(&mps));
    if mps.multi_user {
        report.check("second UID", bench.second_uid(&mps));
    } else {
        report.skip("second UID", "needs root, and NVIDIA driver 555 or later");
    }
    report.check("terminate_client", bench.terminate_client(&mps));
    report.note("does a bad limit entry lift the ceiling?", bench.bad_entry_lifts_ceiling(&mps));
    report.note("does managed memory count?", bench.managed_memory_counts(&mps));
    report.note("smallest limit that fits a context", bench.smallest_limit(&mps));
    report.note("per-server replies", bench.per_server_replies(&mps));
    report.note("does a second daemon hold its own ceiling?", bench.second_daemon_enforces(&mps));
    report.note("do clients survive the control daemon?", bench.clients_survive_the_daemon(mps));
}
