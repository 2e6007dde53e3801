//! Pods are moved for one that waits only because the free memory is scattered.

use fastrand::Rng;
use k8s_openapi::api::{core::v1 as core, policy::v1::PodDisruptionBudget, resource::v1 as api};
use serde_json::{Value, json};

use super::world::*;
use crate::{
    model::GpuStrategy,
    queue::{Outcome, Queue, Settings},
    state::{ClusterState, fixtures::*},
};

fn moving() -> Settings {
    Settings {
        may_move: true,
        default_gpu_strategy: GpuStrategy::Spread,
        ..Settings::default()
    }
}

/// Each tenant is on a node and a GPU, and has so many GiB. `edit` changes the first one.
fn with_tenants(
    nodes: &[&str],
    tenants: &[(usize, usize, u64)],
    edit: impl Fn(&mut Value),
) -> ClusterState {
    let mut state = cluster(nodes);
    for (number, (node, gpu, gib)) in tenants.iter().enumerate() {
        let (name, node, size) = (format!("t{number}"), format!("n{node}"), format!("{gib}Gi"));
        let metadata = json!({"namespace": "ns", "name": name, "uid": name});
        state.apply::<api::ResourceClaimTemplate>(&parse(json!({
            "metadata": metadata, "spec": {"spec": {"devices": share_of(&size)}},
        })));
        let result = allocation_result(&node, &format!("g{gpu}"), &size, 0);
        state.apply::<api::ResourceClaim>(&parse(json!({
            "metadata": metadata,
            "spec": {"devices": share_of(&size)},
            "status": {"allocation": {"devices": {"results": [result]}}},
        })));
        let mut pod = json!({
            "metadata": metadata,
            "spec": {"containers": [], "nodeName": node, "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}]},
            "status": {"phase": "Running", "resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]},
        });
        pod["metadata"]["labels"] = json!({"app": name});
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": true}]);
        if number == 0 {
            edit(&mut pod);
        }
        state.apply::<core::Pod>(&parse(pod));
    }
    state
}

fn moves_for(mut state: ClusterState, devices: Value) -> String {
    let key = state.add_pending_pod(devices);
    let Outcome::Preempts(_, room) = Queue::preview(&state, None, moving(), start_time())
        .remove(&key)
        .unwrap()
        .outcome
    else {
        return String::new();
    };
    let moves = room
        .moves
        .iter()
        .map(|each| format!("{} to {}", each.pod.name, each.destination()));
    moves.collect::<Vec<_>>().join(", ")
}

#[test]
fn the_fewest_pods_move_and_only_if_each_has_a_place() {
    for (nodes, tenants, devices, expected) in [
        (
            &["t4:2"][..],
            &[(0, 0, 3), (0, 0, 3), (0, 1, 3)][..],
            whole_gpus(1),
            "t2 to n0/g0",
        ),
        (
            &["t4", "t4"],
            &[(0, 0, 2), (0, 0, 2), (1, 0, 9)],
            whole_gpus(1),
            "t2 to n0/g0",
        ),
        (&["t4", "t4"], &[(0, 0, 8), (1, 0, 8)], whole_gpus(1), ""),
        // The smaller of two pods that would each do.
        (
            &["t4:2"],
            &[(0, 0, 5), (0, 0, 3), (0, 1, 9)],
            share_of("9Gi"),
            "t1 to n0/g1",
        ),
        // The one pod of a GPU has no place, so the two of another go to different GPUs.
        (
            &["t4:3"],
            &[(0, 0, 10), (0, 1, 4), (0, 1, 4), (0, 2, 10)],
            whole_gpus(1),
            "t1 to n0/g0, t2 to n0/g2",
        ),
        (
            &["t4:4"],
            &[(0, 1, 3), (0, 2, 2), (0, 3, 5), (0, 3, 5)],
            whole_gpus(3),
            "",
        ),
        (
            &["t4:4"],
            &[(0, 1, 2), (0, 2, 2), (0, 3, 5), (0, 3, 5)],
            whole_gpus(3),
            "t0 to n0/g3, t1 to n0/g3",
        ),
    ] {
        assert_eq!(
            moves_for(with_tenants(nodes, tenants, |_| {}), devices),
            expected,
            "{tenants:?}"
        );
    }
}

#[test]
fn a_pod_stays_unless_it_may_go_and_its_replacement_is_sure_to_follow() {
    const SAFE: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
    let job = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true}]);
    let scratch = json!([{"name": "scratch", "emptyDir": {}}]);
    for (metadata, spec, moves) in [
        (json!({}), json!({}), true),
        (json!({"ownerReferences": null}), json!({}), false),
        (json!({"ownerReferences": job}), json!({}), false),
        (
            json!({"ownerReferences": job, "annotations": {SAFE: "true"}}),
            json!({}),
            true,
        ),
        (json!({"annotations": {SAFE: "false"}}), json!({}), false),
        (
            json!({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}),
            json!({}),
            false,
        ),
        (
            json!({"annotations": {"tranche.dev/placement": "off"}}),
            json!({}),
            false,
        ),
        (
            json!({"annotations": {"tranche.dev/moved-from": "n9/g0"}}),
            json!({}),
            false,
        ),
        (
            json!({"annotations": {"tranche.dev/moved-from": "n9/g0"}, "creationTimestamp": "1969-12-31T22:00:00Z"}),
            json!({}),
            true,
        ),
        (
            json!({"annotations": {"tranche.dev/moved-from": "n1/g0"}, "creationTimestamp": "1969-12-31T22:00:00Z"}),
            json!({}),
            false,
        ),
        (json!({}), json!({"priority": 1}), false),
        (
            json!({}),
            json!({"terminationGracePeriodSeconds": 601}),
            false,
        ),
        (json!({}), json!({"topologySpreadConstraints": [{}]}), false),
        (json!({}), json!({"nodeSelector": {"disk": "ssd"}}), false),
        (json!({}), json!({"volumes": scratch}), false),
        (
            json!({}),
            json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "lost"}}]}),
            false,
        ),
        (
            json!({}),
            json!({"containers": [{"ports": [{"hostPort": 80}]}]}),
            false,
        ),
    ] {
        let mut state = with_tenants(&["t4", "t4"], &[(0, 0, 3), (1, 0, 3)], |pod| {
            for (part, fields) in [("metadata", &metadata), ("spec", &spec)] {
                pod[part]
                    .as_object_mut()
                    .unwrap()
                    .extend(fields.as_object().unwrap().clone());
            }
        });
        state.pod_mut(&key("t1")).mobility = None;
        let expected = if moves { "t0 to n1/g0" } else { "" };
        assert_eq!(
            moves_for(state, whole_gpus(1)),
            expected,
            "{metadata} {spec}"
        );
    }
}

