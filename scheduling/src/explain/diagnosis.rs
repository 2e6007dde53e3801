//! This file words the explanation for one subrequest, from the summary of how the devices fit it.

use std::collections::BTreeSet;

use tranche_api::{
    names::{CAPACITIES, CORDONED_TAINT, UNHEALTHY_TAINT},
    quantity::Quantity,
    text::{clip, plural},
    units::{Bytes, Capacity, MIN_SHARE},
};

use super::{
    explanation::{Explanation, LOOSEN_CONSTRAINTS, Reason},
    node_set::NodeSet,
    summary::{Candidate, FitSummary},
};
use crate::{
    allocator::Matcher,
    model::{CapacityName, Node, SubRequest},
};

pub fn diagnose(summary: &FitSummary, matcher: &Matcher, nodes: &NodeSet) -> Explanation {
    let sub_request = matcher.sub_request;
    let count = sub_request.count.unwrap_or(1);
    // A matching device tells how the requested amount is rounded.
    let memory = match summary.most_free {
        Some(candidate) => candidate.needed.memory(),
        None => sub_request.requested_memory().unwrap_or_default(),
    };
    let requests = describe_request(sub_request, memory, count);
    let diagnosis = Diagnosis {
        summary,
        matcher,
        requests,
    };

    let mut explanation = match (diagnosis.unhealthy(nodes), summary.most_free) {
        (Some(unhealthy), _) => unhealthy,
        (None, None) => diagnosis.no_usable_device(),
        (None, Some(_)) if count > 1 => diagnosis.too_few_devices(count, &nodes.nodes),
        (None, Some(most_free)) => diagnosis.no_room(most_free),
    };
    explanation.memory = Bytes(memory.0.saturating_mul(count as u64));
    explanation
}

fn describe_request(sub_request: &SubRequest, memory: Bytes, count: usize) -> String {
    match (sub_request.requested_memory(), count) {
        (None, 1) => "needs a whole GPU".into(),
        (None, _) => format!("needs {count} whole GPUs on one node"),
        (Some(_), 1) => {
            let sm_percent = sub_request
                .requested(CapacityName::SmPercent)
                .map_or(0, Quantity::ceil);
            let capacity = Capacity {
                memory,
                sm_percent,
                shares: 1,
            };
            format!("needs {capacity}")
        }
        (Some(_), _) => format!("needs {count} shares of {memory} on one node"),
    }
}

/// Finds a healthy device that is withdrawn for its cordon, and returns it as `NODE/DEVICE`.
fn withdrawn_by_cordon(node: &Node) -> Option<String> {
    let (device, _) = node
        .withdrawn_devices()
        .find(|(_, why)| why.fault.is_none())?;
    Some(format!("{}/{device}", node.name))
}

struct Diagnosis<'a> {
    summary: &'a FitSummary<'a>,
    matcher: &'a Matcher<'a>,
    /// How most messages start, such as "needs 6Gi".
    requests: String,
}

