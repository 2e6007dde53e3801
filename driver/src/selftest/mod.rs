//! Confirms on one GPU, with no cluster, what Tranche relies on.

mod checks;
mod frameworks;
#[doc(hidden)]
pub mod hardware;
mod report;
mod shim_checks;
mod target;

use anyhow::Result;

pub use self::report::Report;
use self::{
    checks::{Bench, Mps},
    target::Target,
};
pub use crate::host::tenant;
use crate::{config::Config, root::Host};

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

pub fn run(host: &Host, config: Config, options: &Options) -> Result<Report> {
    let target = Target::find(host, config, options.gpu.as_deref())?;
    target.ensure_idle()?;
    let dir = tempfile::tempdir()?;
    let bench = Bench::new(&target, dir.path());
    let mut report = Report::new(target.device.offer.simulated);
    check_gpu(&target, &bench, &mut report);
    if target.has_mps() {
        let question = "does an idle server keep others out?";
        if options.change_compute_mode {
            report.note(question, bench.idle_server_keeps_others_out());
        } else {
            report.skip(question, "needs --change-compute-mode");
        }
    }
    Ok(report)
}

/// The checks that change no setting of the GPU.
fn check_gpu(target: &Target, bench: &Bench, report: &mut Report) {
    let (device, gpu) = (&target.device, &target.device.offer);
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
    report.note(
        "cgroup memory limits",
        Ok(device
            .no_cgroup_limit
            .clone()
            .unwrap_or("NVML has the calls".into())),
    );
    if !target.has_mps() {
        return report.skip("MPS", &device.sharing_reason);
    }
    match bench.mps("main") {
        Ok(mps) => with_mps(bench, mps, report),
        Err(error) => report.check("MPS in use", Err(error)),
    }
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
    report.note(
        "does a bad limit entry lift the ceiling?",
        bench.bad_entry_lifts_ceiling(&mps),
    );
    report.note(
        "does managed memory count?",
        bench.managed_memory_counts(&mps),
    );
    report.note(
        "smallest limit that fits a context",
        bench.smallest_limit(&mps),
    );
    report.note("per-server replies", bench.per_server_replies(&mps));
    report.note(
        "does a second daemon hold its own ceiling?",
        bench.second_daemon_enforces(&mps),
    );
    report.note(
        "do clients survive the control daemon?",
        bench.clients_survive_the_daemon(mps),
    );
}