#[test]
fn a_disruption_budget_sends_the_search_to_other_pods() {
    let mut state = with_tenants(&["t4:2"], &[(0, 0, 3), (0, 1, 3), (0, 1, 3)], |_| {});
    state.apply::<PodDisruptionBudget>(&parse(json!({
        "metadata": {"namespace": "ns", "name": "keep"},
        "spec": {"selector": {"matchLabels": {"app": "t0"}}},
        "status": {"disruptionsAllowed": 0},
    })));
    assert_eq!(moves_for(state, whole_gpus(1)), "t1 to n0/g0, t2 to n0/g0");
}

fn replica(owner: &'static str, gib: u64) -> Pod {
    Pod {
        owner: Some(owner),
        ..pod("a", 0, gib)
    }
}

#[test]
fn the_room_of_a_replacement_is_kept_from_rivals_through_a_change_of_leader_and_under_a_budget() {
    let mut world = World::new(1, 2, moving());
    world.set_budget("a", 14);
    world.start([replica("x", 7), replica("y", 7)]);
    let whole = world.add(pod("b", 0, 14));
    while world.evictions.is_empty() {
        assert!(world.second < 30, "{:?}", world.verdicts);
        world.run(1);
    }
    // The replacement has no budget until the old pod has gone.
    let rival = world.add(pod("b", 0, 7));
    world.change_leader();
    world.run(20);
    assert!(world.is_running(&whole));
    assert!(!world.is_running(&rival));
    assert_eq!((world.victims(), world.pods.len()), (1, 4));
    let moved = world
        .pods
        .values()
        .find(|pod| pod.moved_from.is_some())
        .unwrap();
    assert_eq!(
        (moved.moved_from.as_deref(), &moved.gpu),
        (Some("n0/g0"), &Some(("n0".into(), 1)))
    );
    assert!(world.nodes["n0"].destinations.is_empty());
}