impl Diagnosis<'_> {
    fn explanation(&self, reason: Reason, obstacle: &str, remedy: &str) -> Explanation {
        Explanation::new(reason, format!("{}; {obstacle}", self.requests), remedy)
    }

    fn unhealthy(&self, nodes: &NodeSet) -> Option<Explanation> {
        let has_usable_device = self.summary.most_free.is_some();
        let obstacle = match self.summary.tainted {
            Some(tainted) if tainted.has_room || !has_usable_device => {
                if tainted.taint.key == CORDONED_TAINT {
                    let target = tainted.candidate.name();
                    return Some(
                        self.cordoned(&format!("{target} matches, but is cordoned"), &target),
                    );
                }
                if let Some(rule) = &tainted.taint.rule {
                    let obstacle = format!(
                        "{} matches, but the DeviceTaintRule {rule} taints it ({})",
                        tainted.candidate.name(),
                        tainted.taint.key
                    );
                    let remedy = format!("delete the DeviceTaintRule {rule}, or add a GPU");
                    return Some(self.explanation(Reason::Unhealthy, &obstacle, &remedy));
                }
                let condition = if tainted.taint.key == UNHEALTHY_TAINT {
                    format!("unhealthy ({})", tainted.taint.value)
                } else {
                    format!("tainted ({})", tainted.taint.key)
                };
                format!("{} matches, but is {condition}", tainted.candidate.name())
            }
            _ if has_usable_device => return None,
            _ => {
                let nodes = nodes.with_withdrawn();
                if let Some(target) = nodes.iter().find_map(|node| withdrawn_by_cordon(node)) {
                    let obstacle = format!("no GPU in service suits it, and {target} is cordoned");
                    return Some(self.cordoned(&obstacle, &target));
                }
                let node = nodes.first()?;
                let withdrawn = node.withdrawn.as_ref()?;
                format!(
                    "no healthy GPU suits it, and {} has withdrawn {withdrawn}",
                    node.name
                )
            }
        };
        let remedy = "wait for the GPU to recover, or add one";
        Some(self.explanation(Reason::Unhealthy, &obstacle, remedy))
    }

    fn cordoned(&self, obstacle: &str, target: &str) -> Explanation {
        let remedy = format!("run kubectl tranche uncordon {target}, or add a GPU");
        self.explanation(Reason::Unhealthy, obstacle, &remedy)
    }

    fn no_usable_device(&self) -> Explanation {
        let sub_request = self.matcher.sub_request;
        if let Some(name) = self.matcher.unknown_capacity {
            let message = format!("no GPU has a capacity called {name:?}");
            let remedy = format!("use only {}", CAPACITIES.join(", "));
            return Explanation::new(Reason::NoMatch, message, remedy);
        }
        if let Some(largest) = self.summary.largest_too_small {
            let total = largest.free.memory();
            let name = largest.name();
            let product = largest.gpu.model.text("productName");
            let obstacle = format!("the largest matching GPU has {total} ({name}, {product})");
            let remedy = format!("ask for {total} and 100% at most, or add a larger GPU");
            return self.explanation(Reason::TooBig, &obstacle, &remedy);
        }
        let gpus = plural(self.summary.devices, "GPU");
        match self.summary.furthest_selector {
            Some(index) if index >= self.matcher.class_selectors => {
                let selector = clip(self.matcher.source(index), 300);
                let message = format!("none of {gpus} matches selector {selector:?}");
                let remedy = "change that selector, or add such a GPU";
                Explanation::new(Reason::NoMatch, message, remedy)
            }
            Some(_) => {
                let message = format!("none of {gpus} is in class {}", sub_request.class);
                Explanation::new(Reason::NoMatch, message, "use another class")
            }
            None => {
                let message = "no node that its nodeSelector, affinity and tolerations allow has \
                               a GPU of Tranche";
                Explanation::new(Reason::NoMatch, message, "let the pod run on the GPU nodes")
            }
        }
    }

    fn too_few_devices(&self, count: usize, nodes: &[&Node]) -> Explanation {
        let matching = self.summary.most_matching_on_one_node;
        if matching < count {
            let obstacle = format!("the largest node has {}", plural(matching, "matching GPU"));
            let remedy = format!("ask for count: {matching} at most, or add a larger node");
            return self.explanation(Reason::TooBig, &obstacle, &remedy);
        }
        let node = self.summary.best_node.map_or("", |node| node.name);
        let best = self
            .summary
            .best_node
            .map_or(0, |node| node.devices_with_room);
        if best >= count {
            let mut obstacle =
                format!("{node} has {best} with room, but they do not meet its constraints");
            let gpus = nodes
                .iter()
                .filter(|each| *each.name == *node)
                .flat_map(|each| each.real_gpus());
            if gpus
                .map(|gpu| gpu.model.product)
                .collect::<BTreeSet<_>>()
                .len()
                > 1
            {
                obstacle += ", such as being of one model";
            }
            return self.explanation(Reason::NoMatch, &obstacle, LOOSEN_CONSTRAINTS);
        }
        let remedy = match best {
            0 => "wait for GPUs to be free, or add a node".into(),
            _ => format!("ask for count: {best}"),
        };
        let total = self.summary.devices_with_room;
        if total >= count {
            let obstacle =
                format!("{total} have room in total, but the most on one node is {best} ({node})");
            return self.explanation(Reason::Split, &obstacle, &remedy);
        }
        let obstacle = format!("the most with room on one node is {best} ({node})");
        self.explanation(Reason::Full, &obstacle, &remedy)
    }

    fn no_room(&self, most_free: Candidate) -> Explanation {
        if let Some(candidate) = self.summary.at_tenant_limit {
            let name = candidate.name();
            let free = candidate.free.memory();
            let limit = plural(candidate.gpu.model.total.shares() as usize, "tenant");
            let obstacle = format!("{name} has {free} free, but is at its limit of {limit}");
            let remedy = "wait for a tenant to leave, or raise shares in driver.config.gpus";
            return self.explanation(Reason::TenantLimit, &obstacle, remedy);
        }
        if self.summary.devices_with_room > 0 {
            let obstacle = "GPUs have room, but not all that its mode or constraints call for";
            return self.explanation(Reason::NoMatch, obstacle, LOOSEN_CONSTRAINTS);
        }
        let mut free = most_free.free.memory().to_string();
        if most_free.needed.sm_percent() > 0 {
            free += &format!(" and {}% of the SMs", most_free.free.sm_percent());
        }
        let obstacle = format!(
            "the most free on a matching GPU is {free} ({})",
            most_free.name()
        );
        let remedy = self.remedy_for(most_free);
        if !most_free.needed.fits_in(self.summary.total_free) {
            return self.explanation(Reason::Full, &obstacle, &remedy);
        }
        let total = self.summary.total_free.memory();
        let obstacle = format!("{total} is free in total, but split across GPUs: {obstacle}");
        self.explanation(Reason::Split, &obstacle, &remedy)
    }

    /// What to change so that the request fits on this device.
    fn remedy_for(&self, candidate: Candidate) -> String {
        let free = candidate.free.rounded();
        if free.memory < MIN_SHARE || free.shares == 0 {
            return format!(
                "wait for a tenant of {} to leave, or add a GPU",
                candidate.name()
            );
        }
        if self.matcher.sub_request.requested_memory().is_none() {
            return format!("ask for a share of at most {}", free.memory);
        }
        let mut changes = Vec::new();
        if !candidate.has_enough(CapacityName::Memory) {
            changes.push(format!("memory: {}", free.memory));
        }
        if !candidate.has_enough(CapacityName::SmPercent) {
            changes.push(match free.sm_percent {
                0 => "no smPercent".into(),
                percent => format!("smPercent: {percent}"),
            });
        }
        format!("ask for {}", changes.join(" and "))
    }
}
