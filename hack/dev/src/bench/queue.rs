//! This part of the controller's benchmark times the leader's whole pass over a long queue, a
//! webhook's decision meanwhile, and `plan` under a budget. All of it runs in this process.

use std::{
    hint::black_box,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde_json::{Value, from_value, json};
use tranche_api::products;
use tranche_scheduling::{
    advertise::{Advertiser, Role},
    autoscaling::NodeGroup,
    autosize::Autosizer,
    budget::{self, NewClaim},
    lost_gpus::LostGpus,
    model::{Now, ObjectKey},
    placement::free_gpu_taint,
    preemption::idle_events,
    queue::{self, Decisions, Outcome, Queue, Settings},
    quota::QuotaStatuses,
    repair::Repairs,
    simulation::{self, Simulation},
    state::{ClusterState, SharedState},
    translate::templates::TemplateTimers,
};
use tranche_tests::manifest::{self, *};

use super::report::{Report, percentile, timed};
use crate::hollow::{self, HollowNode};

const PODS_PER_NODE: usize = 20;
const TEAMS: usize = 125;
const NODE_GPUS: [&str; 3] = ["t4:8", "l4:8", "a10g:8"];
const SIZES_MIB: [u64; 8] = [512, 1024, 1500, 2048, 2500, 3072, 3500, 4096];
const PASSES: usize = 20;
const CALL_INTERVAL: Duration = Duration::from_millis(2);

pub fn run(report: &mut Report) -> Result<()> {
    let small = time_passes(&Model::new(500, 500, false)?.state, 500)?;
    let large = Model::new(5000, 5000, false)?.state;
    let times = time_passes(&large, 5000)?;
    report.add("500 nodes: whole pass, p50", percentile(&small, 50), "ms");
    report.add("5000 nodes: whole pass, p50", percentile(&times, 50), "ms");
    report.add(
        "5000 nodes: whole pass, p100",
        percentile(&times, 100),
        "ms",
    );
    report.add(
        "whole pass, ten times the nodes and pods",
        percentile(&times, 50) / percentile(&small, 50),
        "x",
    );
    let with_few_pods = time_passes(&Model::new(5000, 500, false)?.state, 500)?;
    report.add(
        "5000 nodes: whole pass, ten times the waiting pods alone",
        percentile(&times, 50) / percentile(&with_few_pods, 50),
        "x",
    );
    let calls = time_webhook_during_passes(large)?;
    report.add(
        "5000 nodes: a budget's check during passes, p99",
        percentile(&calls, 99),
        "ms",
    );

    let times = time_passes(&Model::new(5000, 5000, true)?.state, 5000)?;
    report.add(
        "5000 nodes: whole pass with searches for victims, p50",
        percentile(&times, 50),
        "ms",
    );
    report.add(
        "5000 nodes: whole pass with searches for victims, p100",
        percentile(&times, 100),
        "ms",
    );

    let [few, many] = [time_plan(1000)?, time_plan(10_000)?];
    report.add(
        "plan, 10000 pods under a budget",
        many.as_secs_f64() * 1e3,
        "ms",
    );
    report.add("plan, ten times the pods", many.div_duration_f64(few), "x");
    Ok(())
}

/// All pods belong to teams whose budgets are used up. For each ten pods that their budgets hold,
/// one pod of a kind of its own fits nowhere.
struct Model {
    state: ClusterState,
}

impl Model {
    /// With `has_lower_pods`, each node has a pod of lower priority whose end would not help.
    fn new(nodes: usize, held: usize, has_lower_pods: bool) -> Result<Self> {
        let mut model = Self {
            state: hollow::cluster_state(&[])?,
        };
        let mut rng = Rng::with_seed(1);
        let team = |number: usize| format!("team-{}", number % (TEAMS * nodes / 5000));
        for number in 0..nodes {
            let cards = products::parse_list(NODE_GPUS[number % NODE_GPUS.len()])?;
            let node = HollowNode::large(format!("node-{number}"), &cards);
            node.add_to(&mut model.state)?;
            for (position, gpu) in node.devices.iter().cycle().take(PODS_PER_NODE).enumerate() {
                let mib = SIZES_MIB[rng.usize(..SIZES_MIB.len())];
                let status = allocation(&node.name, &gpu.name, &format!("{mib}Mi"), 0);
                let (namespace, priority) = match has_lower_pods && position == 0 {
                    true => ("spare-time".into(), -1),
                    false => (team(rng.usize(..)), 0),
                };
                let running = json!({"spec": {"nodeName": node.name, "priority": priority}, "status": {"phase": "Running"}});
                model.add_pod(&namespace, mib, Some(status), running)?;
            }
            if number < held {
                model.add_pod(
                    &team(number),
                    SIZES_MIB[number % SIZES_MIB.len()],
                    None,
                    json!({}),
                )?;
            }
            model
                .state
                .apply(&from_value::<core::ResourceQuota>(in_namespace(
                    &team(number),
                    manifest::budget("1Gi"),
                ))?);
        }
        let turned_down =
            json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}});
        for kind in 0..held as u64 / 10 {
            model.add_pod(
                "no-budget",
                22_000 + kind,
                Some(json!({})),
                turned_down.clone(),
            )?;
        }
        Ok(model)
    }

    /// The pod gets a claim if there is a patch for one.
    fn add_pod(
        &mut self,
        namespace: &str,
        mib: u64,
        claim_patch: Option<Value>,
        patch: Value,
    ) -> Result<()> {
        let name = format!("a-workload-of-some-team-{:010x}", self.state.pods().count());
        let (template_name, devices) = (format!("share-{mib}"), one(share(&format!("{mib}Mi"), 0)));
        if !self
            .state
            .templates()
            .contains_key(&ObjectKey::new(namespace, &template_name))
        {
            let template = in_namespace(namespace, template(&template_name, devices.clone()));
            self.state
                .apply(&from_value::<api::ResourceClaimTemplate>(template)?);
        }
        let mut pod = with(
            in_namespace(namespace, pod_from(&name, "", &template_name)),
            patch,
        );
        let uid = products::made_up_uuid(&name);
        pod["metadata"]["uid"] = json!(uid);
        if let Some(claim_patch) = claim_patch {
            let mut claim = with(in_namespace(namespace, claim(&name, devices)), claim_patch);
            claim["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": true}]);
            self.state.apply(&from_value::<api::ResourceClaim>(claim)?);
            pod["status"]["resourceClaimStatuses"] =
                json!([{"name": "gpu", "resourceClaimName": name}]);
        }
        self.state.apply(&from_value::<core::Pod>(pod)?);
        Ok(())
    }
}

