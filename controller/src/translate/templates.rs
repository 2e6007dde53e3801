//! Which generated templates, and claims made from them, have to be made or removed. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Sizes;
use crate::world::{Key, World};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub create: BTreeMap<Key, Value>,
    /// With their UIDs. Neither kind can be edited, so each is deleted and made again for the new
    /// GPU sizes.
    pub outdated_templates: BTreeMap<Key, String>,
    pub outdated_claims: BTreeSet<Key>,
    /// By name: claims that were deleted, and that their pod still names. The claim controller
    /// should make others, but on 1.34 its cache can keep a deleted claim for an hour.
    pub lost_claims: BTreeMap<Key, Value>,
    pub unused: BTreeMap<Key, String>,
}

pub fn plan(world: &World) -> Plan {
    let mut plan = Plan::default();
    let generated = || {
        world
            .templates
            .iter()
            .filter(|(_, template)| template.generated)
    };
    if generated().next().is_none()
        && world
            .waiting_pods()
            .all(|(.., waiting)| waiting.asks.is_empty())
    {
        return plan;
    }
    let sizes = Sizes::of(world);
    let outdated = |covered: &Option<Sizes>| {
        covered
            .as_ref()
            .is_some_and(|covered| !covered.covers(&sizes))
    };
    let used: BTreeSet<(&str, &str)> = world
        .pods
        .iter()
        .flat_map(|(key, pod)| {
            pod.claims
                .iter()
                .filter_map(|claim| Some((key.namespace(), claim.template.as_deref()?)))
        })
        .collect();
    for (key, template) in generated() {
        if outdated(&template.sizes) {
            plan.outdated_templates
                .insert(key.clone(), template.uid.clone());
        } else if !used.contains(&(key.namespace(), key.name())) {
            plan.unused.insert(key.clone(), template.uid.clone());
        }
    }
    for (key, pod, waiting) in world
        .waiting_pods()
        .filter(|(_, pod, _)| pod.node.is_none())
    {
        for reference in &pod.claims {
            let Some((name, ask)) = reference
                .template
                .as_ref()
                .and_then(|name| waiting.asks.get_key_value(&**name))
            else {
                continue;
            };
            let template = key.sibling(name);
            match world.templates.get(&template) {
                None if !plan.create.contains_key(&template) => plan.create.extend(
                    ask.template(key.namespace(), &sizes)
                        .map(|object| (template, object)),
                ),
                // The claim goes only once its replacement would be made from the new template.
                Some(template) if !outdated(&template.sizes) => {
                    let Some(claim) = reference.claim.as_ref().map(|name| key.sibling(name)) else {
                        continue;
                    };
                    match world.claims.get(&claim) {
                        Some(present) => plan.outdated_claims.extend(outdated(&present.sizes).then_some(claim)),
                        None => plan.lost_claims.extend(ask.template("", &sizes).map(|template| {
                            let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": key.name(), "uid": pod.uid, "controller": true});
                            let mut object = template["spec"].clone();
                            object["metadata"]["name"] = claim.name().into();
                            object["metadata"]["ownerReferences"] = json!([owner]);
                            (claim, object)
                        })),
                    }
                }
                _ => {}
            }
        }
    }
    plan
}
