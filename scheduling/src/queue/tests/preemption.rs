use super::world::*;
use crate::{
    preemption::Obstacle,
    queue::{Outcome, Settings},
};

fn low(gib: u64) -> Pod {
    Pod {
        is_owned: true,
        ..pod("team", 0, gib)
    }
}

fn urgent(gib: u64) -> Pod {
    pod("other", 10, gib)
}

fn slow(gib: u64) -> Pod {
    Pod {
        grace: 3600,
        ..low(gib)
    }
}

fn obstacle(world: &World, name: &str) -> Option<Obstacle> {
    world.verdicts[&world.key(name)].obstacle
}

#[test]
fn one_eviction_serves_all_who_fit_in_its_room_whatever_the_rivals_and_the_watches_do() {
    for seed in 0..10 {
        let mut world = World::new(1, 1, Settings::default());
        world.start([low(7), low(7)]);
        (world.rng, world.max_delay) = (fastrand::Rng::with_seed(seed), 2);
        (0..5).for_each(|_| drop(world.add(low(7))));
        let names = [urgent(3), urgent(3)].map(|pod| world.add(pod));
        world.run(30);
        assert!(
            names.iter().all(|name| world.is_running(name)),
            "seed {seed}"
        );
        assert_eq!(world.victims(), 1, "seed {seed}");
    }
}

#[test]
fn many_preemptors_start_together_also_on_one_node_and_buy_none() {
    let mut world = World::new(
        2,
        4,
        Settings {
            max_stand_ins: 9,
            ..Settings::default()
        },
    );
    world.start([(); 8].map(|()| Pod {
        grace: 20,
        ..pod("team", 0, 14)
    }));
    let names = [(); 8].map(|()| world.add(urgent(14)));
    for _ in 0..34 {
        world.run(1);
        assert_eq!(world.stand_ins, 0);
    }
    assert!(names.iter().all(|name| world.is_running(name)));
    assert_eq!(world.victims(), 8);
    assert!(
        world
            .evictions
            .iter()
            .all(|eviction| eviction.second == world.evictions[0].second)
    );
}

#[test]
fn only_the_room_that_the_preemptor_needs_is_closed() {
    for (needed, small_starts) in [(7, true), (14, false)] {
        let mut world = World::new(1, 1, Settings::default());
        world.start([slow(10)]);
        world.add(urgent(needed));
        world.run(10);
        let small = world.add(pod("team", 0, 2));
        world.run(10);
        assert_eq!(world.is_running(&small), small_starts, "{needed}");
        world.start([pod("team", 99, 1)]);
    }

    let mut world = World::new(1, 2, Settings::default());
    world.start([slow(10), pod("team", 99, 10)]);
    world.add(urgent(14));
    world.run(10);
    let [small] = world.start([pod("team", 0, 2)]);
    assert_eq!(world.pods[&small].gpu, Some(("n0".into(), 1)));
}

#[test]
fn a_quick_victim_is_preferred_and_no_victim_gets_more_than_the_longest_grace() {
    let mut world = World::new(
        2,
        1,
        Settings {
            max_grace_seconds: 100,
            ..Settings::default()
        },
    );
    let [first, _] = world.start([slow(14), low(14)]);
    let names = [(); 2].map(|()| {
        let name = world.add(urgent(14));
        world.run(15);
        name
    });
    assert!(world.is_running(&names[0]) && world.pods.contains_key(&first));
    world.run(100);
    assert!(world.is_running(&names[1]));
    assert_eq!(world.victims(), 2);
}

#[test]
fn a_pod_that_is_ending_with_a_long_grace_is_hurried_in_place_of_another_victim() {
    let mut world = World::new(
        1,
        1,
        Settings {
            max_grace_seconds: 20,
            ..Settings::default()
        },
    );
    let [first] = world.start([slow(14)]);
    world.terminate(&first, 3600);
    let name = world.add(urgent(14));
    world.run(35);
    assert!(world.is_running(&name));
}

#[test]
fn a_victim_that_does_not_end_causes_no_further_victims_under_any_leader() {
    let mut world = World::new(2, 1, Settings::default());
    let [stuck, ..] = world.start([
        Pod {
            priority: -1,
            never_ends: true,
            ..low(7)
        },
        low(7),
        low(14),
    ]);
    let name = world.add(urgent(7));
    for _ in 0..4 {
        world.run(100);
        assert_eq!(
            (world.victims(), obstacle(&world, &name)),
            (1, Some(Obstacle::VictimDoesNotEnd))
        );
        world.change_leader();
    }

    // Another preemptor leaves that node alone.
    let other = world.add(urgent(7));
    world.run(15);
    assert_eq!(world.pods[&other].gpu, Some(("n1".into(), 0)));
    world.remove(&stuck);
    world.run(20);
    assert!(world.is_running(&name));
}

#[test]
fn a_new_leader_carries_on_at_any_step() {
    for seconds in 0..12 {
        let mut world = World::new(1, 1, Settings::default());
        world.start([low(7), low(7)]);
        let name = world.add(urgent(14));
        world.run(seconds);
        world.change_leader();
        world.run(20);
        assert!(world.is_running(&name) && world.victims() == 2, "{seconds}");
        assert!(world.nodes["n0"].rooms.is_empty());
    }
}

