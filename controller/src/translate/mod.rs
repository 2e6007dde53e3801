//! Turns GPU lines in `resources.limits` into claims. It works on JSON, so that fields it does not
//! know survive.

mod ask;
pub(crate) mod sharing;
mod syntax;
pub mod templates;
mod workload;

use std::collections::BTreeMap;

pub use ask::{Amount, Ask, Filter, Sizes};
use serde_json::{Value, json};
#[doc(hidden)]
pub use sharing::TimesliceClaims;
use tranche_api::{config::ClaimShim, names::NVIDIA_GPU};
pub(crate) use workload::translate_workload_under;
pub use workload::{template_pointer, translate_workload};

/// On a translated pod: what each of its generated templates has to ask for.
pub const ASKS_ANNOTATION: &str = "tranche.dev/requests";
/// On a generated fraction's claims: the GPU sizes that they cover.
pub const SIZES_ANNOTATION: &str = "tranche.dev/gpu-sizes";
/// On a pod: `off` keeps the shim out of its generated claims.
pub(crate) const SHIM_ANNOTATION: &str = "tranche.dev/shim";
pub(crate) const CLAIM_PREFIX: &str = "tranche-gpu-";
/// The API's limit on the requests of one claim.
const MOST_REQUESTS: u32 = 32;
const PEER_SCHEDULERS: [&str; 2] = ["kai-scheduler", "hami-scheduler"];

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Settings {
    /// What nvidia.com/gpu: 1 means. 0 leaves it alone, 1 is a whole GPU, N is 1/N of one
    #[arg(long = "replicas-per-gpu", default_value_t = 0)]
    pub replicas: u32,
    /// The most whole GPUs for one container
    #[arg(long, default_value_t = 8)]
    pub max_devices: u32,
}

/// Anyone can write the annotation, so an entry counts only under the name that follows from it.
pub fn read_asks(annotation: &str) -> BTreeMap<String, Ask> {
    let mut asks: BTreeMap<String, Ask> = serde_json::from_str(annotation).unwrap_or_default();
    asks.retain(|name, ask| {
        *name == ask.template_name() && (1..=MOST_REQUESTS).contains(&ask.gpus)
    });
    asks
}

/// Where a container is in a pod: its list and its position.
pub(crate) type Place = (&'static str, usize);

pub(crate) fn containers(pod: &Value) -> impl Iterator<Item = (Place, &Value)> {
    let list = move |name: &'static str| {
        pod["spec"][name]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .map(move |(at, c)| ((name, at), c))
    };
    list("containers")
        .chain(list("initContainers"))
        .filter(|(_, container)| container.is_object())
}

pub(crate) fn shim_choice(pod: &Value) -> Result<ClaimShim, String> {
    match &pod["metadata"]["annotations"][SHIM_ANNOTATION] {
        Value::Null => Ok(ClaimShim::Auto),
        value => ClaimShim::try_from(value.clone()).map_err(|error| {
            format!(
                "annotation {SHIM_ANNOTATION}: {}",
                tranche_api::text::clip(&error, 100)
            )
        }),
    }
}

/// What each container of a pod or a pod template asks for.
fn asks(pod: &Value, settings: Settings) -> Result<Vec<(Place, Ask)>, String> {
    let annotations = &pod["metadata"]["annotations"];
    let kai = syntax::kai_lines(annotations).map_err(|error| format!("annotation {error}"))?;
    let target = &annotations[syntax::KAI_CONTAINER];
    let kai_place = containers(pod)
        .find(|(_, container)| target.is_null() || container["name"] == *target)
        .map(|(place, _)| place);
    if kai_place.is_none() && !kai.is_empty() {
        return Err(format!(
            "annotation {} names no container of the pod: {target}",
            syntax::KAI_CONTAINER
        ));
    }
    let mut asks = Vec::new();
    for (place, container) in containers(pod) {
        let claims = container["resources"]["claims"]
            .as_array()
            .into_iter()
            .flatten();
        // Admission can run twice, and a translated pod can be saved and applied again.
        let done = claims
            .filter_map(|claim| claim["name"].as_str())
            .any(|name| name.starts_with(CLAIM_PREFIX));
        let ask = syntax::lines(container).and_then(|mut lines| {
            if done && !lines.is_empty() {
                return Err("it has GPU limits beside the claim that Tranche made from \
                                earlier ones; remove its claims"
                    .into());
            }
            lines.extend(kai.iter().filter(|_| kai_place == Some(place) && !done));
            syntax::ask(&lines, settings)
        });
        let ask = ask.map_err(|error| {
            format!(
                "container {}: {error}",
                container["name"].as_str().unwrap_or_default()
            )
        })?;
        if let Some(ask) = ask {
            asks.push((
                place,
                Ask {
                    filters: syntax::filters(annotations),
                    shim: shim_choice(pod)?,
                    ..ask
                },
            ));
        }
    }
    Ok(asks)
}

