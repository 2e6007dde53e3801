//! Identifies the node's processes through `/proc`, and kills one without hitting another.
//!
//! A tenant chooses the names of its processes and of its nested cgroups, and they need not be
//! UTF-8. So nothing here depends on a file in `/proc` being valid text.

use std::{fs, io, os::unix::fs::MetadataExt};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

const CONTAINER_ID_LENGTH: usize = 64;
const OPEN_FILES: u64 = 65536;
const USUAL_OPEN_FILES: i32 = 1024;

/// Linux reuses PIDs, but a PID together with its start time names one process for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId {
    pub pid: u32,
    /// In clock ticks since the boot.
    pub start_time: u64,
}

impl ProcessId {
    /// Returns `None` if no process has this PID, or only one that has ended and is not reaped yet.
    pub fn of(pid: u32) -> Option<Self> {
        let process = procfs::process::Process::new(pid.try_into().ok()?).ok()?;
        let stat = process.stat().ok()?;
        // A process whose first thread has ended shows as a zombie too.
        let has_ended = stat.state == 'Z' && stat.num_threads <= 1;
        (!has_ended).then_some(Self {
            pid,
            start_time: stat.starttime,
        })
    }

    pub fn exists(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    /// Sends SIGKILL to this process, and never to one that has taken over its PID.
    pub fn kill(self) -> io::Result<()> {
        let gone = || io::Error::other("the process has gone");
        let pid = Pid::from_raw(self.pid as i32).ok_or_else(gone)?;
        // The handle stays with one process, so the check below still holds for the signal.
        let handle = pidfd_open(pid, PidfdFlags::empty())?;
        if !self.exists() {
            return Err(gone());
        }
        Ok(pidfd_send_signal(handle, Signal::KILL)?)
    }
}

/// The driver and the keeper each keep a file open for every share, and some runtimes allow 1,024.
pub fn raise_open_file_limit() -> io::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(
        Resource::RLIMIT_NOFILE,
        soft.max(hard.min(OPEN_FILES)),
        hard,
    )?;
    // Once there are threads, the kernel pauses for many milliseconds whenever it enlarges the table
    // of descriptors. A high one makes it do that now, and not within a prepare.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), USUAL_OPEN_FILES - 1);
    Ok(())
}

/// How a process in a container knows itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamespacedPid {
    pub pid: u64,
    /// The inode of its PID namespace.
    pub namespace: u64,
}

impl NamespacedPid {
    pub fn of(host_pid: u32) -> Option<Self> {
        let status = read_proc_file(host_pid, "status").ok()?;
        let pids = status
            .lines()
            .find_map(|line| line.strip_prefix("NSpid:"))?;
        let pid = pids.split_whitespace().last()?.parse().ok()?;
        let namespace = fs::metadata(format!("/proc/{host_pid}/ns/pid")).ok()?.ino();
        Some(Self { pid, namespace })
    }
}

/// `procfs` refuses `status` and `cgroup` files that are not UTF-8, so they are read here.
fn read_proc_file(pid: u32, name: &str) -> io::Result<String> {
    let bytes = fs_err::read(format!("/proc/{pid}/{name}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the path of a process's cgroup, or `None` if it is in the root cgroup.
pub fn read_cgroup(pid: u32) -> io::Result<Option<String>> {
    let file = read_proc_file(pid, "cgroup")?;
    Ok(cgroup_path(&file).map(Into::into))
}

/// Lists the processes of a cgroup that have `libcuda` loaded.
pub fn with_cuda_in_cgroup(cgroup: &str) -> io::Result<Vec<ProcessId>> {
    let is_wanted = |process: &ProcessId| {
        read_cgroup(process.pid).is_ok_and(|path| path.as_deref() == Some(cgroup))
            && read_proc_file(process.pid, "maps").is_ok_and(|maps| maps.contains("/libcuda."))
    };
    let names = super::files::names("/proc".as_ref())?;
    let processes = names
        .iter()
        .filter_map(|name| ProcessId::of(name.parse().ok()?));
    Ok(processes.filter(is_wanted).collect())
}

/// Finds the cgroup v2 path in a `/proc/<pid>/cgroup` file, or else the memory controller's path.
pub fn cgroup_path(file: &str) -> Option<&str> {
    let path_for = |controller: &str| {
        file.lines().find_map(|line| {
            let (_hierarchy, rest) = line.split_once(':')?;
            let (controllers, path) = rest.split_once(':')?;
            let has_controller = controllers.split(',').any(|name| name == controller);
            (has_controller && path != "/").then_some(path)
        })
    };
    // The line for cgroup v2 names no controller.
    path_for("").or_else(|| path_for("memory"))
}

/// Lists the container IDs in a cgroup path, outermost first. The first can be trusted, because a
/// tenant can name only the cgroups below its own.
pub fn container_ids(cgroup_path: &str) -> impl Iterator<Item = &str> {
    cgroup_path
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| word.len() == CONTAINER_ID_LENGTH)
        .filter(|word| word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Tells whether a cgroup path lies within a pod's cgroup.
pub fn is_in_pod(cgroup_path: &str, pod_uid: &str) -> bool {
    // The systemd cgroup driver writes the hyphens of a UID as underscores.
    cgroup_path
        .replace('_', "-")
        .contains(&format!("pod{pod_uid}"))
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::Command};

    use super::*;

    #[test]
    fn every_runtimes_layout_gives_the_container_and_the_pod() {
        let id = "ab".repeat(32);
        for file in [
            format!("0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{id}.scope\n"),
            format!("0::/../../kubepods-besteffort-pod1_2.slice/crio-{id}.scope/container\n"),
            format!("5:cpu,cpuacct:/\n4:memory:/kubepods/burstable/pod1-2/{id}\n0::/\n"),
            format!("0::/system.slice/containerd.service/kubepods-pod1_2.slice:cri:{id}\n"),
        ] {
            let path = cgroup_path(&file).unwrap();
            assert_eq!(container_ids(path).collect::<Vec<_>>(), [&id], "{file}");
            assert!(is_in_pod(path, "1-2") && !is_in_pod(path, "3-4"), "{file}");
        }
        assert_eq!(container_ids("/user.slice/session-2.scope").count(), 0);
    }

    #[test]
    fn a_process_is_identified_and_killed_whatever_its_name() {
        let dir = tempfile::tempdir().unwrap();
        // The kernel cuts the first name in the middle of a character, at 15 bytes.
        for name in ["обучениемодели", "a) S 1 2 3"] {
            let program = dir.path().join(name);
            std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
            let mut command = Command::new(program);
            command
                .args(["-c", "read line"])
                .stdin(std::process::Stdio::piped());
            let mut child = command.spawn().unwrap();

            let id = ProcessId::of(child.id()).unwrap();
            assert_eq!(NamespacedPid::of(id.pid).unwrap().pid, u64::from(id.pid));
            let earlier_owner = ProcessId {
                start_time: id.start_time - 1,
                ..id
            };
            assert!(earlier_owner.kill().is_err());
            id.kill().unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(9));
        }
    }
}
