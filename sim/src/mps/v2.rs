//! Runs the commands of MPS protocol 2. As in the real tool, a refusal goes to standard output and
//! the exit status is always 0.

use std::time::Duration;

use tranche_api::units::Bytes;

use super::{
    daemon::{self, Daemon, SharedDaemon},
    limits::{Limits, parse_memory, parse_percent},
    server::Server,
};

fn lines(items: impl IntoIterator<Item = impl ToString>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string() + "\n")
        .collect()
}

fn refusal(uid: u32, text: &str) -> String {
    format!("Insufficient privileges for UID {uid}. {text}\n")
}

/// From 1 GiB on, the real tool rounds a limit down to whole GiB.
fn show_memory(limit: Bytes) -> String {
    match limit.floor_mib() {
        mib @ ..1024 => format!("{mib}M"),
        mib => format!("{}G", mib / 1024),
    }
}

/// Runs one command for the user `uid`, and returns its output.
pub fn execute(shared: &SharedDaemon, line: &str, uid: u32, privileged: bool) -> String {
    let mut words = line.split_whitespace();
    let command = words.next().unwrap_or_default();
    let first = words.next().unwrap_or_default();
    let second = words.next().unwrap_or_default();
    match command {
        "quit" if !privileged => "Not enough privilege to execute quit command\n".into(),
        "quit" => daemon::quit(shared, second.parse().ok().map(Duration::from_secs)),
        "shutdown_server" => shut_down_server(shared, parse_pid(first), second == "-f", uid),
        "start_server" => start_server(&mut shared.lock(), first, second, uid),
        "terminate_client" => {
            terminate_client(&shared.lock(), parse_pid(first), parse_pid(second), uid)
        }
        "get_server_list" => lines(shared.lock().server.iter().map(Server::pid)),
        "get_server_status" => server_status(&shared.lock(), parse_pid(first)),
        "get_client_list" => client_list(&shared.lock(), parse_pid(first)),
        _ if command.starts_with("set_default_") && !privileged => refusal(
            uid,
            "Control deamon settings can only be modified by the user started it or by the root \
             user.",
        ),
        _ => get_or_set_default(&mut shared.lock().defaults, command, first, second),
    }
}

fn get_or_set_default(defaults: &mut Limits, command: &str, first: &str, second: &str) -> String {
    // The memory commands take a device first, and a simulated server has only device 0.
    let is_own_device = first == "0";
    match command {
        "set_default_active_thread_percentage" => {
            defaults.thread_percent = parse_percent(first).unwrap_or(defaults.thread_percent);
            format!("{:.1}\n", defaults.thread_percent)
        }
        "get_default_active_thread_percentage" => format!("{:.1}\n", defaults.thread_percent),
        "set_default_device_pinned_mem_limit" => {
            defaults.memory = parse_memory(second).filter(|_| is_own_device);
            String::new()
        }
        "get_default_device_pinned_mem_limit" => {
            lines(defaults.memory.filter(|_| is_own_device).map(show_memory))
        }
        "set_default_client_priority" if matches!(first, "0" | "1") => {
            defaults.priority = u8::from(first == "1");
            String::new()
        }
        "set_default_client_priority" => "Invalid priority value - must be 0 or 1!\n".into(),
        "get_default_client_priority" => lines([defaults.priority]),
        unknown => format!("Unknown command \"{unknown}\"\n"),
    }
}

fn parse_pid(text: &str) -> u32 {
    text.parse().unwrap_or(0)
}

fn find_server(daemon: &Daemon, pid: u32) -> Option<&Server> {
    daemon.server.as_ref().filter(|server| server.pid() == pid)
}

fn not_found(pid: u32) -> String {
    format!("Server {pid} not found\n")
}

/// Root may act for every user, and any other user only for itself.
fn may_act_for(uid: u32, owner: u32) -> bool {
    uid == 0 || uid == owner
}

fn server_status(daemon: &Daemon, pid: u32) -> String {
    match find_server(daemon, pid) {
        Some(server) if server.view(&daemon.root).faulted => "FAULT\n".into(),
        Some(_) => "ACTIVE\n".into(),
        None => not_found(pid),
    }
}

fn client_list(daemon: &Daemon, pid: u32) -> String {
    match find_server(daemon, pid) {
        Some(server) => lines(server.view(&daemon.root).clients),
        None => not_found(pid),
    }
}

fn start_server(daemon: &mut Daemon, flag: &str, owner: &str, uid: u32) -> String {
    let owner = match owner.parse() {
        Ok(owner) if flag == "-uid" => owner,
        _ => return "A user id (UID) is required to start a new server\n".into(),
    };
    if !may_act_for(uid, owner) {
        return refusal(uid, "Only the root user may start server for another user.");
    }
    if daemon.server.is_none() {
        let owner = if daemon.options.multi_user { 0 } else { owner };
        daemon.server = Server::start(owner, daemon.defaults, None);
    }
    String::new()
}

fn terminate_client(daemon: &Daemon, server_pid: u32, client_pid: u32, uid: u32) -> String {
    let Some(server) = find_server(daemon, server_pid) else {
        // The real tool says this twice.
        return format!(
            "{}Server {server_pid} not found!\n1\n",
            not_found(server_pid)
        );
    };
    if !may_act_for(uid, server.uid) {
        return refusal(
            uid,
            "Only the root user may terminate clients on another user's server.",
        );
    }
    lines([server.terminate(&daemon.root, client_pid)])
}

fn shut_down_server(shared: &SharedDaemon, pid: u32, force: bool, uid: u32) -> String {
    let owner = find_server(&shared.lock(), pid).map(|server| server.uid);
    let Some(owner) = owner else {
        return not_found(pid);
    };
    if !may_act_for(uid, owner) {
        return refusal(
            uid,
            "Only the root user may shutdown another user's server.",
        );
    }
    daemon::stop_server(shared, force.then_some(Duration::ZERO));
    String::new()
}
