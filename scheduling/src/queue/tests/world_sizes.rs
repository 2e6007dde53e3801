//! The model's part for autosize: the programs, the webhook and the stored sizes.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use tranche_api::units::Bytes;

use super::world::{Pod, Replica};
use crate::{
    autosize::{Action, Autosizer},
    model::{
        AUTOSIZE_ANNOTATION, CLAIM_PREFIX, GIVEN_SIZES_ANNOTATION, GivenSize, Learned, LearnedSize,
        Now, ObjectKey,
    },
    queue::Verdicts,
    state::fixtures::parse,
};

const OBSERVE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub enum Program {
    NeedsGib(u64),
    /// With whether the shim sees that it reads its total.
    TakesPercent(u64, bool),
    /// It allocates until it is refused, and works with what it has got.
    FillsCache,
    /// It needs so many GiB, and reads its total only to print it.
    LogsTotal(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    mode: &'static str,
    written_gib: u64,
    pub program: Program,
    learned: Bytes,
}

pub fn sized(mode: &'static str, owner: &'static str, program: Program, pod: Pod) -> Pod {
    let sizing = Sizing {
        mode,
        written_gib: pod.gib,
        program,
        learned: Bytes::gib(pod.gib),
    };
    Pod {
        owner: Some(owner),
        sizing: Some(sizing),
        ..pod
    }
}

pub struct Sizes {
    autosizer: Autosizer,
    pub stored: BTreeMap<ObjectKey, Learned>,
    /// The second of each replacement, and the pod that went.
    pub replaced: Vec<(u64, Pod)>,
    /// The reasons and messages of the last pass's Events.
    pub events: String,
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            autosizer: Autosizer::new(OBSERVE),
            stored: BTreeMap::new(),
            replaced: Vec::new(),
            events: String::new(),
        }
    }
}

impl Sizes {
    pub fn change_leader(&mut self) {
        self.autosizer = Autosizer::new(OBSERVE);
    }

    /// The model has only whole sizes.
    pub fn give_size(&self, pod: &mut Pod) {
        if let Some((sizing, owner)) = pod.sizing.as_mut().zip(pod.owner) {
            let stored = self.stored.get(&LearnedSize::key(
                pod.namespace,
                &format!("replicaset/{owner}"),
            ));
            let stored =
                stored.and_then(|stored| stored.of("main", Bytes::gib(sizing.written_gib)));
            sizing.learned =
                stored.map_or(Bytes::gib(sizing.written_gib), |stored| stored.size_bytes);
            pod.gib = sizing.learned.0.div_ceil(Bytes::gib(1).0);
        }
    }

    /// Returns the names of the pods to evict.
    pub fn step(
        &mut self,
        replicas: &mut [Replica],
        leader: usize,
        verdicts: &Verdicts,
        now: Now,
    ) -> Vec<String> {
        let decisions = self.autosizer.step(&replicas[leader].state, verdicts, now);
        self.events = decisions
            .events
            .iter()
            .map(|event| format!("{}: {}\n", event.reason, event.message))
            .collect();
        let mut to_evict = Vec::new();
        for action in decisions.actions {
            match action {
                Action::Evict { pod, .. } => to_evict.push(pod.name().into()),
                Action::Store { key, learned, .. } => {
                    let object: LearnedSize = parse(
                        json!({"metadata": {"namespace": key.namespace(), "name": key.name()}, "spec": learned}),
                    );
                    replicas
                        .iter_mut()
                        .for_each(|replica| replica.state.apply(&object));
                    self.stored.insert(key, learned);
                }
            }
        }
        to_evict
    }
}

/// What its driver would report of a pod's memory.
pub fn usage_of(pod: &Pod) -> Value {
    let Some(sizing) = pod.sizing else {
        return json!({});
    };
    let (wanted, reads_total) = match sizing.program {
        Program::NeedsGib(gib) => (Bytes::gib(gib), false),
        Program::LogsTotal(gib) => (Bytes::gib(gib), true),
        Program::FillsCache => {
            let held = Bytes::gib(pod.gib);
            return json!({"peakBytes": held, "refused": {"count": 1, "heldBytes": held, "askedBytes": Bytes::mib(2)}});
        }
        Program::TakesPercent(percent, reads_total) => {
            (Bytes(Bytes::gib(pod.gib).0 * percent / 100), reads_total)
        }
    };
    match wanted <= Bytes::gib(pod.gib) {
        true => json!({"peakBytes": wanted, "readsTotal": reads_total}),
        false => json!({"refused": {"count": 1, "askedBytes": wanted}, "readsTotal": reads_total}),
    }
}

/// Adds what the webhook and the kubelet would to the object of a pod with autosize.
pub fn add_sizing(pod: &Pod, object: &mut Value) {
    let Some(sizing) = pod.sizing else { return };
    let size = GivenSize {
        written_bytes: Bytes::gib(sizing.written_gib),
        given_bytes: Bytes::gib(pod.gib),
        learned_bytes: sizing.learned,
        ..GivenSize::default()
    };
    let annotations = &mut object["metadata"]["annotations"];
    annotations[AUTOSIZE_ANNOTATION] = json!(sizing.mode);
    annotations[GIVEN_SIZES_ANNOTATION] = json!(json!({"main": size}).to_string());
    let claim = json!(format!("{CLAIM_PREFIX}0"));
    object["spec"]["containers"] =
        json!([{"name": "main", "resources": {"claims": [{"name": claim}]}}]);
    object["spec"]["resourceClaims"][0]["name"] = claim.clone();
    object["status"]["resourceClaimStatuses"][0]["name"] = claim;
    if pod.gpu.is_some() && !usage_of(pod)["peakBytes"].is_null() {
        object["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    }
}
