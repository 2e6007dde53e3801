//! This file gives devices the taints of the DeviceTaintRules that select them.

use std::cell::Cell;

use super::cluster::ClusterState;
use crate::{
    model::{Gpu, Taint, TaintRule},
    selector::{CEL_COST_LIMIT, SelectorResult},
};

impl ClusterState {
    /// Replaces all rules.
    pub fn set_taint_rules(&mut self, rules: Vec<TaintRule>) {
        if rules.is_empty() && self.taint_rules.is_empty() {
            return;
        }
        self.taint_rules = rules;
        let names: Vec<_> = self.nodes().iter().map(|node| node.name.clone()).collect();
        for name in names {
            self.apply_taint_rules(&name);
        }
    }

    /// A node's devices have only the taints of their slices after one of those has changed.
    pub(super) fn restore_rule_taints(&mut self, node: &str) {
        if !self.taint_rules.is_empty() {
            self.apply_taint_rules(node);
        }
    }

    fn apply_taint_rules(&mut self, name: &str) {
        let Some(node) = self.node(name) else {
            return;
        };
        let taints_of = |gpu: &Gpu| -> Vec<Taint> {
            let rules = self.taint_rules.iter();
            rules
                .filter(|rule| rule.names(name, gpu.name()) && self.expressions_match(rule, gpu))
                .map(|rule| rule.taint.clone())
                .collect()
        };
        let taints = node.gpus.iter().map(taints_of).collect();
        self.update_node(name, |node| node.set_rule_taints(taints));
    }

    fn expressions_match(&self, rule: &TaintRule, gpu: &Gpu) -> bool {
        let of_class = match rule.class().map(|name| self.classes.get(name)) {
            None => &[][..],
            Some(None) => return false,
            Some(Some(class)) => &class.selectors,
        };
        let cel_cost_left = Cell::new(CEL_COST_LIMIT);
        let mut sources = of_class
            .iter()
            .map(String::as_str)
            .chain(rule.expressions());
        sources.all(|source| {
            let selector = self.selectors.get(source, &cel_cost_left);
            selector
                .is_some_and(|selector| selector.test(gpu, &cel_cost_left) == SelectorResult::Yes)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::*;

    #[test]
    fn a_rule_taints_what_it_selects_also_on_a_later_node_and_until_it_goes() {
        let by_index =
            json!([{"cel": {"expression": "device.attributes['gpu.tranche.dev'].index == 1"}}]);
        for (selector, expected) in [
            (json!(null), 0),
            (json!({}), 4),
            (json!({"driver": "other.example.com"}), 0),
            (json!({"pool": "n1"}), 2),
            (json!({"pool": "n0", "device": "g1"}), 1),
            (json!({"deviceClassName": "mig.gpu.tranche.dev"}), 0),
            (json!({"selectors": by_index}), 2),
        ] {
            let tainted = |state: &ClusterState| {
                let gpus = state.nodes().iter().flat_map(|node| node.real_gpus());
                gpus.filter(|gpu| gpu.tainted).count()
            };
            let mut state = cluster(&["t4:2"]);
            let spec =
                json!({"deviceSelector": selector, "taint": {"key": "k", "effect": "NoSchedule"}});
            state.set_taint_rules(TaintRule::read("rule", &spec).into_iter().collect());
            state.add_gpu_node("n1", "t4:2");
            assert_eq!(tainted(&state), expected, "{selector}");

            state.set_taint_rules(Vec::new());
            assert_eq!(tainted(&state), 0);
        }
    }
}
