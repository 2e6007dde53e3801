//! This module gives one test a cluster and a namespace in it, and empties the namespace afterwards.

use std::{
    ops::Deref,
    sync::atomic::{AtomicU32, Ordering},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Cluster, CommandOutput, LEDGER, Pod,
    api::object_path,
    json::is_terminating,
    manifest,
    own_gpu::OwnGpu,
    own_node::{Node, OwnNode},
    pool::Tests,
    text,
    turn::Turn,
    wait_eq,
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

/// The API server adds a namespace's value of this to the node selector of each pod in it.
const NODE_SELECTOR_ANNOTATION: &str = "scheduler.alpha.kubernetes.io/node-selector";
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

/// A [`Cluster`] with a namespace for one test, until the test drops this.
pub struct TestCluster {
    /// The test's namespace.
    pub ns: String,
    /// Every namespace that the test has created, which includes `ns`.
    namespaces: Mutex<Vec<String>>,
    access: Access,
}

enum Access {
    Alone(Box<Turn>),
    BesideOthers(OwnGpu),
    OnOwnNode(Box<OwnNode>),
}

impl TestCluster {
    /// Returns a cluster with Tranche and these simulated GPUs, such as `t4:2,h100`.
    pub fn new(gpus: &str) -> Self {
        Self::with_values(gpus, json!({}))
    }

    /// Like [`Self::new`], with more chart values. `gpus` may also be a list, as in the chart's
    /// `simulator.pools`.
    pub fn with_values(gpus: impl Into<Value>, values: Value) -> Self {
        Self::with_namespace(Access::Alone(
            Turn::reusing(Tests::One, gpus.into(), values).into(),
        ))
    }

    /// Starts a new cluster with options of `hack/cluster up`. It stops when the test ends, so the
    /// test may leave it in any state.
    pub fn dedicated(options: &[&str]) -> Self {
        Self::with_namespace(Access::Alone(Turn::dedicated(Tests::One, options).into()))
    }

    /// Returns a cluster in which the test has one T4, while other tests run on the node's other
    /// GPUs. The test must disturb nothing outside its namespaces, and must create its pods with
    /// the methods of this type, which keep them on that GPU.
    pub fn beside_others() -> Self {
        Self::with_namespace(Access::BesideOthers(OwnGpu::acquire()))
    }

    /// Returns a cluster in which the test has a real node, [`Cluster::node`], while other tests run
    /// on other nodes. Its pods run only there. It must disturb nothing else, and must not depend on
    /// what the other nodes report.
    pub fn on_own_node(node: Node) -> Self {
        Self::on_own_node_with_values(node, json!({}))
    }

    /// Like [`Self::on_own_node`], with more chart values. Each set of values takes a new cluster,
    /// which pays only if several tests have the same.
    pub fn on_own_node_with_values(node: Node, values: Value) -> Self {
        Self::with_namespace(Access::OnOwnNode(OwnNode::acquire(node, values).into()))
    }

    fn with_namespace(access: Access) -> Self {
        let mut cluster = Self {
            ns: String::new(),
            namespaces: Mutex::default(),
            access,
        };
        cluster.ns = cluster.another_namespace(json!({}));
        cluster
    }

    fn is_reusable(&self) -> bool {
        match &self.access {
            Access::Alone(turn) => turn.is_reusable(),
            Access::BesideOthers(gpu) => gpu.turn.is_reusable(),
            Access::OnOwnNode(node) => node.is_reusable(),
        }
    }

    fn turn_alone(&mut self) -> &mut Turn {
        match &mut self.access {
            Access::Alone(turn) => turn,
            Access::BesideOthers(_) | Access::OnOwnNode(_) => {
                panic!("other tests are using this chart")
            }
        }
    }

    /// Creates one more namespace for this test, and returns its name.
    pub fn another_namespace(&self, labels: Value) -> String {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}", CREATED.fetch_add(1, Ordering::Relaxed));
        self.namespace(&name, labels);
        if let Access::OnOwnNode(_) = self.access {
            let selector = format!("{HOSTNAME_LABEL}={}", self.node);
            let patch = json!({"metadata": {"annotations": {NODE_SELECTOR_ANNOTATION: selector}}});
            self.patch("Namespace", "", &name, patch);
            // The API server reads namespaces from a cache.
            let probe = manifest::pod("probe", manifest::IDLE, json!({}));
            wait_eq("a pod's node", self.node.as_str(), || {
                let admitted = self.dry_run(&name, &probe).unwrap_or_default();
                admitted["spec"]["nodeSelector"][HOSTNAME_LABEL].clone()
            });
        }
        self.namespaces.lock().push(name.clone());
        name
    }

    /// Upgrades the chart to its present values with `changes` on top.
    pub fn reconfigure(&mut self, changes: Value) {
        self.turn_alone().reconfigure(changes);
    }

    /// Makes the next test install the chart anew. A test that runs Helm itself has to call this.
    pub fn forget_values(&mut self) {
        self.turn_alone().forget_values();
    }

    /// Restricts a manifest to the test's own GPU, if other tests have the node's other GPUs.
    pub fn restrict(&self, object: Value) -> Value {
        match &self.access {
            Access::Alone(_) | Access::OnOwnNode(_) => object,
            Access::BesideOthers(own) => own.gpu.restrict(object),
        }
    }

    #[track_caller]
    pub fn create(&self, namespace: &str, object: &Value) -> Value {
        Cluster::create(self, namespace, &self.restrict(object.clone()))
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
        self.empty_namespaces();
        self.wait_clean();
    }

    #[track_caller]
    fn empty_namespaces(&self) {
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
                && pod["spec"]["nodeName"] == self.node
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
        match &self.access {
            Access::Alone(turn) => turn,
            Access::BesideOthers(gpu) => &gpu.turn,
            Access::OnOwnNode(node) => node.cluster(),
        }
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        if self.is_reusable() {
            if let Access::BesideOthers(own) = &self.access {
                for namespace in self.namespaces.lock().iter() {
                    own.gpu
                        .assert_selected_by(&self.list("ResourceClaim", namespace, ""));
                }
            }
            self.empty_namespaces();
        }
    }
}
