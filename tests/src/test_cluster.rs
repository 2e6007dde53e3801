//! This module gives one test a cluster and a namespace in it. Tests take turns on a few clusters,
//! so a test fails if it leaves anything on the node.

use std::{
    fs,
    ops::Deref,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tranche_api::products;

use crate::{
    Cluster, CommandOutput, LEDGER, Pod,
    api::object_path,
    items,
    json::is_terminating,
    manifest,
    pool::{self, Permit, PooledCluster},
    text, wait_eq, wait_for,
};

/// The kinds that tests create in their namespaces. Owners come before what they own, so that
/// nothing is created again after it has been deleted.
const KINDS: [&str; 12] = [
    "CronJob",
    "Job",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "Pod",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceQuota",
    "LimitRange",
    "PodDisruptionBudget",
];

/// A pod costs a third less with crun. The clusters that one test has to itself use runc.
const SHARED_CLUSTER: [&str; 2] = ["--no-install", "--runtime=crun"];

/// A [`Cluster`] that one test has to itself until it drops this.
pub struct TestCluster {
    /// The test's namespace.
    pub ns: String,
    /// Every namespace that the test has created, which includes `ns`.
    namespaces: Mutex<Vec<String>>,
    /// Whether the next test may use the cluster.
    reusable: bool,
    /// This is `None` only once `drop` has returned the cluster to the pool.
    pooled: Option<PooledCluster>,
    /// Fields are dropped in order, so the next test starts only after the cluster has stopped.
    _permit: Permit,
}

impl TestCluster {
    /// Returns a cluster with Tranche and these simulated GPUs, such as `t4:2,h100`.
    pub fn new(gpus: &str) -> Self {
        Self::with_values(gpus, json!({}))
    }

    /// Like [`Self::new`], with more chart values. `gpus` may also be a list, as in the chart's
    /// `simulator.pools`.
    pub fn with_values(gpus: impl Into<Value>, values: Value) -> Self {
        let values = manifest::with(simulator_values(gpus.into()), values);
        let (permit, idle) = pool::acquire(&values);
        let pooled = idle.unwrap_or_else(|| start(&SHARED_CLUSTER));
        let mut cluster = Self::without_namespace(pooled, permit);
        cluster.reusable = true;
        cluster.install(values);
        cluster.ns = cluster.another_namespace(json!({}));
        cluster
    }

    /// Starts a new cluster with options of `hack/cluster up`. It stops when the test ends, so the
    /// test may leave it in any state.
    pub fn dedicated(options: &[&str]) -> Self {
        let permit = pool::acquire_dedicated();
        let mut cluster = Self::without_namespace(start(options), permit);
        if !options.contains(&"--no-install") {
            cluster.wait_ready();
        }
        cluster.ns = cluster.another_namespace(json!({}));
        cluster
    }

    fn without_namespace(pooled: PooledCluster, permit: Permit) -> Self {
        Self {
            ns: String::new(),
            namespaces: Mutex::default(),
            reusable: false,
            pooled: Some(pooled),
            _permit: permit,
        }
    }

    fn values(&self) -> &Value {
        &self.pooled.as_ref().unwrap().values
    }

    fn set_values(&mut self, values: Value) {
        self.pooled.as_mut().unwrap().values = values;
    }

    /// Creates one more namespace for this test, and returns its name.
    pub fn another_namespace(&self, labels: Value) -> String {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}", CREATED.fetch_add(1, Ordering::Relaxed));
        self.namespace(&name, labels);
        self.namespaces.lock().push(name.clone());
        name
    }

    /// Upgrades the chart to its present values with `changes` on top.
    pub fn reconfigure(&mut self, changes: Value) {
        self.install(manifest::with(self.values().clone(), changes));
    }

    /// Makes the next test install the chart anew. A test that runs Helm itself has to call this.
    pub fn forget_values(&mut self) {
        self.set_values(Value::Null);
    }

    fn install(&mut self, values: Value) {
        if *self.values() != values {
            let file = self.dir.join("test-values.json");
            fs::write(&file, values.to_string()).unwrap();
            // Validation is half of Helm's time, and `hack/cluster up` does it in other tests.
            let no_validation = "--disable-openapi-validation";
            let upgrade = || {
                self.helm(&[no_validation, "--values", file.to_str().unwrap()])
                    .ok();
            };
            let has_test_begun = !self.ns.is_empty();
            if has_test_begun {
                upgrade()
            } else {
                self.without_rolling_update(upgrade)
            }
            self.set_values(values);
        }
        self.wait_ready();
        // The ResourceSlice may still show the GPUs of the test before.
        if let Some(products) = expected_products(self.values()) {
            wait_eq("the published GPUs", products, || self.healthy_products());
        }
        wait_for("the trials", || self.check_trials_are_over());
        self.wait_webhook();
    }

    fn healthy_products(&self) -> Vec<Value> {
        self.devices("node-a")
            .iter()
            .filter(|device| device["taints"].is_null())
            .map(|device| device["attributes"]["productName"]["string"].clone())
            .collect()
    }

    /// Creates an object in the test's namespace.
    #[track_caller]
    pub fn add(&self, object: Value) -> Value {
        self.create(&self.ns, &object)
    }

    #[track_caller]
    pub fn add_pod(&self, pod: Value) -> Pod<'_> {
        let created = self.add(pod);
        self.pod(text(&created["metadata"]["name"]))
    }

    /// Creates a pod that runs `script`, and a claim template of the same name for `request`.
    #[track_caller]
    pub fn launch(&self, name: &str, request: Value, script: &str) -> Pod<'_> {
        self.add(manifest::template(name, manifest::one(request)));
        self.add_pod(manifest::pod_from(name, script, name))
    }

    /// Starts a pod with a share of 3Gi and 25% of the SMs, and waits until it has allocated 1Gi.
    #[track_caller]
    pub fn tenant(&self, name: &str) -> Pod<'_> {
        let pod = self.launch(name, manifest::share("3Gi", 25), manifest::HOLD_1GI);
        pod.loaded().running()
    }

    pub fn pod(&self, name: &str) -> Pod<'_> {
        self.pod_in(&self.ns, name)
    }

    /// Returns the pods of the workload named `app`.
    pub fn pods(&self, app: &str) -> Vec<Pod<'_>> {
        self.pods_in(&self.ns, &format!("labelSelector=app={app}"))
    }

    /// Returns the token of a new ServiceAccount, which is bound to a ClusterRole if one is named.
    pub fn token_with_role(&self, name: &str, role: Option<&str>) -> String {
        self.kubectl(&format!("create serviceaccount {name}"), "")
            .ok();
        if let Some(role) = role {
            let namespace = &self.ns;
            let words = format!(
                "create clusterrolebinding {namespace}-{name} --clusterrole={role} \
                 --serviceaccount={namespace}:{name}"
            );
            self.kubectl(&words, "").ok();
            let question =
                format!("auth can-i get /metrics --as=system:serviceaccount:{namespace}:{name}");
            wait_eq("the binding", Some(0), || self.kubectl(&question, "").code);
        }
        let token = self.kubectl(&format!("create token {name}"), "");
        token.ok().trim().into()
    }

    pub fn pods_in_phase(&self, phase: &str) -> Vec<Pod<'_>> {
        self.pods_in(&self.ns, &format!("fieldSelector=status.phase={phase}"))
    }

    /// Runs kubectl in the test's namespace, with `input` as its standard input.
    pub fn kubectl(&self, words: &str, input: &str) -> CommandOutput {
        let mut kubectl = self.command(&["kubectl"]);
        kubectl.args(words.split(' ')).args(["-n", &self.ns]);
        CommandOutput::of(&mut kubectl, input)
    }

    /// Waits until exactly this many of the test's pods are running and unschedulable.
    #[track_caller]
    pub fn wait_pods(&self, running: usize, unschedulable: usize) {
        self.wait_pods_in(&self.ns, running, unschedulable);
    }

    /// Removes the test's objects, and waits until nothing of them is left on the node.
    #[track_caller]
    pub fn clear(&self) {
        let namespaces = self.namespaces.lock();
        for namespace in namespaces.iter() {
            for kind in KINDS {
                self.delete(
                    kind,
                    namespace,
                    "",
                    json!({"propagationPolicy": "Background"}),
                );
            }
        }
        for namespace in namespaces.iter() {
            self.wait_no_pods(namespace);
            self.force_delete_claims(namespace);
        }
        self.wait_clean();
    }

    #[track_caller]
    fn wait_no_pods(&self, namespace: &str) {
        wait_eq("pods left", 0, || {
            let left = self.list("Pod", namespace, "");
            // A workload's controller may create one more pod before it hears of the deletion.
            for pod in left.iter().filter(|pod| !is_terminating(pod)) {
                self.delete("Pod", namespace, text(&pod["metadata"]["name"]), json!({}));
            }
            self.force_delete_unprepared_pods(namespace, &left);
            left.len()
        });
    }

    /// Once a pod that ran has been unprepared, Tranche has done its part. The kubelet would take
    /// another second to remove it.
    fn force_delete_unprepared_pods(&self, namespace: &str, pods: &[Value]) {
        let was_prepared = |pod: &&Value| {
            is_terminating(pod)
                && pod["status"]["phase"] != "Pending"
                && pod["spec"]["nodeName"] == "node-a"
                && pod["spec"]["resourceClaims"].is_array()
        };
        let ended: Vec<&Value> = pods.iter().filter(was_prepared).collect();
        if ended.is_empty() || !self.list_dir(LEDGER).is_empty() {
            return;
        }
        for pod in ended {
            let at_once = json!({"gracePeriodSeconds": 0});
            self.delete("Pod", namespace, text(&pod["metadata"]["name"]), at_once);
        }
    }

    /// Kubernetes frees only the claims that the scheduler has allocated, and some tests write an
    /// allocation themselves.
    fn force_delete_claims(&self, namespace: &str) {
        let no_finalizers = json!({"metadata": {"finalizers": null}});
        for claim in self.list("ResourceClaim", namespace, "") {
            let path = object_path("ResourceClaim", namespace, text(&claim["metadata"]["name"]));
            // This fails if the claim has gone in the meantime.
            let _ = self.request("PATCH", &path, &no_finalizers);
        }
        self.delete("ResourceClaim", namespace, "", json!({}));
    }
}