fn in_namespace(namespace: &str, object: Value) -> Value {
    with(object, json!({"metadata": {"namespace": namespace}}))
}

/// All that the leader decides, as one that has just taken over.
struct Leader {
    queue: Queue,
    templates: TemplateTimers,
    advertiser: Advertiser,
    quotas: QuotaStatuses,
    repairs: Repairs,
    lost_gpus: LostGpus,
    autosizer: Autosizer,
}

impl Leader {
    fn new() -> Self {
        Self {
            queue: Queue::new(Settings::default()),
            templates: TemplateTimers::default(),
            advertiser: Advertiser::default(),
            quotas: QuotaStatuses::default(),
            repairs: Repairs::default(),
            lost_gpus: LostGpus::default(),
            autosizer: Autosizer::new(Duration::ZERO),
        }
    }

    /// Returns how many pods are held by their budgets, and how many more have an explanation.
    fn pass(&mut self, state: &ClusterState) -> (usize, usize) {
        let now = Now::read_clocks();
        black_box(self.queue.gated_pods.retire_nominations(state, now));
        let Decisions {
            verdicts,
            may_create_claims,
            ..
        } = self.queue.step(state, None, now);
        black_box((
            self.templates.step(state, &may_create_claims, now.instant),
            self.advertiser.step(state, Role::Nothing, now.instant),
            free_gpu_taint::changes(state, true),
            self.quotas.step(state, now.instant),
            self.repairs.step(state, &may_create_claims, now),
            self.lost_gpus.step(state, None, now.instant),
            queue::Report::of(state, &verdicts, now.timestamp),
            budget::quota_events(state),
            idle_events(state, true, now.timestamp),
            self.autosizer.step(state, &verdicts, now),
        ));
        let held = verdicts
            .values()
            .filter(|verdict| matches!(verdict.outcome, Outcome::HeldByBudget))
            .count();
        let explained = verdicts
            .values()
            .filter(|verdict| verdict.explanation.is_some())
            .count();
        (held, explained - held)
    }
}

/// The first pass, which finds nothing cached, is among them.
fn time_passes(state: &ClusterState, held: usize) -> Result<Vec<Duration>> {
    let mut leader = Leader::new();
    let time_one = |_| {
        let (took, counts) = timed(|| leader.pass(state));
        ensure!(
            counts == (held, held / 10),
            "the held and the other waiting pods are {counts:?}"
        );
        Ok(took)
    };
    (0..PASSES).map(time_one).collect()
}

/// The passes follow each other with no pause, and a watch keeps asking for the lock.
fn time_webhook_during_passes(state: ClusterState) -> Result<Vec<Duration>> {
    let spec = state
        .templates()
        .iter()
        .min_by_key(|(key, _)| *key)
        .map(|(_, template)| template.spec.clone())
        .unwrap_or_default();
    let claim = NewClaim {
        key: ObjectKey::new("team-0", "new"),
        spec,
        owner: None,
    };
    let (shared, is_done) = (SharedState::new(state), AtomicBool::new(false));
    let mut calls = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut leader = Leader::new();
            (0..PASSES).for_each(|_| _ = shared.pass(|state| leader.pass(state)));
            is_done.store(true, Ordering::Relaxed);
        });
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                shared.write().update_cluster(|_| {});
                thread::sleep(CALL_INTERVAL);
            }
        });
        while !is_done.load(Ordering::Relaxed) {
            let (took, _) = timed(|| {
                let state = shared.read();
                black_box((
                    budget::admit(&state, &claim, &Default::default(), 0),
                    queue::check_turn(&state, None, &claim),
                ))
            });
            calls.push(took);
            thread::sleep(CALL_INTERVAL);
        }
    });
    Ok(calls)
}

fn time_plan(pods: usize) -> Result<Duration> {
    let mut state = hollow::cluster_state(&[])?;
    state.apply(&from_value::<core::ResourceQuota>(in_namespace(
        "team",
        manifest::budget("4000Ti"),
    ))?);
    state.apply(&from_value::<api::ResourceClaimTemplate>(in_namespace(
        "team",
        template("share", one(share("3Gi", 0))),
    ))?);
    let pod = from_value(in_namespace("team", pod_from("p", "", "share")))?;
    let settings = simulation::Settings {
        queue: Settings::default(),
        new_nodes: Some(NodeGroup::with_gpus(products::parse_list("t4:8")?)),
        now: Now::read_clocks(),
    };
    let mut simulation = Simulation::new(state, settings);
    let runs = |_: &usize| {
        matches!(
            simulation.place_pod(&pod, None),
            simulation::Outcome::Runs { .. }
        )
    };
    let (took, placed) = timed(|| (0..pods).filter(runs).count());
    ensure!(
        placed == pods,
        "the plan has placed {placed} of {pods} pods"
    );
    Ok(took)
}
