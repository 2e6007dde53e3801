use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde_json::json;
use tranche_api::names::MEMORY_BUDGET_KEY;

use super::world::*;
use crate::{
    budget::NewClaim,
    queue::{Outcome, Queue, Settings, check_turn},
    state::fixtures::*,
};

fn with_budget(gib: u64) -> World {
    let mut world = World::new(2, 2, Settings::default());
    world.set_budget("team", gib);
    world
}

fn sweep(gib: u64) -> Pod {
    Pod {
        is_owned: true,
        ..pod("team", -10, gib)
    }
}

#[test]
fn freed_budget_goes_to_the_highest_priority_even_if_it_comes_in_small_parts() {
    let mut world = with_budget(8);
    let running = world.start([sweep(4), sweep(4)]);
    (0..5).for_each(|_| drop(world.add(sweep(4))));
    let urgent = world.add(Pod {
        never_preempts: true,
        ..pod("team", 10, 8)
    });
    for name in running {
        world.run(5);
        world.remove(&name);
    }
    world.run(5);
    assert!(world.is_running(&urgent) && world.victims() == 0);
}

#[test]
fn a_pod_that_its_budget_holds_back_preempts_only_what_it_needs_of_its_own_namespace() {
    let mut world = with_budget(12);
    world.start([sweep(4), sweep(4), sweep(4), pod("other", -99, 4)]);
    let urgent = world.add(pod("team", 10, 7));
    world.run(20);
    assert!(world.is_running(&urgent));
    let victims = world
        .evictions
        .iter()
        .flat_map(|eviction| &eviction.victims);
    assert_eq!(
        victims.map(|victim| victim.namespace).collect::<Vec<_>>(),
        ["team"; 2]
    );
}

#[test]
fn no_second_pod_is_evicted_while_the_first_victims_claim_waits_for_its_deletion() {
    for seed in 0..20 {
        let mut world = with_budget(4);
        world.start([sweep(2), sweep(2)]);
        world.rng.seed(seed);
        world.max_delay = seed % 3;
        world.claim_deletion_delay = 6;
        world.add(sweep(2));
        let urgent = world.add(pod("team", 10, 2));
        world.run(50);
        assert!(world.is_running(&urgent), "seed {seed}");
        assert_eq!(world.victims(), 1, "seed {seed}");
    }
}

#[test]
fn a_victim_is_spared_if_the_budget_comes_free_before_its_eviction() {
    for claim_deletion_delay in [0, 6] {
        let mut world = with_budget(4);
        world.claim_deletion_delay = claim_deletion_delay;
        let [_, finishes] = world.start([sweep(2), pod("team", 99, 2)]);
        world.add(sweep(2));
        let urgent = world.add(pod("team", 10, 2));
        world.run_until_room_is_kept();
        world.remove(&finishes);
        world.run(30);
        assert!(world.is_running(&urgent));
        assert_eq!(world.victims(), 0, "{claim_deletion_delay}");
    }
}

#[test]
fn a_pod_that_has_spared_its_victims_leaves_no_budget_for_a_lower_one_to_preempt_for() {
    let mut world = World::new(1, 1, Settings::default());
    world.set_budget("team", 8);
    world.start([sweep(3), sweep(3)]);
    world.add(sweep(3));
    world.add(pod("team", 10, 7));
    world.run_until_room_is_kept();
    // Beside this pod, the one that has room kept can no longer fit.
    let intruder = world.add(pod("other", 99, 8));
    let lower = world.add(pod("team", 5, 1));
    world.run_until(|world| world.is_running(&intruder));
    for _ in 0..20 {
        assert!(world.nodes["n0"].rooms.is_empty(), "{:?}", world.verdicts);
        world.run(1);
    }
    assert!(!world.is_running(&lower) && world.victims() == 0);
}

#[test]
fn the_budget_of_a_victim_goes_to_its_preemptor_and_not_to_an_older_pod_of_that_priority() {
    let mut world = with_budget(4);
    world.start([sweep(4)]);
    let older = world.add(Pod {
        never_preempts: true,
        ..pod("team", 10, 4)
    });
    world.run(5);
    let preemptor = world.add(pod("team", 10, 4));
    world.run(30);
    assert!(world.is_running(&preemptor) && !world.is_running(&older));
    assert_eq!(world.victims(), 1);
}