impl Deref for TestCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.pooled.as_ref().unwrap().cluster
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        // A test that has failed may have left its cluster in any state, so that cluster stops.
        if self.reusable && !thread::panicking() {
            self.clear();
            self.delete("Event", "default", "", json!({}));
            pool::put_idle(self.pooled.take().unwrap());
        }
    }
}

fn start(options: &[&str]) -> PooledCluster {
    PooledCluster {
        cluster: Cluster::up(options),
        values: Value::Null,
    }
}

/// Returns the chart values that give the node these GPUs.
fn simulator_values(gpus: Value) -> Value {
    let gpus = match gpus {
        Value::String(list) => {
            let cards = products::parse_list(&list).unwrap();
            cards
                .iter()
                .map(|card| json!({"model": card.model}))
                .collect()
        }
        list => list,
    };
    json!({"simulator": {"pools": {"default": {"gpus": gpus}}}})
}

/// Returns the product names that the node will publish with these chart values. It returns `None`
/// if a GPU has settings of its own, and then the test has to wait for what it expects.
fn expected_products(values: &Value) -> Option<Vec<Value>> {
    if !values["driver"]["config"]["gpus"].is_null() {
        return None;
    }
    let product = |gpu: &Value| {
        let has_only_a_model = gpu.as_object()?.len() == 1;
        // A GB10 reports no memory size, so it is published only if the values give it one.
        if !has_only_a_model || gpu["model"] == "gb10" {
            return None;
        }
        let card = products::find(text(&gpu["model"])).unwrap();
        Some(card.product_name.into())
    };
    let gpus = items(&values["simulator"]["pools"]["default"]["gpus"]);
    gpus.iter().map(product).collect()
}
