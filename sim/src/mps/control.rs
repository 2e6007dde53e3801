//! Starts the MPS control daemon: it makes the checks that the real one makes, creates its files
//! and opens its sockets.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{self, ExitCode},
    sync::Arc,
    thread,
};

use nix::unistd::geteuid;
use parking_lot::Mutex;

use super::{
    daemon::{CommandHandlers, Daemon, Options, PID_FILE, SharedDaemon},
    limits::Limits,
    protocol::pipe_directory,
    sockets::{SocketKind, listen},
    v2, v3,
};
use crate::wire::Root;

/// With a longer pipe directory, the real daemon exits without a message.
const MAX_PIPE_DIRECTORY_LENGTH: usize = 87;

/// Runs the daemon until a command ends it. It returns only if the daemon cannot start.
pub fn run(root: Root, options: Options) -> ExitCode {
    let pipe = pipe_directory();
    let fail = |message: &str| {
        eprintln!("{message}");
        ExitCode::FAILURE
    };
    if pipe.as_os_str().len() > MAX_PIPE_DIRECTORY_LENGTH {
        return ExitCode::FAILURE;
    }
    if options.multi_user && !geteuid().is_root() {
        return fail("Only root user may enable -multiuser-server!");
    }
    if fs::create_dir(&pipe).is_ok() {
        let _ = fs::set_permissions(&pipe, fs::Permissions::from_mode(0o777));
    }
    let inaccessible = format!("Cannot access CUDA_MPS_PIPE_DIRECTORY={}", pipe.display());
    let Ok(lock) = File::create(pipe.join("control_lock")) else {
        return fail(&inaccessible);
    };
    if lock.try_lock().is_err() {
        return fail("An instance of this daemon is already running");
    }
    let shared = Arc::new(Mutex::new(Daemon {
        root,
        pipe_directory: pipe.clone(),
        options,
        handlers: CommandHandlers {
            v2: v2::execute,
            v3: v3::execute,
        },
        defaults: Limits::default(),
        server: None,
        server_name: String::new(),
        namespaces: BTreeMap::new(),
    }));
    if start_serving(&shared, &pipe).is_err() {
        return fail(&inaccessible);
    }
    loop {
        thread::park();
    }
}

fn start_serving(shared: &SharedDaemon, pipe: &Path) -> io::Result<()> {
    fs::write(pipe.join(PID_FILE), process::id().to_string())?;
    listen(
        shared,
        &pipe.join("control_privileged"),
        SocketKind::Privileged,
    )?;
    listen(shared, &pipe.join("control"), SocketKind::Unprivileged)
}
