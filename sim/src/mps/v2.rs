//! The commands of protocol 2. Refusals go to standard output, and the exit status is always 0.

use std::time::Duration;

use tranche_api::units::Bytes;

use super::{
    control::{self, Daemon, Shared},
    parse_memory, parse_percent,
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

/// The reply drops the remainder from 1 GiB on.
fn show_memory(limit: Bytes) -> String {
    match limit.floor_mib() {
        mib @ ..1024 => format!("{mib}M"),
        mib => format!("{}G", mib / 1024),
    }
}

pub fn execute(shared: &Shared, line: &str, uid: u32, privileged: bool) -> String {
    let words: Vec<&str> = line.split_whitespace().collect();
    let word = |at: usize| words.get(at).copied().unwrap_or_default();
    let pid: u32 = word(1).parse().unwrap_or(0);
    let not_found = format!("Server {pid} not found\n");
    let mut guard = shared.lock();
    let Daemon {
        root,
        options,
        defaults,
        server: slot,
        ..
    } = &mut *guard;
    let server = slot.as_ref().filter(|server| server.pid() == pid);
    let foreign = server.is_some_and(|server| uid != 0 && uid != server.uid);
    match word(0) {
        command if command.starts_with("set_default_") && !privileged => refusal(
            uid,
            "Control deamon settings can only be modified by the user started it or by the root \
             user.",
        ),
        "set_default_active_thread_percentage" => {
            defaults.thread_percent = parse_percent(word(1)).unwrap_or(defaults.thread_percent);
            format!("{:.1}\n", defaults.thread_percent)
        }
        "get_default_active_thread_percentage" => format!("{:.1}\n", defaults.thread_percent),
        "set_default_device_pinned_mem_limit" => {
            defaults.memory = parse_memory(word(2)).filter(|_| word(1) == "0");
            String::new()
        }
        "get_default_device_pinned_mem_limit" => {
            lines(defaults.memory.filter(|_| word(1) == "0").map(show_memory))
        }
        "set_default_client_priority" if matches!(word(1), "0" | "1") => {
            defaults.priority = u8::from(word(1) == "1");
            String::new()
        }
        "set_default_client_priority" => "Invalid priority value - must be 0 or 1!\n".into(),
        "get_default_client_priority" => lines([defaults.priority]),
        "get_server_list" => lines(slot.iter().map(Server::pid)),
        "get_server_status" => server.map_or(not_found, |s| {
            lines([if s.view(root).faulted {
                "FAULT"
            } else {
                "ACTIVE"
            }])
        }),
        "get_client_list" => server.map_or(not_found, |server| lines(server.view(root).clients)),
        "start_server" => match (word(1), word(2).parse::<u32>()) {
            ("-uid", Ok(owner)) if uid != 0 && owner != uid => {
                refusal(uid, "Only the root user may start server for another user.")
            }
            ("-uid", Ok(owner)) => {
                if slot.is_none() {
                    *slot =
                        Server::start(if options.multi_user { 0 } else { owner }, *defaults, None);
                }
                String::new()
            }
            _ => "A user id (UID) is required to start a new server\n".into(),
        },
        "terminate_client" if foreign => refusal(
            uid,
            "Only the root user may terminate clients on another user's server.",
        ),
        "terminate_client" => match server {
            Some(server) => lines([server.terminate(root, word(2).parse().unwrap_or(0))]),
            None => format!("{not_found}Server {pid} not found!\n1\n"),
        },
        "shutdown_server" if foreign => refusal(
            uid,
            "Only the root user may shutdown another user's server.",
        ),
        "shutdown_server" if server.is_none() => not_found,
        "shutdown_server" => {
            drop(guard);
            control::stop_server(shared, (word(2) == "-f").then_some(Duration::ZERO));
            String::new()
        }
        "quit" if !privileged => "Not enough privilege to execute quit command\n".into(),
        "quit" => {
            drop(guard);
            control::quit(shared, word(2).parse().ok().map(Duration::from_secs))
        }
        unknown => format!("Unknown command \"{unknown}\"\n"),
    }
}
