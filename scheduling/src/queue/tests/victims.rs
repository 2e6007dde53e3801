use fastrand::Rng;
use k8s_openapi::api::{
    core::v1 as core, policy::v1::PodDisruptionBudget, resource::v1::ResourceClaim,
};
use serde_json::{Value, json};

use crate::{
    allocator::{Against, Allocator, Fit},
    model::OLD_TAINT,
    model::{ObjectKey, Waiting},
    preemption::{self, Obstacle},
    queue::{Outcome, Queue, Settings},
    state::{ClusterState, fixtures::*},
};

/// Adds a running pod that has the label `app=tenant`.
fn bind(state: &mut ClusterState, name: &str, node: &str, claim: &ObjectKey, priority: i32) {
    state.apply::<core::Pod>(&parse(json!({
        "metadata": {"namespace": "ns", "name": name, "uid": name, "labels": {"app": "tenant"}},
        "spec": {
            "nodeName": node,
            "priority": priority,
            "containers": [],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": claim.name()}],
        },
        "status": {"phase": "Running"},
    })));
}

/// Each tenant is a GPU of `n0`, a size in Gi and a priority. They are named `t0`, `t1` and so on.
fn with_tenants(gpus: &str, bound_pods: &[(u32, u32, i32)]) -> ClusterState {
    let mut state = cluster(&[gpus]);
    for (number, (gpu, gib, priority)) in bound_pods.iter().enumerate() {
        let claim = state.allocate("n0", &format!("g{gpu}"), &format!("{gib}Gi"), 0);
        bind(&mut state, &format!("t{number}"), "n0", &claim, *priority);
    }
    state
}

fn waiting<'a>(state: &'a mut ClusterState, key: &ObjectKey) -> &'a mut Waiting {
    state.pod_mut(key).waiting.as_mut().unwrap()
}

/// It has priority 10.
fn add_preemptor(state: &mut ClusterState, devices: Value) -> ObjectKey {
    let key = state.add_pending_pod(devices);
    state.pod_mut(&key).priority = 10;
    waiting(state, &key).unschedulable = true;
    key
}

fn allow_disruptions(state: &mut ClusterState, name: &str, allowed: i32) {
    state.apply::<PodDisruptionBudget>(&parse(json!({
        "metadata": {"namespace": "ns", "name": name},
        "spec": {"selector": {"matchLabels": {"app": "tenant"}}},
        "status": {"disruptionsAllowed": allowed},
    })));
}

fn victims(state: &ClusterState, key: &ObjectKey) -> Result<Vec<ObjectKey>, Obstacle> {
    let verdict = Queue::preview(state, None, Settings::default(), start_time())
        .remove(key)
        .unwrap();
    match verdict.outcome {
        Outcome::Preempts(_, room) => Ok(room.victims.iter().map(Into::into).collect()),
        _ => Err(verdict.obstacle.unwrap_or(Obstacle::NotHelpful)),
    }
}

fn named(names: &[&str]) -> Result<Vec<ObjectKey>, Obstacle> {
    Ok(names.iter().map(|name| key(name)).collect())
}

fn remove(state: &mut ClusterState, pod: &ObjectKey) {
    let claim = state.pods()[pod].claims[0].claim.clone().unwrap();
    state.delete::<ResourceClaim>(key(&claim));
    state.delete::<core::Pod>(pod.clone());
}

#[test]
fn the_victims_are_the_lowest_and_then_the_fewest_and_smallest() {
    let no_use = Err(Obstacle::NotHelpful);
    for (gpus, bound_pods, devices, expected) in [
        (
            "t4",
            &[(0, 10, 0), (0, 4, 0)][..],
            share_of("3Gi"),
            named(&["t1"]),
        ),
        (
            "t4",
            &[(0, 2, 0), (0, 2, 0), (0, 10, 0)],
            share_of("4Gi"),
            named(&["t2"]),
        ),
        (
            "t4",
            &[(0, 2, 0), (0, 2, 0), (0, 10, 1)],
            share_of("4Gi"),
            named(&["t0", "t1"]),
        ),
        (
            "t4:2",
            &[(0, 7, 0), (0, 7, 0), (1, 14, 0)],
            whole_gpus(1),
            named(&["t2"]),
        ),
        (
            "t4:3",
            &[(0, 1, 0), (1, 1, 0), (1, 1, 0), (2, 1, 0)],
            whole_gpus(2),
            named(&["t0", "t3"]),
        ),
        ("t4", &[(0, 14, 10)], share_of("3Gi"), no_use.clone()),
        (
            "t4",
            &[(0, 13, 10), (0, 1, 0)],
            share_of("3Gi"),
            no_use.clone(),
        ),
        ("t4", &[(0, 14, 0)], share_of("20Gi"), no_use.clone()),
        ("t4", &[(0, 7, 0)], share_of("3Gi"), no_use),
    ] {
        let mut state = with_tenants(gpus, bound_pods);
        let preemptor = add_preemptor(&mut state, devices);
        assert_eq!(victims(&state, &preemptor), expected, "{bound_pods:?}");
    }
}

