//! This test compares our allocator with the real kube-scheduler. The controller's explanations and
//! nominations are right only if both allocate the same devices. Each case has a Node of its own,
//! so that cases cannot affect each other.

mod cases;

use std::{collections::HashSet, env};

use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};
use serde::de::DeserializeOwned;
use tranche_api::cluster::Cluster as Version;
use tranche_scheduling::{
    allocator::{Against, Allocator, Fit},
    model::{Amounts, ObjectKey},
    state::{ClusterState, WatchedResource},
};

use self::cases::Case;
use crate::prelude::*;

const NAMESPACE: &str = "oracle";

fn version() -> Version {
    Version {
        minor: kubernetes_minor(),
        ..Version::CURRENT
    }
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Allocated(Vec<Allocation>),
    Refused,
    /// A selector could not be evaluated.
    Error,
    /// Our allocator could not decide.
    Unknown,
}

#[derive(Debug, PartialEq)]
struct Allocation {
    request: String,
    device: String,
    /// This is `None` for a device that cannot be shared.
    consumed: Option<Amounts>,
}

impl Allocation {
    /// Reads one of the results in a claim's status.
    fn read(result: &Value) -> Self {
        let consumed = serde_json::from_value(result["consumedCapacity"].clone()).ok();
        let consumed = consumed.filter(|_| result["shareID"].is_string());
        Self {
            request: text(&result["request"]).into(),
            device: text(&result["device"]).into(),
            consumed: consumed.as_ref().map(Amounts::read),
        }
    }
}

fn claim_name(case: &Case, index: usize) -> String {
    format!("{}-{index}", case.node)
}

fn create_objects(cluster: &Cluster, case: &Case) {
    let resources = json!({"cpu": "8", "memory": "8Gi", "pods": "10"});
    let node = json!({
        "kind": "Node",
        "metadata": {"name": case.node},
        "status": {"allocatable": resources, "capacity": resources},
    });
    cluster.create("", &node);
    for slice in &case.slices {
        cluster.create("", slice);
    }
    for (index, status) in case.allocated.iter().enumerate() {
        let name = format!("{}-booked-{index}", case.node);
        cluster.create(NAMESPACE, &claim(&name, one(whole(1))));
        cluster.patch(
            "ResourceClaim",
            NAMESPACE,
            &format!("{name}/status"),
            status.clone(),
        );
    }
    let mut references = Vec::new();
    for (index, devices) in case.claims.iter().enumerate() {
        let name = claim_name(case, index);
        if let Err(error) = cluster.try_create(NAMESPACE, &claim(&name, devices.clone())) {
            panic!("{devices}: {error}");
        }
        references.push(json!({"name": format!("c{index}"), "resourceClaimName": name}));
    }
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": only_node(&case.node)});
    let spec = json!({
        "resourceClaims": references,
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": affinity},
    });
    let pod = with(pod(&case.node, IDLE, json!({})), json!({"spec": spec}));
    cluster.create(NAMESPACE, &pod);
}

/// Copies all objects of one kind from the cluster into our view of it.
fn load<K: WatchedResource + DeserializeOwned>(cluster: &Cluster, state: &mut ClusterState) {
    for object in cluster.list(&K::kind(&()), "", "") {
        state.apply(&serde_json::from_value::<K>(object).unwrap());
    }
}

fn our_outcome(state: &ClusterState, case: &Case) -> Outcome {
    let claims = (0..case.claims.len())
        .map(|index| ObjectKey::new(NAMESPACE, &claim_name(case, index)))
        .map(|key| &*state.claims()[&key].spec)
        .collect();
    let allocator = Allocator::new(state, claims).unwrap();
    let node = state.node(&case.node).unwrap();
    let results = match allocator.fit(node, Against::Allocated) {
        Fit::Yes(results) => results,
        Fit::No => return Outcome::Refused,
        Fit::Error { .. } => return Outcome::Error,
        Fit::Unknown => return Outcome::Unknown,
    };
    let allocations = results.iter().map(|result| {
        let gpu = &node.gpus[result.gpu];
        let matcher = &allocator.requests[result.request].matchers[result.matcher];
        Allocation {
            request: matcher.sub_request.name.clone(),
            device: gpu.info.name.clone(),
            consumed: gpu.model.shareable.then_some(result.amounts),
        }
    });
    Outcome::Allocated(allocations.collect())
}

fn scheduler_outcome(cluster: &Cluster, case: &Case) -> Outcome {
    wait_for(&format!("a decision on {:?}", case.claims), || {
        let pod = cluster.get("Pod", NAMESPACE, &case.node);
        let scheduled = &pod["status"]["conditions"][0];
        let message = text(&scheduled["message"]);
        match text(&scheduled["status"]) {
            "True" => Ok(Outcome::Allocated(read_allocations(cluster, case))),
            "False" if message.contains("CEL runtime error") => Ok(Outcome::Error),
            "False" if !message.is_empty() => Ok(Outcome::Refused),
            _ => Err(scheduled.to_string()),
        }
    })
}

fn read_allocations(cluster: &Cluster, case: &Case) -> Vec<Allocation> {
    let mut allocations = Vec::new();
    for index in 0..case.claims.len() {
        let claim = cluster.get("ResourceClaim", NAMESPACE, &claim_name(case, index));
        let results = items(&claim["status"]["allocation"]["devices"]["results"]);
        allocations.extend(results.iter().map(Allocation::read));
    }
    allocations
}

