//! The node's files and processes, and Tranche's own pods.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::{Cluster, items, text, wait_eq, wait_for};

pub const LEDGER: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev/ledger";
pub const SIM_ROOT: &str = "/var/lib/tranche-sim";
const SYSTEM: &str = "tranche-system";

impl Cluster {
    /// Where a path of the node is from here.
    pub fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    pub fn names(&self, dir: &str) -> Vec<String> {
        let mut names: Vec<String> = fs::read_dir(self.file(dir))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
            .collect();
        names.sort();
        names
    }

    /// The node's PIDs of the processes whose command line, joined by spaces, passes.
    pub fn pids(&self, wanted: impl Fn(&str) -> bool) -> Vec<u32> {
        let command = |pid: &u32| {
            let words = fs::read(self.file(&format!("/proc/{pid}/cmdline"))).unwrap_or_default();
            String::from_utf8_lossy(&words).replace('\0', " ")
        };
        self.names("/proc")
            .iter()
            .filter_map(|name| name.parse().ok())
            .filter(|pid| wanted(&command(pid)))
            .collect()
    }

    pub fn driver_pids(&self) -> Vec<u32> {
        self.pids(|command| command.starts_with("tranche-driver plugin"))
    }

    /// The control daemons and the servers.
    pub fn mps_pids(&self) -> Vec<u32> {
        self.pids(|command| {
            command.contains("nvidia-cuda-mps-control -f")
                || command.contains("nvidia-cuda-mps-server")
        })
    }