#[test]
fn a_shared_claim_is_freed_only_with_all_its_pods() {
    for (priority, expected) in [(0, named(&["a", "b"])), (10, Err(Obstacle::NotHelpful))] {
        let mut state = cluster(&["t4"]);
        let claim = state.allocate("n0", "g0", "14Gi", 0);
        bind(&mut state, "a", "n0", &claim, 0);
        bind(&mut state, "b", "n0", &claim, priority);
        let preemptor = add_preemptor(&mut state, share_of("3Gi"));
        assert_eq!(victims(&state, &preemptor), expected);
    }
}

#[test]
fn a_disruption_budget_has_to_allow_the_whole_set() {
    let mut state = with_tenants("t4", &[(0, 7, 0), (0, 7, 0)]);
    let preemptor = add_preemptor(&mut state, whole_gpus(1));
    allow_disruptions(&mut state, "first", 1);
    assert_eq!(victims(&state, &preemptor), Err(Obstacle::DisruptionBudget));
    allow_disruptions(&mut state, "first", 2);
    assert_eq!(victims(&state, &preemptor), named(&["t0", "t1"]));
    allow_disruptions(&mut state, "second", 2);
    assert_eq!(victims(&state, &preemptor), Err(Obstacle::DisruptionBudget));
}

#[test]
fn nobody_is_evicted_for_a_pod_that_may_not_preempt_or_might_not_start() {
    let port = json!([{"name": "a", "ports": [{"containerPort": 80, "hostPort": 80}]}]);
    let lacks_devices =
        "0/1 nodes are available: 1 cannot allocate all claims. still not schedulable";
    for (field, value, message, expected) in [
        (
            "preemptionPolicy",
            json!("Never"),
            lacks_devices,
            Err(Obstacle::NotHelpful),
        ),
        (
            "schedulerName",
            json!("volcano"),
            lacks_devices,
            Err(Obstacle::NotHelpful),
        ),
        (
            "nodeSelector",
            json!({"pool": "other"}),
            "",
            Err(Obstacle::NotHelpful),
        ),
        (
            "overhead",
            json!({"cpu": "65"}),
            "",
            Err(Obstacle::NotHelpful),
        ),
        (
            "initContainers",
            port.clone(),
            lacks_devices,
            named(&["t0"]),
        ),
        (
            "initContainers",
            port,
            "0/1 nodes are available: 1 node(s) didn't have free ports for the requested pod ports.",
            Err(Obstacle::OtherConstraints),
        ),
    ] {
        let mut state = with_tenants("t4", &[(0, 14, 0)]);
        let preemptor = add_preemptor(&mut state, share_of("3Gi"));
        let claims = [json!({"name": "gpu", "resourceClaimName": preemptor.name()})];
        state.apply::<core::Pod>(&parse(json!({
            "metadata": {"namespace": "ns", "name": preemptor.name()},
            "spec": {"containers": [], "priority": 10, "resourceClaims": claims, field: value},
            "status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]},
        })));
        assert_eq!(victims(&state, &preemptor), expected, "{field}");
    }
}

fn random_case(seed: u64) -> (ClusterState, ObjectKey) {
    let mut rng = Rng::with_seed(seed);
    let mut bound_pods = Vec::new();
    for gpu in 0..3 {
        let mut free = 14;
        while free > rng.u32(..3) {
            let gib = rng.u32(1..=free.min(9));
            bound_pods.push((gpu, gib, rng.choice([-5, 0, 0, 5, 10, 20]).unwrap()));
            free -= gib;
        }
    }
    let mut state = with_tenants("t4:3", &bound_pods);
    if rng.u8(..3) == 0 {
        allow_disruptions(&mut state, "budget", rng.i32(1..4));
    }
    let devices = match rng.u32(..10) {
        count @ 1..=2 => whole_gpus(count.into()),
        _ => share_of(&format!("{}Gi", rng.u32(3..14))),
    };
    let preemptor = add_preemptor(&mut state, devices);
    (state, preemptor)
}

