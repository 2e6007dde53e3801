//! This file decides when generated templates, and claims made from them, are created and deleted.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    model::{ClaimRef, GpuRequest, GpuSizes, ObjectKey, OwnerPod, Pod, Template},
    state::ClusterState,
};

/// How long an unused template is kept. A Job's next pod is likely to need it again.
const UNUSED_TEMPLATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long Kubernetes' own controller gets to replace a deleted claim.
const LOST_CLAIM_TIMEOUT: Duration = Duration::from_secs(3);

/// How the cluster differs from what its pods need.
///
/// A fraction is outdated when a GPU of a new size has joined. Templates and claims cannot be
/// edited, so they are deleted and created again.
#[derive(Debug, Default, PartialEq)]
struct Plan {
    /// The templates that are missing.
    create: BTreeMap<ObjectKey, Value>,
    /// With their UIDs.
    outdated_templates: BTreeMap<ObjectKey, String>,
    outdated_claims: BTreeSet<ObjectKey>,
    /// The deleted claims that a pod still names, with their templates and pods. Kubernetes should
    /// replace these, but on 1.34 its controller's cache can keep a deleted claim for an hour.
    lost_claims: BTreeMap<ObjectKey, (ObjectKey, OwnerPod)>,
    /// The templates that no pod names, with their UIDs.
    unused: BTreeMap<ObjectKey, String>,
}

fn plan(state: &ClusterState, may_create_claims: &BTreeSet<ObjectKey>) -> Plan {
    let mut plan = Plan::default();
    for (key, pod, _) in may_create_claims
        .iter()
        .filter_map(|key| state.waiting_pod(key))
    {
        plan.find_lost_claims(state, key, pod);
    }
    let has_templates = state
        .templates()
        .values()
        .any(|template| template.generated);
    let has_requests = state
        .waiting_pods()
        .any(|(.., waiting)| !waiting.gpu_requests.is_empty());
    if !has_templates && !has_requests {
        return plan;
    }
    let sizes = Sizes {
        published: state.gpu_sizes(),
        for_new_claims: state.sizes_for_fractions(),
    };
    plan.find_unwanted_templates(state, &sizes.published);
    for (key, pod, waiting) in state.waiting_pods() {
        if pod.node.is_some() {
            continue;
        }
        for reference in &pod.claims {
            let template_name = reference.template.as_deref();
            if let Some(request) = template_name.and_then(|name| waiting.gpu_requests.get(name)) {
                let claim = GeneratedClaim {
                    pod_key: key,
                    reference,
                    request,
                };
                plan.add_missing_objects(&claim, state, &sizes);
            }
        }
    }
    plan
}

struct Sizes {
    /// A template or a claim that lacks one of these is outdated.
    published: GpuSizes,
    /// The published sizes, or a guess while no GPU is published.
    for_new_claims: GpuSizes,
}

/// An entry of an unbound pod's `resourceClaims` that translation has added.
struct GeneratedClaim<'a> {
    pod_key: &'a ObjectKey,
    reference: &'a ClaimRef,
    request: &'a GpuRequest,
}

fn is_outdated(covered: &Option<GpuSizes>, present: &GpuSizes) -> bool {
    covered
        .as_ref()
        .is_some_and(|covered| !covered.covers(present))
}

impl Plan {
    fn find_unwanted_templates(&mut self, state: &ClusterState, sizes: &GpuSizes) {
        for (key, template) in state
            .templates()
            .iter()
            .filter(|(_, template)| template.generated)
        {
            // Release 0.2.0 generated the second kind.
            if is_outdated(&template.sizes, sizes) || template.spec.may_mix_models() {
                self.outdated_templates
                    .insert(key.clone(), template.uid.clone());
            } else if !state.is_template_in_use(key) {
                self.unused.insert(key.clone(), template.uid.clone());
            }
        }
    }

