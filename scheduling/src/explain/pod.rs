//! This file finds the first obstacle for a pod: a template, a class, or the GPUs.

use tranche_api::{
    names::GPU_MILLI,
    text::{clip, plural},
};

use super::{
    diagnosis::diagnose,
    explanation::{Explanation, Reason},
    node_set::NodeSet,
    summary::FitSummary,
};
use crate::{
    allocator::{Against, Allocator, Fit, Matcher},
    model::{Node, Waiting},
    state::{ClusterState, PodClaims, UnboundPod},
    translate::capacity_gate_message,
};

/// Says why none of `nodes` has GPUs for the pod. Returns `None` if one has, or if that cannot be
/// told.
pub fn explain(state: &ClusterState, pod: &UnboundPod, nodes: &NodeSet) -> Option<Explanation> {
    let claims = &pod.claims;
    if !claims.missing.is_empty() {
        return missing_template(state, pod.waiting, claims);
    }
    let allocator = match Allocator::for_specs(state, claims.specs()) {
        Ok(allocator) => allocator,
        Err(class_name) => return missing_class(state, class_name, claims),
    };
    if allocator.requests.is_empty() || nodes.nodes.is_empty() {
        return None;
    }
    match try_groups(&allocator, nodes).unwrap_or_else(|| try_nodes(&allocator, &nodes.nodes)) {
        Attempt::FitsNowhere(_) if has_no_gpus(state) => Some(no_gpus_yet()),
        attempt => attempt.explain(&allocator, nodes),
    }
}

fn has_no_gpus(state: &ClusterState) -> bool {
    state
        .nodes()
        .iter()
        .all(|node| node.gpus.is_empty() && node.withdrawn.is_none())
}

fn no_gpus_yet() -> Explanation {
    let remedy = "add a GPU node, or run: kubectl tranche doctor";
    Explanation::new(Reason::NoMatch, "no node has a GPU of Tranche yet", remedy)
}

/// Explains why the controller cannot generate a template. Other missing objects are the user's.
fn missing_template(
    state: &ClusterState,
    waiting: &Waiting,
    claims: &PodClaims,
) -> Option<Explanation> {
    let requests: Vec<_> = claims
        .missing
        .iter()
        .filter_map(|name| waiting.gpu_requests.get(*name))
        .collect();
    if !state.cluster().consumable_capacity && requests.iter().any(|request| request.is_share()) {
        let message = capacity_gate_message("a share of a GPU");
        let remedy = format!("turn the gate on, or write {GPU_MILLI}: 1000 for a whole GPU");
        return Some(Explanation::new(Reason::NoMatch, message, remedy));
    }
    (!requests.is_empty() && state.one_gpu_per_model().is_empty()).then(no_gpus_yet)
}

/// A missing class is explained only if it looks like a misspelling of one of ours.
fn missing_class(
    state: &ClusterState,
    class_name: &str,
    claims: &PodClaims,
) -> Option<Explanation> {
    let requests_our_capacity = claims
        .specs()
        .flat_map(|spec| spec.sub_requests())
        .any(|sub_request| sub_request.class == class_name && sub_request.requests_capacity());
    if !class_name.contains("tranche") && !requests_our_capacity {
        return None;
    }
    let our_classes = state.classes().iter().filter(|(_, class)| class.ours);
    let remedy = match our_classes.min_by_key(|(name, _)| strsim::levenshtein(name, class_name)) {
        Some((nearest, _)) => format!("write deviceClassName: {nearest}"),
        None => "install Tranche".into(),
    };
    let message = format!("there is no DeviceClass {class_name}; {remedy}");
    Some(Explanation::new(Reason::NoSuchClass, message, remedy))
}

enum Attempt<'a> {
    MayFit,
    SelectorFails(Explanation),
    /// With a summary for each subrequest, if the pod has only one request.
    FitsNowhere(Vec<FitSummary<'a>>),
}

impl<'a> Attempt<'a> {
    fn explain(self, allocator: &Allocator, nodes: &NodeSet<'a>) -> Option<Explanation> {
        match self {
            Self::MayFit => None,
            Self::SelectorFails(explanation) => Some(explanation),
            Self::FitsNowhere(summaries) => explain_no_fit(allocator, nodes, summaries),
        }
    }
}

