//! This module lets several tests run on one cluster at the same time, each on a GPU of its own.
//! A test mostly waits, for the kubelet or for one of Tranche's intervals.

use std::{sync::Arc, thread};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::{items, manifest, pool::Tests, text, turn::Turn};

/// One test runs on each of them. More would starve each other on two cores.
const GPUS: &str = "t4:4";

struct Node {
    /// It lasts for as long as a test waits for a GPU or has one.
    turn: Option<Arc<Turn>>,
    free: Vec<Gpu>,
    waiting: usize,
}

static NODE: Mutex<Node> = Mutex::new(Node {
    turn: None,
    free: Vec::new(),
    waiting: 0,
});
static NODE_CHANGED: Condvar = Condvar::new();

/// The use of one GPU, until this is dropped.
pub struct OwnGpu {
    pub gpu: Gpu,
    pub turn: Arc<Turn>,
}

impl OwnGpu {
    pub fn acquire() -> Self {
        let mut node = NODE.lock();
        node.waiting += 1;
        NODE_CHANGED.wait_while(&mut node, |node| {
            node.turn.is_some() && node.free.is_empty()
        });
        node.waiting -= 1;
        if node.turn.is_none() {
            let mut turn = Turn::reusing(Tests::Several, GPUS.into(), json!({}));
            turn.permit.holder = "all the tests that run beside others".into();
            let uuids = turn.device_fields("/attributes/uuid/string");
            node.free = uuids.iter().map(|uuid| Gpu(text(uuid).into())).collect();
            node.turn = Some(turn.into());
        }
        Self {
            gpu: node.free.pop().unwrap(),
            turn: node.turn.clone().unwrap(),
        }
    }
}

impl Drop for OwnGpu {
    fn drop(&mut self) {
        if thread::panicking() {
            // The tests that are under way finish, and those that wait get another cluster.
            self.turn.prevent_reuse();
            self.turn.print_diagnostics();
        }
        let mut node = NODE.lock();
        let is_present = |turn: &Arc<Turn>| Arc::ptr_eq(turn, &self.turn);
        if node.turn.as_ref().is_some_and(is_present) {
            node.free.push(self.gpu.clone());
            if node.waiting == 0 || !self.turn.is_reusable() {
                node.turn = None;
            }
        }
        NODE_CHANGED.notify_all();
    }
}

/// The UUID of a GPU.
#[derive(Clone)]
pub struct Gpu(String);

impl Gpu {
    /// Makes whatever asks for a GPU in `object` select this one.
    pub fn restrict(&self, mut object: Value) -> Value {
        match text(&object["kind"]) {
            "ResourceClaim" => self.restrict_claim(&mut object),
            "ResourceClaimTemplate" => self.restrict_claim(&mut object["spec"]),
            "Pod" => self.restrict_pod(&mut object),
            "CronJob" => self.restrict_pod(&mut object["spec"]["jobTemplate"]["spec"]["template"]),
            _ if object["spec"]["template"].is_object() => {
                self.restrict_pod(&mut object["spec"]["template"]);
            }
            _ => {}
        }
        object
    }

    /// A claim that could have gone to another GPU would disturb another test now and then.
    pub fn assert_selected_by(&self, claims: &[Value]) {
        for claim in claims {
            let is_allocated = claim["status"]["allocation"].is_object();
            let spec = claim["spec"].to_string().to_lowercase();
            assert!(
                !is_allocated || spec.contains(&self.0.to_lowercase()),
                "this claim is not restricted to the test's GPU: {claim}"
            );
        }
    }

    fn restrict_claim(&self, claim: &mut Value) {
        let own = manifest::selectors(&format!("@.uuid == '{}'", self.0));
        for request in claim["spec"]["devices"]["requests"].as_array_mut().unwrap() {
            let selectors = &mut request["exactly"]["selectors"];
            *selectors = [items(selectors), items(&own)].concat().into();
        }
    }

    fn restrict_pod(&self, pod: &mut Value) {
        let has_gpu_limit =
            |container: &Value| container["resources"]["limits"].to_string().contains("gpu");
        if items(&pod["spec"]["containers"]).iter().any(has_gpu_limit) {
            pod["metadata"]["annotations"]["nvidia.com/use-gpuuuid"] = self.0.clone().into();
        }
    }
}
