//! Nodes without kubelets. Their slices and their capacity checks are the driver's own code.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::{
        core::v1::{Node, Pod},
        resource::v1::ResourceClaim,
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tranche_api::{
    cards::Card,
    cluster::Cluster,
    device::PublishedDevice,
    names::{EXCLUSIVE_CLASS, SHARED_CLASS},
    slices::slices,
    units::Bytes,
};
use tranche_controller::world::{self, Class, Key, World};
use tranche_driver::{grant, ledger::Book, paths::ClaimUid, publish, report};

/// Nothing else of Tranche lands on these nodes, since they lack the label `kubernetes.io/os`.
pub const LABEL: &str = "tranche.dev/hollow";
const PASS_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Machine {
    pub name: String,
    pub milli_cpu: u64,
    pub memory: Bytes,
    pub offers: Vec<PublishedDevice>,
}

impl Machine {
    pub fn roomy(name: String, cards: &[Card]) -> Self {
        let offers = (0..)
            .zip(cards)
            .map(|(index, card)| card.offer(&name, index))
            .collect();
        Self {
            name,
            milli_cpu: 96_000,
            memory: Bytes::gib(768),
            offers,
        }
    }

    pub fn object(&self) -> Value {
        let amounts = json!({"cpu": format!("{}m", self.milli_cpu), "memory": self.memory.to_quantity(), "pods": "256"});
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": {LABEL: "true", "kubernetes.io/hostname": self.name}},
            "status": {"capacity": amounts, "allocatable": amounts, "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }

    pub fn enter(&self, world: &mut World) -> Result<()> {
        world.apply(&serde_json::from_value::<Node>(self.object())?);
        slices(&self.name, &self.offers, world.cluster)
            .iter()
            .for_each(|slice| world.apply(slice));
        Ok(())
    }

    async fn join(&self, client: &Client) -> Result<()> {
        let nodes = Api::<Node>::all(client.clone());
        nodes
            .patch(
                &self.name,
                &PatchParams::apply("hollow"),
                &Patch::Apply(self.object()),
            )
            .await?;
        nodes
            .patch(
                &self.name,
                &PatchParams::default(),
                &Patch::Merge(json!({"spec": {"taints": null}})),
            )
            .await?;
        publish::sync(client, &self.name, &self.offers, &mut None).await
    }
}

/// What a controller would know of these machines.
pub fn world(machines: &[Machine]) -> Result<World> {
    let mut world = World::new(Cluster::CURRENT);
    let class = |name: &str| Some((name.to_owned(), Class::builtin(name)?));
    world.classes.extend(
        [SHARED_CLASS, EXCLUSIVE_CLASS]
            .into_iter()
            .filter_map(class),
    );
    machines
        .iter()
        .try_for_each(|machine| machine.enter(&mut world))
        .map(|()| world)
}

enum Write {
    Start(Key),
    Finish(Key, String),
    Refuse(Value),
}

impl Write {
    async fn send(self, client: Client) -> Result<()> {
        let pods = |key: &Key| Api::<Pod>::namespaced(client.clone(), key.namespace());
        match self {
            Self::Start(key) => {
                let now = Timestamp::now().strftime("%FT%TZ").to_string();
                let conditions = ["ContainersReady", "Ready"]
                    .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
                let status = Patch::Strategic(
                    json!({"status": {"phase": "Running", "startTime": now, "conditions": conditions}}),
                );
                pods(&key)
                    .patch_status(key.name(), &PatchParams::default(), &status)
                    .await?;
            }
            Self::Finish(key, uid) => {
                let only = Preconditions {
                    uid: Some(uid),
                    resource_version: None,
                };
                pods(&key)
                    .delete(
                        key.name(),
                        &DeleteParams::default().grace_period(0).preconditions(only),
                    )
                    .await?;
            }
            Self::Refuse(patch) => report::write_status(&client, &patch).await?,
        }
        Ok(())
    }
}

#[derive(Default)]
struct Kubelets {
    nodes: HashMap<String, (Vec<PublishedDevice>, Book)>,
    claims: HashMap<Key, ResourceClaim>,
    /// Pods that are bound here and have not started.
    waiting: BTreeMap<Key, world::Pod>,
    /// By pod UID: its node, and its claims.
    started: HashMap<Box<str>, (String, Vec<ClaimUid>)>,
    refused: HashSet<ClaimUid>,
}

impl Kubelets {
    fn see(&mut self, pod: &Pod, gone: bool) -> Option<Write> {
        let (key, uid) = (Key::of(pod), pod.uid()?);
        self.nodes.get(pod.spec.as_ref()?.node_name.as_ref()?)?;
        let ending = pod.metadata.deletion_timestamp.is_some();
        if let Some(read) = world::Pod::read(pod).filter(|_| !gone && !ending) {
            self.waiting
                .extend((!self.started.contains_key(&read.uid)).then_some((key, read)));
            return None;
        }
        self.waiting.remove(&key);
        if let Some((node, claims)) = self.started.remove(uid.as_str()) {
            let (_, book) = self.nodes.get_mut(&node)?;
            claims
                .iter()
                .filter(|claim| {
                    self.started
                        .values()
                        .all(|(_, others)| !others.contains(claim))
                })
                .for_each(|claim| book.remove(claim));
        }
        (ending && !gone).then_some(Write::Finish(key, uid))
    }

    /// `None` while nothing is to be written.
    fn prepare(&mut self, key: &Key) -> Option<Write> {
        let pod = self.waiting.get(key)?;
        let (node, mut entries) = (pod.node.as_deref()?, Vec::new());
        let (offers, book) = self.nodes.get_mut(node)?;
        let offer = |name: &str| offers.iter().find(|offer| offer.name == name);
        for reference in &pod.claims {
            let claim = self.claims.get(&key.sibling(reference.claim.as_ref()?))?;
            let uid = ClaimUid::parse(&claim.uid()?)?;
            entries.push((
                claim,
                Arc::new(grant::entry(&uid, claim, node, offer, 0).ok()?),
            ));
        }
        let new: Vec<_> = entries
            .iter()
            .filter(|(_, entry)| book.get(&entry.uid).is_none())
            .collect();
        for (claim, entry) in &new {
            if let Err(full) = book.check(entry, |name| {
                offer(name).map(|offer| offer.capacity).unwrap_or_default()
            }) {
                new.iter().for_each(|(_, entry)| book.remove(&entry.uid));
                return self
                    .refused
                    .insert(entry.uid.clone())
                    .then(|| Write::Refuse(report::refusal(claim, node, &full)));
            }
            book.insert(entry.clone());
        }
        self.started.insert(
            pod.uid.clone(),
            (
                node.into(),
                entries.iter().map(|(_, entry)| entry.uid.clone()).collect(),
            ),
        );
        self.waiting.remove(key);
        Some(Write::Start(key.clone()))
    }
}

pub async fn run(client: Client, machines: Vec<Machine>) -> Result<()> {
    let joins: Vec<_> = machines
        .iter()
        .map(|machine| machine.join(&client))
        .collect();
    stream::iter(joins)
        .buffer_unordered(8)
        .try_collect::<()>()
        .await?;
    let mut kubelets = Kubelets {
        nodes: machines
            .into_iter()
            .map(|machine| (machine.name, (machine.offers, Book::default())))
            .collect(),
        ..Kubelets::default()
    };
    let mut pods = watcher(
        Api::<Pod>::all(client.clone()),
        watcher::Config::default().fields("spec.nodeName!="),
    )
    .default_backoff()
    .boxed();
    let mut claims = watcher(
        Api::<ResourceClaim>::all(client.clone()),
        watcher::Config::default(),
    )
    .default_backoff()
    .boxed();
    let (mut passes, turns) = (
        tokio::time::interval(PASS_EVERY),
        Arc::new(Semaphore::new(16)),
    );
    loop {
        use watcher::Event::{Apply, Delete, InitApply};
        let mut writes = Vec::new();
        tokio::select! {
            Some(event) = pods.next() => match event {
                Ok(InitApply(pod) | Apply(pod)) => writes.extend(kubelets.see(&pod, false)),
                Ok(Delete(pod)) => writes.extend(kubelets.see(&pod, true)),
                _ => {}
            },
            Some(event) = claims.next() => match event {
                Ok(InitApply(claim) | Apply(claim)) => drop(kubelets.claims.insert(Key::of(&claim), claim)),
                Ok(Delete(claim)) => drop(kubelets.claims.remove(&Key::of(&claim))),
                _ => {}
            },
            _ = passes.tick() => writes.extend(kubelets.waiting.keys().cloned().collect::<Vec<_>>().iter().filter_map(|key| kubelets.prepare(key))),
        }
        for write in writes {
            let (client, turns) = (client.clone(), turns.clone());
            tokio::spawn(async move {
                let _turn = turns.acquire().await;
                write
                    .send(client)
                    .await
                    .inspect_err(|error| eprintln!("{error:#}"))
            });
        }
    }
}
