//! This module starts and stops a cluster with `hack/cluster`, and runs commands on its node.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use nix::sched::{CloneFlags, setns};
use tokio::runtime::Runtime;

use crate::{CommandOutput, built, checkout, tool};

/// The namespace that the chart is installed in.
pub const SYSTEM_NAMESPACE: &str = "tranche-system";
const POD_TIMEOUT: Duration = Duration::from_secs(10);

/// A Kubernetes cluster, as seen from one real node, which runs in Linux namespaces of its own.
/// Dropping it stops that node. Dropping the first, `node-a`, stops the cluster.
pub struct Cluster {
    /// The name of the node that the methods mean by "the node".
    pub node: String,
    /// The directory with the node's kubeconfig, logs and other state.
    pub dir: PathBuf,
    /// The PID that the node's first process has on the host.
    pub(crate) init_pid: u32,
    /// The runtime's threads are in the node's network namespace.
    runtime: Runtime,
    pub client: Client,
    /// A node that has joined has none, because the first node's stops all of them.
    cleanup: Option<Child>,
}

impl Cluster {
    /// Starts a cluster with the given options of `hack/cluster up`.
    pub fn up(options: &[&str]) -> Self {
        Self::up_with(options, &[])
    }

    /// Starts a cluster, and passes more environment variables to `hack/cluster up`.
    pub fn up_with(options: &[&str], environment: &[(&str, &Path)]) -> Self {
        assert!(tool("kubelet").exists());
        let dir = new_state_dir();
        let cleanup = spawn_cleanup(&dir);
        let mut up = hack_cluster(&dir, "up");
        up.args(options).envs(environment.iter().copied());
        CommandOutput::of(&mut up, "").ok();
        Self::connect("node-a", dir, Some(cleanup))
    }

    /// Adds a real node, with the given options of `hack/cluster join`.
    pub(crate) fn join(&self, node: &str, options: &[&str]) -> Self {
        let dir = self.dir.join("nodes").join(node);
        let mut join = hack_cluster(&self.dir, "join");
        CommandOutput::of(join.arg(node).args(options), "").ok();
        Self::connect(node, dir, None)
    }

    fn connect(node: &str, dir: PathBuf, cleanup: Option<Child>) -> Self {
        let init_pid = read_init_pid(&dir);
        let runtime = runtime_in_network_of(init_pid);
        let client =
            runtime.block_on(async { Client::try_from(config(&dir, None).await).unwrap() });
        Self {
            node: node.into(),
            dir,
            init_pid,
            runtime,
            client,
            cleanup,
        }
    }

