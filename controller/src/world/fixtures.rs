//! Small worlds for unit tests.

use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{cards, cluster::Cluster, names::*, slices::slices};

use super::{Class, Key, World};

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Nodes `n0`, `n1`, ... with the given GPUs, which are named `g0`, `g1`, ...
pub fn world(nodes: &[&str]) -> World {
    let mut world = World::new(Cluster {
        minor: 34,
        ..Cluster::CURRENT
    });
    world.classes.extend(
        [SHARED_CLASS, EXCLUSIVE_CLASS, MIG_CLASS]
            .map(|name| (name.into(), Class::builtin(name).unwrap())),
    );
    for (n, gpus) in nodes.iter().enumerate() {
        let name = format!("n{n}");
        let status = json!({"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}});
        world.apply(&parse::<core::Node>(
            json!({"metadata": {"name": name}, "status": status}),
        ));
        let offer = |(at, card): (u32, &cards::Card)| tranche_api::device::PublishedDevice {
            name: format!("g{at}"),
            ..card.offer(&name, at)
        };
        let offers: Vec<_> = (0..)
            .zip(&cards::parse_list(gpus).unwrap())
            .map(offer)
            .collect();
        slices(&name, &offers, world.cluster)
            .iter()
            .for_each(|slice| world.apply(slice));
    }
    world
}

pub fn share(capacity: Value) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": SHARED_CLASS, "capacity": {"requests": capacity}}}]})
}

impl World {
    pub fn book(&mut self, node: &str, device: &str, memory: &str, sm_percent: u32) -> Key {
        let name = format!("booked-{}", self.claims.len());
        let consumed =
            json!({"memory": memory, "smPercent": sm_percent.to_string(), "shares": "1"});
        let result = json!({"request": "gpu", "driver": DRIVER, "pool": node, "device": device, "shareID": name, "consumedCapacity": consumed});
        let status = json!({"allocation": {"devices": {"results": [result]}}});
        let metadata = json!({"namespace": "ns", "name": name, "uid": name});
        self.apply(&parse::<api::ResourceClaim>(
            json!({"metadata": metadata, "spec": {}, "status": status}),
        ));
        Key::new("ns", &name)
    }

    /// A pending pod with one claim.
    pub fn ask(&mut self, devices: Value) -> Key {
        let metadata = json!({"namespace": "ns", "name": format!("p{}", self.pods.len()), "uid": format!("u{}", self.pods.len())});
        self.apply(&parse::<api::ResourceClaim>(
            json!({"metadata": metadata, "spec": {"devices": devices}}),
        ));
        let spec = json!({"containers": [], "resourceClaims": [{"name": "gpu", "resourceClaimName": metadata["name"]}]});
        let pod: core::Pod = parse(json!({"metadata": metadata, "spec": spec}));
        self.apply(&pod);
        Key::of(&pod)
    }
}
