//! These methods look at the real node's files and processes, and stop and start its programs.

use std::{
    env::consts::ARCH,
    fs,
    path::PathBuf,
    process::{Child, Stdio},
};

use crate::{Cluster, wait_eq, wait_for};

/// The directory of the driver's ledger on the node.
pub const LEDGER: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev/ledger";
/// The simulator's driver root on the node.
pub const SIM_ROOT: &str = "/var/lib/tranche-sim";

/// The directories in which the driver and the keeper keep files for prepared claims.
const CLAIM_DIRS: [&str; 8] = [
    "/run/cdi",
    LEDGER,
    "/run/tranche/holders",
    "/run/tranche/mps",
    "/run/tranche/limits",
    "/run/tranche/shim",
    "/run/tranche/shm-errors",
    "/run/tranche/timesliced",
];

impl Cluster {
    /// Returns the path by which the test can open a file of the node.
    pub fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init_pid).into()
    }

    /// Returns the sorted names in a directory of the node. A missing directory counts as empty.
    pub fn list_dir(&self, dir: &str) -> Vec<String> {
        let Ok(entries) = fs::read_dir(self.file(dir)) else {
            return Vec::new();
        };
        let mut names: Vec<String> = entries
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
            .collect();
        names.sort();
        names
    }

    /// Returns the node's PIDs of the processes whose command line is `wanted`.
    pub fn pids(&self, wanted: impl Fn(&str) -> bool) -> Vec<u32> {
        self.list_dir("/proc")
            .iter()
            .filter_map(|name| name.parse().ok())
            .filter(|pid| wanted(&self.command_line(*pid)))
            .collect()
    }

    /// Each word is followed by a space. The line is empty if the process has ended.
    fn command_line(&self, pid: u32) -> String {
        let words = fs::read(self.file(&format!("/proc/{pid}/cmdline"))).unwrap_or_default();
        String::from_utf8_lossy(&words).replace('\0', " ")
    }

    /// Returns the node's PIDs of the processes whose command line starts with `prefix`.
    pub fn pids_of(&self, prefix: &str) -> Vec<u32> {
        self.pids(|command| command.starts_with(prefix))
    }

    pub fn driver_pids(&self) -> Vec<u32> {
        self.pids_of("tranche-driver plugin")
    }

    /// Returns the PIDs of the MPS control daemons and the MPS servers.
    pub fn mps_pids(&self) -> Vec<u32> {
        self.pids(|command| {
            command.contains("nvidia-cuda-mps-control -f")
                || command.contains("nvidia-cuda-mps-server")
        })
    }

    /// Sends a signal in the node's PID namespace, so no process outside the cluster can be hit.
    pub fn signal(&self, signal: &str, pids: &[u32]) {
        let pids: Vec<String> = pids.iter().map(u32::to_string).collect();
        self.sh(&format!("kill -{signal} {}", pids.join(" ")));
    }

    /// Kills `kubelet`, `containerd`, `apiserver` or `scheduler`, which stays down until
    /// [`Self::start`].
    pub fn stop(&self, component: &str) {
        fs::write(self.dir.join("stopped").join(component), "").unwrap();
        let pid = fs::read_to_string(self.dir.join("pids").join(component)).unwrap();
        let pid = pid.trim().parse().unwrap();
        self.signal("KILL", &[pid]);
        let process = self.file(&format!("/proc/{pid}"));
        wait_eq(component, false, || process.exists());
    }

    pub fn start(&self, component: &str) {
        fs::remove_file(self.dir.join("stopped").join(component)).unwrap();
    }

    /// Starts a process on the node, outside any pod, that holds 1001Mi of the first GPU. No pod
    /// uses that size, so it tells this process from all others.
    pub fn spawn_host_gpu_process(&self) -> Child {
        let libraries = format!("LD_LIBRARY_PATH={SIM_ROOT}/usr/lib/{ARCH}-linux-gnu");
        let mut command = self.command(&["env", &libraries, "gpu-load", "--memory", "1001Mi"]);
        command.stdout(Stdio::null()).spawn().unwrap()
    }

    /// Returns the PID of that process, as the node sees it.
    pub fn wait_host_gpu_pid(&self) -> u32 {
        wait_for("the host's GPU process", || {
            let pid = self.pids_of("gpu-load --memory 1001Mi").pop();
            pid.ok_or_else(|| "it has not started".into())
        })
    }

    pub fn stop_host_gpu_process(&self, mut process: Child) {
        self.signal("TERM", &self.pids_of("gpu-load --memory 1001Mi"));
        process.wait().unwrap();
    }

    /// Returns each GPU's compute mode, as `nvidia-smi` names it.
    pub fn compute_modes(&self) -> Vec<String> {
        let output = self.run(&["tranche-sim", "compute-modes"]);
        output.out.lines().map(Into::into).collect()
    }

    /// Lists the files, MPS processes and mounts that are on the node because of claims. If there
    /// are none, it lists the compute modes that have not been put back to the default.
    pub fn claim_artifacts(&self) -> Vec<String> {
        let mut artifacts = Vec::new();
        for dir in CLAIM_DIRS {
            let names = self.list_dir(dir).into_iter();
            // The driver keeps damaged ledger files on purpose, for an administrator to look at.
            let names = names.filter(|name| !name.contains(".damaged-"));
            artifacts.extend(names.map(|name| format!("{dir}/{name}")));
        }
        for pid in self.mps_pids() {
            artifacts.push(format!("MPS process {pid}"));
        }
        let mounts = fs::read_to_string(format!("/proc/{}/mounts", self.init_pid)).unwrap();
        let ours = mounts
            .lines()
            .filter(|line| line.starts_with("tranche-shm"));
        artifacts.extend(ours.map(String::from));

        if artifacts.is_empty() {
            artifacts = self.compute_modes();
            artifacts.retain(|mode| mode != "Default");
        }
        artifacts
    }

    /// Waits until nothing of any claim is left on the node.
    #[track_caller]
    pub fn wait_clean(&self) {
        wait_eq("what is left on the node", [""; 0], || {
            self.claim_artifacts()
        });
    }
}