/// An ask that serves two containers which run one after the other.
fn covering(a: &Ask, b: &Ask) -> Option<Ask> {
    let amount = match (a.amount, b.amount) {
        (Amount::Gpus(_), _) | (_, Amount::Gpus(_)) => {
            let count = |ask: &Ask| {
                if let Amount::Gpus(count) = ask.amount {
                    count
                } else {
                    ask.gpus
                }
            };
            return Some(Ask {
                amount: Amount::Gpus(count(a).max(count(b))),
                sm_percent: 0,
                gpus: 1,
                ..a.clone()
            });
        }
        (Amount::Memory(x), Amount::Memory(y)) => Amount::Memory(x.max(y)),
        (Amount::Fraction(p, q), Amount::Fraction(r, s)) => {
            if u64::from(p) * u64::from(s) >= u64::from(r) * u64::from(q) {
                a.amount
            } else {
                b.amount
            }
        }
        _ => return None,
    };
    let sm_percent = if a.sm_percent == 0 {
        0
    } else {
        a.sm_percent.max(b.sm_percent)
    };
    Some(Ask {
        amount,
        sm_percent,
        gpus: a.gpus.max(b.gpus),
        ..a.clone()
    })
}

/// What a pod or a pod template is translated to.
struct Translation {
    /// Each with its containers.
    claims: Vec<(Ask, Vec<Place>)>,
    warnings: Vec<String>,
}

fn translation(
    pod: &Value,
    settings: Settings,
    policy: TimesliceClaims,
) -> Result<Translation, String> {
    let mut claims = claims(pod, settings)?;
    let mut warnings = Vec::new();
    for (ask, places) in &mut claims {
        let users: Vec<&Value> = places
            .iter()
            .map(|(list, at)| &pod["spec"][list][at])
            .collect();
        let name = users
            .first()
            .and_then(|container| container["name"].as_str())
            .unwrap_or_default();
        let named = |text: String| format!("container {name}: {text}");
        warnings.extend(
            sharing::choose(pod, &users, ask, policy)
                .map_err(named)?
                .map(named),
        );
    }
    Ok(Translation { claims, warnings })
}

/// The pod's claims, each with its containers. An init container borrows a claim, so nothing is
/// booked twice.
fn claims(pod: &Value, settings: Settings) -> Result<Vec<(Ask, Vec<Place>)>, String> {
    let container = |(list, at): Place| &pod["spec"][list][at];
    let runs_first =
        |place: Place| place.0 == "initContainers" && container(place)["restartPolicy"] != "Always";
    let (first, lasting): (Vec<_>, Vec<_>) = asks(pod, settings)?
        .into_iter()
        .partition(|(place, _)| runs_first(*place));
    let mut claims: Vec<(Ask, Vec<Place>)> = lasting
        .into_iter()
        .map(|(place, ask)| (ask, vec![place]))
        .collect();
    for (place, ask) in first {
        // A sidecar that has already started is using its claim.
        let idle = |users: &[Place]| {
            users
                .iter()
                .all(|user| user.0 == "containers" || runs_first(*user) || user.1 > place.1)
        };
        let mut lenders = claims
            .iter()
            .enumerate()
            .filter(|(_, (_, users))| idle(users))
            .peekable();
        if lenders.peek().is_none() {
            claims.push((ask, vec![place]));
            continue;
        }
        let merged = lenders.filter_map(|(at, (held, _))| {
            covering(held, &ask).map(|merged| (merged != *held, at, merged))
        });
        let Some((_, at, merged)) = merged.min_by_key(|(grows, at, _)| (*grows, *at)) else {
            let name = container(place)["name"].as_str().unwrap_or_default();
            return Err(format!(
                "init container {name} shares the GPU of a later container, so both need a memory \
                 size or both a fraction; write the same line in both"
            ));
        };
        claims[at].0 = merged;
        claims[at].1.push(place);
    }
    Ok(claims)
}

fn push(object: &mut Value, list: &str, item: Value) {
    match object.get_mut(list).and_then(Value::as_array_mut) {
        Some(items) => items.push(item),
        None => set(object, list, json!([item])),
    }
}

/// Makes `object` an object if it is anything else, where indexing would panic.
pub(crate) fn set(object: &mut Value, key: &str, value: Value) {
    if !object.is_object() {
        *object = json!({});
    }
    object[key] = value;
}

fn remove_line(container: &mut Value, name: &str) {
    for list in ["/resources/limits", "/resources/requests"] {
        container
            .pointer_mut(list)
            .and_then(Value::as_object_mut)
            .map(|lines| lines.remove(name));
    }
}

/// Gives a pod its claims. Returns warnings. The templates are made later, so that admission has no
/// side effect.
pub fn translate_pod(pod: &mut Value, settings: Settings) -> Result<Vec<String>, String> {
    translate_pod_under(pod, settings, TimesliceClaims::Allowed)
}

