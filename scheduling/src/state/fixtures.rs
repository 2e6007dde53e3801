//! This file builds small clusters for unit tests. Every object is in the namespace `ns`.

use std::time::Duration;

use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{
    cluster::Cluster,
    config::{API_VERSION, KIND},
    device::PublishedDevice,
    names::{DRIVER, EXCLUSIVE_CLASS, SHARED_CLASS},
    products,
    slices::slices,
};

use super::cluster::ClusterState;
use crate::model::{Claim, ClaimSpec, GpuRequest, Now, ObjectKey, Pod, REQUESTS_ANNOTATION};

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn key(name: &str) -> ObjectKey {
    ObjectKey::new("ns", name)
}

/// The time at which the pods of these fixtures are created.
pub fn start_time() -> Now {
    Now {
        timestamp: jiff::Timestamp::UNIX_EPOCH,
        ..Now::read_clocks()
    }
}

impl Now {
    pub fn plus_seconds(self, seconds: u64) -> Self {
        let duration = Duration::from_secs(seconds);
        Self {
            instant: self.instant + duration,
            timestamp: self.timestamp + duration,
        }
    }
}

/// Nodes `n0`, `n1`, ... with GPUs such as `t4:2`, which are named `g0`, `g1`, ...
pub fn cluster(nodes: &[&str]) -> ClusterState {
    cluster_of(Cluster::OLDEST, nodes)
}

/// A cluster with `DRAConsumableCapacity` off.
pub fn cluster_without_gate(nodes: &[&str]) -> ClusterState {
    cluster_of(
        Cluster {
            consumable_capacity: false,
            ..Cluster::OLDEST
        },
        nodes,
    )
}

fn cluster_of(kubernetes: Cluster, nodes: &[&str]) -> ClusterState {
    let mut state = ClusterState::new(kubernetes);
    state.add_builtin_classes();
    for (number, gpus) in nodes.iter().enumerate() {
        state.add_gpu_node(&format!("n{number}"), gpus);
    }
    state
}

pub fn devices(node: &str, gpus: &str) -> Vec<PublishedDevice> {
    let cards = (0..).zip(products::parse_list(gpus).unwrap());
    cards
        .map(|(index, card)| PublishedDevice {
            name: format!("g{index}"),
            ..card.to_published_device(node, index)
        })
        .collect()
}

/// The `devices` of a claim for one share.
pub fn share(capacity: Value) -> Value {
    let exactly = json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": capacity}});
    json!({"requests": [{"name": "gpu", "exactly": exactly}]})
}

pub fn share_of(memory: &str) -> Value {
    share(json!({"memory": memory}))
}

/// The `devices` of a claim for whole GPUs.
pub fn whole_gpus(count: i64) -> Value {
    let exactly = json!({"deviceClassName": EXCLUSIVE_CLASS, "count": count});
    json!({"requests": [{"name": "gpu", "exactly": exactly}]})
}

pub fn claim_spec(devices: Value) -> ClaimSpec {
    ClaimSpec::read(&parse(json!({"devices": devices})))
}

pub fn allocation_result(node: &str, device: &str, memory: &str, sm_percent: u32) -> Value {
    json!({
        "request": "gpu",
        "driver": DRIVER,
        "pool": node,
        "device": device,
        "shareID": "share",
        "consumedCapacity": {
            "memory": memory,
            "smPercent": sm_percent.to_string(),
            "shares": "1",
        },
    })
}

/// What the scheduler copies from the exclusive class into an allocation.
pub fn exclusive_config() -> Value {
    let parameters = json!({"apiVersion": API_VERSION, "kind": KIND, "mode": "exclusive"});
    json!({"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": parameters}})
}

fn metadata(name: &str) -> Value {
    json!({"namespace": "ns", "name": name, "uid": name})
}

impl ClusterState {
    pub fn pod_mut(&mut self, key: &ObjectKey) -> &mut Pod {
        self.pods.get_mut(key).unwrap()
    }

    pub fn pods_mut(&mut self) -> impl Iterator<Item = &mut Pod> {
        self.pods.values_mut()
    }

    pub fn claim_mut(&mut self, key: &ObjectKey) -> &mut Claim {
        self.claims.get_mut(key).unwrap()
    }

    pub fn add_gpu_node(&mut self, name: &str, gpus: &str) {
        self.apply::<core::Node>(&parse(json!({
            "metadata": {"name": name},
            "status": {"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}},
        })));
        self.publish(name, &devices(name, gpus));
    }

    pub fn publish(&mut self, node: &str, devices: &[PublishedDevice]) {
        for slice in slices(node, devices, self.cluster) {
            self.apply(&slice);
        }
    }

    pub fn add_allocated_claim(&mut self, devices: Value) -> ObjectKey {
        let name = format!("allocated-{}", self.version);
        self.apply::<api::ResourceClaim>(&parse(json!({
            "metadata": metadata(&name),
            "spec": {},
            "status": {"allocation": {"devices": devices}},
        })));
        key(&name)
    }

    /// Adds a claim that holds a share.
    pub fn allocate(
        &mut self,
        node: &str,
        device: &str,
        memory: &str,
        sm_percent: u32,
    ) -> ObjectKey {
        let result = allocation_result(node, device, memory, sm_percent);
        self.add_allocated_claim(json!({"results": [result]}))
    }

    /// Adds an exclusive claim that was allocated when the GPU had `memory`.
    pub fn allocate_exclusive(&mut self, node: &str, device: &str, memory: &str) -> ObjectKey {
        let result = allocation_result(node, device, memory, 0);
        self.add_allocated_claim(json!({"results": [result], "config": [exclusive_config()]}))
    }

    /// Adds a pending pod, and an unallocated claim of the same name.
    pub fn add_pending_pod(&mut self, devices: Value) -> ObjectKey {
        let name = format!("p{}", self.pods.count());
        self.apply::<api::ResourceClaim>(&parse(json!({
            "metadata": metadata(&name),
            "spec": {"devices": devices},
        })));
        self.add_pod(
            metadata(&name),
            json!({"name": "gpu", "resourceClaimName": name}),
        )
    }

    /// Adds a translated pod whose claim has not been created.
    pub fn add_translated_pod(&mut self, request: &GpuRequest) -> ObjectKey {
        let template = request.template_name();
        let requests = json!({&template: request});
        let mut metadata = metadata(&format!("p{}", self.pods.count()));
        metadata["annotations"] = json!({REQUESTS_ANNOTATION: requests.to_string()});
        self.add_pod(
            metadata,
            json!({"name": "gpu", "resourceClaimTemplateName": template}),
        )
    }

    /// Adds the template that the controller would generate for `request`.
    pub fn add_generated_template(&mut self, request: &GpuRequest) -> ObjectKey {
        let object = request
            .template("ns", &self.gpu_sizes(), self.cluster)
            .unwrap();
        let template: api::ResourceClaimTemplate = parse(object);
        self.apply(&template);
        ObjectKey::of(&template)
    }

    fn add_pod(&mut self, metadata: Value, claim: Value) -> ObjectKey {
        let pod: core::Pod = parse(json!({
            "metadata": metadata,
            "spec": {"containers": [], "resourceClaims": [claim]},
        }));
        self.apply(&pod);
        ObjectKey::of(&pod)
    }
}
