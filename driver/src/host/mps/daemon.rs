//! Starts and stops one MPS control daemon.
#![allow(unsafe_code)]

use std::{
    io::{self, BufRead, BufReader, PipeWriter, Read, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use fs_err as fs;
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal, killpg},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::Pid,
};

use super::{
    control::{Control, Protocol},
    reply::ServerState,
};
use crate::host::{
    child,
    filesystem::Host,
    root::{DriverRoot, MPS_CONTROL},
};

const START_TIMEOUT: Duration = Duration::from_secs(25);
/// A new server that is still missing from the daemon's list after this time has died.
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The server keeps several files open for each client.
const OPEN_FILES: u64 = 65536;

/// What is needed to start a control daemon.
pub struct Launch<'a> {
    pub host: &'a Host,
    pub root: &'a DriverRoot,
    /// The daemon's own directory, which gets the subdirectories `pipe`, `log` and `lib`.
    pub dir: &'a Path,
    /// The one GPU that the daemon sees.
    pub uuid: &'a str,
    /// What the daemon and its server see as `/dev/shm`.
    pub shm: Option<&'a Path>,
    /// Whether the daemon's output goes to this process's log.
    pub verbose: bool,
}

/// A running control daemon. Dropping it stops the daemon and its server.
pub struct Daemon {
    child: Child,
    pub control: Control,
}

/// Each line that is written to the pipe becomes a message, so the log keeps its level and format.
fn pipe_to_log(gpu: String) -> io::Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    thread::Builder::new().spawn(move || {
        for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
            tracing::info!(gpu, "MPS says: {}", String::from_utf8_lossy(&line));
        }
    })?;
    Ok(writer)
}

impl Launch<'_> {
    /// Starts a daemon that every UID can use.
    pub fn multi_user(&self, protocol: Protocol) -> Result<Daemon> {
        if protocol == Protocol::V3 {
            return self.start(protocol, &["-p", "3", "-m"]);
        }
        // The spelling of the flag differs between drivers.
        self.start(protocol, &["-multiuser-server"])
            .or_else(|first_error| {
                ["-M", "--multiuser-server"]
                    .iter()
                    .find_map(|flag| self.start(protocol, &[flag]).ok())
                    .ok_or(first_error)
            })
    }

    /// Starts a daemon with these flags, and waits until it answers.
    pub fn start(&self, protocol: Protocol, flags: &[&str]) -> Result<Daemon> {
        let control = self.prepare_directory(protocol)?;
        let mut errors = child::scratch_file()?;
        let mut command = self.command(&control, flags)?;
        command.stderr(errors.try_clone()?);
        if self.verbose {
            command.stdout(pipe_to_log(self.uuid.into())?);
        } else {
            command.stdout(errors.try_clone()?);
        }
        let child = command
            .spawn()
            .with_context(|| format!("starting {}", control.tool.display()))?;

        let mut daemon = Daemon { child, control };
        let started = Instant::now();
        while daemon.control.ping().is_err() {
            if daemon.has_exited() || started.elapsed() > START_TIMEOUT {
                let mut output = Vec::new();
                errors.rewind()?;
                errors.take(300).read_to_end(&mut output)?;
                let output = String::from_utf8_lossy(&output);
                bail!(
                    "{MPS_CONTROL} -f {} does not start: {:?}",
                    flags.join(" "),
                    output.trim()
                );
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(daemon)
    }

    fn prepare_directory(&self, protocol: Protocol) -> Result<Control> {
        let Some(tool) = &self.root.mps_control else {
            bail!("{} has no {MPS_CONTROL}", self.root.path.display());
        };
        let control = Control::new(self.host.local(tool), self.dir, protocol);
        // The daemon would give the pipe directory mode 0777, and any tenant could then replace its
        // sockets. Made here, it has mode 0755.
        fs::create_dir_all(&control.pipe)?;
        fs::create_dir_all(self.dir.join("log"))?;
        if control.pipe.join("control").exists() && control.ping().is_ok() {
            control
                .quit()
                .context("stopping a daemon that was left behind")?;
        }
        Ok(control)
    }

    fn command(&self, control: &Control, flags: &[&str]) -> Result<Command> {
        // The daemon looks for the server on its PATH.
        let server_dir = self.root.mps_server.as_deref().and_then(Path::parent);
        let server_dir = server_dir
            .map(|dir| self.host.local(dir))
            .unwrap_or_default();
        let libraries = self.dir.join("lib");
        self.root.link_libraries(self.host, &libraries)?;
        let mut command = control.command();
        command
            .arg("-f")
            .args(flags)
            .process_group(0)
            .stdin(Stdio::null())
            .env("CUDA_VISIBLE_DEVICES", self.uuid)
            .env("CUDA_MPS_LOG_DIRECTORY", self.dir.join("log"))
            .env("PATH", server_dir)
            .env("LD_LIBRARY_PATH", libraries);
        let reset_process = || {
            // The keeper blocks signals, and a child would inherit that.
            SigSet::empty().thread_set_mask()?;
            let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
            setrlimit(
                Resource::RLIMIT_NOFILE,
                hard_limit.min(OPEN_FILES),
                hard_limit,
            )?;
            Ok(())
        };
        // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(reset_process) };
        if let Some(shm) = self.shm {
            child::with_mounts(&mut command, &[(shm, Path::new(child::DEV_SHM))])?;
        }
        Ok(command)
    }
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// This does not reap the daemon, so no other process can take the ID of its process group
    /// before [`Drop`] has signalled that group.
    pub fn has_exited(&mut self) -> bool {
        let pid = Id::Pid(Pid::from_raw(self.pid() as i32));
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(pid, flags) != Ok(WaitStatus::StillAlive)
    }

    /// Starts the server, waits until it is active, and returns its PID. The server has to be there
    /// first, because a client that finds none runs without limits.
    pub fn start_server(&self, uuid: &str) -> Result<u32> {
        self.control.start_server(uuid)?;
        let started = Instant::now();
        let mut last_listed = started;
        loop {
            match self.control.server_info()? {
                Some(server) => match server.state {
                    ServerState::Active => return Ok(server.pid),
                    ServerState::Starting if started.elapsed() < START_TIMEOUT => {
                        last_listed = Instant::now()
                    }
                    state => bail!("the MPS server is stuck in {state:?}"),
                },
                None if last_listed.elapsed() < LISTING_TIMEOUT => {}
                None => bail!("the MPS server exited at once; another process may hold the GPU"),
            }
            thread::sleep(POLL_INTERVAL + started.elapsed() / 8);
        }
    }
}

impl Drop for Daemon {
    /// The daemon handles no signal, and its server would outlive it. So it is asked to quit, and
    /// then its whole process group is killed.
    fn drop(&mut self) {
        if !self.has_exited() {
            let _ = self.control.quit();
        }
        let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
        let _ = child::wait(&mut self.child, EXIT_TIMEOUT);
    }
}
