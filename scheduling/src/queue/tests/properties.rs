//! Budgets, preemption, idle pods, autosize, stand-ins, late watches and changes of leader, all at once.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{
    world::*,
    world_sizes::{Program, sized},
};
use crate::queue::Settings;

const MAX_DELAY: u64 = 2;
/// A change has reached both replicas and been acted on after this long.
const SETTLED: u64 = 3 * MAX_DELAY + 4;

#[derive(Default)]
struct Watcher {
    /// Since when each pod has lacked its claim.
    without_claim_since: BTreeMap<String, u64>,
    /// The second and the priority of each pod's arrival.
    arrivals: Vec<(u64, i32)>,
}

impl Watcher {
    fn run(&mut self, world: &mut World, seed: u64) {
        let earlier_evictions = world.evictions.len();
        let nodes_before = world.nodes.clone();
        world.run(1);
        let context = format!("seed {seed}, second {}", world.second);
        for (namespace, limit) in &world.budgets {
            assert!(
                world.budget_used(namespace) <= *limit,
                "{context}: the budget is passed"
            );
        }
        self.without_claim_since
            .retain(|name, _| world.pods.get(name).is_some_and(lacks_claim));
        for name in &world.admitted {
            self.check_admission(world, &world.pods[name], &context);
        }
        for name in &world.bound {
            check_binding(world, &nodes_before, name, &context);
        }
        for eviction in &world.evictions[earlier_evictions..] {
            self.check_eviction(world, eviction, &context);
        }
        for (name, pod) in world.pods.iter().filter(|(_, pod)| lacks_claim(pod)) {
            let since = *self
                .without_claim_since
                .entry(name.clone())
                .or_insert(world.second);
            assert!(
                pod.nominated.is_none() || world.second < since + SETTLED,
                "{context}: {name} stays nominated"
            );
        }
    }

    /// A pod gets no budget that a higher one has been waiting for.
    fn check_admission(&self, world: &World, pod: &Pod, context: &str) {
        let Some(limit) = world.budgets.get(pod.namespace) else {
            return;
        };
        for (name, since) in &self.without_claim_since {
            let other = &world.pods[name];
            let is_ahead = other.namespace == pod.namespace
                && other.priority > pod.priority
                && other.gib <= GPU_GIB.min(*limit);
            if is_ahead && since + SETTLED < world.second {
                let higher = world
                    .admitted
                    .iter()
                    .map(|name| &world.pods[name])
                    .filter(|each| each.priority > pod.priority);
                let taken_since: u64 = higher.map(|each| each.gib).sum();
                assert!(
                    world.budget_used(pod.namespace) + other.gib <= limit + taken_since,
                    "{context}: {name} is passed over"
                );
            }
        }
    }

    /// A pod evicts a second time only if one of higher priority has come in between.
    fn check_eviction(&self, world: &World, eviction: &Eviction, context: &str) {
        let name = &eviction.preemptor;
        let preemptor = &world.pods[name];
        assert!(
            !preemptor.never_preempts && !preemptor.replaces_idle_pod,
            "{context}"
        );
        assert!(
            eviction
                .victims
                .iter()
                .all(|victim| victim.priority < preemptor.priority
                    || (victim.priority == preemptor.priority
                        && is_reclaimable(victim, world.second))),
            "{context}"
        );
        let mut earlier = world.evictions.iter().filter(|other| {
            other.preemptor == *name && other.second < eviction.second && !other.victims.is_empty()
        });
        if let Some(earlier) = earlier.next_back() {
            let has_higher = self.arrivals.iter().any(|(second, priority)| {
                *priority > preemptor.priority && second + 30 > earlier.second
            });
            assert!(
                has_higher,
                "{context}: {name} has evicted in vain: {earlier:?}, and then {eviction:?}"
            );
        }
    }
}

/// A pod that is being deleted waits for nothing.
fn lacks_claim(pod: &Pod) -> bool {
    pod.claim.is_none() && pod.deadline.is_none()
}

fn is_reclaimable(pod: &Pod, second: u64) -> bool {
    pod.idle_since
        .zip(pod.idle_after)
        .is_some_and(|(since, after)| since + after <= second)
}

