//! Places pods one by one in a copy of the cluster, with the controller's own code. No I/O.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde::Serialize;
use serde_json::json;
use tranche_api::{cards::Card, slices::slices, units::Bytes};
use tranche_controller::{
    budget,
    eval::{Against, Evaluator, Fit},
    explain::explain,
    place::{Arrival, Planner, Strategy},
    translate::Sizes,
    world::{Booking, Claim, Key, World},
};

use super::workloads::Workload;

const NEW_NODE: &str = "new-node-";

#[derive(Default, Serialize)]
pub struct Placement {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub replica: usize,
    pub node: Option<String>,
    pub gpus: Vec<String>,
    /// Why it would wait.
    pub message: Option<String>,
}

pub struct Rehearsal {
    pub world: World,
    planner: Planner,
    strategy: Strategy,
    /// The GPUs of a node that may be added.
    spare: Vec<Card>,
    pub added: usize,
    sizes: Sizes,
    pods: usize,
}

impl Rehearsal {
    pub fn new(world: World, strategy: Strategy, spare: Vec<Card>) -> Result<Self> {
        let mut rehearsal = Self {
            world,
            planner: Planner::default(),
            strategy,
            spare,
            added: 0,
            sizes: Sizes::default(),
            pods: 0,
        };
        let trial = rehearsal.add_node(&BTreeMap::new())?;
        rehearsal.sizes = Sizes::of(&rehearsal.world);
        rehearsal.remove_node(&trial);
        Ok(rehearsal)
    }

    /// It has the labels that the pod asks for, and CPU and memory to spare.
    fn add_node(&mut self, labels: &BTreeMap<String, String>) -> Result<Vec<api::ResourceSlice>> {
        self.added += 1;
        let name = format!("{NEW_NODE}{}", self.added);
        let status = json!({"allocatable": {"cpu": "1M", "memory": "1Pi", "pods": "110"}});
        self.world.apply(&serde_json::from_value::<core::Node>(
            json!({"metadata": {"name": name, "labels": labels}, "status": status}),
        )?);
        let offers: Vec<_> = (0..)
            .zip(&self.spare)
            .map(|(at, card)| tranche_api::device::PublishedDevice {
                name: format!("gpu-{at}"),
                ..card.offer(&name, at)
            })
            .collect();
        let slices = slices(&name, &offers, self.world.cluster);
        slices.iter().for_each(|slice| self.world.apply(slice));
        Ok(slices)
    }

    fn remove_node(&mut self, slices: &[api::ResourceSlice]) {
        slices
            .iter()
            .for_each(|slice| self.world.delete::<api::ResourceSlice>(Key::of(slice)));
        self.world
            .delete::<core::Node>(Key::new("", &format!("{NEW_NODE}{}", self.added)));
        self.added -= 1;
    }

    /// Nothing for a workload without a GPU of ours.
    pub fn place(&mut self, workload: &Workload) -> Result<Vec<Placement>> {
        let mut nodes: Vec<String> = self
            .world
            .nodes()
            .iter()
            .map(|node| node.name.to_string())
            .collect();
        nodes.sort();
        let mut placements: Vec<Placement> = Vec::new();
        for replica in 0..workload
            .replicas
            .map_or(nodes.len(), |count| count as usize)
        {
            let only = nodes
                .get(replica)
                .filter(|_| workload.replicas.is_none())
                .map(String::as_str);
            // What did not fit once does not fit again.
            let known = placements
                .last()
                .and_then(|last| last.message.clone())
                .filter(|_| only.is_none());
            let outcome = if known.is_some() {
                Some(Placement {
                    message: known,
                    ..Placement::default()
                })
            } else {
                self.place_pod(&workload.pod, only)?
            };
            let (namespace, name) = (workload.key.namespace().into(), workload.key.name().into());
            placements.extend(outcome.map(|placement| Placement {
                namespace,
                name,
                kind: workload.kind.clone(),
                replica,
                ..placement
            }));
        }
        Ok(placements)
    }