/// Returns `None` if the nodes have to be tried one by one.
fn try_groups<'a>(allocator: &Allocator, nodes: &NodeSet<'a>) -> Option<Attempt<'a>> {
    let matchers = allocator.only_request()?;
    let is_simple = |matcher: &Matcher| matcher.sub_request.count == Some(1) && !matcher.per_device;
    if !matchers.iter().all(is_simple) {
        return None;
    }
    let mut summaries = Vec::new();
    for matcher in matchers {
        summaries.push(FitSummary::of_groups(allocator, matcher, nodes.groups())?);
    }
    if summaries
        .iter()
        .all(|summary| summary.devices_with_room == 0)
    {
        return Some(Attempt::FitsNowhere(summaries));
    }
    // A constraint may still rule out every GPU that has room.
    let fits = |node: &&Node| allocator.fit(node, Against::Allocated) != Fit::No;
    nodes.nodes.iter().any(fits).then_some(Attempt::MayFit)
}

/// Goes on after a node that fits, because a selector that fails on any node stops the scheduler.
fn try_nodes<'a>(allocator: &Allocator, nodes: &[&'a Node]) -> Attempt<'a> {
    // Most pods have one request. Its summary then spares the search on full nodes, which halves
    // the work.
    let matchers = allocator.only_request().unwrap_or_default();
    let mut summaries: Vec<_> = matchers.iter().map(|_| FitSummary::default()).collect();
    let mut may_fit = false;
    for node in nodes {
        let mut is_worth_searching = may_fit || matchers.is_empty();
        for (summary, matcher) in summaries.iter_mut().zip(matchers) {
            is_worth_searching |= summary.add_node(allocator, matcher, node);
        }
        if !is_worth_searching {
            continue;
        }
        match allocator.fit(node, Against::Allocated) {
            Fit::No => {}
            Fit::Yes(_) | Fit::Unknown => may_fit = true,
            Fit::Error { selector, message } => {
                return Attempt::SelectorFails(selector_error(&selector, node, &message));
            }
        }
    }
    if may_fit {
        Attempt::MayFit
    } else {
        Attempt::FitsNowhere(summaries)
    }
}

fn selector_error(selector: &str, node: &Node, error: &str) -> Explanation {
    let selector = clip(selector, 300);
    let message = format!(
        "selector {selector:?} fails on a GPU of {}: {error}",
        node.name
    );
    let remedy = "correct the selector, or guard it with has()";
    Explanation::new(Reason::SelectorError, message, remedy)
}

fn explain_no_fit<'a>(
    allocator: &Allocator,
    nodes: &NodeSet<'a>,
    mut summaries: Vec<FitSummary<'a>>,
) -> Option<Explanation> {
    let Some(index) = request_that_fits_nowhere(allocator, &nodes.nodes) else {
        let requests = plural(allocator.requests.len(), "GPU request");
        let message = format!(
            "each of its {requests} fits somewhere, but no node has room for all within their \
             constraints"
        );
        let remedy = "ask for less, or split the pod";
        return Some(Explanation::new(Reason::Split, message, remedy));
    };
    let matchers = &allocator.requests[index].matchers;
    if summaries.is_empty() {
        summaries.extend(
            matchers
                .iter()
                .map(|matcher| FitSummary::of(allocator, matcher, &nodes.nodes)),
        );
    }
    // The subrequest that comes nearest to fitting is reported. Of equals, that is the first.
    let pairs = summaries.iter().zip(matchers);
    let explanations = pairs.map(|(summary, matcher)| diagnose(summary, matcher, nodes));
    explanations
        .rev()
        .max_by_key(|explanation| explanation.reason)
}