/// Whether an allocation has equal values of an attribute that its claim wants distinct. The 1.34
/// scheduler compares their addresses, and remembers only one device for each request
/// (kubernetes/kubernetes#140600). That of 1.36.3 still does the second.
fn breaks_distinct(state: &ClusterState, case: &Case, allocations: &[Allocation]) -> bool {
    let node = state.node(&case.node).unwrap();
    case.claims.iter().any(|claim| {
        let Some(attribute) = claim["constraints"][0]["distinctAttribute"].as_str() else {
            return false;
        };
        let is_for_this_claim = |allocation: &&Allocation| {
            // The result for an alternative is named `request/alternative`.
            let name = allocation.request.split('/').next();
            let requests = items(&claim["requests"]);
            requests
                .iter()
                .any(|request| request["name"].as_str() == name)
        };
        let value_of = |allocation: &Allocation| {
            let mut gpus = node.gpus.iter();
            let gpu = gpus.find(|gpu| gpu.info.name == allocation.device);
            gpu.unwrap().attribute(attribute)
        };
        let values: Vec<_> = allocations
            .iter()
            .filter(is_for_this_claim)
            .map(value_of)
            .collect();
        let distinct: HashSet<_> = values.iter().collect();
        distinct.len() < values.len()
    })
}

/// Whether an allocation with mode All gives out more than a device has. For that mode, the 1.34
/// scheduler overlooks what the same pod's other requests take.
fn overbooks_with_all(state: &ClusterState, case: &Case, allocations: &[Allocation]) -> bool {
    if !json!(case.claims).to_string().contains("allocationMode") {
        return false;
    }
    state.node(&case.node).unwrap().real_gpus().any(|gpu| {
        let booked = allocations
            .iter()
            .filter(|allocation| allocation.device == gpu.info.name)
            .filter_map(|allocation| allocation.consumed)
            .fold(gpu.allocated.amounts, |sum, consumed| sum + consumed);
        !booked.fits_in(gpu.model.total)
    })
}

fn shows_upstream_bug(state: &ClusterState, case: &Case, outcome: &Outcome) -> bool {
    let Outcome::Allocated(allocations) = outcome else {
        return false;
    };
    (version().minor <= 36 && breaks_distinct(state, case, allocations))
        || (version().minor < 36 && overbooks_with_all(state, case, allocations))
}

/// `TRANCHE_ORACLE_CASES=600 hack/test oracle` runs more generated cases.
#[test]
fn our_allocator_and_the_scheduler_agree() {
    let cluster = TestCluster::dedicated(&["--no-install"]);
    let doctor = cluster.run(&["kubectl", "tranche", "doctor"]).ok();
    assert_has(&doctor, "Tranche is not installed");
    let count = env::var("TRANCHE_ORACLE_CASES").map_or(150, |count| count.parse().unwrap());
    let generated: Vec<_> = (0..count).map(cases::generated).collect();
    let expressions = cases::expressions();
    let bugs = cases::upstream_bugs();
    assert!(expressions.len() >= 80);
    let all: Vec<&Case> = generated.iter().chain(&expressions).chain(&bugs).collect();

    // A scheduler that starts reads all objects before its first decision. So it is stopped while
    // they are created, and then decides on the same state as our allocator.
    cluster.stop("scheduler");
    cluster.namespace(
        NAMESPACE,
        json!({"resource.kubernetes.io/admin-access": "true"}),
    );
    for class in cases::classes() {
        cluster.create("", &class);
    }
    for case in &all {
        create_objects(&cluster, case);
    }
    let mut state = ClusterState::new(version());
    load::<DeviceClass>(&cluster, &mut state);
    load::<ResourceSlice>(&cluster, &mut state);
    load::<ResourceClaim>(&cluster, &mut state);
    cluster.start("scheduler");

    let mut allocated = 0;
    let mut upstream_bugs = 0;
    let mut differences = Vec::new();
    for case in generated.iter().chain(&expressions) {
        let ours = our_outcome(&state, case);
        let theirs = scheduler_outcome(&cluster, case);
        if matches!(ours, Outcome::Allocated(_)) {
            allocated += 1;
        }
        if ours == theirs {
            continue;
        }
        if shows_upstream_bug(&state, case, &theirs) && !shows_upstream_bug(&state, case, &ours) {
            upstream_bugs += 1;
        } else {
            differences.push(format!(
                "{}: {}\n  we: {ours:?}\n  scheduler: {theirs:?}",
                case.node,
                json!(case.claims)
            ));
        }
    }
    println!(
        "{count} cases and {} expressions: {allocated} fit, {upstream_bugs} hit an upstream bug",
        expressions.len()
    );
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    // The comparison would say little if nearly all cases fitted, or nearly none.
    assert!((all.len() / 4..all.len() * 3 / 4).contains(&allocated));

    // 1.34 has all of these bugs, and later versions have fewer.
    for case in &bugs {
        assert_eq!(our_outcome(&state, case), Outcome::Refused, "{}", case.node);
        let theirs = scheduler_outcome(&cluster, case);
        let is_fixed = version().minor > 34 && theirs == Outcome::Refused;
        assert!(
            is_fixed || shows_upstream_bug(&state, case, &theirs),
            "{}: {theirs:?}",
            case.node
        );
    }
}
