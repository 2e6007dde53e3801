//! The evaluator against the real kube-scheduler. Each case has a Node object of its own.

mod cases;

use serde::de::DeserializeOwned;
use tranche_api::cluster::Cluster as Version;
use tranche_controller::{
    eval::{Against, Evaluator, Fit},
    world::{Amounts, Key, Tracked, World},
};

use self::cases::Case;
use crate::prelude::*;

const VERSION: Version = Version {
    minor: 34,
    ..Version::CURRENT
};
const NS: &str = "oracle";

#[derive(Debug, PartialEq)]
enum Outcome {
    /// Request, device, and what is consumed of a shared one.
    Allocated(Vec<(String, String, Option<Amounts>)>),
    Refused,
    Error,
    Unknown,
}

fn claim_name(case: &Case, at: usize) -> String {
    format!("{}-{at}", case.node)
}

fn set_up(c: &Cluster, case: &Case) {
    let room = json!({"cpu": "8", "memory": "8Gi", "pods": "10"});
    c.create(
        "",
        &json!({"kind": "Node", "metadata": {"name": case.node}, "status": {"allocatable": room, "capacity": room}}),
    );
    case.slices
        .iter()
        .for_each(|slice| drop(c.create("", slice)));
    for (at, status) in case.bookings.iter().enumerate() {
        let name = format!("{}-booked-{at}", case.node);
        c.create(NS, &claim(&name, one(whole(1))));
        c.patch(
            "ResourceClaim",
            NS,
            &format!("{name}/status"),
            status.clone(),
        );
    }
    let mut references = Vec::new();
    for (at, devices) in case.claims.iter().enumerate() {
        c.try_create(NS, &claim(&claim_name(case, at), devices.clone()))
            .unwrap_or_else(|error| panic!("{devices}: {error}"));
        references
            .push(json!({"name": format!("c{at}"), "resourceClaimName": claim_name(case, at)}));
    }
    let only = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [case.node]}]}]});
    let spec = json!({
        "resourceClaims": references,
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": only}},
    });
    c.create(
        NS,
        &with(pod(&case.node, IDLE, json!({})), json!({"spec": spec})),
    );
}

fn load<K: Tracked + DeserializeOwned>(c: &Cluster, world: &mut World) {
    c.list(&K::kind(&()), "", "")
        .into_iter()
        .for_each(|object| world.apply(&serde_json::from_value::<K>(object).unwrap()));
}

fn ours(world: &World, case: &Case) -> Outcome {
    let demands = (0..case.claims.len())
        .map(|at| &*world.claims[&Key::new(NS, &claim_name(case, at))].demand);
    let (evaluator, node) = (
        Evaluator::new(world, demands.collect()).unwrap(),
        world.node(&case.node).unwrap(),
    );
    match evaluator.fit(node, Against::Booked) {
        Fit::Yes(picks) => Outcome::Allocated(
            picks
                .iter()
                .map(|pick| {
                    let (gpu, request) = (
                        &node.gpus[pick.gpu],
                        &evaluator.needs[pick.need].matchers[pick.matcher]
                            .alternative
                            .name,
                    );
                    (
                        request.clone(),
                        gpu.card.name.clone(),
                        gpu.model.shareable.then_some(pick.amounts),
                    )
                })
                .collect(),
        ),
        Fit::No => Outcome::Refused,
        Fit::Error { .. } => Outcome::Error,
        Fit::Unknown => Outcome::Unknown,
    }
}

fn schedulers(c: &Cluster, case: &Case) -> Outcome {
    wait_for(&format!("a verdict on {:?}", case.claims), || {
        let condition = c.get("Pod", NS, &case.node)["status"]["conditions"][0].clone();
        let results = |at| {
            items(
                &c.get("ResourceClaim", NS, &claim_name(case, at))["status"]["allocation"]
                    ["devices"]["results"],
            )
            .to_vec()
        };
        let read = |result: Value| {
            let amounts = serde_json::from_value(result["consumedCapacity"].clone())
                .ok()
                .filter(|_| result["shareID"].is_string());
            (
                text(&result["request"]).into(),
                text(&result["device"]).into(),
                amounts.as_ref().map(Amounts::read),
            )
        };
        match (text(&condition["status"]), text(&condition["message"])) {
            ("True", _) => Ok(Outcome::Allocated(
                (0..case.claims.len()).flat_map(results).map(read).collect(),
            )),
            ("False", message) if message.contains("CEL runtime error") => Ok(Outcome::Error),
            ("False", message) if !message.is_empty() => Ok(Outcome::Refused),
            _ => Err(condition.to_string()),
        }
    })
}

