//! These methods watch and disturb Tranche's own pods. A `component` is the value of their label
//! `app.kubernetes.io/component`: `driver`, `controller`, or `mps` for the keeper.

use std::fs;

use serde_json::{Value, json};

use crate::{
    Cluster, SYSTEM_NAMESPACE, gpus::POOL_LABEL, items, json::is_terminating, manifest, text,
    wait_eq, wait_for, wait_text,
};

/// A debug build of the driver fails at the step that a file in here names, and removes the file.
const FAIL_POINTS: &str = "/run/tranche/fail";

impl Cluster {
    /// Returns a component's pods, without those that are terminating.
    pub fn component_pods(&self, component: &str) -> Vec<Value> {
        let mut pods = self.all_component_pods(component);
        pods.retain(|pod| !is_terminating(pod));
        pods
    }

    /// Returns a component's pods, with those that are terminating. Of a component that every node
    /// runs, it leaves out the other nodes' pods.
    pub fn all_component_pods(&self, component: &str) -> Vec<Value> {
        let query = format!("labelSelector=app.kubernetes.io/component={component}");
        let mut pods = self.list("Pod", SYSTEM_NAMESPACE, &query);
        if component != "controller" {
            pods.retain(|pod| !self.is_on_another_node(pod));
        }
        pods
    }

    fn is_on_another_node(&self, pod: &Value) -> bool {
        let node = pod["spec"]["nodeName"].as_str();
        node.is_some_and(|node| node != self.node)
    }

    /// Gets an HTTP path from each of a component's pods, and joins the answers.
    pub fn scrape(&self, component: &str, path: &str) -> String {
        let page = |pod: &Value| self.get_from_pod(pod, path, None).ok();
        let pods = self.component_pods(component);
        pods.iter().filter_map(page).collect()
    }

    /// Gets a path from a pod's HTTPS port. Without a token, the caller is the administrator.
    pub fn get_from_pod(
        &self,
        pod: &Value,
        path: &str,
        token: Option<String>,
    ) -> Result<String, String> {
        let address = pod["status"]["podIP"]
            .as_str()
            .ok_or("the pod has no address")?;
        let client = self.client_for_pod(&format!("https://{address}:9421"), token);
        let request = http::Request::get(path).body(Vec::new()).unwrap();
        self.inside(async move { client.request_text(request).await })
            .map_err(|error| format!("{error:?}"))
    }

    /// Does what a pod's liveness probe does.
    #[track_caller]
    pub fn assert_live(&self, pod: &Value) {
        let client = self.client_for_pod(
            &format!("http://{}:9420", text(&pod["status"]["podIP"])),
            None,
        );
        let request = http::Request::get("/healthz").body(Vec::new()).unwrap();
        self.inside(async move { client.request_text(request).await })
            .unwrap();
    }

    /// Returns the driver's `/v1/status`, or null if it does not answer.
    pub fn driver_status(&self) -> Value {
        serde_json::from_str(&self.scrape("driver", "/v1/status")).unwrap_or_default()
    }

    /// Returns the values of the series whose name and labels contain each of `parts`.
    pub fn metric(&self, component: &str, parts: &[&str]) -> Vec<u64> {
        self.scrape(component, "/metrics")
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter(|line| parts.iter().all(|part| line.contains(part)))
            .filter_map(|line| line.rsplit(' ').next()?.parse().ok())
            .collect()
    }

    /// Returns the certificates that the API server trusts for our webhooks, as PEM in Base64.
    pub fn webhook_ca_bundle(&self) -> String {
        let field = "-o=jsonpath={.webhooks[0].clientConfig.caBundle}";
        let object = "mutatingwebhookconfiguration/tranche";
        self.run(&["kubectl", "get", object, field]).ok()
    }

    /// Kills the driver, and waits until the next one has registered with the kubelet.
    pub fn restart_driver(&self) {
        let old = self.driver_pids();
        self.signal("KILL", &old);
        self.wait_new_driver(&old);
    }

    /// Waits until a driver other than `old` has registered with the kubelet.
    #[track_caller]
    pub fn wait_new_driver(&self, old: &[u32]) {
        wait_eq("a new driver", true, || {
            self.hurry_restart_of_driver();
            self.driver_pids() != old && self.driver_status()["registered"] == true
        });
    }

    /// After a second crash, the kubelet looks at a pod again only in ten seconds, or when it changes.
    fn hurry_restart_of_driver(&self) {
        if self.driver_pids().is_empty() {
            for pod in self.component_pods("driver") {
                self.pod_in(SYSTEM_NAMESPACE, text(&pod["metadata"]["name"]))
                    .nudge();
            }
        }
    }