    fn add_missing_objects(
        &mut self,
        generated: &GeneratedClaim,
        state: &ClusterState,
        sizes: &Sizes,
    ) {
        // Our own webhook would refuse the template. The pod's Event names the feature gate.
        if generated.request.is_share() && !state.cluster().consumable_capacity {
            return;
        }
        let template_name = generated.reference.template.as_deref().unwrap_or_default();
        let template_key = generated.pod_key.sibling(template_name);
        match state.templates().get(&template_key) {
            None if self.create.contains_key(&template_key) => {}
            None => {
                if let Some(object) = generated.request.template(
                    template_key.namespace(),
                    &sizes.for_new_claims,
                    state.cluster(),
                ) {
                    self.create.insert(template_key, object);
                }
            }
            // The claim waits until its replacement would be made from the new template.
            Some(template) if is_outdated(&template.sizes, &sizes.published) => {}
            Some(_) => self.check_claim(generated, state, sizes),
        }
    }

    fn check_claim(&mut self, generated: &GeneratedClaim, state: &ClusterState, sizes: &Sizes) {
        let Some(name) = &generated.reference.claim else {
            return;
        };
        let key = generated.pod_key.sibling(name);
        let claim = state.claims().get(&key);
        if claim.is_some_and(|claim| is_outdated(&claim.sizes, &sizes.published)) {
            self.outdated_claims.insert(key);
        }
    }

    fn find_lost_claims(&mut self, state: &ClusterState, key: &ObjectKey, pod: &Pod) {
        for reference in &pod.claims {
            if let (Some(claim), Some(template)) = (&reference.claim, &reference.template) {
                let (claim, template) = (key.sibling(claim), key.sibling(template));
                let is_current =
                    |template: &Template| !is_outdated(&template.sizes, &state.gpu_sizes());
                if !state.claims().contains_key(&claim)
                    && state.templates().get(&template).is_some_and(is_current)
                {
                    self.lost_claims
                        .insert(claim, (template, OwnerPod::new(key, &pod.uid)));
                }
            }
        }
    }
}

/// A write to the API server.
#[derive(Debug, PartialEq)]
pub enum TemplateAction {
    DeleteTemplate {
        key: ObjectKey,
        uid: String,
    },
    CreateTemplate {
        key: ObjectKey,
        object: Value,
    },
    /// Create it from the template, as Kubernetes would.
    CreateClaim {
        key: ObjectKey,
        template: ObjectKey,
        owner: OwnerPod,
    },
    /// Only if the claim is still unallocated.
    DeleteClaim {
        key: ObjectKey,
        uid: String,
    },
}

/// Delays the parts of a plan that may settle by themselves.
#[derive(Default)]
pub struct TemplateTimers {
    /// By template UID.
    unused_since: HashMap<String, Instant>,
    lost_since: HashMap<ObjectKey, Instant>,
}

impl TemplateTimers {
    /// `may_create_claims` are the pods whose budgets would admit the claims that they lack.
    pub fn step(
        &mut self,
        state: &ClusterState,
        may_create_claims: &BTreeSet<ObjectKey>,
        now: Instant,
    ) -> Vec<TemplateAction> {
        let plan = plan(state, may_create_claims);
        let mut actions = Vec::new();

        let mut unused_since = HashMap::new();
        for (key, uid) in plan.unused {
            let since = self.unused_since.get(&uid).copied().unwrap_or(now);
            unused_since.insert(uid.clone(), since);
            if now - since > UNUSED_TEMPLATE_TIMEOUT {
                actions.push(TemplateAction::DeleteTemplate { key, uid });
            }
        }
        self.unused_since = unused_since;

        for (key, uid) in plan.outdated_templates {
            actions.push(TemplateAction::DeleteTemplate { key, uid });
        }
        for (key, object) in plan.create {
            actions.push(TemplateAction::CreateTemplate { key, object });
        }

        let mut lost_since = HashMap::new();
        for (key, (template, owner)) in plan.lost_claims {
            let since = self.lost_since.get(&key).copied().unwrap_or(now);
            if now - since > LOST_CLAIM_TIMEOUT {
                actions.push(TemplateAction::CreateClaim {
                    key,
                    template,
                    owner,
                });
            } else {
                lost_since.insert(key, since);
            }
        }
        self.lost_since = lost_since;

        for key in plan.outdated_claims {
            let uid = state.claims()[&key].uid.to_string();
            actions.push(TemplateAction::DeleteClaim { key, uid });
        }
        actions
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Amount, state::fixtures::*};

