//! Tests take turns on a few clusters. Each gets a namespace, and has to leave the node clean.

use std::{
    ops::Deref,
    sync::atomic::{AtomicU32, Ordering},
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use tranche_api::cards;

use crate::{Cluster, Pod, Ran, manifest, text, wait_eq};

const MOST_CLUSTERS: usize = 3;
const KINDS: [&str; 10] = [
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
];

/// The options of `hack/cluster up`, and the chart's values as JSON.
struct Shape {
    options: Vec<String>,
    values: Value,
}

struct Pool {
    idle: Vec<(Cluster, Shape)>,
    leased: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    leased: 0,
});
static RETURNED: Condvar = Condvar::new();

pub struct Lease {
    held: Option<(Cluster, Shape)>,
    pub ns: String,
    namespaces: Mutex<Vec<String>>,
}

fn pool_values(gpus: &Value) -> Value {
    let models = || {
        cards::parse_list(text(gpus))
            .unwrap()
            .iter()
            .map(|card| json!({"model": card.model}))
            .collect()
    };
    json!({"simulator": {"pools": {"default": {"gpus": if gpus.is_string() { models() } else { gpus.clone() }}}}})
}

impl Lease {
    pub fn of(gpus: &str) -> Self {
        Self::with(gpus, json!({}))
    }

    /// `gpus` is as for `hack/cluster up`, or a pool's list.
    pub fn with(gpus: impl Into<Value>, values: Value) -> Self {
        let mut lease = Self::take(
            &[],
            &manifest::with(pool_values(&gpus.into()), values.clone()),
        );
        lease.enter();
        lease
    }

    /// A cluster of its own, from options of `hack/cluster up`. It ends with the lease.
    pub fn own(options: &[&str]) -> Self {
        let mut lease = Self::take(options, &Value::Null);
        lease.enter();
        lease
    }

    fn take(options: &[&str], values: &Value) -> Self {
        let mut pool = POOL.lock();
        RETURNED.wait_while(&mut pool, |pool| pool.leased >= MOST_CLUSTERS);
        pool.leased += 1;
        let best = (0..pool.idle.len())
            .max_by_key(|at| pool.idle[*at].1.values == *values)
            .filter(|_| options.is_empty());
        let idle = best.map(|at| pool.idle.remove(at));
        drop(pool);
        // From here on, a panic gives the place back.
        let mut lease = Self {
            held: idle,
            ns: String::new(),
            namespaces: Mutex::default(),
        };
        if lease.held.is_none() {
            let start = if options.is_empty() {
                &["--no-install"][..]
            } else {
                options
            };
            lease.held = Some((
                Cluster::up(start),
                Shape {
                    options: options.iter().map(|&word| word.into()).collect(),
                    values: Value::Null,
                },
            ));
        }
        if options.is_empty() {
            lease.install(values.clone());
        } else if !options.contains(&"--no-install") {
            lease.wait_settled();
        }
        lease
    }

    fn enter(&mut self) {
        self.ns = self.another_namespace(json!({}));
    }

