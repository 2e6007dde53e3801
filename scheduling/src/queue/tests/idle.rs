use super::world::*;
use crate::{preemption::Obstacle, queue::Settings};

const IDLE_AFTER: u64 = 30;

fn notebook(gib: u64) -> Pod {
    Pod {
        idle_after: Some(IDLE_AFTER),
        ..pod("team", 0, gib)
    }
}

fn idle(gib: u64) -> Pod {
    Pod {
        is_idle: true,
        ..notebook(gib)
    }
}

/// Starts the pods on one GPU, and later the newcomer. Returns whether each of them runs in the end.
fn survivors<const N: usize>(pods: [Pod; N], newcomer: Pod) -> ([bool; N], bool) {
    let mut world = World::new(1, 1, Settings::default());
    let names = world.start(pods);
    world.run(2 * IDLE_AFTER);
    assert_eq!(world.victims(), 0);
    let newcomer = world.add(newcomer);
    world.run(20);
    (
        names.map(|name| world.is_running(&name)),
        world.is_running(&newcomer),
    )
}

#[test]
fn the_longest_idle_go_first_and_the_fewest_that_suffice() {
    assert_eq!(
        survivors([notebook(4), idle(4), idle(4)], pod("other", 0, 4)),
        ([true, false, true], true)
    );
    assert_eq!(
        survivors([idle(3), idle(3), idle(8)], pod("other", 0, 6)),
        ([true, true, false], true)
    );
}

#[test]
fn an_idle_pod_goes_before_a_busy_one_of_lower_priority_but_never_for_a_lower_one() {
    let pods = || [pod("team", -5, 7), idle(7)];
    assert_eq!(survivors(pods(), pod("other", 0, 7)), ([true, false], true));
    assert_eq!(
        survivors(pods(), pod("other", -1, 7)),
        ([false, true], true)
    );
    assert_eq!(
        survivors(pods(), pod("other", 0, 14)),
        ([false, false], true)
    );
}

#[test]
fn nobody_goes_in_vain_or_without_having_agreed() {
    assert_eq!(
        survivors([notebook(7), idle(7)], pod("other", 0, 10)),
        ([true, true], false)
    );
    assert_eq!(
        survivors(
            [Pod {
                idle_after: None,
                ..idle(14)
            }],
            pod("other", 0, 1)
        ),
        ([true], false)
    );
    assert_eq!(
        survivors(
            [idle(14)],
            Pod {
                never_preempts: true,
                ..pod("other", 0, 1)
            }
        ),
        ([true], false)
    );
}

#[test]
fn a_pod_is_safe_until_its_time_is_up_and_after_any_work() {
    let mut world = World::new(1, 1, Settings::default());
    let [name] = world.start([idle(14)]);
    let newcomer = world.add(pod("other", 0, 7));
    world.run(IDLE_AFTER - 5);
    world.set_idle(&name, true);
    world.run(IDLE_AFTER - 1);
    assert!(world.is_running(&name));
    world.run(15);
    assert!(world.is_running(&newcomer));
}

#[test]
fn a_pod_that_wakes_while_room_is_being_made_stays_and_the_room_is_opened() {
    for delay in 0..3 {
        let mut world = World::new(1, 1, Settings::default());
        let [name] = world.start([Pod {
            owner: Some("notebook"),
            ..idle(14)
        }]);
        world.run(2 * IDLE_AFTER);
        world.max_delay = delay;
        world.add(pod("other", 0, 7));
        while world.nodes["n0"].reclaims.is_empty() {
            world.run(1);
        }
        world.set_idle(&name, false);
        world.run(20);
        assert!(
            world.is_running(&name)
                && world.nodes["n0"].rooms.is_empty()
                && world.nodes["n0"].reclaims.is_empty(),
            "{delay}"
        );
    }
}

#[test]
fn two_idle_workloads_never_take_turns_and_no_node_is_bought_where_an_idle_pod_will_do() {
    let mut world = World::new(
        1,
        1,
        Settings {
            max_stand_ins: 9,
            ..Settings::default()
        },
    );
    world.start([Pod {
        owner: Some("first"),
        ..idle(14)
    }]);
    world.run(IDLE_AFTER);
    let second = world.add(Pod {
        owner: Some("second"),
        ..idle(14)
    });
    while world.victims() == 0 {
        assert!(world.stand_ins == 0 && world.second < 100);
        world.run(1);
    }
    for _ in 0..10 {
        world.run(60);
        world.change_leader();
    }
    assert_eq!((world.victims(), world.is_running(&second)), (1, true));
    let replacement = world.pods.keys().next_back().unwrap().clone();
    assert_eq!(
        world.verdicts[&world.key(&replacement)].obstacle,
        Some(Obstacle::ReplacesIdlePod)
    );
    world.remove(&replacement);
    world.run(5);
    assert!(world.nodes["n0"].reclaims.is_empty());
}

#[test]
fn an_idle_pod_gives_up_its_part_of_the_budget() {
    let mut world = World::new(1, 2, Settings::default());
    world.set_budget("team", 14);
    let [busy, _] = world.start([notebook(7), idle(7)]);
    let newcomer = world.add(pod("team", 0, 7));
    world.run(IDLE_AFTER + 20);
    assert!(world.is_running(&busy) && world.is_running(&newcomer));
    assert_eq!(world.victims(), 1);
}

#[test]
fn a_newcomer_that_loses_some_room_before_it_has_evicted_reclaims_a_further_pod() {
    let mut world = World::new(1, 1, Settings::default());
    world.start([idle(4), idle(4), notebook(3)]);
    world.add(pod("other", 0, 20));
    world.run(2 * IDLE_AFTER);
    let newcomer = world.add(pod("other", 0, 7));
    world.run_until_room_is_kept();
    let higher = world.add(pod("other", 5, 2));
    world.run(30);
    assert!(world.is_running(&newcomer) && world.is_running(&higher));
    assert_eq!(world.victims(), 2);
}

#[test]
fn nobody_evicts_on_the_strength_of_an_idle_pod_that_another_may_yet_spare() {
    let mut world = World::new(1, 1, Settings::default());
    world.start([
        Pod {
            priority: 10,
            ..idle(7)
        },
        pod("team", 0, 2),
        pod("team", 10, 5),
    ]);
    world.run(2 * IDLE_AFTER);
    let names = [pod("other", 10, 3), pod("other", 5, 6)].map(|pod| world.add(pod));
    world.run(30);
    assert!(names.iter().all(|name| world.is_running(name)));
    let [reclaim, eviction] = &world.evictions[..] else {
        panic!("{:?}", world.evictions)
    };
    assert!(reclaim.preemptor == names[0] && reclaim.second < eviction.second);
}