    fn half_a_gpu() -> GpuRequest {
        GpuRequest::new(Amount::Fraction(1, 2), 0)
    }

    fn describe(action: &TemplateAction) -> &'static str {
        match action {
            TemplateAction::DeleteTemplate { .. } => "delete template",
            TemplateAction::CreateTemplate { .. } => "create template",
            TemplateAction::CreateClaim { .. } => "create claim",
            TemplateAction::DeleteClaim { .. } => "delete claim",
        }
    }

    /// Each row has the seconds since the start, and the actions that are expected then.
    fn assert_steps(state: &ClusterState, rows: &[(u64, &str)]) {
        let mut timers = TemplateTimers::default();
        let start = start_time();
        for &(seconds, expected) in rows {
            let actions = timers.step(
                state,
                &state.pods().iter().map(|(key, _)| key.clone()).collect(),
                start.plus_seconds(seconds).instant,
            );
            let described: Vec<_> = actions.iter().map(describe).collect();
            assert_eq!(described.join(", "), expected, "after {seconds} s");
        }
    }

    #[test]
    fn a_template_is_created_at_once_and_deleted_ten_seconds_after_its_last_pod() {
        let mut state = cluster(&["t4"]);
        let pod = state.add_translated_pod(&half_a_gpu());
        assert_steps(&state, &[(0, "create template")]);

        state.add_generated_template(&half_a_gpu());
        assert_steps(&state, &[(0, ""), (60, "")]);

        state.delete::<k8s_openapi::api::core::v1::Pod>(pod);
        assert_steps(&state, &[(0, ""), (10, ""), (11, "delete template")]);
    }

    #[test]
    fn a_lost_claim_is_replaced_after_three_seconds_and_not_again_at_once() {
        let mut state = cluster(&["t4"]);
        let pod = state.add_translated_pod(&half_a_gpu());
        state.add_generated_template(&half_a_gpu());
        state.pod_mut(&pod).claims[0].claim = Some("deleted".into());
        assert_steps(&state, &[(0, ""), (3, ""), (4, "create claim"), (5, "")]);
    }

    #[test]
    fn a_gpu_of_a_new_size_replaces_the_template_and_then_the_claim() {
        let mut state = cluster(&["t4"]);
        let pod = state.add_translated_pod(&half_a_gpu());
        state.add_generated_template(&half_a_gpu());
        let claim = state.add_pending_pod(share_of("1Gi"));
        state.claim_mut(&claim).sizes = Some(state.gpu_sizes());
        state.pod_mut(&pod).claims[0].claim = Some(claim.name().into());

        state.add_gpu_node("n1", "l4");
        assert_steps(&state, &[(0, "delete template")]);
        state.add_generated_template(&half_a_gpu());
        assert_steps(&state, &[(0, "delete claim")]);
    }

    #[test]
    fn without_consumable_capacity_only_templates_for_whole_gpus_are_created() {
        let mut state = cluster_without_gate(&["t4"]);
        state.add_translated_pod(&half_a_gpu());
        assert_steps(&state, &[(0, "")]);

        state.add_translated_pod(&GpuRequest::new(Amount::Gpus(1), 0));
        assert_steps(&state, &[(0, "create template")]);
    }

    #[test]
    fn a_generated_template_whose_gpus_could_differ_is_replaced() {
        let mut state = cluster(&["t4:2"]);
        let request = GpuRequest::new(Amount::Gpus(2), 0);
        state.add_translated_pod(&request);
        let key = state.add_generated_template(&request);
        assert!(plan(&state, &BTreeSet::new()).outdated_templates.is_empty());

        let mut old = request
            .template("ns", &state.gpu_sizes(), state.cluster())
            .unwrap();
        old["spec"]["spec"]["devices"]["constraints"].take();
        state.apply::<k8s_openapi::api::resource::v1::ResourceClaimTemplate>(&parse(old));
        assert!(
            plan(&state, &BTreeSet::new())
                .outdated_templates
                .contains_key(&key)
        );
    }
}
