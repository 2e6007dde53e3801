//! Helpers for the child processes that the driver starts.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Seek},
    io::{BufRead, BufReader},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::memfd::{MFdFlags, memfd_create},
    unistd::{Gid, Uid, chdir, chroot, setgid, setgroups, setuid},
};

pub const DEV_SHM: &str = "/dev/shm";
/// The user and the group that own nothing.
pub const NOBODY: u32 = 65534;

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

/// Runs the command in a mount namespace of its own, with the first directory of each pair mounted
/// on the second.
pub(crate) fn with_mounts(command: &mut Command, mounts: &[(&Path, &Path)]) -> io::Result<()> {
    const UNUSED: Option<&str> = None;
    let to_c = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let mut pairs = Vec::new();
    for (source, target) in mounts {
        pairs.push((to_c(source)?, to_c(target)?));
    }
    let enter_mount_namespace = move || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        // A slave mount still sees other GPUs' mounts go away, and so does not keep them alive.
        let slave = MsFlags::MS_REC | MsFlags::MS_SLAVE;
        mount(UNUSED, c"/", UNUSED, slave, UNUSED)?;
        for (source, target) in &pairs {
            let (source, target) = (source.as_c_str(), target.as_c_str());
            mount(Some(source), target, UNUSED, MsFlags::MS_BIND, UNUSED)?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(enter_mount_namespace) };
    Ok(())
}

/// `Command::uid` would give up root before [`with_mounts`] has used it. Call this after that.
pub(crate) fn as_nobody(command: &mut Command) {
    let give_up_root = || {
        setgroups(&[])?;
        setgid(Gid::from_raw(NOBODY))?;
        Ok(setuid(Uid::from_raw(NOBODY))?)
    };
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(give_up_root) };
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

/// Starts a process that is talked to in lines. Its answers can then be awaited with a timeout.
pub(crate) fn spawn_with_replies(command: &mut Command) -> io::Result<(Child, Receiver<String>)> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (sender, replies) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(output)
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.send(line))
    });
    Ok((child, replies))
}

/// Ends such a process. The end of its input lets it leave by itself, which is the safe way under MPS.
pub(crate) fn end_by_closing_input(child: &mut Child) {
    const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
    child.stdin = None;
    let has_exited = matches!(wait(child, EXIT_TIMEOUT), Ok(Some(_)));
    if !has_exited && child.kill().is_ok() {
        // A process that hangs in NVIDIA's kernel module may not end even now.
        let _ = wait(child, EXIT_TIMEOUT);
    }
}