/// Whether an allocation has equal values of an attribute that its claim wants distinct. The 1.34
/// scheduler compares their addresses, and remembers only one device for each request
/// (kubernetes/kubernetes#140600).
fn breaks_distinct(world: &World, case: &Case, outcome: &Outcome) -> bool {
    let (Outcome::Allocated(results), node) = (outcome, world.node(&case.node).unwrap()) else {
        return false;
    };
    case.claims.iter().any(|devices| {
        let Some(attribute) = devices["constraints"][0]["distinctAttribute"].as_str() else {
            return false;
        };
        let own = |request: &str| {
            items(&devices["requests"])
                .iter()
                .any(|own| own["name"].as_str() == request.split('/').next())
        };
        let value = |device: &str| {
            node.gpus
                .iter()
                .find(|gpu| gpu.card.name == device)
                .unwrap()
                .attribute(attribute)
        };
        let values: Vec<_> = results
            .iter()
            .filter(|result| own(&result.0))
            .map(|result| value(&result.1))
            .collect();
        values
            .iter()
            .collect::<std::collections::HashSet<_>>()
            .len()
            < values.len()
    })
}

/// Whether an allocation with mode All gives out more than a device has. For that mode, the 1.34
/// scheduler overlooks what the same pod's other requests take.
fn overbooks_with_all(world: &World, case: &Case, outcome: &Outcome) -> bool {
    let (Outcome::Allocated(results), node) = (outcome, world.node(&case.node).unwrap()) else {
        return false;
    };
    json!(case.claims).to_string().contains("allocationMode")
        && node.real_gpus().any(|gpu| {
            let taken = results
                .iter()
                .filter(|result| result.1 == gpu.card.name)
                .filter_map(|result| result.2);
            !taken
                .fold(gpu.booked.amounts, |sum, amounts| sum + amounts)
                .fits_in(gpu.model.total)
        })
}

fn shows_listed_bug(world: &World, case: &Case, outcome: &Outcome) -> bool {
    breaks_distinct(world, case, outcome) || overbooks_with_all(world, case, outcome)
}

/// `TRANCHE_ORACLE_CASES=600 hack/test oracle` runs more generated cases.
#[test]
fn the_evaluator_and_the_scheduler_agree() {
    let c = Lease::own(&["--no-install"]);
    assert_has(
        &c.run(&["kubectl", "tranche", "doctor"]).ok(),
        "Tranche is not installed",
    );
    let count = std::env::var("TRANCHE_ORACLE_CASES").map_or(150, |count| count.parse().unwrap());
    let (generated, expressions, bugs) = (
        (0..count).map(cases::generated).collect::<Vec<_>>(),
        cases::expressions(),
        cases::upstream_bugs(),
    );
    assert!(expressions.len() >= 80);
    let all = || generated.iter().chain(&expressions).chain(&bugs);

    // A scheduler reads everything before its first decision.
    c.stop("scheduler");
    c.namespace(NS, json!({"resource.kubernetes.io/admin-access": "true"}));
    cases::classes()
        .iter()
        .for_each(|class| drop(c.create("", class)));
    all().for_each(|case| set_up(&c, case));
    let mut world = World::new(VERSION);
    load::<k8s_openapi::api::resource::v1::DeviceClass>(&c, &mut world);
    load::<k8s_openapi::api::resource::v1::ResourceSlice>(&c, &mut world);
    load::<k8s_openapi::api::resource::v1::ResourceClaim>(&c, &mut world);
    c.start("scheduler");

    let (mut allocated, mut excused, mut differences) = (0, 0, Vec::new());
    for case in generated.iter().chain(&expressions) {
        let (ours, theirs) = (ours(&world, case), schedulers(&c, case));
        allocated += usize::from(matches!(ours, Outcome::Allocated(_)));
        if ours != theirs
            && shows_listed_bug(&world, case, &theirs)
            && !shows_listed_bug(&world, case, &ours)
        {
            excused += 1;
        } else if ours != theirs {
            differences.push(format!(
                "{}: {}\n  we: {ours:?}\n  scheduler: {theirs:?}",
                case.node,
                json!(case.claims)
            ));
        }
    }
    println!(
        "{count} cases and {} expressions: {allocated} fit, {excused} hit a listed bug",
        expressions.len()
    );
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!((all().count() / 4..all().count() * 3 / 4).contains(&allocated));
    for case in &bugs {
        assert!(
            ours(&world, case) == Outcome::Refused
                && shows_listed_bug(&world, case, &schedulers(&c, case)),
            "{}",
            case.node
        );
    }
}
