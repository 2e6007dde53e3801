//! The commands of protocol 3, as NVIDIA documents them. No real binary was at hand to compare
//! with.

use std::{fs, time::Duration};

use super::{
    Limits,
    control::{self, Door, Shared},
    parse_memory, parse_percent,
    server::Server,
};

fn is_name(name: &str) -> bool {
    (1..=32).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

pub fn execute(shared: &Shared, arguments: &[String], uid: u32) -> Result<String, String> {
    let words: Vec<&str> = arguments
        .iter()
        .map(String::as_str)
        .filter(|word| !word.starts_with("--"))
        .collect();
    let option = |name: &str| {
        arguments.iter().find_map(|word| {
            word.strip_prefix("--")?
                .strip_prefix(name)?
                .strip_prefix('=')
        })
    };
    let failed = || {
        format!(
            "Failed to execute {}",
            words
                .iter()
                .take(2)
                .copied()
                .collect::<Vec<_>>()
                .join(" ")
                .to_uppercase()
        )
    };
    let mut daemon = shared.lock();
    if !daemon.options.v3 || (uid != 0 && words.get(1) != Some(&"list")) {
        return Err(failed());
    }
    let server_dir = daemon.pipe.join(&daemon.server_name);
    let known_server = daemon.server.is_some() && option("server") == Some(&daemon.server_name);
    match words[..] {
        ["-q"] => {
            drop(daemon);
            control::quit(shared, Some(Duration::ZERO))
        }
        ["server", "create", name] if is_name(name) && daemon.server.is_none() => {
            daemon.server = Server::start(0, Limits::default(), option("allowed-devices"));
            daemon.server_name = name.into();
            daemon.namespaces.clear();
        }
        ["server", "list"] => {
            let row = |server: &Server| {
                let status = if server.view(&daemon.root).faulted {
                    "Fault"
                } else {
                    "Ready"
                };
                format!(
                    "{},0,{},{status},{},{},\n",
                    daemon.server_name,
                    server.pid(),
                    server_dir.display(),
                    server.device
                )
            };
            return Ok(daemon.server.iter().map(row).collect());
        }
        ["namespace", "create", name]
            if known_server && is_name(name) && !daemon.namespaces.contains_key(name) =>
        {
            let dir = server_dir.join(name);
            let listen =
                |()| control::listen(shared, &dir.join("control"), Door::Namespace(name.into()));
            fs::create_dir_all(&dir)
                .and_then(listen)
                .map_err(|_| failed())?;
            daemon.namespaces.insert(name.into(), Limits::default());
        }
        ["namespace", "set", name] if known_server => {
            let limits = daemon.namespaces.get_mut(name).ok_or_else(failed)?;
            limits.memory = option("pinned-memory-limit")
                .and_then(parse_memory)
                .or(limits.memory);
            limits.thread_percent = option("active-thread-percentage")
                .and_then(parse_percent)
                .unwrap_or(limits.thread_percent);
            limits.priority = option("client-priority")
                .map_or(limits.priority, |priority| u8::from(priority == "1"));
        }
        ["namespace", "delete", name] if known_server => {
            daemon.namespaces.remove(name).ok_or_else(failed)?;
            let socket = server_dir.join(name).join("control");
            // Wakes the listener, which then ends.
            let _ = std::os::unix::net::UnixStream::connect(socket);
            let _ = fs::remove_dir_all(server_dir.join(name));
        }
        ["namespace", "list"] => {
            let row = |(name, limits): (&String, &Limits)| {
                let memory = limits
                    .memory
                    .map_or(String::new(), |memory| format!("{}M", memory.floor_mib()));
                let (server, dir) = (&daemon.server_name, server_dir.join(name));
                format!(
                    "{name},{server},Ready,{memory},{:.2},{},{}\n",
                    limits.thread_percent,
                    limits.priority,
                    dir.display()
                )
            };
            return Ok(daemon.namespaces.iter().map(row).collect());
        }
        ["client", "terminate", pid] => {
            let (server, pid) = daemon
                .server
                .as_ref()
                .zip(pid.parse().ok())
                .ok_or_else(failed)?;
            if server.terminate(&daemon.root, pid) != 0 {
                return Err(failed());
            }
        }
        _ => return Err(failed()),
    }
    Ok(String::new())
}