/// Each workload has one size to find, and finds it without going back and forth.
fn check_replacements(world: &World, seed: u64) {
    for (_, pod) in &world.sizes.replaced {
        let own = world
            .sizes
            .replaced
            .iter()
            .filter(|(_, other)| other.owner == pod.owner && other.gpu.is_some());
        assert!(own.count() <= 1, "seed {seed}: {:?}", world.sizes.replaced);
        assert!(
            matches!(pod.sizing.unwrap().program, Program::NeedsGib(_)),
            "seed {seed}"
        );
    }
}

/// Once its victims are ending, no lower pod takes what a preemptor needs.
fn check_binding(world: &World, nodes: &BTreeMap<String, Node>, name: &str, context: &str) {
    let pod = &world.pods[name];
    let (node, gpu) = pod.gpu.as_ref().unwrap();
    for room in nodes[node]
        .rooms
        .values()
        .filter(|room| room.gpus == [format!("g{gpu}")])
    {
        let has_evicted = |eviction: &Eviction| {
            eviction.preemptor == room.pod.name
                && eviction.second + MAX_DELAY < world.second
                && room.evicts()
                && room.victims.iter().all(|victim| {
                    world.pods.get(&victim.name).is_none_or(|victim| {
                        victim
                            .deadline
                            .is_some_and(|end| end + MAX_DELAY < world.second + victim.grace)
                    })
                })
        };
        let is_preemptor =
            |name: &str| nodes[node].rooms.values().any(|room| room.pod.name == name);
        let Some(preemptor) = world
            .pods
            .get(&room.pod.name)
            .filter(|other| other.gpu.is_none() && other.priority > pod.priority)
        else {
            continue;
        };
        if world.evictions.iter().any(has_evicted) && !is_preemptor(name) {
            let staying = world.pods_on(node, *gpu).filter(|(_, other)| {
                other.deadline.is_none() && other.priority <= preemptor.priority
            });
            let taken: u64 = staying.map(|(_, other)| other.gib).sum();
            assert!(
                taken + preemptor.gib <= GPU_GIB,
                "{context}: {name} has taken the room of {}",
                room.pod.name
            );
        }
    }
}

/// In the end, no pod waits for room or budget that lower pods or idle ones hold.
fn check_nobody_starves(world: &World, seed: u64) {
    let waiting = || world.pods.iter().filter(|(_, pod)| pod.gpu.is_none());
    // Any pod that an owner creates soon after it has lost an idle one may be the replacement.
    let may_replace_idle_pod = |pod: &Pod| {
        world
            .reclaimed_owners
            .iter()
            .any(|(second, owner)| pod.owner == Some(owner) && pod.created < second + 130)
    };
    for (name, pod) in
        waiting().filter(|(_, pod)| !pod.never_preempts && !may_replace_idle_pod(pod))
    {
        let not_lower = |other: &&Pod| {
            other.priority > pod.priority
                || (other.priority == pod.priority
                    && !is_reclaimable(other, world.second - SETTLED))
        };
        let has_room = world.gpus().any(|(node, gpu)| {
            let tenants = world
                .pods_on(node, gpu)
                .map(|(_, other)| other)
                .filter(not_lower);
            tenants.map(|other| other.gib).sum::<u64>() + pod.gib <= GPU_GIB
        });
        let has_budget = world.budgets.get(pod.namespace).is_none_or(|limit| {
            let of_team = || {
                world
                    .pods
                    .values()
                    .filter(|other| other.namespace == pod.namespace)
            };
            let is_behind = of_team().any(|other| {
                other.priority > pod.priority
                    && other.claim.is_none()
                    && other.gib <= *limit.min(&GPU_GIB)
            });
            let taken: u64 = of_team()
                .filter(not_lower)
                .filter(|other| other.claim.is_some())
                .map(|other| other.gib)
                .sum();
            pod.claim.is_some() || (!is_behind && taken + pod.gib <= *limit)
        });
        assert!(
            !(has_room && has_budget),
            "seed {seed}: {name} starves: {:?}",
            world.verdicts.get(&world.key(name))
        );
    }
}

/// Gives some of the pods an `idle-after` or autosize.
fn with_features(pod: Pod, rng: &mut Rng) -> Pod {
    let owner: &str = format!("owner-{}", rng.u32(..)).leak();
    let program = rng
        .choice([
            Program::NeedsGib(4),
            Program::NeedsGib(8),
            Program::TakesPercent(90, true),
        ])
        .unwrap();
    let idle = Pod {
        idle_after: Some(10),
        is_idle: rng.u8(..4) > 0,
        is_owned: false,
        ..pod.clone()
    };
    match rng.u8(..8) {
        0 => idle,
        1 | 2 => Pod {
            owner: Some(owner),
            ..idle
        },
        3 => sized("Recreate", owner, program, pod),
        4 => sized("Recreate", owner, program, idle),
        _ => pod,
    }
}

