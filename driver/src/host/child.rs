//! Helpers for the child processes that the driver starts.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Seek},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::memfd::{MFdFlags, memfd_create},
    unistd::{chdir, chroot},
};

/// This is shorter than the time after which the NVML thread counts as hanging.
const RUN_TIMEOUT: Duration = Duration::from_secs(6);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Returns the child's exit status, or `None` if it still runs after `timeout`.
pub fn wait(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    loop {
        let status = child.try_wait()?;
        if status.is_some() || started.elapsed() >= timeout {
            return Ok(status);
        }
        // Most children end within milliseconds, so the first pauses are short.
        thread::sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// Makes a file in memory for a child's input or output. Unlike a pipe it never blocks, and unlike
/// a temporary file it needs no writable directory.
pub fn scratch_file() -> io::Result<File> {
    Ok(memfd_create("mps", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Makes `dir` the command's `/dev/shm`. An MPS server and its clients have to see the same one.
pub(crate) fn set_dev_shm(command: &mut Command, dir: &Path) -> io::Result<()> {
    const UNUSED: Option<&str> = None;
    let dir = CString::new(dir.as_os_str().as_bytes())?;
    let enter_mount_namespace = move || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        // A slave mount still sees other GPUs' mounts go away, and so does not keep them alive.
        let slave = MsFlags::MS_REC | MsFlags::MS_SLAVE;
        mount(UNUSED, c"/", UNUSED, slave, UNUSED)?;
        mount(
            Some(dir.as_c_str()),
            c"/dev/shm",
            UNUSED,
            MsFlags::MS_BIND,
            UNUSED,
        )?;
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(enter_mount_namespace) };
    Ok(())
}

/// Runs a program with `root` as its `/`, so that it finds its own libraries and helpers. Returns
/// all that it has printed.
pub(crate) fn run_in_root(root: &Path, program: &Path, argument: &str) -> Result<String> {
    let mut output = scratch_file()?;
    let mut command = Command::new(program);
    command
        .arg(argument)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    let root = CString::new(root.as_os_str().as_bytes())?;
    let enter_root = move || Ok(chroot(root.as_c_str()).and_then(|()| chdir(c"/"))?);
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(enter_root) };

    let line = format!("{} {argument}", program.display());
    let mut child = command
        .spawn()
        .with_context(|| format!("starting {line}"))?;
    let Some(status) = wait(&mut child, RUN_TIMEOUT)? else {
        child.kill()?;
        // A process that hangs in the kernel may take long to end.
        thread::spawn(move || child.wait());
        bail!("{line} did not end within {RUN_TIMEOUT:?}");
    };
    let mut printed = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed);
    ensure!(
        status.success(),
        "{line} failed with {status}: {:?}",
        printed.trim()
    );
    Ok(printed.into())
}
