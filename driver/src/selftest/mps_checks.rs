//! Checks what Tranche relies on in MPS, and answers questions that NVIDIA's documentation leaves
//! open. Each function returns what it saw, or fails with the reason.

use std::{io::Write, process::Stdio, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tranche_api::units::Bytes;

use super::{
    mps_server::{CEILING, MpsServer},
    target::Target,
};
use crate::host::{child::NOBODY, mps::reply, nvml};

const SMALL: Bytes = Bytes::gib(1);
const LARGE: Bytes = CEILING;
/// This fits in any of the limits, beside a CUDA context.
const BLOCK: Bytes = Bytes::mib(256);
/// An allocation that is meant to pass a limit passes it by this much.
const EXCESS: Bytes = Bytes::mib(128);
/// How long a client gets to notice that its control daemon has gone.
const NOTICE_TIME: Duration = Duration::from_millis(500);

fn yes_or_no(is_yes: bool) -> String {
    if is_yes { "yes" } else { "no" }.into()
}

pub fn mps_in_use(server: &MpsServer) -> Result<String> {
    let tenant = server.start_client(SMALL, 100)?;
    let command = format!("get_client_list {}", server.pid);
    let clients = server.daemon.control.ask(&command, reply::pids)?;
    ensure!(
        clients.contains(&tenant.pid()),
        "the process runs outside MPS"
    );
    ensure!(
        server.target.sample(&tenant)?.mps_client,
        "NVML does not list the process as an MPS client"
    );
    Ok(format!("the process is a client of server {}", server.pid))
}

pub fn memory_limit(server: &MpsServer) -> Result<String> {
    let mut tenant = server.start_client(SMALL, 100)?;
    ensure!(
        tenant.allocates(BLOCK)?,
        "{BLOCK} does not fit a limit of {SMALL}"
    );
    ensure!(
        !tenant.allocates(SMALL)?,
        "{SMALL} more was allocated under a limit of {SMALL}"
    );
    Ok(format!(
        "under {SMALL}, {BLOCK} fits and {SMALL} more does not"
    ))
}

pub fn sm_cap(server: &MpsServer) -> Result<String> {
    let all = server.start_client(SMALL, 100)?.sm_count;
    let quarter = server.start_client(SMALL, 25)?.sm_count;
    let seen = format!("a 25% client sees {quarter} of {all} SMs");
    // MPS hands out SMs in pairs.
    ensure!(quarter <= (all / 4).max(2), seen);
    Ok(seen)
}

pub fn unequal_tenants(server: &MpsServer) -> Result<String> {
    let mut small = server.start_client(SMALL, 25)?;
    let mut large = server.start_client(LARGE, 50)?;
    let size = SMALL + EXCESS;
    ensure!(
        large.allocates(size)?,
        "{size} does not fit the {LARGE} tenant"
    );
    ensure!(!small.allocates(size)?, "{size} fits the {SMALL} tenant");
    ensure!(
        small.sm_count < large.sm_count,
        "both see {} SMs",
        small.sm_count
    );
    Ok(format!(
        "side by side, {size} fits {LARGE} and not {SMALL}; {} and {} SMs",
        large.sm_count, small.sm_count
    ))
}

pub fn second_uid(server: &MpsServer) -> Result<String> {
    let _first = server.start_client(SMALL, 50)?;
    let mut other = server.start_client_with("0=1024M", 50, Some(NOBODY))?;
    let is_held = other.allocates(BLOCK)? && !other.allocates(SMALL)?;
    ensure!(is_held, "UID {NOBODY} is not held to its limit");
    Ok(format!("UID {NOBODY} runs beside root, within its limit"))
}

pub fn terminate_client(server: &MpsServer) -> Result<String> {
    let mut client = server.start_client(SMALL, 50)?;
    let mut neighbour = server.start_client(SMALL, 50)?;
    server
        .daemon
        .control
        .terminate_client(server.pid, client.pid())?;
    let error = client.allocates(Bytes::mib(1)).err();
    let error = error.context("the terminated client still works")?;
    ensure!(
        neighbour.allocates(Bytes::mib(1))?,
        "its neighbour cannot allocate"
    );
    Ok(format!("the neighbour runs on; for the client, {error}"))
}

/// The client's limit also names a device that does not exist.
pub fn bad_entry_lifts_ceiling(server: &MpsServer) -> Result<String> {
    let mut tenant = server.start_client_with("0=1024M,7=1024M", 100, None)?;
    Ok(yes_or_no(tenant.allocates(CEILING + EXCESS)?))
}

pub fn managed_memory_counts(server: &MpsServer) -> Result<String> {
    let mut tenant = server.start_client(SMALL, 100)?;
    Ok(yes_or_no(!tenant.allocates_managed(SMALL + EXCESS)?))
}

pub fn smallest_limit(server: &MpsServer) -> Result<String> {
    let fits_a_context = |limit: &Bytes| {
        let Ok(mut tenant) = server.start_client(*limit, 25) else {
            return false;
        };
        tenant.allocates(Bytes::mib(2)).unwrap_or(false)
    };
    let limits = [128, 256, 512, 1024].map(Bytes::mib);
    let smallest = limits.into_iter().find(fits_a_context);
    Ok(smallest.context("more than 1Gi")?.to_string())
}

pub fn per_server_replies(server: &MpsServer) -> Result<String> {
    let quote = |command: &str| {
        let to_quote = |reply: &str| Some(format!("{command}: {:?}", reply.trim()));
        server.daemon.control.ask(command, to_quote)
    };
    let percentage = quote(&format!("get_active_thread_percentage {}", server.pid))?;
    Ok(format!("{percentage}; {}", quote("ps")?))
}

pub fn drops_second_tool(server: &MpsServer) -> Result<String> {
    const TOOLS: usize = 16;
    let mut tools = Vec::new();
    for _ in 0..TOOLS {
        let mut tool = server.daemon.control.command();
        tool.stdin(Stdio::piped()).stdout(Stdio::piped());
        tools.push(tool.stderr(Stdio::null()).spawn()?);
    }
    for tool in &mut tools {
        let mut input = tool.stdin.take().context("no input")?;
        // A tool that was dropped may have ended already.
        let _ = writeln!(input, "get_server_list");
    }
    let mut dropped = 0;
    for tool in tools {
        dropped += usize::from(tool.wait_with_output()?.stdout.is_empty());
    }
    let answer = yes_or_no(dropped > 0);
    Ok(format!(
        "{answer}; {dropped} of {TOOLS} at once got no reply"
    ))
}

pub fn second_daemon_enforces(server: &MpsServer) -> Result<String> {
    let _first = server.start_client(SMALL, 100)?;
    let second_server = MpsServer::start(server.target, "second")?;
    let mut tenant = second_server.start_client_with("", 100, None)?;
    Ok(yes_or_no(!tenant.allocates(CEILING + EXCESS)?))
}

/// This kills the control daemon, so it comes last.
pub fn clients_survive_the_daemon(server: MpsServer) -> Result<String> {
    let mut tenant = server.start_client(SMALL, 100)?;
    kill(Pid::from_raw(server.daemon.pid() as i32), Signal::SIGKILL)?;
    thread::sleep(NOTICE_TIME);
    Ok(yes_or_no(tenant.allocates(Bytes::mib(1)).unwrap_or(false)))
}

/// This changes the GPU's compute mode, and puts it back.
pub fn idle_server_keeps_others_out(target: &Target) -> Result<String> {
    let uuid = &target.device.published.uuid;
    let former_mode = target.nvml.compute_mode(uuid)?;
    target
        .nvml
        .set_compute_mode(uuid, nvml::EXCLUSIVE_PROCESS)?;
    let is_kept_out =
        MpsServer::start(target, "exclusive").map(|_server| target.start_plain_tenant().is_err());
    target.nvml.set_compute_mode(uuid, former_mode)?;
    Ok(yes_or_no(is_kept_out?))
}
