//! Runs the commands of MPS protocol 3. It follows NVIDIA's documentation, and has not been
//! compared with the real tool.

use std::{fs, path::PathBuf, time::Duration};

use super::{
    daemon::{self, Daemon, SharedDaemon},
    limits::{Limits, parse_memory, parse_percent},
    packets::Socket,
    server::Server,
    sockets::{SocketKind, listen},
};

/// Runs one command for the user `uid`, and returns its output or its error message.
pub fn execute(shared: &SharedDaemon, arguments: &[String], uid: u32) -> Result<String, String> {
    let words: Vec<&str> = arguments
        .iter()
        .map(String::as_str)
        .filter(|word| !word.starts_with("--"))
        .collect();
    let is_allowed = shared.lock().options.v3 && (uid == 0 || words.get(1) == Some(&"list"));
    if is_allowed && let Some(output) = run_command(shared, &words, arguments) {
        return Ok(output);
    }
    let command = words[..words.len().min(2)].join(" ");
    Err(format!("Failed to execute {}", command.to_uppercase()))
}

/// `words` are the arguments that are not options. Returns `None` if the command fails.
fn run_command(shared: &SharedDaemon, words: &[&str], arguments: &[String]) -> Option<String> {
    if words == ["-q"] {
        daemon::quit(shared, Some(Duration::ZERO));
    }
    let mut daemon = shared.lock();
    let names_the_server =
        daemon.server.is_some() && option(arguments, "server") == Some(&daemon.server_name);
    match *words {
        ["server", "list"] => return Some(list_servers(&daemon)),
        ["namespace", "list"] => return Some(list_namespaces(&daemon)),
        ["server", "create", name] if is_valid_name(name) && daemon.server.is_none() => {
            let devices = option(arguments, "allowed-devices");
            daemon.server = Server::start(0, Limits::default(), devices);
            daemon.server_name = name.into();
            daemon.namespaces.clear();
        }
        ["namespace", "create", name] if names_the_server => {
            create_namespace(shared, &mut daemon, name)?
        }
        ["namespace", "set", name] if names_the_server => {
            set_limits(daemon.namespaces.get_mut(name)?, arguments)
        }
        ["namespace", "delete", name] if names_the_server => delete_namespace(&mut daemon, name)?,
        ["client", "terminate", pid] => {
            let server = daemon.server.as_ref()?;
            if server.terminate(&daemon.root, pid.parse().ok()?) != 0 {
                return None;
            }
        }
        _ => return None,
    }
    Some(String::new())
}

/// The value of `--name=value`.
fn option<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    let prefix = format!("--{name}=");
    arguments.iter().find_map(|word| word.strip_prefix(&prefix))
}

fn is_valid_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    (1..=32).contains(&name.len()) && name.bytes().all(is_allowed)
}

fn server_dir(daemon: &Daemon) -> PathBuf {
    daemon.pipe_directory.join(&daemon.server_name)
}

fn list_servers(daemon: &Daemon) -> String {
    let Some(server) = &daemon.server else {
        return String::new();
    };
    let status = if server.view(&daemon.root).faulted {
        "Fault"
    } else {
        "Ready"
    };
    format!(
        "{},0,{},{status},{},{},\n",
        daemon.server_name,
        server.pid(),
        server_dir(daemon).display(),
        server.device
    )
}

fn list_namespaces(daemon: &Daemon) -> String {
    let mut output = String::new();
    for (name, limits) in &daemon.namespaces {
        let memory = match limits.memory {
            Some(memory) => format!("{}M", memory.floor_mib()),
            None => String::new(),
        };
        output += &format!(
            "{name},{},Ready,{memory},{:.2},{},{}\n",
            daemon.server_name,
            limits.thread_percent,
            limits.priority,
            server_dir(daemon).join(name).display()
        );
    }
    output
}

fn create_namespace(shared: &SharedDaemon, daemon: &mut Daemon, name: &str) -> Option<()> {
    if !is_valid_name(name) || daemon.namespaces.contains_key(name) {
        return None;
    }
    let dir = server_dir(daemon).join(name);
    fs::create_dir_all(&dir).ok()?;
    let kind = SocketKind::Namespace(name.into());
    listen(shared, &dir.join("control"), kind).ok()?;
    daemon.namespaces.insert(name.into(), Limits::default());
    Some(())
}

/// An option that is missing or cannot be read leaves its limit as it is.
fn set_limits(limits: &mut Limits, arguments: &[String]) {
    if let Some(memory) = option(arguments, "pinned-memory-limit").and_then(parse_memory) {
        limits.memory = Some(memory);
    }
    if let Some(percent) = option(arguments, "active-thread-percentage").and_then(parse_percent) {
        limits.thread_percent = percent;
    }
    if let Some(priority) = option(arguments, "client-priority") {
        limits.priority = u8::from(priority == "1");
    }
}

fn delete_namespace(daemon: &mut Daemon, name: &str) -> Option<()> {
    daemon.namespaces.remove(name)?;
    let dir = server_dir(daemon).join(name);
    // A connection wakes the listener, which then sees that its namespace has gone.
    let _ = Socket::connect(&dir.join("control"));
    let _ = fs::remove_dir_all(dir);
    Some(())
}