#[test]
fn victims_are_lower_and_enough_and_none_could_be_spared() {
    let mut preemptions = 0;
    for seed in 0..300 {
        let fits_without = |gone: Vec<&ObjectKey>| {
            let (mut state, preemptor) = random_case(seed);
            gone.into_iter().for_each(|pod| remove(&mut state, pod));
            let allocator =
                Allocator::for_specs(&state, [&state.claims()[&preemptor].spec]).unwrap();
            matches!(
                allocator.fit(&state.nodes()[0], Against::Allocated),
                Fit::Yes(_)
            )
        };
        let (state, preemptor) = random_case(seed);
        let lower = state
            .pods()
            .iter()
            .filter(|(_, pod)| pod.priority < 10)
            .map(|(key, _)| key);
        let victims = match victims(&state, &preemptor) {
            Ok(victims) => victims,
            Err(obstacle) => {
                assert_eq!(
                    fits_without(lower.collect()),
                    obstacle == Obstacle::DisruptionBudget,
                    "seed {seed}"
                );
                continue;
            }
        };
        preemptions += 1;
        assert!(
            victims
                .iter()
                .all(|victim| state.pods()[victim].priority < 10),
            "seed {seed}"
        );
        assert!(
            state
                .disruption_budgets()
                .values()
                .all(|budget| victims.len() <= budget.allowed),
            "seed {seed}"
        );
        assert!(fits_without(victims.iter().collect()), "seed {seed}");
        for spared in &victims {
            assert!(
                !fits_without(victims.iter().filter(|victim| *victim != spared).collect()),
                "seed {seed}"
            );
        }
    }
    assert!(preemptions > 150, "{preemptions}");
}

#[test]
fn a_pod_preempts_where_its_volume_is_whatever_the_scheduler_has_said() {
    let bound = json!({"volumeName": "disk"});
    let of_class = |name| json!({"storageClassName": name});
    for (claim, expected) in [
        (Some(bound), named(&["on-n1"])),
        (Some(of_class("later")), named(&["on-n1"])),
        (Some(of_class("at-once")), Err(Obstacle::NotHelpful)),
        (None, Err(Obstacle::NotHelpful)),
    ] {
        // The first node has a lower pod, and the last one has room.
        let mut state = cluster(&["t4"; 3]);
        state.apply::<core::Node>(&parse(json!({
            "metadata": {"name": "n1", "labels": {"zone": "b"}},
            "status": {"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}},
        })));
        for (node, priority) in [("n0", -5), ("n1", 0)] {
            let claim = state.allocate(node, "g0", "14Gi", 0);
            bind(&mut state, &format!("on-{node}"), node, &claim, priority);
        }
        let in_zone =
            json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]});
        state.apply::<core::PersistentVolume>(&parse(json!({
            "metadata": {"name": "disk"},
            "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}}},
        })));
        for (name, mode) in [("later", "WaitForFirstConsumer"), ("at-once", "Immediate")] {
            state.apply::<k8s_openapi::api::storage::v1::StorageClass>(&parse(json!({
                "metadata": {"name": name},
                "provisioner": "disks",
                "volumeBindingMode": mode,
                "allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["b"]}]}],
            })));
        }
        if let Some(spec) = &claim {
            state.apply::<core::PersistentVolumeClaim>(&parse(json!({
                "metadata": {"namespace": "ns", "name": "data"},
                "spec": spec,
                "status": {"phase": if spec["volumeName"].is_null() { "Pending" } else { "Bound" }},
            })));
        }
        let preemptor = add_preemptor(&mut state, share_of("3Gi"));
        waiting(&mut state, &preemptor).volume_claims = vec!["data".into()];
        assert_eq!(victims(&state, &preemptor), expected, "{claim:?}");
    }
}

#[test]
fn preemptors_together_keep_to_a_disruption_budget() {
    let mut state = with_tenants("t4:3", &[(0, 14, 0), (1, 14, 0), (2, 14, 0)]);
    allow_disruptions(&mut state, "first", 1);
    let pods = [(); 2].map(|()| add_preemptor(&mut state, whole_gpus(1)));
    assert_eq!(victims(&state, &pods[0]).unwrap().len(), 1);
    assert_eq!(victims(&state, &pods[1]), Err(Obstacle::DisruptionBudget));
}

#[test]
fn the_claim_of_a_pod_that_has_just_gone_makes_nobody_a_victim() {
    let mut state = with_tenants("t4", &[(0, 7, 0), (0, 7, 0)]);
    let preemptor = add_preemptor(&mut state, share_of("3Gi"));
    state.delete::<core::Pod>(key("t0"));
    assert_eq!(victims(&state, &preemptor), Err(Obstacle::NotHelpful));
}

#[test]
fn the_taint_of_the_last_release_is_removed() {
    let mut state = cluster(&["t4"]);
    state.apply::<core::Node>(&parse(json!({
        "metadata": {"name": "n0"},
        "spec": {"taints": [{"key": OLD_TAINT, "value": "u", "effect": "NoSchedule"}]},
    })));
    let decisions = Queue::new(Settings::default()).step(&state, None, start_time());
    assert!(matches!(
        decisions.preemption[..],
        [preemption::Action::RemoveOldTaint(_)]
    ));
}
