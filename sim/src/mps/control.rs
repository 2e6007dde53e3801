//! The control daemon: its files, its sockets, and how it admits clients.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::{self, ExitCode},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};
use parking_lot::Mutex;

use super::{
    Admission, Limits, Message, pipe_directory,
    server::{Server, shared_file},
    v2, v3,
};
use crate::wire::{Code, Connection, Root, cuda_error};

const LONGEST_PATH: usize = 87;
const PID_FILE: &str = "nvidia-cuda-mps-control.pid";
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub multi_user: bool,
    pub v3: bool,
}

impl Options {
    pub fn parse(mut flags: &[&str], branch: u32) -> Option<Self> {
        let mut options = Self::default();
        while let [flag, rest @ ..] = flags {
            flags = rest;
            match (*flag, rest) {
                ("-multiuser-server", _) if branch >= 555 => options.multi_user = true,
                ("-M", _) if branch >= 570 => options.multi_user = true,
                ("-m", _) if branch >= 615 => options.multi_user = true,
                ("-p", [version @ ("2" | "3"), rest @ ..]) if branch >= 615 => {
                    (options.v3, flags) = (*version == "3", rest)
                }
                _ => return None,
            }
        }
        Some(options)
    }
}

pub struct Daemon {
    pub root: Root,
    pub pipe: PathBuf,
    pub options: Options,
    pub defaults: Limits,
    pub server: Option<Server>,
    pub server_name: String,
    pub namespaces: BTreeMap<String, Limits>,
}

pub type Shared = Arc<Mutex<Daemon>>;

/// Which socket a connection came through.
#[derive(Clone)]
pub enum Door {
    Privileged,
    Common,
    Namespace(String),
}

pub fn run(root: Root, options: Options) -> ExitCode {
    let pipe = pipe_directory();
    let fail = |message: &str| {
        eprintln!("{message}");
        ExitCode::FAILURE
    };
    if pipe.as_os_str().len() > LONGEST_PATH {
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
    let (defaults, server_name, namespaces) = Default::default();
    let daemon = Daemon {
        root,
        pipe: pipe.clone(),
        options,
        defaults,
        server: None,
        server_name,
        namespaces,
    };
    let shared = Arc::new(Mutex::new(daemon));
    let started = fs::write(pipe.join(PID_FILE), process::id().to_string())
        .and_then(|()| listen(&shared, &pipe.join("control_privileged"), Door::Privileged))
        .and_then(|()| listen(&shared, &pipe.join("control"), Door::Common));
    if started.is_err() {
        return fail(&inaccessible);
    }
    loop {
        thread::park();
    }
}

pub fn listen(shared: &Shared, path: &Path, door: Door) -> io::Result<()> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(
        path,
        fs::Permissions::from_mode(if matches!(door, Door::Privileged) {
            0o755
        } else {
            0o666
        }),
    )?;
    let shared = shared.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            if matches!(&door, Door::Namespace(name) if !shared.lock().namespaces.contains_key(name))
            {
                return;
            }
            let (shared, door) = (shared.clone(), door.clone());
            thread::spawn(move || converse(&shared, &door, stream));
        }
    });
    Ok(())
}

fn converse(shared: &Shared, door: &Door, stream: UnixStream) -> io::Result<()> {
    let uid = getsockopt(&stream, PeerCredentials)?.uid();
    let mut connection = Connection::from(stream);
    loop {
        let message = connection.receive()?;
        shared.lock().server.take_if(Server::has_exited);
        let privileged = matches!(door, Door::Privileged);
        match message {
            Message::Client => connection.send(&admit(shared, door, uid))?,
            Message::Line(line) => connection.send(&Ok::<_, Code>((
                v2::execute(shared, &line, uid, privileged),
                0,
            )))?,
            Message::Arguments(arguments) => {
                let result = v3::execute(shared, &arguments, uid);
                connection.send(&Ok::<_, Code>(
                    result.map_or_else(|error| (error + "\n", 1), |output| (output, 0)),
                ))?;
            }
        }
    }
}

fn admit(shared: &Shared, door: &Door, uid: u32) -> Result<Admission, Code> {
    loop {
        let mut daemon = shared.lock();
        let Daemon {
            root,
            options,
            defaults,
            server,
            namespaces,
            ..
        } = &mut *daemon;
        let owner = if options.multi_user { 0 } else { uid };
        if options.v3 && !options.multi_user && uid != geteuid().as_raw() {
            return Err(cuda_error::NOT_PERMITTED);
        }
        server.take_if(|server| server.uid != owner && server.view(root).clients.is_empty());
        if server.is_none() && !options.v3 {
            *server = Server::start(owner, *defaults, None);
        }
        let server = server.as_ref().ok_or(cuda_error::MPS_CONNECTION_FAILED)?;
        if server.uid == owner {
            let limits = match door {
                Door::Namespace(name) => *namespaces
                    .get(name)
                    .ok_or(cuda_error::MPS_CONNECTION_FAILED)?,
                _ => server.limits,
            };
            let shared_file = (!options.v3).then(|| shared_file(server.pid()));
            return Ok(Admission {
                server: server.pid(),
                device: server.device.clone(),
                shared_file,
                limits,
            });
        }
        // Another user's client waits for as long as the present ones stay.
        drop(daemon);
        thread::sleep(POLL);
    }
}

/// Waits for the clients to leave, for `patience` at most, and stops the server.
pub fn stop_server(shared: &Shared, patience: Option<Duration>) {
    let started = Instant::now();
    let busy = |daemon: &Daemon| {
        daemon
            .server
            .as_ref()
            .is_some_and(|server| !server.view(&daemon.root).clients.is_empty())
    };
    while patience.is_none_or(|patience| started.elapsed() < patience) && busy(&shared.lock()) {
        thread::sleep(POLL);
    }
    shared.lock().server = None;
}

pub fn quit(shared: &Shared, patience: Option<Duration>) -> ! {
    stop_server(shared, patience);
    let _ = fs::remove_file(shared.lock().pipe.join(PID_FILE));
    process::exit(0)
}