    /// Runs a future to its end, on a thread that can reach the cluster's addresses.
    pub fn inside<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.runtime.block_on(self.runtime.spawn(work)).unwrap()
    }

    /// Like [`Self::inside`], but leaves the future running in the background.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(work);
    }

    pub fn client_with_token(&self, token: String) -> Client {
        let make = async { Client::try_from(config(&self.dir, Some(token)).await) };
        self.runtime.block_on(make).unwrap()
    }

    /// A client for another server than Kubernetes, whose certificate it does not check.
    pub(crate) fn client_for_pod(&self, url: &str, token: Option<String>) -> Client {
        self.runtime.block_on(async {
            let mut config = config(&self.dir, token).await;
            config.cluster_url = url.parse().unwrap();
            config.accept_invalid_certs = true;
            config.connect_timeout = Some(POD_TIMEOUT);
            config.read_timeout = Some(POD_TIMEOUT);
            Client::try_from(config).unwrap()
        })
    }

    /// Returns a command that runs on the node, as with `hack/cluster run`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = hack_cluster(&self.dir, "run");
        command.args(words);
        command
    }

    /// Runs a program on the node.
    pub fn run(&self, words: &[&str]) -> CommandOutput {
        CommandOutput::of(&mut self.command(words), "")
    }

    /// Runs a line of Bash on the node.
    pub fn sh(&self, line: &str) -> CommandOutput {
        self.run(&["bash", "-ec", line])
    }

    /// Injects a fault into the simulated GPUs. `hack/cluster fault help` lists the faults.
    pub fn inject(&self, fault: &str) {
        self.try_inject(fault).ok();
    }

    /// Some faults are refused while a process has NVML or a GPU open.
    pub fn try_inject(&self, fault: &str) -> CommandOutput {
        let mut command = hack_cluster(&self.dir, "fault");
        CommandOutput::of(command.args(fault.split(' ')), "")
    }

    /// Installs or upgrades the chart, with the cluster's own values and these options of Helm.
    pub fn helm(&self, options: &[&str]) -> CommandOutput {
        self.helm_with_chart(Path::new("deploy/helm/tranche"), options)
    }

    /// Like [`Self::helm`], with the chart in another directory.
    pub fn helm_with_chart(&self, chart: &Path, options: &[&str]) -> CommandOutput {
        let mut helm = self.command(&["helm", "upgrade", "--install", "tranche"]);
        helm.arg(chart)
            .args(["-n", SYSTEM_NAMESPACE, "--create-namespace"])
            .args(["--reset-values", "--history-max=3"])
            .arg("--values")
            .arg(self.dir.join("values.yaml"))
            .args(options);
        CommandOutput::of(&mut helm, "")
    }

    pub(crate) fn print_diagnostics(&self) {
        let script = "kubectl get pods -A | head -40; kubectl events -A --types Warning | tail \
                      -25; kubectl -n tranche-system logs -l app.kubernetes.io/name=tranche \
                      --prefix --tail 25 --max-log-requests 20";
        let output = self.run(&["bash", "-c", script]);
        eprintln!("{}{}", output.out, output.err);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_diagnostics();
        }
        let _ = match &mut self.cleanup {
            // Waiting closes the process's standard input, which makes it stop the cluster.
            Some(cleanup) => cleanup.wait(),
            None => hack_cluster(&self.dir, "down").status(),
        };
    }
}

fn hack_cluster(dir: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(checkout().join("hack/cluster"));
    command
        .arg(subcommand)
        .current_dir(checkout())
        .env("TRANCHE_CLUSTER_DIR", dir)
        .env("TRANCHE_PREBUILT", "1")
        .env("TRANCHE_PROFILE", built().file_name().unwrap());
    command
}

fn new_state_dir() -> PathBuf {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let number = STARTED.fetch_add(1, Ordering::Relaxed);
    let name = format!("{}-{number}", process::id());
    built().with_file_name("test-clusters").join(name)
}

/// Starts a process that stops the cluster once its standard input closes. The pipe closes however
/// our own process ends, so even a test that is killed leaves no cluster behind.
fn spawn_cleanup(dir: &Path) -> Child {
    Command::new("setsid")
        .args(["sh", "-c", "cat; exec \"$0\" down"])
        .arg(checkout().join("hack/cluster"))
        .env("TRANCHE_CLUSTER_DIR", dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

/// The file `pid` names `unshare`, whose only child is the cluster's first process.
fn read_init_pid(dir: &Path) -> u32 {
    let parent = fs::read_to_string(dir.join("pid")).unwrap();
    let parent = parent.trim();
    let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).unwrap();
    children.trim().parse().unwrap()
}

fn runtime_in_network_of(pid: u32) -> Runtime {
    let network = File::open(format!("/proc/{pid}/ns/net")).unwrap();
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .on_thread_start(move || setns(&network, CloneFlags::CLONE_NEWNET).unwrap())
        .build()
        .unwrap()
}

/// Without a token, the client is the administrator.
async fn config(dir: &Path, token: Option<String>) -> Config {
    let kubeconfig = Kubeconfig::read_from(dir.join("admin.conf")).unwrap();
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .unwrap();
    config.auth_info.token = token.map(Into::into).or(config.auth_info.token);
    config.proxy_url = None;
    config.default_retry = false;
    config
}
