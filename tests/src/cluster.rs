//! Starts and stops a cluster, and runs commands in it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use nix::sched::{CloneFlags, setns};
use tokio::runtime::Runtime;

use crate::{Ran, built, checkout, tool};

pub struct Cluster {
    pub dir: PathBuf,
    /// The host PID of its first process.
    pub(crate) init: u32,
    /// Its threads are in the cluster's network namespace.
    runtime: Runtime,
    pub client: Client,
    guard: Child,
}

fn script(dir: &Path, program: &str) -> Command {
    let mut command = Command::new(checkout().join("hack").join(program));
    let profile = built().file_name().unwrap().to_owned();
    command
        .current_dir(checkout())
        .env("TRANCHE_CLUSTER_DIR", dir)
        .env("TRANCHE_PREBUILT", "1")
        .env("TRANCHE_PROFILE", profile);
    command
}

impl Cluster {
    /// Takes the options of `hack/cluster up`.
    pub fn up(options: &[&str]) -> Self {
        Self::up_with(options, &[])
    }

    pub fn up_with(options: &[&str], environment: &[(&str, &Path)]) -> Self {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        assert!(tool("kubelet").exists());
        let dir = built().with_file_name("test-clusters").join(format!(
            "{}-{}",
            std::process::id(),
            STARTED.fetch_add(1, Ordering::Relaxed)
        ));
        // However this process ends, its end of the pipe closes, and the cluster goes.
        let mut guard = Command::new("setsid");
        guard
            .args(["sh", "-c", "cat; exec \"$0\" down"])
            .arg(checkout().join("hack/cluster"))
            .env("TRANCHE_CLUSTER_DIR", &dir);
        let guard = guard
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Ran::of(
            script(&dir, "cluster")
                .arg("up")
                .args(options)
                .envs(environment.iter().copied()),
            "",
        )
        .ok();

        let parent = fs::read_to_string(dir.join("pid")).unwrap();
        let init: u32 = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.trim()))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        let network = File::open(format!("/proc/{init}/ns/net")).unwrap();
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder
            .worker_threads(1)
            .enable_all()
            .on_thread_start(move || setns(&network, CloneFlags::CLONE_NEWNET).unwrap())
            .build()
            .unwrap();
        let client = runtime.block_on(async {
            let config = Config::from_custom_kubeconfig(
                Kubeconfig::read_from(dir.join("admin.conf")).unwrap(),
                &KubeConfigOptions::default(),
            )
            .await;
            let mut config = config.unwrap();
            (config.proxy_url, config.default_retry) = (None, false);
            Client::try_from(config).unwrap()
        });
        Self {
            dir,
            init,
            runtime,
            client,
            guard,
        }
    }

    /// Runs it where the cluster's addresses can be reached.
    pub fn inside<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.runtime.block_on(self.runtime.spawn(work)).unwrap()
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(work);
    }

    /// A command on the node, as with `hack/cluster run`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = script(&self.dir, "cluster");
        command.arg("run").args(words);
        command
    }

    pub fn run(&self, words: &[&str]) -> Ran {
        Ran::of(&mut self.command(words), "")
    }

    pub fn sh(&self, line: &str) -> Ran {
        self.run(&["bash", "-ec", line])
    }

    /// As `hack/cluster fault`.
    pub fn inject(&self, fault: &str) {
        Ran::of(
            script(&self.dir, "cluster")
                .arg("fault")
                .args(fault.split(' ')),
            "",
        )
        .ok();
    }

    /// Installs or upgrades the chart with the cluster's own values and these options.
    pub fn helm(&self, options: &[&str]) -> Ran {
        let values = self.dir.join("values.yaml");
        let words = [
            "helm",
            "upgrade",
            "--install",
            "tranche",
            "deploy/helm/tranche",
            "-n",
            "tranche-system",
            "--create-namespace",
            "--reset-values",
            "--history-max=3",
        ];
        self.run(&[&words, &["--values", values.to_str().unwrap()][..], options].concat())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let ours = "kubectl -n tranche-system logs -l app.kubernetes.io/name=tranche --prefix \
                        --tail 25 --max-log-requests 20";
            let dump = self.run(&[
                "bash",
                "-c",
                &format!(
                    "kubectl get pods -A | head -40; kubectl events -A --types Warning | tail \
                     -25; {ours}"
                ),
            ]);
            eprintln!("{}{}", dump.out, dump.err);
        }
        let _ = self.guard.wait();
    }
}
