use fastrand::Rng;

use super::world::*;
use crate::{
    model::{ObjectKey, PodGroup},
    preemption::Obstacle,
    queue::Settings,
};

/// It has the gangs `a` and `b`, each of which needs three pods.
fn with_gangs(gpus: usize) -> World {
    let mut world = World::new(1, gpus, Settings::default());
    let groups = ["a", "b"].map(|name| (ObjectKey::new("team", name), PodGroup { min_count: 3 }));
    for replica in &mut world.replicas {
        replica.state.set_pod_groups(groups.clone().into());
    }
    world
}

/// The model's scheduler knows no gangs, so it leaves these pods alone.
fn member(gang: &'static str, priority: i32) -> Pod {
    Pod {
        gang: Some(gang),
        is_passed_over: true,
        ..pod("team", priority, 4)
    }
}

fn claims_of(world: &World, gang: &str) -> usize {
    world
        .pods
        .values()
        .filter(|pod| pod.gang == Some(gang) && pod.claim.is_some())
        .count()
}

#[test]
fn a_budget_for_one_gang_and_a_half_goes_to_one_gang_however_their_pods_arrive() {
    for seed in 0..20 {
        let mut world = with_gangs(4);
        (world.rng, world.max_delay) = (Rng::with_seed(seed), seed % 3);
        world.set_budget("team", 20);
        let mut arrivals = ["a", "a", "a", "b", "b", "b"];
        world.rng.shuffle(&mut arrivals);
        for gang in arrivals {
            world.add(member(gang, 0));
            world.run(seed % 2);
        }
        world.run(40);
        let mut claims = ["a", "b"].map(|gang| claims_of(&world, gang));
        claims.sort();
        assert_eq!(claims, [0, 3], "seed {seed}");
    }
}

#[test]
fn a_gang_gets_no_part_of_a_budget_that_is_too_small_and_further_pods_get_what_is_left() {
    let mut world = with_gangs(4);
    world.set_budget("team", 8);
    for _ in 0..5 {
        world.add(member("a", 0));
        world.run(2);
        assert_eq!(claims_of(&world, "a"), 0);
    }
    world.set_budget("team", 16);
    world.run(5);
    assert_eq!(claims_of(&world, "a"), 4);
}

#[test]
fn a_gang_that_lacks_a_pod_keeps_no_budget_from_a_lower_pod() {
    let mut world = with_gangs(4);
    world.set_budget("team", 12);
    world.add(member("a", 10));
    world.run(5);
    let lower = world.add(pod("team", 0, 12));
    world.run(25);
    assert!(world.is_running(&lower));
}

#[test]
fn nobody_is_evicted_for_a_pod_of_a_gang() {
    let mut world = with_gangs(1);
    world.start([pod("other", -10, 14)]);
    let members = [(); 3].map(|()| {
        world.add(Pod {
            gib: 14,
            is_passed_over: false,
            ..member("a", 10)
        })
    });
    world.run(20);
    assert_eq!(world.victims(), 0);
    assert_eq!(
        world.verdicts[&world.key(&members[0])].obstacle,
        Some(Obstacle::Gang)
    );
}

#[test]
fn a_gang_gets_its_budget_although_no_controller_has_seen_one_of_its_pods_come() {
    let mut world = with_gangs(4);
    world.set_budget("team", 12);
    world.add(Pod {
        gang: None,
        ..member("a", 0)
    });
    world.run(3);
    world.add(member("a", 0));
    world.add(member("a", 0));
    world.run(5);
    assert_eq!(claims_of(&world, "a"), 2);
}