#[doc(hidden)]
pub fn translate_pod_under(
    pod: &mut Value,
    settings: Settings,
    policy: TimesliceClaims,
) -> Result<Vec<String>, String> {
    let Translation {
        claims,
        mut warnings,
    } = translation(pod, settings, policy)?;
    if claims.is_empty() {
        return Ok(Vec::new());
    }
    if pod["spec"]["nodeName"]
        .as_str()
        .is_some_and(|name| !name.is_empty())
    {
        return Err(
            "a pod with nodeName skips the scheduler, which is what allocates GPUs; use \
             nodeSelector: {kubernetes.io/hostname: NODE}"
                .into(),
        );
    }
    let mut asks = read_asks(
        pod["metadata"]["annotations"][ASKS_ANNOTATION]
            .as_str()
            .unwrap_or_default(),
    );
    for (ask, places) in claims {
        let name = format!(
            "{CLAIM_PREFIX}{}",
            pod["spec"]["resourceClaims"].as_array().map_or(0, Vec::len)
        );
        push(
            &mut pod["spec"],
            "resourceClaims",
            json!({"name": name, "resourceClaimTemplateName": ask.template_name()}),
        );
        for (list, at) in places {
            let container = &mut pod["spec"][list][at];
            syntax::RESOURCES
                .iter()
                .for_each(|line| remove_line(container, line));
            push(&mut container["resources"], "claims", json!({"name": name}));
        }
        if let Amount::Fraction(parts @ 2.., of) = ask.amount
            && of == settings.replicas
            && ask.sm_percent == 0
            && ask.gpus == 1
        {
            warnings.push(format!(
                "{NVIDIA_GPU}: {parts} means {parts}/{of} of one GPU here, not {parts} GPUs"
            ));
        }
        asks.insert(ask.template_name(), ask);
    }
    if !pod["metadata"].is_object() {
        pod["metadata"] = json!({});
    }
    set(
        &mut pod["metadata"]["annotations"],
        ASKS_ANNOTATION,
        json!(asks).to_string().into(),
    );
    // Managed clusters add this toleration only for the resource name, which is now gone.
    let toleration = json!({"key": NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"});
    if !pod["spec"]["tolerations"]
        .as_array()
        .is_some_and(|all| all.contains(&toleration))
    {
        push(&mut pod["spec"], "tolerations", toleration);
    }
    if PEER_SCHEDULERS
        .iter()
        .any(|name| pod["spec"]["schedulerName"] == *name)
    {
        pod["spec"]["schedulerName"] = "default-scheduler".into();
    }
    Ok(warnings)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: Settings = Settings {
        replicas: 0,
        max_devices: 8,
    };

    fn container(name: &str, memory: &str) -> Value {
        json!({"name": name, "resources": {"limits": {"cpu": "1", "tranche.dev/gpu-memory": memory}}})
    }

    #[test]
    fn an_init_container_borrows_a_claim_and_a_plain_sidecar_gets_none() {
        let mut pod = json!({"spec": {"initContainers": [container("init", "4Gi")], "containers": [{"name": "side"}, container("a", "1Gi"), container("b", "6Gi")]}});
        translate_pod(&mut pod, SETTINGS).unwrap();
        let spec = &pod["spec"];
        assert_eq!(spec["resourceClaims"].as_array().unwrap().len(), 2);
        assert_eq!(
            spec["initContainers"][0]["resources"],
            json!({"limits": {"cpu": "1"}, "claims": [{"name": "tranche-gpu-1"}]})
        );
        assert_eq!(spec["containers"][0], json!({"name": "side"}));
    }

    #[test]
    fn a_larger_init_container_enlarges_the_claim() {
        let mut pod = json!({"spec": {"initContainers": [container("init", "4Gi")], "containers": [container("a", "1Gi")]}});
        translate_pod(&mut pod, SETTINGS).unwrap();
        assert!(
            pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]
                .as_str()
                .unwrap()
                .starts_with("tranche-4gi-")
        );
    }

    #[test]
    fn translating_twice_changes_nothing() {
        let mut pod = json!({"metadata": {"annotations": {"gpu-fraction": "0.5"}}, "spec": {"schedulerName": "kai-scheduler", "containers": [{"name": "a"}]}});
        translate_pod(&mut pod, SETTINGS).unwrap();
        let once = pod.clone();
        translate_pod(&mut pod, SETTINGS).unwrap();
        assert_eq!(
            (&pod, &pod["spec"]["schedulerName"]),
            (&once, &json!("default-scheduler"))
        );
    }

    #[test]
    fn a_forged_annotation_cannot_name_someone_elses_template() {
        assert_eq!(
            read_asks(&json!({"theirs": Ask::new(Amount::Gpus(1), 0)}).to_string()),
            BTreeMap::new()
        );
        let endless = Ask {
            gpus: u32::MAX,
            ..Ask::new(Amount::Fraction(1, 2), 0)
        };
        assert_eq!(
            read_asks(&json!({endless.template_name(): endless}).to_string()),
            BTreeMap::new()
        );
    }
}
