//! This file decides which nodes a pod's node selector, node affinity and tolerations allow.

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    hash::{Hash, Hasher},
};

use k8s_openapi::api::core::v1 as core;

use super::taint::{Taint, Toleration, untolerated_taint};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConstraints {
    /// The pod's `nodeSelector`.
    pub labels: BTreeMap<String, String>,
    /// The terms of its required node affinity. A node has to match one of them.
    pub terms: Vec<core::NodeSelectorTerm>,
    pub tolerations: Vec<Toleration>,
}

/// The API's node selector terms do not implement `Hash`.
impl Hash for NodeConstraints {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.labels, &self.tolerations, self.terms.len()).hash(hasher);
        for term in &self.terms {
            for requirements in [&term.match_expressions, &term.match_fields] {
                requirements.as_ref().map(Vec::len).hash(hasher);
                for each in requirements.iter().flatten() {
                    (&each.key, &each.operator, &each.values).hash(hasher);
                }
            }
        }
    }
}

impl NodeConstraints {
    pub fn read(spec: &core::PodSpec) -> Self {
        Self {
            labels: spec.node_selector.clone().unwrap_or_default(),
            terms: required_terms(spec).unwrap_or_default(),
            tolerations: spec
                .tolerations
                .iter()
                .flatten()
                .map(read_toleration)
                .collect(),
        }
    }

    /// Also requires a node to match one of `terms`, unless there are none.
    pub(crate) fn require(&mut self, terms: &[core::NodeSelectorTerm]) {
        if self.terms.is_empty() {
            self.terms = terms.to_vec();
        } else if !terms.is_empty() {
            let pairs = self
                .terms
                .iter()
                .flat_map(|own| terms.iter().map(move |new| both(own, new)));
            self.terms = pairs.collect();
        }
    }

    pub(crate) fn require_node(&mut self, name: &str) {
        let by_name = core::NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "In".into(),
            values: Some(vec![name.into()]),
        };
        self.require(&[core::NodeSelectorTerm {
            match_fields: Some(vec![by_name]),
            match_expressions: None,
        }]);
    }

    /// Whether its affinity rules out every node that has this label.
    pub(super) fn forbids_label(&self, key: &str) -> bool {
        let forbids = |term: &core::NodeSelectorTerm| {
            let mut requirements = term.match_expressions.iter().flatten();
            requirements.any(|each| each.key == key && each.operator == "DoesNotExist")
        };
        !self.terms.is_empty() && self.terms.iter().all(forbids)
    }

    /// Whether a new node could be allowed, of whose labels only these are known.
    pub(crate) fn may_allow_new(
        &self,
        labels: &BTreeMap<String, String>,
        taints: &[Taint],
    ) -> bool {
        let may_be_met = |requirement: &core::NodeSelectorRequirement| {
            labels
                .get(&requirement.key)
                .is_none_or(|value| is_met(requirement, Some(value)))
        };
        let may_match = |term: &core::NodeSelectorTerm| {
            term.match_fields
                .iter()
                .flatten()
                .all(|field| is_met(field, Some("")))
                && term.match_expressions.iter().flatten().all(may_be_met)
        };
        untolerated_taint(taints, &self.tolerations).is_none()
            && self
                .labels
                .iter()
                .all(|(key, value)| labels.get(key).is_none_or(|own| own == value))
            && (self.terms.is_empty() || self.terms.iter().any(may_match))
    }

    pub(crate) fn allow(
        &self,
        node_name: &str,
        labels: &BTreeMap<String, String>,
        taints: &[Taint],
    ) -> bool {
        let has_label = |(key, value)| labels.get(key) == Some(value);
        let matches = |term| term_matches(term, node_name, labels);
        untolerated_taint(taints, &self.tolerations).is_none()
            && self.labels.iter().all(has_label)
            && (self.terms.is_empty() || self.terms.iter().any(matches))
    }
}

fn both(left: &core::NodeSelectorTerm, right: &core::NodeSelectorTerm) -> core::NodeSelectorTerm {
    let join = |left: &Option<Vec<_>>, right: &Option<Vec<_>>| {
        let all: Vec<_> = left.iter().chain(right).flatten().cloned().collect();
        (!all.is_empty()).then_some(all)
    };
    core::NodeSelectorTerm {
        match_expressions: join(&left.match_expressions, &right.match_expressions),
        match_fields: join(&left.match_fields, &right.match_fields),
    }
}

fn required_terms(spec: &core::PodSpec) -> Option<Vec<core::NodeSelectorTerm>> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let selector = affinity
        .required_during_scheduling_ignored_during_execution
        .as_ref()?;
    Some(selector.node_selector_terms.clone())
}

fn read_toleration(toleration: &core::Toleration) -> Toleration {
    Toleration::new(
        &toleration.key,
        &toleration.operator,
        &toleration.value,
        &toleration.effect,
    )
}

fn term_matches(
    term: &core::NodeSelectorTerm,
    node_name: &str,
    labels: &BTreeMap<String, String>,
) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    let on_fields = term.match_fields.as_deref().unwrap_or_default();
    // In Kubernetes, an empty term matches no node.
    if on_labels.is_empty() && on_fields.is_empty() {
        return false;
    }
    let labels_match = on_labels.iter().all(|requirement| {
        let value = labels.get(&requirement.key).map(String::as_str);
        is_met(requirement, value)
    });
    // The only field that a term can select is `metadata.name`.
    labels_match
        && on_fields
            .iter()
            .all(|requirement| is_met(requirement, Some(node_name)))
}

fn is_met(requirement: &core::NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => compare_numbers(value, values) == Some(Ordering::Greater),
        "Lt" => compare_numbers(value, values) == Some(Ordering::Less),
        _ => false,
    }
}

fn compare_numbers(value: Option<&str>, values: &[String]) -> Option<Ordering> {
    let value: i64 = value?.parse().ok()?;
    let bound: i64 = values.first()?.parse().ok()?;
    Some(value.cmp(&bound))
}
