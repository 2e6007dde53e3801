use super::{
    world::*,
    world_sizes::{
        Program::{self, *},
        sized,
    },
};
use crate::queue::Settings;

fn replica(gib: u64, program: Program) -> Pod {
    sized("Recreate", "web", program, pod("team", 0, gib))
}

fn running_sizes(world: &World) -> Vec<u64> {
    let running = world
        .pods
        .iter()
        .filter(|(name, pod)| pod.sizing.is_some() && world.is_running(name));
    running.map(|(_, pod)| pod.gib).collect()
}

#[test]
fn each_kind_of_program_ends_at_its_size_after_the_fewest_replacements_under_changing_leaders() {
    for (written, program, size, replacements) in [
        (1, NeedsGib(4), 5, 1),
        (14, NeedsGib(4), 5, 1),
        (6, NeedsGib(4), 6, 0),
        (4, TakesPercent(90, true), 4, 0),
        (12, TakesPercent(30, true), 12, 0),
        (12, LogsTotal(2), 3, 1),
        // Without the shim, it takes a second size to tell.
        (10, TakesPercent(32, false), 4, 1),
    ] {
        let mut world = World::new(1, 1, Settings::default());
        world.add(replica(written, program));
        for _ in 0..8 {
            world.run(35);
            world.change_leader();
        }
        assert_eq!(
            (running_sizes(&world), world.sizes.replaced.len()),
            (vec![size], replacements),
            "{written} {program:?}"
        );
    }
}

#[test]
fn a_program_that_runs_out_at_every_size_does_not_grow_for_ever() {
    for program in [TakesPercent(101, true), FillsCache] {
        let mut world = World::new(1, 1, Settings::default());
        world.add(replica(1, program));
        world.run(400);
        assert!(
            running_sizes(&world) < vec![13],
            "{program:?} {:?}",
            running_sizes(&world)
        );
        assert!(
            world
                .sizes
                .events
                .contains("it has run out of memory at each size"),
            "{}",
            world.sizes.events
        );
    }
}

#[test]
fn no_second_pod_goes_while_the_first_has_no_successor() {
    let mut world = World::new(1, 3, Settings::default());
    let names = world.start([(); 3].map(|()| replica(12, NeedsGib(4))));
    for _ in 0..100 {
        world.run(1);
        let new: Vec<_> = world
            .pods
            .keys()
            .filter(|name| !names.contains(name))
            .cloned()
            .collect();
        new.iter().for_each(|name| world.remove(name));
    }
    assert_eq!(running_sizes(&world), [12; 2]);
    assert!(world.sizes.events.contains("no working successor"));
}

#[test]
fn replicas_share_a_budget_and_none_is_given_up_for_budget_that_another_pod_would_take() {
    let mut world = World::new(1, 2, Settings::default());
    world.set_budget("team", 10);
    (0..2).for_each(|_| drop(world.add(replica(4, NeedsGib(8)))));
    world.run(60);
    assert_eq!(running_sizes(&world), [4; 2]);
    assert!(world.sizes.events.contains("budget allows at most 5Gi"));

    let mut world = World::new(1, 2, Settings::default());
    world.set_budget("team", 12);
    world.start([replica(12, NeedsGib(4))]);
    world.add(pod("team", 0, 12));
    world.run(60);
    assert_eq!(running_sizes(&world), [12]);
}

#[test]
fn two_written_sizes_of_one_workload_learn_side_by_side() {
    let mut world = World::new(1, 2, Settings::default());
    world.add(replica(1, NeedsGib(4)));
    world.add(replica(2, NeedsGib(8)));
    world.run(60);
    assert_eq!(running_sizes(&world), [5, 10]);
}

#[test]
fn replicas_are_replaced_one_at_a_time() {
    let mut world = World::new(1, 3, Settings::default());
    world.start([(); 3].map(|()| replica(12, NeedsGib(4))));
    for _ in 0..100 {
        world.run(1);
        assert!(running_sizes(&world).len() >= 2);
    }
    assert_eq!(
        (running_sizes(&world), world.sizes.replaced.len()),
        (vec![5; 3], 3)
    );
}

#[test]
fn with_initial_only_a_new_pod_gets_the_size() {
    let mut world = World::new(1, 1, Settings::default());
    let [name] = world.start([sized("Initial", "web", NeedsGib(4), pod("team", 0, 1))]);
    world.run(60);
    assert_eq!(running_sizes(&world), [1]);
    world.terminate(&name, 1);
    world.run(10);
    assert_eq!(running_sizes(&world), [5]);
}

#[test]
fn the_budget_and_the_largest_gpu_stop_it_and_say_so() {
    for (budget, needs, size, message) in [
        (
            9,
            8,
            9,
            "it would get 10Gi, but the namespace's budget allows at most 9Gi",
        ),
        (6, 8, 1, "the namespace's budget allows at most 6Gi"),
        (
            99,
            20,
            1,
            "needed 20Gi in all, but the largest GPU has 14.5Gi",
        ),
    ] {
        let mut world = World::new(1, 1, Settings::default());
        world.set_budget("team", budget);
        world.add(replica(1, NeedsGib(needs)));
        world.run(60);
        assert_eq!(running_sizes(&world), [size], "{message}");
        assert!(
            world.sizes.events.contains(message),
            "{}",
            world.sizes.events
        );
    }
}

#[test]
fn a_pod_that_works_is_not_given_up_for_room_that_a_waiting_pod_would_take() {
    let mut world = World::new(1, 1, Settings::default());
    world.start([replica(14, NeedsGib(4))]);
    let waiting = world.add(pod("team", 0, 12));
    world.run(60);
    assert_eq!(running_sizes(&world), [14]);
    assert!(world.sizes.events.contains("GpuResizeBlocked"));
    world.remove(&waiting);
    let smaller = world.add(pod("team", 0, 9));
    world.run(20);
    assert_eq!(
        (running_sizes(&world), world.is_running(&smaller)),
        (vec![5], true)
    );
}
