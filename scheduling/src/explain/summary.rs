//! This file gathers, in one pass over the devices, how near each comes to serving a subrequest.

use super::node_set::GpuGroup;
use std::cmp::Ordering;

use crate::{
    allocator::{Allocator, DeviceMatch, Matcher},
    model::{Amounts, CapacityName, Gpu, Node, Taint},
};

/// How one device fits one subrequest, counting what is allocated on it.
#[derive(Clone, Debug, PartialEq)]
pub enum DeviceFit<'a> {
    /// The selector at this position is false.
    Rejected(usize),
    /// A selector fails or cannot be evaluated.
    Undecided,
    TooSmall,
    /// It matches but has this taint. The flag says whether it has room.
    Tainted(&'a Taint, bool),
    /// It matches. The first amounts are what the subrequest needs, and the second what is free.
    Open(Amounts, Amounts),
}

#[inline]
pub fn device_fit<'a>(allocator: &Allocator, matcher: &Matcher, gpu: &'a Gpu) -> DeviceFit<'a> {
    match matcher.match_device(gpu, &allocator.cel_cost_left) {
        DeviceMatch::Rejected(index) => DeviceFit::Rejected(index),
        DeviceMatch::TooSmall => DeviceFit::TooSmall,
        DeviceMatch::Failed(..) | DeviceMatch::Unknown => DeviceFit::Undecided,
        DeviceMatch::Yes(needed) => {
            let free = gpu.free(gpu.allocated);
            match matcher.untolerated_taint(gpu) {
                Some(taint) => DeviceFit::Tainted(taint, needed.fits_in(free)),
                None => DeviceFit::Open(needed, free),
            }
        }
    }
}

/// A device that a message may name.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub node: &'a Node,
    pub gpu: &'a Gpu,
    pub needed: Amounts,
    pub free: Amounts,
}

impl<'a> Candidate<'a> {
    /// For a device of which only the total size matters.
    fn by_size(node: &'a Node, gpu: &'a Gpu) -> Self {
        Self {
            node,
            gpu,
            needed: Amounts::default(),
            free: gpu.model.total,
        }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.node.name, self.gpu.name())
    }

    pub fn has_enough(&self, name: CapacityName) -> bool {
        self.needed[name] <= self.free[name]
    }

    fn lacks_only_shares(&self) -> bool {
        self.has_enough(CapacityName::Memory)
            && self.has_enough(CapacityName::SmPercent)
            && !self.has_enough(CapacityName::Shares)
    }

    /// The message must not change with the order in which the devices are looked at.
    fn order_of_ties(&self, other: &Self) -> Ordering {
        let in_node = |gpu: &'a Gpu| (gpu.info.index, gpu.name());
        self.node
            .name
            .cmp(&other.node.name)
            .then_with(|| in_node(self.gpu).cmp(&in_node(other.gpu)))
    }

    /// Replaces `best` if this has more memory to offer.
    #[inline]
    fn replace_if_better(&self, best: &mut Option<Self>) {
        let memory = CapacityName::Memory;
        let is_better = best.as_ref().is_none_or(|best| {
            let ordering = self.has_enough(memory).cmp(&best.has_enough(memory));
            let ordering = ordering.then(self.free[memory].cmp(&best.free[memory]));
            ordering.then_with(|| best.order_of_ties(self)).is_gt()
        });
        if is_better {
            *best = Some(*self);
        }
    }
}

#[derive(Clone, Copy)]
pub struct TaintedDevice<'a> {
    pub candidate: Candidate<'a>,
    pub taint: &'a Taint,
    pub has_room: bool,
}

#[derive(Clone, Copy)]
pub struct BestNode<'a> {
    pub name: &'a str,
    pub devices_with_room: usize,
}

/// How all devices of some nodes fit one subrequest.
#[derive(Default)]
pub struct FitSummary<'a> {
    pub devices: usize,
    /// The last position of a selector that rejected a device.
    pub furthest_selector: Option<usize>,
    /// The largest device that matches but is too small even when it is empty.
    pub largest_too_small: Option<Candidate<'a>>,
    /// A matching device with a taint, preferably one that has room.
    pub tainted: Option<TaintedDevice<'a>>,
    /// The usable device with the most free memory. Usable means matching and not tainted.
    pub most_free: Option<Candidate<'a>>,
    /// A usable device that has the memory and the SMs, but takes no more tenants.
    pub at_tenant_limit: Option<Candidate<'a>>,
    /// What is free on all usable devices together.
    pub total_free: Amounts,
    pub devices_with_room: usize,
    /// The node with the most devices that have room. Set only for a `count` above one.
    pub best_node: Option<BestNode<'a>>,
    pub most_matching_on_one_node: usize,
}

