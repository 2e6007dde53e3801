//! How much of a node's free GPU the forecast pods could not use.

use std::{collections::HashMap, sync::Arc};

use super::mix::Shape;
use crate::{
    eval::{Evaluator, Pick, Suit},
    world::{Demand, Gpu, Node, Resources, World},
};

// Each of these counts a loss that only a long run of one shape would cause, so each counts in
// part. `hack/bench packing` measures them; results change little between 0 and 0.3.
/// For remainders that a kind would leave. It grows to 1 with the kind's weight.
const REMAINDERS: f32 = 0.3;
/// For GPU that a shape would run out of CPU or host memory before it could use.
const STARVED_BY_SHAPE: f32 = 0.3;
/// The same for the mean of all shapes.
const STARVED_BY_MIX: f32 = 0.3;

/// The GPU part of some shapes.
struct Kind {
    demands: Vec<Arc<Demand>>,
    /// Weight, CPU and host memory of each.
    shapes: Vec<[f32; 3]>,
}

/// What one kind takes of one model: so many devices, each with these parts of its memory and its
/// SMs.
#[derive(Clone, Copy)]
struct Bite {
    count: f32,
    memory: f32,
    sms: f32,
}

#[derive(Default)]
pub struct Forecast {
    kinds: Vec<Kind>,
    /// By model, for each kind.
    bites: HashMap<u64, Vec<Option<Bite>>>,
}

const SLACK: f32 = 1e-5;

impl Forecast {
    pub fn new(shapes: Vec<Shape>) -> Self {
        let mut kinds: Vec<Kind> = Vec::new();
        for Shape {
            demands,
            resources,
            weight,
        } in shapes
        {
            let at = kinds
                .iter()
                .position(|kind| kind.demands == demands)
                .unwrap_or_else(|| {
                    kinds.push(Kind {
                        demands,
                        shapes: Vec::new(),
                    });
                    kinds.len() - 1
                });
            kinds[at].shapes.push([
                weight as f32,
                resources.milli_cpu as f32,
                resources.memory.0 as f32,
            ]);
        }
        Self {
            kinds,
            bites: HashMap::new(),
        }
    }

    fn bite(world: &World, kind: &Kind, gpu: &Gpu) -> Option<Bite> {
        let evaluator =
            Evaluator::new(world, kind.demands.iter().map(|demand| &**demand).collect()).ok()?;
        let first = evaluator
            .needs
            .first()?
            .matchers
            .iter()
            .find_map(|matcher| match matcher.suit(gpu, &evaluator.fuel) {
                Suit::Yes(amounts) => Some((matcher.alternative.count.unwrap_or(1), amounts)),
                _ => None,
            });
        let (count, amounts) = first?;
        let part = |at: usize| {
            if gpu.model.shareable {
                (amounts.0[at].as_f64() / gpu.model.total.0[at].as_f64()) as f32
            } else {
                1.0
            }
        };
        Some(Bite {
            count: (count * evaluator.needs.len()) as f32,
            memory: part(0),
            sms: part(1),
        })
    }

    /// In GPUs, once `picks` and `resources` have been taken.
    pub fn waste(
        &mut self,
        world: &World,
        node: &Node,
        picks: &[Pick],
        resources: Resources,
    ) -> f32 {
        let room = node.room() - resources;
        let (cpu, host_memory) = (room.milli_cpu as f32, room.memory.0 as f32);
        let mut free = Vec::new();
        for (at, gpu) in node
            .gpus
            .iter()
            .enumerate()
            .filter(|(_, gpu)| !gpu.placeholder)
        {
            let left = gpu.free(
                picks
                    .iter()
                    .filter(|pick| pick.gpu == at)
                    .fold(gpu.expected, |used, pick| used + pick.used),
            );
            let part = |at: usize| (left.0[at].as_f64() / gpu.model.total.0[at].as_f64()) as f32;
            if part(0) > 0.0 {
                self.bites.entry(gpu.model.id).or_insert_with(|| {
                    self.kinds
                        .iter()
                        .map(|kind| Self::bite(world, kind, gpu))
                        .collect()
                });
                free.push((
                    gpu.model.id,
                    part(0),
                    if part(2) > 0.0 { part(1) } else { -1.0 },
                ));
            }
        }
        let free: Vec<_> = free
            .into_iter()
            .map(|(model, memory, sms)| (&self.bites[&model], memory, sms))
            .collect();
        let total: f32 = free.iter().map(|(_, memory, _)| memory).sum();
        let mut waste = 0.0;
        let mut appetite = [0.0f32; 3];
        for (at, kind) in self.kinds.iter().enumerate() {
            let (mut reachable, mut packed, mut devices, mut size, mut count) =
                (0.0, 0.0, 0.0, 0.0, 1.0);
            for (bites, memory, sms) in &free {
                if let Some(bite) = bites[at]
                    .filter(|bite| bite.memory <= memory + SLACK && bite.sms <= sms + SLACK)
                {
                    let times = ((memory + SLACK) / bite.memory)
                        .min((sms + SLACK) / bite.sms)
                        .floor();
                    (reachable, packed, devices) = (
                        reachable + memory,
                        packed + times * bite.memory,
                        devices + 1.0,
                    );
                    (size, count) = (bite.memory * bite.count, bite.count);
                }
            }
            if count > 1.0 {
                packed *= (devices / count).floor() * count / devices.max(1.0);
            }
            let share: f32 = kind.shapes.iter().map(|[weight, ..]| weight).sum();
            let fitting =
                reachable + (REMAINDERS + (1.0 - REMAINDERS) * share) * (packed - reachable);
            for [weight, need_cpu, need_memory] in &kind.shapes {
                let times = (cpu / need_cpu)
                    .min(host_memory / need_memory)
                    .min(1e6)
                    .floor();
                let starved = (fitting - times * size).max(0.0);
                let usable = if devices < count || times < 1.0 {
                    0.0
                } else {
                    fitting - STARVED_BY_SHAPE * starved
                };
                waste += weight * (total - usable);
                if size > 0.0 {
                    appetite[0] += weight * size;
                    appetite[1] += weight * need_cpu;
                    appetite[2] += weight * need_memory;
                }
            }
        }
        if appetite[0] > 0.0 {
            let fed = appetite[0] * (cpu / appetite[1]).min(host_memory / appetite[2]);
            waste += STARVED_BY_MIX * (total - fed).max(0.0);
        }
        waste
    }
}