    fn place_pod(&mut self, template: &core::Pod, only: Option<&str>) -> Result<Option<Placement>> {
        self.pods += 1;
        let mut object = template.clone();
        // No real object can have this name.
        object.metadata.name = Some(format!("planned:{}", self.pods));
        let key = Key::of(&object);
        self.world.apply(&object);
        let Some(waiting) = self
            .world
            .pods
            .get(&key)
            .and_then(|pod| pod.waiting.clone())
        else {
            return Ok(None);
        };
        for generated in waiting
            .asks
            .values()
            .filter_map(|ask| ask.template(key.namespace(), &self.sizes))
        {
            self.world
                .apply(&serde_json::from_value::<api::ResourceClaimTemplate>(
                    generated,
                )?);
        }
        let wants = self.world.wants(&key, &self.world.pods[&key]);
        let foreign = |class: &str| {
            self.world
                .classes
                .get(class)
                .map_or(!class.contains("tranche"), |class| !class.ours)
        };
        let others = wants.tied_to.is_none()
            && wants.missing.is_empty()
            && wants
                .open
                .iter()
                .all(|(demand, _)| demand.alternatives().all(|a| foreign(&a.class)));
        if others
            || only.is_some_and(|name| {
                self.world
                    .node(name)
                    .is_none_or(|node| !node.is_within(&waiting.reach))
            })
        {
            return Ok(None);
        }
        let mut node = self.choose(&key, only, true);
        let mut message = None;
        if node.is_none() {
            message = Some(self.obstacle(&key));
            if only.is_none() && !self.spare.is_empty() {
                let slices = self.add_node(&waiting.reach.labels)?;
                node = self.choose(&key, None, false);
                if node.is_none() {
                    message = Some(self.obstacle(&key));
                    self.remove_node(&slices);
                }
            }
        }
        let Some(node) = node else {
            return Ok(Some(Placement {
                message,
                ..Placement::default()
            }));
        };
        let gpus = self
            .book(&key, &node)
            .context("the chosen node has no room")?;
        object.spec.get_or_insert_default().node_name = Some(node.clone());
        self.world.apply(&object);
        Ok(Some(Placement {
            node: Some(node),
            gpus,
            ..Placement::default()
        }))
    }

    fn obstacle(&self, key: &Key) -> String {
        let pod = &self.world.pods[key];
        let missing = || {
            self.world
                .wants(key, pod)
                .missing
                .first()
                .map(|name| format!("there is no claim or template {name}"))
        };
        let found = explain(&self.world, key, pod)
            .map(|explanation| explanation.message)
            .or_else(missing);
        found.unwrap_or(
            "no node that it may run on has its GPUs, CPU and memory free together".into(),
        )
    }

    fn choose(&mut self, key: &Key, only: Option<&str>, learn: bool) -> Option<String> {
        let (world, pod) = (&self.world, self.world.pods.get(key)?);
        let (wants, waiting) = (world.wants(key, pod), pod.waiting.as_ref()?);
        let mut reserved = Bytes(0);
        for (demand, _) in wants.open.iter().filter(|(_, claim)| claim.is_none()) {
            reserved = reserved
                + budget::check(world, key.namespace(), demand, reserved)
                    .ok()?
                    .unwrap_or_default();
        }
        let demands: Vec<_> = wants
            .missing
            .is_empty()
            .then(|| wants.open.iter().map(|(demand, _)| *demand).collect())?;
        if let Some(node) = wants.tied_to.or(only).and_then(|name| world.node(name)) {
            let fit = Evaluator::new(world, demands.iter().map(|demand| &***demand).collect())
                .ok()?
                .fit(node, Against::Booked);
            return (matches!(fit, Fit::Yes(_)) && pod.resources.fits_in(node.room()))
                .then(|| node.name.to_string());
        }
        if learn {
            self.planner.learn(&demands, pod.resources);
        }
        // Left to itself, the scheduler spreads.
        let strategy = if waiting.strategy.unwrap_or(self.strategy) == Strategy::Pack {
            Strategy::Pack
        } else {
            Strategy::Spread
        };
        let advice = self.planner.advise(
            world,
            &Arrival {
                demands,
                resources: pod.resources,
                reach: &waiting.reach,
                strategy,
            },
        )?;
        Some(advice.node.to_string())
    }

    /// Allocates the pod's open claims as the scheduler would, and returns all its devices.
    fn book(&mut self, key: &Key, node: &str) -> Option<Vec<String>> {
        let (world, pod) = (&self.world, self.world.pods.get(key)?);
        let (wants, node) = (world.wants(key, pod), world.node(node)?);
        let evaluator = Evaluator::new(
            world,
            wants.open.iter().map(|(demand, _)| &***demand).collect(),
        )
        .ok()?;
        let Fit::Yes(picks) = evaluator.fit(node, Against::Booked) else {
            return None;
        };
        let mut claims = Vec::new();
        for (at, (demand, made)) in wants.open.iter().enumerate() {
            let own = picks
                .iter()
                .filter(|pick| evaluator.needs[pick.need].claim == at);
            let bookings = own.map(|pick| Booking {
                node: (*node.name).into(),
                device: node.gpus[pick.gpu].card.name.as_str().into(),
                used: pick.used,
            });
            let name = made.as_ref().map_or_else(
                || key.sibling(&format!("{}:{at}", key.name())),
                |(name, _)| name.clone(),
            );
            claims.push((
                name,
                Claim {
                    uid: "".into(),
                    demand: (*demand).clone(),
                    bookings: Some(bookings.collect()),
                    refusal: None,
                    sizes: None,
                },
            ));
        }
        let held = pod
            .claims
            .iter()
            .filter_map(|reference| world.claims.get(&key.sibling(reference.claim.as_ref()?)));
        let bookings = held
            .chain(claims.iter().map(|(_, claim)| claim))
            .flat_map(|claim| claim.bookings.iter().flatten());
        let gpus = bookings.map(|booking| booking.device.to_string()).collect();
        claims
            .into_iter()
            .for_each(|(name, claim)| self.world.set_claim(name, Some(claim)));
        Some(gpus)
    }
}
