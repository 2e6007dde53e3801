//! Pods get the GPUs that were chosen for them, from a scheduler that takes the first that fits.

use super::world::*;
use crate::{
    model::{GpuStrategy, Now, Strategy},
    placement::release::Action,
    queue::{Queue, Settings},
    state::{ClusterState, fixtures::*},
};

fn tenants(world: &World) -> Vec<usize> {
    world
        .gpus()
        .map(|(node, gpu)| world.pods_on(node, gpu).count())
        .collect()
}

#[test]
fn pods_that_arrive_together_are_spread_or_packed_over_the_gpus() {
    for (nodes, strategy, gpu_strategy, expected) in [
        (2, Strategy::Pack, GpuStrategy::Auto, vec![4, 4, 0, 0]),
        (2, Strategy::Pack, GpuStrategy::Spread, vec![4, 4, 0, 0]),
        (2, Strategy::Spread, GpuStrategy::Auto, vec![2, 2, 2, 2]),
        (1, Strategy::Pack, GpuStrategy::Pack, vec![8, 0]),
    ] {
        for seed in 0..5 {
            let settings = Settings {
                default_strategy: strategy,
                default_gpu_strategy: gpu_strategy,
                ..Settings::default()
            };
            let mut world = World::new(nodes, 2, settings);
            world.rng.seed(seed);
            for _ in 0..8 {
                world.add(pod("a", 0, 1));
            }
            world.run(8);
            assert_eq!(tenants(&world), expected, "{strategy:?}, {gpu_strategy:?}");
        }
    }
}

#[test]
fn pods_without_advice_are_spread_by_the_order_that_is_left_for_them() {
    let settings = Settings {
        default_strategy: Strategy::Off,
        ..Settings::default()
    };
    let mut world = World::new(1, 3, settings);
    world.start([(); 6].map(|()| pod("a", 0, 1)));
    assert_eq!(tenants(&world), [2, 2, 2]);
}

#[test]
fn small_pods_leave_a_gpu_to_a_large_one_that_comes_with_them() {
    let mut world = World::new(1, 2, Settings::default());
    for gib in [3, 3, 3, 14] {
        world.add(pod("a", 0, gib));
    }
    world.run(10);
    assert_eq!(tenants(&world), [3, 1]);
}

/// A node whose first GPU has a tenant, and a gated pod for which the second is chosen.
fn with_pod_for_second_gpu() -> (ClusterState, Queue) {
    let mut state = cluster(&["t4:2"]);
    state.allocate("n0", "g0", "1Gi", 0);
    let key = state.add_pending_pod(share_of("1Gi"));
    state.pod_mut(&key).waiting.as_mut().unwrap().gated = true;
    let mut queue = Queue::new(Settings::default());
    for action in queue.step(&state, None, start_time()).placement {
        if let Action::Reserve { pod, nomination } = action {
            state.set_nomination(&pod, Some(nomination));
        }
    }
    (state, queue)
}

fn is_released(queue: &mut Queue, state: &ClusterState, now: Now) -> bool {
    matches!(queue.release_due(state, now)[..], [Action::Release(_)])
}

#[test]
fn a_pod_is_released_once_the_order_has_changed_or_cannot_be() {
    for ending in ["written", "refused", "undone", "never seen"] {
        let (mut state, mut queue) = with_pod_for_second_gpu();
        let start = start_time();
        let [Action::Reorder(reorder)] = &queue.release_due(&state, start)[..] else {
            panic!("the pod would get the first GPU");
        };
        assert!(
            reorder
                .to
                .ends_with(&["placeholder-7", "g1", "g0"].map(String::from))
        );
        assert!(queue.release_due(&state, start).is_empty());

        let mut slice = reordered_slice("t4:2", reorder);
        match ending {
            "written" => state.apply(&slice),
            "refused" => queue
                .gated_pods
                .record_failed_reorder("n0".into(), start.instant),
            "undone" => {
                slice.spec.devices.as_mut().unwrap().swap(8, 9);
                slice.spec.pool.generation += 1;
                state.apply(&slice);
            }
            _ => {}
        }
        let seconds = if ending == "never seen" { 6 } else { 0 };
        assert!(
            is_released(&mut queue, &state, start.plus_seconds(seconds)),
            "{ending}"
        );
    }
}

#[test]
fn an_order_that_keeps_failing_is_tried_ever_more_rarely() {
    let mut state = cluster(&["t4:2"]);
    state.allocate("n0", "g0", "1Gi", 0);
    let (mut queue, start) = (Queue::new(Settings::default()), start_time());
    let is_tried = |seconds: &u64| {
        let now = start.plus_seconds(*seconds);
        let is_tried = !queue.release_due(&state, now).is_empty();
        if is_tried {
            queue
                .gated_pods
                .record_failed_reorder("n0".into(), now.instant);
        }
        is_tried
    };
    assert_eq!(
        Vec::from_iter((0..300).filter(is_tried)),
        [0, 10, 30, 70, 150]
    );
}