impl<'a> FitSummary<'a> {
    pub fn of(allocator: &Allocator, matcher: &Matcher, nodes: &[&'a Node]) -> Self {
        let mut summary = Self::default();
        for node in nodes {
            summary.add_node(allocator, matcher, node);
        }
        summary
    }

    /// For a subrequest of one device, whose selectors cannot tell GPUs of a model apart. Returns
    /// `None` if a selector fails or cannot be evaluated, or if it selects placeholders.
    pub(super) fn of_groups(
        allocator: &Allocator,
        matcher: &Matcher,
        groups: &[GpuGroup<'a>],
    ) -> Option<Self> {
        let mut summary = Self::default();
        for &GpuGroup { node, gpu, count } in groups {
            match device_fit(allocator, matcher, gpu) {
                DeviceFit::Rejected(_) | DeviceFit::TooSmall if gpu.placeholder => {}
                fit if gpu.placeholder || fit == DeviceFit::Undecided => return None,
                fit => summary.add_devices(node, gpu, &fit, count),
            }
        }
        Some(summary)
    }

    /// Returns false if it is certain that no device of the node can serve the subrequest.
    pub fn add_node(&mut self, allocator: &Allocator, matcher: &Matcher, node: &'a Node) -> bool {
        let mut is_undecided = may_match_placeholders(allocator, matcher, node);
        let mut matching = 0;
        let earlier_with_room = self.devices_with_room;
        for gpu in node.real_gpus() {
            let fit = device_fit(allocator, matcher, gpu);
            is_undecided |= matches!(fit, DeviceFit::Undecided);
            matching += usize::from(matches!(fit, DeviceFit::Tainted(..) | DeviceFit::Open(..)));
            self.add_devices(node, gpu, &fit, 1);
        }
        let with_room = self.devices_with_room - earlier_with_room;
        self.most_matching_on_one_node = self.most_matching_on_one_node.max(matching);
        if matcher.sub_request.count > Some(1) {
            self.update_best_node(&node.name, with_room);
        }
        is_undecided || with_room > 0
    }

    /// Adds `count` devices that are like `gpu`.
    #[inline]
    fn add_devices(&mut self, node: &'a Node, gpu: &'a Gpu, fit: &DeviceFit<'a>, count: usize) {
        self.devices += count;
        match *fit {
            DeviceFit::Undecided => {}
            DeviceFit::Rejected(index) => {
                self.furthest_selector = self.furthest_selector.max(Some(index));
            }
            DeviceFit::TooSmall => {
                Candidate::by_size(node, gpu).replace_if_better(&mut self.largest_too_small);
            }
            DeviceFit::Tainted(taint, has_room) => {
                let candidate = Candidate::by_size(node, gpu);
                if self.tainted.is_none_or(|known| {
                    has_room
                        .cmp(&known.has_room)
                        .then_with(|| known.candidate.order_of_ties(&candidate))
                        .is_gt()
                }) {
                    self.tainted = Some(TaintedDevice {
                        candidate,
                        taint,
                        has_room,
                    });
                }
            }
            DeviceFit::Open(needed, free) => {
                let candidate = Candidate {
                    node,
                    gpu,
                    needed,
                    free,
                };
                if needed.fits_in(free) {
                    self.devices_with_room += count;
                }
                self.total_free = self.total_free + free.times(count);
                if candidate.lacks_only_shares() {
                    candidate.replace_if_better(&mut self.at_tenant_limit);
                }
                candidate.replace_if_better(&mut self.most_free);
            }
        }
    }

    fn update_best_node(&mut self, name: &'a str, devices_with_room: usize) {
        let is_better = self.best_node.is_none_or(|best| {
            let ordering = devices_with_room.cmp(&best.devices_with_room);
            ordering.then(best.name.cmp(name)).is_gt()
        });
        if is_better {
            self.best_node = Some(BestNode {
                name,
                devices_with_room,
            });
        }
    }
}

/// A class that a user wrote may select placeholders, and the scheduler would then allocate one.
fn may_match_placeholders(allocator: &Allocator, matcher: &Matcher, node: &Node) -> bool {
    match node.gpus.first() {
        Some(first) if first.placeholder => {
            let fit = device_fit(allocator, matcher, first);
            !matches!(fit, DeviceFit::Rejected(_) | DeviceFit::TooSmall)
        }
        _ => false,
    }
}
