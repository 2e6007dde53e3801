//! The self-test confirms what Tranche relies on, on one GPU and with no cluster. This file lists
//! its checks in the order in which they run.

mod activity_checks;
mod framework_process;
mod frameworks;
mod gpu_checks;
pub mod hardware;
mod isolation_checks;
mod mps_checks;
mod mps_server;
mod parking_checks;
mod report;
mod shim_checks;
mod target;

use anyhow::Result;

pub use self::report::Report;
use self::{mps_server::MpsServer, target::Target};
use crate::{
    config::Config,
    host::{filesystem::Host, mps::Protocol},
};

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
    let mut report = Report::new(target.device.published.simulated);
    check_gpu(&target, &mut report);
    if target.has_mps() {
        let question = "does an idle server keep others out?";
        if options.change_compute_mode {
            report.note(question, mps_checks::idle_server_keeps_others_out(&target));
        } else {
            report.skip(question, "needs --change-compute-mode");
        }
    }
    Ok(report)
}

/// Runs the checks that change no setting of the GPU.
fn check_gpu(target: &Target, report: &mut Report) {
    let device = &target.device;
    let gpu = &device.published;
    let found = format!(
        "{}, {}, driver {}; {}: {}",
        gpu.product_name,
        gpu.capacity.memory,
        gpu.driver_version,
        gpu.sharing.as_str(),
        device.sharing_reason
    );
    report.check("discovery", Ok(found));
    report.check("CUDA", gpu_checks::cuda(target));
    report.check("memory per process", gpu_checks::memory_per_process(target));
    report.note(
        "what is left of a killed parent?",
        gpu_checks::killed_parent(target),
    );
    let cgroup_limits = device
        .no_cgroup_limit
        .as_deref()
        .unwrap_or("NVML has the calls");
    report.note("cgroup memory limits", Ok(cgroup_limits.into()));
    if !target.has_mps() {
        return report.skip("MPS", &device.sharing_reason);
    }
    match MpsServer::start(target, "main") {
        Ok(server) => check_mps(server, report),
        Err(error) => report.check("MPS in use", Err(error)),
    }
    for protocol in [Protocol::V2, Protocol::V3] {
        isolation_checks::check(target, protocol, report);
    }
}

fn check_mps(server: MpsServer, report: &mut Report) {
    report.check("MPS in use", mps_checks::mps_in_use(&server));
    report.check("memory limit", mps_checks::memory_limit(&server));
    report.check("SM cap", mps_checks::sm_cap(&server));
    report.check("unequal tenants", mps_checks::unequal_tenants(&server));
    if server.is_multi_user {
        report.check("second UID", mps_checks::second_uid(&server));
    } else {
        report.skip("second UID", "needs root, and NVIDIA driver 555 or later");
    }
    report.check("terminate_client", mps_checks::terminate_client(&server));
    report.note(
        "does a bad limit entry lift the ceiling?",
        mps_checks::bad_entry_lifts_ceiling(&server),
    );
    report.note(
        "does managed memory count?",
        mps_checks::managed_memory_counts(&server),
    );
    report.note(
        "smallest limit that fits a context",
        mps_checks::smallest_limit(&server),
    );
    report.note(
        "per-server replies",
        mps_checks::per_server_replies(&server),
    );
    report.note(
        "does the daemon drop a second tool?",
        mps_checks::drops_second_tool(&server),
    );
    report.note(
        "does a second daemon hold its own ceiling?",
        mps_checks::second_daemon_enforces(&server),
    );
    report.note(
        "do clients survive the control daemon?",
        mps_checks::clients_survive_the_daemon(server),
    );
}