/// The position of the first request that fits on no node even without the pod's other requests.
fn request_that_fits_nowhere(allocator: &Allocator, nodes: &[&Node]) -> Option<usize> {
    if allocator.requests.len() == 1 {
        return Some(0);
    }
    (0..allocator.requests.len()).find(|&index| {
        let fit_alone = |node| allocator.fit_requests(index..index + 1, node, Against::Allocated);
        nodes.iter().all(|node| fit_alone(node) == Fit::No)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::names::CAPACITY_GATE;

    use super::*;
    use crate::{
        model::{Amount, GpuRequest, ObjectKey},
        state::fixtures::*,
    };

    fn explain_pod(state: &ClusterState, key: &ObjectKey) -> Option<Explanation> {
        let pod = state.unbound_pod(key).unwrap();
        let nodes = NodeSet::allowed_for(state, &pod);
        if let Ok(allocator) = Allocator::for_specs(state, pod.claims.specs())
            && let Some(by_group) = try_groups(&allocator, &nodes)
        {
            let by_node = try_nodes(&allocator, &nodes.nodes);
            assert_eq!(
                by_group.explain(&allocator, &nodes),
                by_node.explain(&allocator, &nodes)
            );
        }
        explain(state, &pod, &nodes)
    }

    fn explain_claim(state: &mut ClusterState, devices: Value) -> Option<Explanation> {
        let key = state.add_pending_pod(devices);
        explain_pod(state, &key)
    }

    #[test]
    fn a_full_gpu_is_named_with_what_is_free_and_the_size_that_would_fit() {
        let mut state = cluster(&["t4"]);
        state.allocate("n0", "g0", "12Gi", 0);

        let explanation = explain_claim(&mut state, share_of("6Gi")).unwrap();
        assert_eq!(
            explanation.message,
            "needs 6Gi; the most free on a matching GPU is 2.5Gi (n0/g0)"
        );
        assert_eq!(explanation.remedy, "ask for memory: 2.5Gi");
        assert_eq!(explain_claim(&mut state, share_of("2.5Gi")), None);
    }

    #[test]
    fn a_lack_of_sms_is_told_from_a_lack_of_memory() {
        let mut state = cluster(&["t4"]);
        state.allocate("n0", "g0", "1Gi", 90);
        let devices = share(json!({"memory": "1Gi", "smPercent": "25"}));
        let explanation = explain_claim(&mut state, devices).unwrap();
        assert_eq!(explanation.remedy, "ask for smPercent: 10");
    }

    #[test]
    fn whole_gpus_on_different_nodes_are_split() {
        let mut state = cluster(&["t4:2", "t4:2"]);
        state.allocate("n0", "g0", "1Gi", 0);
        state.allocate("n1", "g1", "1Gi", 0);
        for (count, expected) in [(2, Reason::Split), (3, Reason::TooBig)] {
            let explanation = explain_claim(&mut state, whole_gpus(count)).unwrap();
            assert_eq!(explanation.reason, expected);
        }
    }

    #[test]
    fn other_drivers_claims_and_what_cannot_be_evaluated_get_no_explanation() {
        let mut state = cluster(&["t4"]);
        let nic = json!({"name": "a", "exactly": {"deviceClassName": "nic.example.com"}});
        assert_eq!(explain_claim(&mut state, json!({"requests": [nic]})), None);

        let mut unsupported = share_of("99Gi");
        unsupported["requests"][0]["exactly"]["selectors"] =
            json!([{"cel": {"expression": "duration('1s') > duration('0s')"}}]);
        assert_eq!(explain_claim(&mut state, unsupported), None);
    }

    #[test]
    fn a_share_whose_template_cannot_be_made_names_the_feature_gate() {
        let mut state = cluster_without_gate(&["t4"]);
        let half = state.add_translated_pod(&GpuRequest::new(Amount::Fraction(1, 2), 0));
        let explanation = explain_pod(&state, &half).unwrap();
        assert_eq!(explanation.reason, Reason::NoMatch);
        assert!(explanation.message.contains(CAPACITY_GATE));

        let whole = state.add_translated_pod(&GpuRequest::new(Amount::Gpus(1), 0));
        assert_eq!(explain_pod(&state, &whole), None);
    }

    #[test]
    fn of_equally_full_gpus_the_first_by_name_is_given_whatever_the_order_of_the_nodes() {
        let mut state = cluster(&[]);
        state.add_gpu_node("n1", "t4");
        state.add_gpu_node("n0", "t4:2");
        for (node, gpu, sm_percent) in [("n1", "g0", 10), ("n0", "g0", 20), ("n0", "g1", 10)] {
            state.allocate(node, gpu, "12Gi", sm_percent);
        }
        let explanation = explain_claim(&mut state, share_of("6Gi")).unwrap();
        assert!(explanation.message.ends_with("(n0/g0)"), "{explanation:?}");
    }
}