#[test]
fn a_pod_that_is_slow_to_end_is_waited_for_by_the_blocked_pod_and_by_its_own_replacement() {
    let mut world = World::new(1, 3, moving());
    world.set_budget("a", 12);
    let slow = |owner| Pod {
        grace: 200,
        ..replica(owner, 3)
    };
    world.start([slow("x"), slow("y"), slow("z"), pod("a", -1, 3)]);
    let whole = world.add(pod("b", 0, 14));
    world.run(220);
    assert_eq!((world.victims(), world.is_running(&whole)), (1, true));
    assert!(world.pods.keys().all(|name| world.is_running(name)));
}

#[test]
fn a_replacement_that_the_scheduler_is_slow_to_take_preempts_nobody() {
    let mut world = World::new(1, 2, moving());
    let bare = Pod {
        priority: -1,
        ..pod("a", 0, 7)
    };
    world.start([replica("x", 7), bare]);
    let whole = world.add(pod("b", 0, 14));
    while world.evictions.is_empty() {
        assert!(world.second < 30, "{:?}", world.verdicts);
        world.run(1);
    }
    let new = world.pods.keys().last().unwrap().clone();
    let stored = world.pods.get_mut(&new).unwrap();
    (stored.is_passed_over, stored.is_turned_down) = (true, true);
    world.run(40);
    assert_eq!((world.victims(), world.is_running(&whole)), (1, true));
}

#[test]
fn nobody_moves_by_default_or_where_a_pod_is_ending_anyway() {
    for (settings, is_ending) in [
        (
            Settings {
                may_move: false,
                ..moving()
            },
            false,
        ),
        (moving(), true),
    ] {
        let mut world = World::new(1, 2, settings);
        let [_, bare] = world.start([replica("x", 3), pod("a", 0, 3)]);
        if is_ending {
            world.terminate(&bare, 20);
        }
        let whole = world.add(pod("b", 0, 14));
        world.run(30);
        assert_eq!((world.victims(), world.is_running(&whole)), (0, is_ending));
    }
}

/// Returns the number of moves.
fn run_one(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let settings = Settings {
        max_stand_ins: rng.usize(..2),
        ..moving()
    };
    let mut world = World::new(2, 2, settings);
    world.rng = rng.fork();
    world.max_delay = rng.u64(..=2);
    world.set_budget("a", rng.u64(20..60));
    for owner in ["s", "t", "u", "v", "w", "x", "y", "z"] {
        world.add(replica(owner, rng.u64(2..6)));
    }
    world.run(30);
    for second in 0..120 {
        match rng.u8(..12) {
            0 if second < 50 => drop(world.add(pod("b", 0, rng.u64(6..=14)))),
            1 if rng.bool() => world.change_leader(),
            _ => {}
        }
        world.run(1);
    }
    for eviction in &world.evictions {
        assert!(
            world.is_running(&eviction.preemptor),
            "seed {seed}: {eviction:?} was in vain"
        );
        for victim in &eviction.victims {
            assert!(victim.moved_from.is_none(), "seed {seed}: moved twice");
            let (name, new) = world
                .pods
                .iter()
                .find(|(_, pod)| pod.owner == victim.owner)
                .unwrap();
            let (node, gpu) = new
                .gpu
                .clone()
                .unwrap_or_else(|| panic!("seed {seed}: {name} waits"));
            let is_as_planned = |each: &tranche_api::kept_room::Move| {
                each.destination() == format!("{node}/g{gpu}")
            };
            assert!(
                eviction.moves.iter().any(is_as_planned),
                "seed {seed}: {new:?} {eviction:?}"
            );
        }
    }
    let is_clean = |node: &Node| node.rooms.is_empty() && node.destinations.is_empty();
    assert!(world.nodes.values().all(is_clean), "seed {seed}");
    world.victims()
}

#[test]
fn every_moved_pod_runs_again_where_it_was_to_and_none_moves_twice_or_in_vain() {
    let seeds = std::env::var("TRANCHE_SEEDS").map_or(12, |count| count.parse().unwrap());
    let moves: u64 = (0..seeds).map(|seed| run_one(seed) as u64).sum();
    assert!(moves > seeds / 2, "{moves}");
}