fn run_one(seed: u64) -> World {
    let mut rng = Rng::with_seed(seed);
    let settings = Settings {
        max_stand_ins: rng.usize(..2),
        ..Settings::default()
    };
    let mut world = World::new(2, rng.usize(1..=2), settings);
    world.rng = rng.fork();
    world.max_delay = rng.u64(..=MAX_DELAY);
    world.claim_deletion_delay = seed % 3;
    world.set_budget("a", rng.u64(10..30));
    world.set_budget("b", rng.u64(10..30));
    let mut watcher = Watcher::default();
    for second in 0..220 {
        if second < 70 && rng.u8(..3) == 0 {
            let priority = rng.choice([0, 0, 0, 5, 10]).unwrap();
            let new = pod(
                rng.choice(["a", "b", "free"]).unwrap(),
                priority,
                rng.choice([2, 3, 5, 7, 7, 9, 14, 20]).unwrap(),
            );
            let new = Pod {
                grace: rng.u64(MAX_DELAY + 1..8),
                is_owned: rng.bool(),
                never_preempts: rng.u8(..10) == 0,
                ..new
            };
            world.add(with_features(new, &mut rng));
        }
        watcher.arrivals.extend(
            world
                .pods
                .values()
                .filter(|pod| pod.gpu.is_none())
                .map(|pod| (world.second, pod.priority)),
        );
        let running: Vec<_> = world
            .pods
            .keys()
            .filter(|name| world.is_running(name))
            .cloned()
            .collect();
        match (rng.u8(..20), rng.choice(running)) {
            (0, Some(name)) if second < 70 => world.remove(&name),
            (1, Some(name)) if second < 70 => world.terminate(&name, 5),
            (4 | 5, Some(name)) if second < 70 => world.set_idle(&name, rng.bool()),
            (2, _) => world.change_leader(),
            (3, _) if world.stand_ins > 0 && world.nodes.len() < 3 && second < 70 => {
                world.add_node()
            }
            _ => {}
        }
        watcher.run(&mut world, seed);
    }
    check_nobody_starves(&world, seed);
    check_replacements(&world, seed);
    let needs_node = world
        .pods
        .values()
        .any(|pod| pod.gpu.is_none() && pod.claim.is_some() && pod.gib <= GPU_GIB);
    assert_eq!(
        world.stand_ins > 0,
        needs_node && settings.max_stand_ins > 0,
        "seed {seed}"
    );
    let is_clean = |node: &Node| node.rooms.is_empty() && !node.has_wake_label;
    assert!(world.nodes.values().all(is_clean), "seed {seed}");
    assert!(
        world.pods.values().all(|pod| pod.nominated.is_none()),
        "seed {seed}"
    );

    for name in world.pods.keys().cloned().collect::<Vec<_>>() {
        world.remove(&name);
    }
    world.run(SETTLED);
    assert_eq!(world.stand_ins, 0, "seed {seed}");
    assert!(
        world.replicas.iter().all(|replica| replica
            .state
            .nodes()
            .iter()
            .all(|node| node.is_idle())),
        "seed {seed}"
    );
    world.run(200);
    assert!(
        world.nodes.values().all(|node| node.reclaims.is_empty()),
        "seed {seed}"
    );
    world
}

#[test]
fn no_budget_is_passed_and_nobody_is_evicted_in_vain_passed_over_or_left_behind() {
    let seeds = std::env::var("TRANCHE_SEEDS").map_or(30, |count| count.parse().unwrap());
    let (mut victims, mut idle_victims, mut replaced, mut added_nodes) = (0, 0, 0, 0);
    for world in (0..seeds).map(run_one) {
        victims += world.victims();
        idle_victims += world
            .evictions
            .iter()
            .filter(|each| {
                each.victims
                    .iter()
                    .any(|victim| is_reclaimable(victim, each.second))
            })
            .count();
        replaced += world.sizes.replaced.len();
        added_nodes += world.nodes.len() - 2;
    }
    let runs = seeds as usize;
    assert!(
        victims > 2 * runs && idle_victims > runs / 2 && replaced > runs / 2 && added_nodes > 0,
        "too little has happened: {victims}, {idle_victims}, {replaced}, {added_nodes}"
    );
}