#[test]
fn a_pod_that_does_not_take_its_room_loses_it_and_pauses() {
    let mut world = World::new(1, 1, Settings::default());
    world.start([low(14)]);
    let name = world.add(urgent(14));
    world.run(6);
    assert!(matches!(
        world.verdicts[&world.key(&name)].outcome,
        Outcome::Preempts(..)
    ));
    world.pods.get_mut(&name).unwrap().is_passed_over = true;
    world.run(80);
    assert_eq!(obstacle(&world, &name), Some(Obstacle::NotBound));
    assert!(world.nodes["n0"].rooms.is_empty() && !world.nodes["n0"].has_wake_label);
    world.run(270);
    assert_eq!(world.victims(), 1);
    world.run(30);
    assert_eq!(world.victims(), 2);
}

#[test]
fn a_pod_that_may_not_preempt_still_gets_freed_room_before_lower_ones() {
    let mut world = World::new(1, 1, Settings::default());
    let [first] = world.start([low(14)]);
    let name = world.add(Pod {
        never_preempts: true,
        ..urgent(14)
    });
    (0..5).for_each(|_| drop(world.add(low(14))));
    world.run(10);
    world.terminate(&first, 5);
    world.run(10);
    assert!(world.is_running(&name) && world.victims() == 0);
}

#[test]
fn a_pod_that_may_not_preempt_does_not_take_over_the_victims_of_a_lower_one() {
    for head_start in 0..6 {
        let mut world = World::new(1, 1, Settings::default());
        world.start([low(7), low(7)]);
        world.max_delay = 2;
        world.add(pod("other", 5, 9));
        world.run(head_start * 2);
        let name = world.add(Pod {
            never_preempts: true,
            ..urgent(7)
        });
        world.run(40);
        assert!(world.victims() > 0);
        assert!(world.evictions.iter().all(|each| each.preemptor != name));
    }
}

#[test]
fn with_preemption_off_nobody_is_evicted_and_no_room_is_kept() {
    let mut world = World::new(
        1,
        1,
        Settings {
            may_preempt: false,
            ..Settings::default()
        },
    );
    world.start([low(14)]);
    world.add(urgent(14));
    world.run(10);
    assert!(world.victims() == 0 && world.nodes["n0"].rooms.is_empty());
}

#[test]
fn a_preemptor_with_rivals_evicts_only_once_late_watches_would_show_one_in_its_room() {
    for (has_rival, seconds) in [(false, 1), (true, 5)] {
        let mut world = World::new(1, 1, Settings::default());
        world.start([pod("team", 0, 10)]);
        if has_rival {
            world.add(pod("team", 0, 10));
        }
        world.add(urgent(14));
        world.run_until_room_is_kept();
        let kept = world.second;
        world.run(20);
        assert_eq!(world.evictions[0].second - kept, seconds);
    }
}

#[test]
fn the_wait_for_rivals_starts_when_the_leader_sees_the_record() {
    for seed in 0..10 {
        let mut world = World::new(1, 1, Settings::default());
        world.start([low(10)]);
        (world.rng, world.max_delay) = (fastrand::Rng::with_seed(seed), 2);
        world.add(low(10));
        world.add(urgent(14));
        world.run_until_room_is_kept();
        let seen = world.run_until(|world| world.replicas[0].state.marked_nodes().next().is_some());
        world.run(20);
        assert!(world.evictions[0].second >= seen + 4, "seed {seed}");
    }
}

#[test]
fn the_wait_for_rivals_starts_again_when_the_room_moves_to_another_gpu() {
    let mut world = World::new(1, 2, Settings::default());
    world.start([low(10), pod("team", 1, 11)]);
    world.add(low(14));
    world.add(urgent(14));
    world.run_until_room_is_kept();
    let kept_gpus = |world: &World| {
        let room = world.nodes["n0"].rooms.values().next();
        room.map(|room| room.gpus.clone())
    };
    let first = kept_gpus(&world);
    world.add(pod("other", 99, 4));
    let moved = world.run_until(|world| kept_gpus(world) != first);
    world.run(20);
    assert_eq!(world.evictions[0].second - moved, 5);
    assert_eq!(world.evictions[0].victims[0].gib, 11);
}

#[test]
fn a_preemptor_that_has_evicted_nobody_does_not_wait_for_a_pod_that_is_stuck() {
    let mut world = World::new(2, 1, Settings::default());
    let [stuck, _, _] = world.start([
        Pod {
            never_ends: true,
            ..pod("team", 0, 7)
        },
        pod("team", 0, 7),
        pod("team", 1, 14),
    ]);
    world.add(pod("team", 0, 20));
    world.terminate(&stuck, 1);
    world.run(26);
    let preemptor = world.add(urgent(14));
    world.run_until_room_is_kept();
    assert_eq!(world.nodes["n0"].rooms.len(), 1);
    world.run(25);
    assert!(world.is_running(&preemptor));
    assert_eq!(world.victims(), 1);
}

#[test]
fn of_two_preemptors_whose_room_on_one_gpu_is_free_the_higher_is_let_in_first() {
    let mut world = World::new(1, 1, Settings::default());
    world.start([pod("team", 0, 7), pod("team", 0, 7)]);
    let higher = world.add(pod("other", 10, 7));
    let lower = world.add(pod("other", 5, 7));
    world.run_until_room_is_kept();
    world.run(2);
    world.pods.get_mut(&higher).unwrap().is_passed_over = true;
    world.run(20);
    assert_eq!(world.victims(), 2);
    assert!(!world.is_running(&lower));
    world.pods.get_mut(&higher).unwrap().is_passed_over = false;
    world.run(5);
    assert!(world.is_running(&higher) && world.is_running(&lower));
}
