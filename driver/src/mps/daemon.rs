//! Starts and stops one MPS control daemon.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs,
    io::{Read, Seek},
    os::unix::{ffi::OsStrExt, fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal, killpg},
    },
    unistd::Pid,
};

use super::{
    control::{Control, Protocol, scratch_file, wait},
    reply::ServerState,
};
use crate::root::{DriverRoot, Host, MPS_CONTROL};

const START_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a server may be missing from the list before it counts as dead.
const APPEAR_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);
/// The spelling of multi-user mode differs between drivers.
pub const MULTI_USER_FLAGS: [&str; 3] = ["-multiuser-server", "-M", "--multiuser-server"];

pub struct Launch<'a> {
    pub host: &'a Host,
    pub root: &'a DriverRoot,
    /// Gets `pipe`, `log` and `lib`.
    pub dir: &'a Path,
    pub uuid: &'a str,
    /// What the daemon and its server see as `/dev/shm`.
    pub shm: Option<&'a Path>,
    /// Passes the daemon's log on to this process's.
    pub verbose: bool,
}

pub struct Daemon {
    child: Child,
    pub control: Control,
}

/// Makes `shm` the command's `/dev/shm`. An MPS server and its clients have to see the same one.
pub(crate) fn give_shm(command: &mut Command, shm: &Path) -> Result<()> {
    let shm = CString::new(shm.as_os_str().as_bytes())?;
    // SAFETY: between fork and exec this makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            // A slave still sees other GPUs' mounts go away, and so does not keep them alive.
            mount(
                None::<&str>,
                c"/",
                None::<&str>,
                MsFlags::MS_REC | MsFlags::MS_SLAVE,
                None::<&str>,
            )?;
            Ok(mount(
                Some(shm.as_c_str()),
                c"/dev/shm",
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )?)
        });
    }
    Ok(())
}

impl Launch<'_> {
    /// A daemon that every UID can use.
    pub fn multi_user(&self, protocol: Protocol) -> Result<Daemon> {
        if protocol == Protocol::V3 {
            return self.start(protocol, &["-p", "3", "-m"]);
        }
        let [first, others @ ..] = MULTI_USER_FLAGS;
        self.start(protocol, &[first]).or_else(|error| {
            others
                .iter()
                .find_map(|flag| self.start(protocol, &[flag]).ok())
                .ok_or(error)
        })
    }

    pub fn start(&self, protocol: Protocol, flags: &[&str]) -> Result<Daemon> {
        let tool = self
            .root
            .mps_control
            .as_ref()
            .with_context(|| format!("{} has no {MPS_CONTROL}", self.root.path.display()))?;
        let control = Control {
            tool: self.host.local(tool),
            pipe: self.dir.join("pipe"),
            protocol,
        };
        // Made here, it is 0755. The daemon would make it 0777, and any tenant could replace its
        // sockets.
        fs::create_dir_all(&control.pipe)
            .and_then(|()| fs::create_dir_all(self.dir.join("log")))?;
        if control.pipe.join("control").exists() && control.ping().is_ok() {
            control
                .quit()
                .context("stopping a daemon that was left behind")?;
        }
        let server_dir = self
            .root
            .mps_server
            .as_deref()
            .and_then(Path::parent)
            .map(|dir| self.host.local(dir));
        let (mut errors, mut command) = (scratch_file()?, control.command());
        command
            .arg("-f")
            .args(flags)
            .process_group(0)
            .stdin(Stdio::null());
        command
            .env("CUDA_VISIBLE_DEVICES", self.uuid)
            .env("CUDA_MPS_LOG_DIRECTORY", self.dir.join("log"));
        command
            .env("PATH", server_dir.unwrap_or_default())
            .env("LD_LIBRARY_PATH", self.link_libraries()?);
        command
            .stdout(if self.verbose {
                Stdio::inherit()
            } else {
                errors.try_clone()?.into()
            })
            .stderr(errors.try_clone()?);
        // SAFETY: between fork and exec this makes only system calls, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                SigSet::empty().thread_set_mask()?;
                let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
                Ok(setrlimit(
                    Resource::RLIMIT_NOFILE,
                    most_files.min(65536),
                    most_files,
                )?)
            });
        }
        if let Some(shm) = self.shm {
            give_shm(&mut command, shm)?;
        }
        let child = command
            .spawn()
            .with_context(|| format!("starting {}", control.tool.display()))?;
        let (mut daemon, started) = (Daemon { child, control }, Instant::now());
        while daemon.control.ping().is_err() {
            if daemon.has_exited() || started.elapsed() > START_TIMEOUT {
                let mut said = String::new();
                let _ = errors
                    .rewind()
                    .and_then(|()| errors.take(300).read_to_string(&mut said));
                bail!(
                    "{MPS_CONTROL} -f {} does not start: {:?}",
                    flags.join(" "),
                    said.trim()
                );
            }
            thread::sleep(POLL);
        }
        Ok(daemon)
    }

    /// The root's own directory cannot go on the library path: its libc may not suit this image's
    /// loader.
    fn link_libraries(&self) -> Result<PathBuf> {
        let dir = self.dir.join("lib");
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir(&dir)?;
        for library in &self.root.libraries {
            library
                .names
                .iter()
                .try_for_each(|name| symlink(self.host.local(&library.path), dir.join(name)))?;
        }
        Ok(dir)
    }
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Does not reap it, so that its process group's ID stays its own until [`Drop`] has used it.
    pub fn has_exited(&mut self) -> bool {
        use nix::sys::wait::{Id, WaitPidFlag as Flag, WaitStatus, waitid};
        let status = waitid(
            Id::Pid(Pid::from_raw(self.pid() as i32)),
            Flag::WEXITED | Flag::WNOHANG | Flag::WNOWAIT,
        );
        status != Ok(WaitStatus::StillAlive)
    }

    /// Started at once, because a client that finds no server runs without limits. Returns its PID.
    pub fn start_server(&self, uuid: &str) -> Result<u32> {
        self.control.start_server(uuid)?;
        let started = Instant::now();
        loop {
            match self.control.server()? {
                Some((pid, ServerState::Active)) => return Ok(pid),
                Some((_, ServerState::Starting)) if started.elapsed() < START_TIMEOUT => {}
                None if started.elapsed() < APPEAR_TIMEOUT => {}
                None => bail!("the MPS server exited at once; another process may hold the GPU"),
                Some((_, state)) => bail!("the MPS server is stuck in {state:?}"),
            }
            thread::sleep(POLL + started.elapsed() / 8);
        }
    }
}

impl Drop for Daemon {
    /// It handles no signal, and a killed one leaves its server running.
    fn drop(&mut self) {
        if !self.has_exited() {
            let _ = self.control.quit();
        }
        let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
        let _ = wait(&mut self.child, APPEAR_TIMEOUT);
    }
}