#[test]
fn nobody_is_evicted_for_budget_if_the_pod_would_then_find_no_room() {
    let mut world = World::new(1, 1, Settings::default());
    world.set_budget("team", 10);
    world.start([sweep(4), pod("other", 99, 10)]);
    let urgent = world.add(pod("team", 10, 8));
    world.run(20);
    assert!(matches!(
        world.verdicts[&world.key(&urgent)].outcome,
        Outcome::HeldByBudget
    ));
    assert_eq!(world.victims(), 0);
}

#[test]
fn a_lower_pod_that_only_waits_for_room_gives_its_claim_back_and_stays() {
    let mut world = World::new(1, 1, Settings::default());
    world.set_budget("team", 10);
    world.start([pod("other", 99, 10)]);
    let waiting = world.add(sweep(8));
    world.run(5);
    assert!(world.pods[&waiting].claim.is_some());
    let urgent = world.add(pod("team", 10, 4));
    world.run(8);
    assert!(world.is_running(&urgent) && world.pods[&waiting].claim.is_none());
    assert_eq!(world.victims(), 0);
}

#[test]
fn a_pod_that_could_never_run_takes_nothing_and_holds_nobody_up() {
    for (budget, gib) in [(64, 60), (10, 12)] {
        let mut world = with_budget(budget);
        let huge = world.add(pod("team", 10, gib));
        world.run(5);
        world.start([sweep(5), sweep(5)]);
        assert!(world.pods[&huge].claim.is_none() && world.victims() == 0);
    }
}

#[test]
fn a_held_pod_is_not_nominated_until_it_has_its_claim() {
    let mut world = with_budget(2);
    let [first] = world.start([sweep(2)]);
    let held = world.add(sweep(2));
    world.run(400);
    assert!(world.pods[&held].nominated.is_none());
    assert!(world.replicas[0].state.nominations().is_empty());
    world.remove(&first);
    world.run(2);
    assert!(world.pods[&held].nominated.is_some());
}

#[test]
fn a_restored_claim_without_a_pod_is_taken_back_only_once_its_budget_is_needed() {
    for (limit, is_named, expected) in [("5Gi", false, 1), ("8Gi", false, 0), ("5Gi", true, 0)] {
        let mut state = cluster(&["t4"]);
        state.apply::<core::ResourceQuota>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "gpu"},
            "spec": {"hard": {MEMORY_BUDGET_KEY: limit}},
        })));
        let annotations = json!({"resource.kubernetes.io/pod-claim-name": "gpu"});
        state.apply::<api::ResourceClaim>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "restored", "annotations": annotations},
            "spec": {"devices": share_of("4Gi")},
        })));
        state.apply::<api::ResourceClaimTemplate>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "four"},
            "spec": {"spec": {"devices": share_of("4Gi")}},
        })));
        let mut add_pod = |name, reference| {
            state.apply::<core::Pod>(&parse(json!({
                "metadata": {"namespace": "ns", "name": name, "uid": name},
                "spec": {"containers": [], "resourceClaims": [reference]},
            })));
        };
        add_pod(
            "new",
            json!({"name": "gpu", "resourceClaimTemplateName": "four"}),
        );
        if is_named {
            add_pod(
                "user",
                json!({"name": "gpu", "resourceClaimName": "restored"}),
            );
        }
        let taken_back = |seconds| {
            let decisions = Queue::new(Settings::default()).step(
                &state,
                None,
                start_time().plus_seconds(seconds),
            );
            decisions.claims_to_take_back.len()
        };
        assert_eq!([taken_back(1), taken_back(9)], [0, expected], "{limit}");
    }
}

#[test]
fn a_claim_that_a_user_writes_comes_after_the_waiting_pods_that_are_no_lower() {
    for (priority, is_admitted) in [(10, false), (0, true), (-10, true)] {
        let mut world = with_budget(8);
        world.start([pod("team", 99, 6)]);
        world.add(pod("team", priority, 4));
        world.run(2);
        let claim = NewClaim {
            key: crate::model::ObjectKey::new("team", "by-hand"),
            spec: claim_spec(share_of("2Gi")).into(),
            owner: None,
        };
        let result = check_turn(&world.replicas[0].state, None, &claim);
        assert_eq!(result.is_ok(), is_admitted, "{priority}: {result:?}");
    }
}