    /// The PIDs are the node's own, so nothing outside the cluster can be hit.
    pub fn signal(&self, signal: &str, pids: &[u32]) {
        self.sh(&format!(
            "kill -{signal} {}",
            pids.iter()
                .map(u32::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        ));
    }

    /// Kills `kubelet`, `containerd`, `apiserver` or `scheduler`, which stays down until
    /// [`Self::start`].
    pub fn stop(&self, component: &str) {
        fs::write(self.dir.join("stopped").join(component), "").unwrap();
        let pid = fs::read_to_string(self.dir.join("pids").join(component))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        self.signal("KILL", &[pid]);
        wait_eq(component, false, || {
            self.file(&format!("/proc/{pid}")).exists()
        });
    }

    pub fn start(&self, component: &str) {
        fs::remove_file(self.dir.join("stopped").join(component)).unwrap();
    }

    /// Kills the driver, and waits until the next one has registered.
    pub fn restart_driver(&self) {
        let old = self.driver_pids();
        self.signal("KILL", &old);
        wait_eq("a new driver", true, || {
            self.driver_pids() != old && self.driver_status()["registered"] == true
        });
    }

    pub fn compute_modes(&self) -> Vec<String> {
        let smi = self.run(&[
            &format!("{SIM_ROOT}/usr/bin/nvidia-smi"),
            "--query-gpu=compute_mode",
            "--format=csv,noheader",
        ]);
        smi.out.lines().map(Into::into).collect()
    }

    /// Whatever claims have left on the node.
    pub fn traces(&self) -> Vec<String> {
        let dirs = [
            "/run/cdi",
            LEDGER,
            "/run/tranche/holders",
            "/run/tranche/mps",
            "/run/tranche/limits",
            "/run/tranche/shim",
            "/run/tranche/timesliced",
        ];
        let files = dirs.iter().flat_map(|dir| {
            self.names(dir)
                .into_iter()
                .map(move |name| format!("{dir}/{name}"))
        });
        let mut traces: Vec<String> = files
            .filter(|path| !path.contains(".damaged-"))
            .chain(
                self.mps_pids()
                    .iter()
                    .map(|pid| format!("MPS process {pid}")),
            )
            .collect();
        let mounts = fs::read_to_string(format!("/proc/{}/mounts", self.init)).unwrap();
        traces.extend(
            mounts
                .lines()
                .filter(|line| line.starts_with("tranche-shm"))
                .map(Into::into),
        );
        if traces.is_empty() {
            traces.extend(
                self.compute_modes()
                    .into_iter()
                    .filter(|mode| mode != "Default"),
            );
        }
        traces
    }

    #[track_caller]
    pub fn wait_clean(&self) {
        wait_eq("what is left on the node", [""; 0], || self.traces());
    }

    /// Tranche's pods of one component, without those that are ending.
    pub fn own_pods(&self, component: &str) -> Vec<Value> {
        let mut pods = self.list(
            "Pod",
            SYSTEM,
            &format!("labelSelector=app.kubernetes.io/component={component}"),
        );
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods
    }

    /// A page of each of a component's pods.
    pub fn scrape(&self, component: &str, path: &str) -> String {
        let page = |pod: &Value| {
            self.request(
                "GET",
                &format!(
                    "/api/v1/namespaces/{SYSTEM}/pods/{}:9420/proxy{path}",
                    text(&pod["metadata"]["name"])
                ),
                &Value::Null,
            )
        };
        self.own_pods(component)
            .iter()
            .filter_map(|pod| page(pod).ok())
            .collect()
    }

    pub fn driver_status(&self) -> Value {
        serde_json::from_str(&self.scrape("driver", "/v1/status")).unwrap_or_default()
    }

    /// The values of the series whose name and labels contain each of `parts`.
    pub fn metric(&self, component: &str, parts: &[&str]) -> Vec<u64> {
        let page = self.scrape(component, "/metrics");
        let series = page
            .lines()
            .filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
        series
            .filter_map(|line| line.rsplit(' ').next()?.parse().ok())
            .collect()
    }

    pub fn scale_controller(&self, replicas: usize) {
        self.patch(
            "Deployment",
            SYSTEM,
            "tranche-controller/scale",
            json!({"spec": {"replicas": replicas}}),
        );
        wait_eq("controller pods", replicas, || {
            self.list(
                "Pod",
                SYSTEM,
                "labelSelector=app.kubernetes.io/component=controller",
            )
            .len()
        });
    }

    /// Until every pod of the chart is current and ready, and a controller leads.
    #[track_caller]
    pub fn wait_settled(&self) {
        wait_for("Tranche to settle", || {
            for object in self
                .list("DaemonSet", SYSTEM, "")
                .into_iter()
                .chain(self.list("Deployment", SYSTEM, ""))
            {
                let status = &object["status"];
                let count = |fields: [&str; 2]| {
                    fields
                        .iter()
                        .find_map(|field| status[field].as_u64())
                        .unwrap_or(0)
                };
                let counts = [
                    ["updatedNumberScheduled", "updatedReplicas"],
                    ["numberReady", "readyReplicas"],
                ]
                .map(count);
                let wanted = object["spec"]["replicas"]
                    .as_u64()
                    .or(status["desiredNumberScheduled"].as_u64())
                    .unwrap_or(0);
                if status["observedGeneration"] != object["metadata"]["generation"]
                    || counts != [wanted; 2]
                {
                    return Err(format!("{}: {status}", object["metadata"]["name"]));
                }
            }
            let pods = self.list(
                "Pod",
                SYSTEM,
                "labelSelector=app.kubernetes.io/name=tranche",
            );
            let unsteady = |pod: &&Value| {
                !pod["metadata"]["deletionTimestamp"].is_null()
                    || items(&pod["status"]["containerStatuses"])
                        .iter()
                        .all(|c| c["ready"] != true)
            };
            pods.iter().find(unsteady).map_or(Ok(()), |pod| {
                Err(format!("{} is starting or ending", pod["metadata"]["name"]))
            })?;
            if self.driver_pids().len() != 1 || self.driver_status()["registered"] != true {
                return Err("no one registered driver".into());
            }
            let leaders = self.metric("controller", &["tranche_controller_leader"]);
            if leaders.is_empty() || leaders.contains(&1) {
                Ok(())
            } else {
                Err("no leader".into())
            }
        });
    }
}