    pub fn another_namespace(&self, labels: Value) -> String {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}", MADE.fetch_add(1, Ordering::Relaxed));
        self.namespace(&name, labels);
        self.namespaces.lock().push(name.clone());
        name
    }

    /// Upgrades the chart to the present values with `changes` on top.
    pub fn reconfigure(&mut self, changes: Value) {
        self.install(manifest::with(
            self.held.as_ref().unwrap().1.values.clone(),
            changes,
        ));
    }

    /// Makes the next test install the chart afresh.
    pub fn forget_values(&mut self) {
        self.held.as_mut().unwrap().1.values = Value::Null;
    }

    fn install(&mut self, values: Value) {
        let (cluster, shape) = self.held.as_mut().unwrap();
        if shape.values != values {
            let file = cluster.dir.join("test-values.json");
            std::fs::write(&file, values.to_string()).unwrap();
            cluster.helm(&["--values", file.to_str().unwrap()]).ok();
            shape.values = values;
        }
        let gpus = crate::items(&shape.values["simulator"]["pools"]["default"]["gpus"]).to_vec();
        self.wait_settled();
        let plain = gpus.iter().all(|gpu| {
            gpu.as_object().is_some_and(|fields| fields.len() == 1) && gpu["model"] != "gb10"
        });
        if plain && self.held.as_ref().unwrap().1.values["driver"]["config"]["gpus"].is_null() {
            let products: Vec<Value> = gpus
                .iter()
                .map(|gpu| {
                    cards::find(text(&gpu["model"]))
                        .unwrap()
                        .product_name
                        .into()
                })
                .collect();
            let healthy = |device: &Value| {
                device["taints"]
                    .is_null()
                    .then(|| device["attributes"]["productName"]["string"].clone())
            };
            wait_eq("the published GPUs", products, || {
                self.devices("node-a")
                    .iter()
                    .filter_map(healthy)
                    .collect::<Vec<_>>()
            });
        }
        let refused = manifest::claim("probe", manifest::one(manifest::share("0", 0)));
        wait_eq("the webhook refusing", true, || {
            self.dry_run("default", &refused).is_err()
        });
    }

    #[track_caller]
    pub fn add(&self, object: Value) -> Value {
        self.create(&self.ns, &object)
    }

    #[track_caller]
    pub fn add_pod(&self, pod: Value) -> Pod<'_> {
        self.pod(text(&self.add(pod)["metadata"]["name"]))
    }

    /// A pod that runs `script`, with a template of its own for one request.
    #[track_caller]
    pub fn launch(&self, name: &str, request: Value, script: &str) -> Pod<'_> {
        self.add(manifest::template(name, manifest::one(request)));
        self.add_pod(manifest::pod_from(name, script, name))
    }

    /// A pod whose `gpu-load` holds 1Gi of a 3Gi, 25% share.
    #[track_caller]
    pub fn tenant(&self, name: &str) -> Pod<'_> {
        self.launch(
            name,
            manifest::share("3Gi", 25),
            "exec gpu-load --memory 1Gi",
        )
        .loaded()
        .running()
    }

    pub fn pod(&self, name: &str) -> Pod<'_> {
        self.pod_in(&self.ns, name)
    }

    pub fn pods(&self, app: &str) -> Vec<Pod<'_>> {
        self.pods_in(&self.ns, &format!("labelSelector=app={app}"))
    }

    /// kubectl in the test's namespace.
    pub fn kubectl(&self, words: &str, input: &str) -> Ran {
        Ran::of(
            self.command(&["kubectl"])
                .args(words.split(' '))
                .args(["-n", &self.ns]),
            input,
        )
    }

    #[track_caller]
    pub fn wait_census(&self, running: usize, waiting: usize) {
        wait_eq("running and waiting pods", (running, waiting), || {
            self.census(&self.ns)
        });
    }

    /// Removes the test's objects, and waits until nothing of them is left on the node.
    #[track_caller]
    pub fn clear(&self) {
        for namespace in self.namespaces.lock().iter() {
            KINDS.iter().for_each(|kind| {
                self.delete(
                    kind,
                    namespace,
                    "",
                    json!({"propagationPolicy": "Background"}),
                )
            });
            wait_eq("pods left", 0, || {
                let left = self.list("Pod", namespace, "");
                // A workload may have made one more before it heard of its own end.
                for pod in left
                    .iter()
                    .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
                {
                    self.delete("Pod", namespace, text(&pod["metadata"]["name"]), json!({}));
                }
                left.len()
            });
            // The claim controller frees only what the scheduler has marked as its own.
            for claim in self.list("ResourceClaim", namespace, "") {
                let path = format!(
                    "/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{}",
                    text(&claim["metadata"]["name"])
                );
                self.request("PATCH", &path, &json!({"metadata": {"finalizers": null}}))
                    .ok();
            }
            self.delete("ResourceClaim", namespace, "", json!({}));
        }
        self.wait_clean();
    }
}

impl Deref for Lease {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.held.as_ref().unwrap().0
    }
}

/// Gives the place back, even if cleaning up fails.
struct Place(Option<(Cluster, Shape)>);

impl Drop for Place {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        pool.idle.extend(self.0.take());
        pool.leased -= 1;
        RETURNED.notify_one();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut place = Place(None);
        if !std::thread::panicking()
            && self
                .held
                .as_ref()
                .is_some_and(|(_, shape)| shape.options.is_empty())
        {
            self.clear();
            self.delete("Event", "default", "", json!({}));
            place.0 = self.held.take();
        }
        self.held = None;
    }
}