    /// The kubelet probes a pod that is not ready when it changes, and otherwise only once in a period.
    fn hurry_probe_of_keeper(&self) {
        for pod in self.component_pods("mps") {
            let status = &pod["status"]["containerStatuses"][0];
            if status["started"] == true && status["ready"] == false {
                self.pod_in(SYSTEM_NAMESPACE, text(&pod["metadata"]["name"]))
                    .nudge();
            }
        }
    }

    /// Runs an upgrade of the chart, and replaces the old pods at once. A rolling update waits for each
    /// new pod in turn, which only a test with tenants needs.
    pub(crate) fn without_rolling_update(&self, upgrade: impl FnOnce()) {
        let workload = |kind, name| self.get(kind, SYSTEM_NAMESPACE, name);
        let rolling = workload("Deployment", "tranche-controller")["spec"]["strategy"].clone();
        if rolling.is_null() {
            return upgrade();
        }
        let set_strategy = |strategy| {
            self.patch(
                "Deployment",
                SYSTEM_NAMESPACE,
                "tranche-controller",
                json!({"spec": {"strategy": strategy}}),
            )
        };
        let old_drivers = self.component_pods("driver");
        set_strategy(json!({"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": "100%"}}));
        upgrade();
        wait_eq("the DaemonSet being observed", true, || {
            is_observed(&workload("DaemonSet", "tranche-driver"))
        });
        if self.component_pods("driver").len() > old_drivers.len() {
            for pod in &old_drivers {
                self.delete(
                    "Pod",
                    SYSTEM_NAMESPACE,
                    text(&pod["metadata"]["name"]),
                    json!({}),
                );
            }
        }
        wait_eq("the old controllers ending", true, || {
            let deployment = workload("Deployment", "tranche-controller");
            is_observed(&deployment)
                && deployment["status"]["updatedReplicas"] == deployment["status"]["replicas"]
        });
        set_strategy(rolling);
    }

    pub fn arm_fail_point(&self, name: &str) {
        fs::create_dir_all(self.file(FAIL_POINTS)).unwrap();
        fs::write(self.file(FAIL_POINTS).join(name), "").unwrap();
    }

    #[track_caller]
    pub fn wait_fail_points_reached(&self) {
        wait_eq("fail points", [""; 0], || self.list_dir(FAIL_POINTS));
    }

    /// Runs `work` while the driver's process is stopped.
    pub fn while_driver_is_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        let driver = self.driver_pids();
        self.signal("STOP", &driver);
        let result = work();
        self.signal("CONT", &driver);
        result
    }

    pub fn scale_controller(&self, replicas: usize) {
        let scale = json!({"spec": {"replicas": replicas}});
        self.patch(
            "Deployment",
            SYSTEM_NAMESPACE,
            "tranche-controller/scale",
            scale,
        );
        wait_eq("controller pods", replicas, || {
            self.all_component_pods("controller").len()
        });
    }

    /// Runs `work` while a component's role lacks its rule for `resource`. `verb` is one of that
    /// rule's verbs, and is used to see when the API server has taken up the change.
    pub fn without_access<T>(
        &self,
        component: &str,
        verb: &str,
        resource: &str,
        work: impl FnOnce() -> T,
    ) -> T {
        let role = format!("tranche-{component}");
        let (kind, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let can_i = format!(
            "kubectl auth can-i {verb} {kind} --subresource={subresource} -A --as \
             system:serviceaccount:tranche-system:{role}"
        );
        let set_rules = |rules: &[Value], answer: &str| {
            self.patch("ClusterRole", "", &role, json!({"rules": rules}));
            wait_text(answer, || self.sh(&can_i).out);
        };
        let original = self.get("ClusterRole", "", &role);
        let all_rules = items(&original["rules"]).to_vec();
        let mut other_rules = all_rules.clone();
        other_rules.retain(|rule| rule["resources"] != json!([resource]));

        set_rules(&other_rules, "no");
        let result = work();
        set_rules(&all_rules, "yes");
        // Helm would refuse to change rules that another program has last written.
        let managers =
            json!({"metadata": {"managedFields": original["metadata"]["managedFields"]}});
        self.patch("ClusterRole", "", &role, managers);
        result
    }

    /// The trial of MPS puts processes on an idle GPU, which a test must not take for its own.
    pub fn check_trials_are_over(&self) -> Result<(), String> {
        let status = self.driver_status();
        let is_due = |device: &&Value| {
            text(&device["sharingReason"]).contains("has yet to run")
                && items(&device["claims"]).is_empty()
                && device["offer"]["fault"].is_null()
                && device["offer"]["cordoned"] != true
        };
        match items(&status["devices"]).iter().find(is_due) {
            Some(device) => Err(format!(
                "{}: {}",
                device["offer"]["name"], device["sharingReason"]
            )),
            None => Ok(()),
        }
    }

    /// Waits until the controller's metrics show this many nodes with GPUs.
    #[track_caller]
    pub fn wait_gpu_nodes(&self, count: usize) {
        wait_eq("nodes that the controller knows", count, || {
            self.metric("controller", &["node_memory_free_bytes"]).len()
        });
    }

    /// Waits until the API server calls our webhook, which shows in the refusal of a bad claim.
    #[track_caller]
    pub fn wait_webhook(&self) {
        let invalid = manifest::claim("probe", manifest::one(manifest::share("0", 0)));
        wait_eq("the webhook refusing", true, || {
            self.dry_run("default", &invalid).is_err()
        });
    }

    /// Waits until every pod of the chart is up to date and ready, the driver has registered, and a
    /// controller leads.
    #[track_caller]
    pub fn wait_ready(&self) {
        wait_for("Tranche to be ready", || {
            self.hurry_probe_of_keeper();
            for kind in ["DaemonSet", "Deployment"] {
                let workloads = self.list(kind, SYSTEM_NAMESPACE, "");
                workloads.iter().try_for_each(check_rolled_out)?;
            }
            let query = "labelSelector=app.kubernetes.io/name=tranche";
            let pods = self.list("Pod", SYSTEM_NAMESPACE, query);
            pods.iter().try_for_each(check_pod_ready)?;

            self.check_driver_is_ready()?;
            // There is no series if the controller has been scaled to zero.
            let leaders = self.metric("controller", &["tranche_controller_leader"]);
            if !leaders.is_empty() && !leaders.contains(&1) {
                return Err("no controller leads".into());
            }
            Ok(())
        });
    }

    /// Like [`Self::wait_ready`], but only for the node, which has to have this pool's simulator.
    #[track_caller]
    pub(crate) fn wait_node_ready(&self, pool: &str) {
        wait_for("the node to be ready", || {
            self.hurry_probe_of_keeper();
            for component in ["sim", "mps", "driver"] {
                let [pod] = &self.all_component_pods(component)[..] else {
                    return Err(format!("there is not exactly one pod of {component}"));
                };
                check_pod_ready(pod)?;
                if component == "sim" && pod["metadata"]["labels"][POOL_LABEL] != pool {
                    return Err("the simulator is that of another pool".into());
                }
            }
            self.check_driver_is_ready()
        });
    }

    fn check_driver_is_ready(&self) -> Result<(), String> {
        if self.driver_pids().len() != 1 || self.driver_status()["registered"] != true {
            return Err("there is not exactly one registered driver".into());
        }
        self.check_trials_are_over()
    }

    /// Waits until the node offers these products, and has tried them out.
    #[track_caller]
    pub(crate) fn wait_products(&self, products: Option<Vec<Value>>) {
        // The ResourceSlice may still show the GPUs of the test before.
        if let Some(products) = products {
            wait_eq("the published GPUs", products, || {
                self.devices(&self.node)
                    .iter()
                    .filter(|device| device["taints"].is_null())
                    .map(|device| device["attributes"]["productName"]["string"].clone())
                    .collect::<Vec<_>>()
            });
        }
        wait_for("the trials", || self.check_trials_are_over());
    }
}

fn is_observed(workload: &Value) -> bool {
    workload["status"]["observedGeneration"] == workload["metadata"]["generation"]
}

/// Takes a DaemonSet or a Deployment, which have different names for the same counts.
fn check_rolled_out(workload: &Value) -> Result<(), String> {
    let status = &workload["status"];
    let either = |first: &Value, second: &Value| first.as_u64().or(second.as_u64()).unwrap_or(0);
    let wanted = either(
        &workload["spec"]["replicas"],
        &status["desiredNumberScheduled"],
    );
    let updated = either(
        &status["updatedReplicas"],
        &status["updatedNumberScheduled"],
    );
    let ready = either(&status["readyReplicas"], &status["numberReady"]);
    if is_observed(workload) && updated == wanted && ready == wanted {
        Ok(())
    } else {
        Err(format!("{}: {status}", workload["metadata"]["name"]))
    }
}

fn check_pod_ready(pod: &Value) -> Result<(), String> {
    let containers = items(&pod["status"]["containerStatuses"]);
    let is_ready = containers.iter().any(|status| status["ready"] == true);
    if is_ready && !is_terminating(pod) {
        Ok(())
    } else {
        Err(format!("{} is starting or ending", pod["metadata"]["name"]))
    }
}
