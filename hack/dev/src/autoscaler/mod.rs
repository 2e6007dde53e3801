//! This module is a double of Cluster Autoscaler and of Karpenter, for one group of hollow nodes.
//! This file is its loop and its cloud. `rules` has what it takes from each autoscaler's source.

mod rules;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{Node, Pod},
    resource::v1::ResourceClaim,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
};
use tokio::time::{Instant, sleep};
use tranche_api::products::GpuProduct;

pub use self::rules::Autoscaler;
use self::rules::Scan;
use crate::hollow::{self, HollowNode};

/// The number of nodes that can be launched in all. No name is used twice.
const MAX_LAUNCHES: usize = 200;
const SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// From a launch until the Node exists, and from then until the driver has published.
const BOOT_TIME: Duration = Duration::from_millis(1500);
const UNNEEDED_TIME: Duration = Duration::from_secs(3);

/// Prints a line for each node that it adds or removes.
pub async fn run(client: Client, autoscaler: Autoscaler, cards: &[GpuProduct]) -> Result<()> {
    let name = |number| format!("scaled-{autoscaler:?}-{number:03}").to_lowercase();
    let machines: Vec<_> = (0..MAX_LAUNCHES)
        .map(|number| HollowNode::large(name(number), cards))
        .collect();
    let mut group = Group {
        client: client.clone(),
        autoscaler,
        unused: machines.iter().rev().cloned().collect(),
        launched: BTreeMap::new(),
        has_had_ready_node: false,
        empty_since: BTreeMap::new(),
    };
    let scale = async {
        loop {
            group.scan().await?;
            sleep(SCAN_INTERVAL).await;
        }
    };
    tokio::select! {
        result = hollow::run_kubelets(client, machines) => result,
        result = scale => result,
    }
}

struct Group {
    client: Client,
    autoscaler: Autoscaler,
    unused: Vec<HollowNode>,
    launched: BTreeMap<String, HollowNode>,
    has_had_ready_node: bool,
    empty_since: BTreeMap<String, Instant>,
}

impl Group {
    async fn scan(&mut self) -> Result<()> {
        let all = ListParams::default();
        let nodes = Api::<Node>::all(self.client.clone());
        // Both autoscalers read the nodes before the pods.
        let mut registered = nodes.list(&all).await?.items;
        registered.retain(|node| self.launched.contains_key(&node.name_any()));
        self.has_had_ready_node |= registered.iter().any(rules::is_ready);
        let scan = Scan {
            pods: Api::<Pod>::all(self.client.clone()).list(&all).await?.items,
            claims: Api::<ResourceClaim>::all(self.client.clone())
                .list(&all)
                .await?
                .items,
            nodes: registered,
            launched: self.launched.values().collect(),
            has_had_ready_node: self.has_had_ready_node,
        };
        if scan.fails(self.autoscaler)? {
            return Ok(());
        }
        let to_add = scan.nodes_to_add(self.autoscaler, self.unused.iter().rev())?;
        let empty = scan.empty_nodes();

        for machine in self.unused.split_off(self.unused.len() - to_add) {
            println!("added {}", machine.name);
            self.launched.insert(machine.name.clone(), machine.clone());
            tokio::spawn(boot(self.client.clone(), machine));
        }
        self.empty_since.retain(|name, _| empty.contains(name));
        for name in empty {
            if self
                .empty_since
                .entry(name.clone())
                .or_insert_with(Instant::now)
                .elapsed()
                > UNNEEDED_TIME
            {
                nodes.delete(&name, &DeleteParams::default()).await?;
                self.launched.remove(&name);
                println!("removed {name}");
            }
        }
        Ok(())
    }
}

async fn boot(client: Client, machine: HollowNode) {
    let steps = async {
        sleep(BOOT_TIME).await;
        machine.register_kubelet(&client).await?;
        sleep(BOOT_TIME).await;
        machine.start_driver(&client).await
    };
    if let Err(error) = steps.await {
        eprintln!("starting {}: {error:#}", machine.name);
    }
}
