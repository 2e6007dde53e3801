//! This module makes the cases on which our allocator and the real scheduler are compared.

use fastrand::Rng;
use tranche_api::{
    device::{Kind, PublishedDevice},
    products,
    slices::slices,
};

use super::version;
use crate::prelude::*;

/// One node with its GPUs, and one pod that asks for some of them.
pub struct Case {
    pub node: String,
    pub slices: Vec<Value>,
    /// The statuses of claims that are already allocated.
    pub allocated: Vec<Value>,
    /// The `devices` of each of one pod's claims.
    pub claims: Vec<Value>,
}

/// A class as an administrator might write it, which selects whole GPUs and MIG instances alike.
const OWN_CLASS: &str = "any.example.com";

pub fn classes() -> [Value; 4] {
    [
        (SHARED_CLASS, "== 'gpu'"),
        (EXCLUSIVE_CLASS, "== 'gpu'"),
        (MIG_CLASS, "== 'mig'"),
        (OWN_CLASS, "!= 'placeholder'"),
    ]
    .map(|(name, test)| {
        class(
            name,
            &format!("device.driver == '{DRIVER}' && @.type {test}"),
        )
    })
}

fn published_devices(node: &str, models: &[&str]) -> Vec<PublishedDevice> {
    (0..)
        .zip(models)
        .map(|(index, model)| {
            products::find(model)
                .unwrap()
                .to_published_device(node, index)
        })
        .collect()
}

fn case(node: String, devices: &[PublishedDevice], claims: Vec<Value>) -> Case {
    Case {
        slices: slices(&node, devices, version())
            .iter()
            .map(|slice| json!(slice))
            .collect(),
        node,
        allocated: Vec::new(),
        claims,
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn random_request(rng: &mut Rng) -> Value {
    let sizes = [
        "1", "100Mi", "1Gi", "2100Mi", "3Gi", "5G", "7Gi", "1.5Gi", "14848Mi", "20Gi",
    ];
    let memory = pick(rng, &sizes);
    let mut request = match rng.u8(..10) {
        0..6 => share(memory, pick(rng, &[0, 0, 10, 25, 50, 100])),
        6 => {
            let several = json!({"deviceClassName": OWN_CLASS, "count": rng.u8(1..4)});
            with(share(memory, 0), several)
        }
        7 => whole(rng.u32(1..3)),
        8 => {
            let class = pick(rng, &[EXCLUSIVE_CLASS, OWN_CLASS]);
            json!({"deviceClassName": class, "allocationMode": "All"})
        }
        _ => json!({"deviceClassName": MIG_CLASS}),
    };
    if rng.u8(..4) == 0 {
        request = selecting(request, random_selector(rng));
    }
    if rng.u8(..5) == 0 {
        let fault = pick(rng, &["xid-79", "lost"]);
        request["tolerations"] = json!([{"key": UNHEALTHY_TAINT, "value": fault}]);
    }
    request
}

fn random_selector(rng: &mut Rng) -> &'static str {
    if rng.u8(..12) == 0 {
        // There is no such attribute, so this is an error on every GPU but the first.
        return "@.index == 0 || @.colour == 'red'";
    }
    let valid = [
        "@.sharing == 'mps'",
        "@.index > 0",
        "@.productName.contains('T4')",
        "#.memory.isGreaterThan(quantity('10Gi'))",
    ];
    pick(rng, &valid)
}

fn random_named_request(rng: &mut Rng, name: String) -> Value {
    match rng.u8(..10) {
        0 | 1 => {
            let alternatives =
                ["a", "b"].map(|name| with(random_request(rng), json!({"name": name})));
            json!({"name": name, "firstAvailable": alternatives})
        }
        2 => {
            let request = with(random_request(rng), json!({"adminAccess": true}));
            json!({"name": name, "exactly": request})
        }
        _ => json!({"name": name, "exactly": random_request(rng)}),
    }
}

/// Returns the `devices` of the pod's claim with this number.
fn random_claim(rng: &mut Rng, claim: u8) -> Value {
    let mut requests: Vec<Value> = (0..3)
        .map(|number| random_named_request(rng, format!("r{claim}{number}")))
        .collect();
    requests.truncate(pick(rng, &[1, 1, 1, 2, 2, 3]));
    let mut devices = json!({"requests": requests});
    if rng.u8(..4) == 0 {
        let attribute = format!("{DRIVER}/{}", pick(rng, &["uuid", "productName"]));
        let constraint = pick(rng, &["matchAttribute", "distinctAttribute"]);
        devices["constraints"] = json!([{constraint: attribute}]);
    }
    devices
}

/// The driver publishes neither steps nor lists of valid values, but our allocator knows both.
fn add_random_request_policies(rng: &mut Rng, slice: &mut Value) {
    for device in slice["spec"]["devices"].as_array_mut().unwrap() {
        if device["allowMultipleAllocations"] != true {
            continue;
        }
        device["capacity"]["memory"]["requestPolicy"] = match rng.u8(..8) {
            0 => json!({"default": "1Gi", "validValues": ["1Gi", "2Gi", "6Gi"]}),
            1 => json!({"default": "1Gi", "validRange": {"min": "256Mi", "step": "768Mi"}}),
            _ => continue,
        };
    }
}

/// Adds a slice of an earlier generation of the pool, which an allocator has to ignore.
fn add_outdated_slice(case: &mut Case) {
    let devices = published_devices(&case.node, &["h100"; 4]);
    let mut outdated = json!(slices(&case.node, &devices, version())[0]);
    outdated["metadata"]["name"] = format!("{}-former", case.node).into();
    case.slices[0]["spec"]["pool"]["generation"] = 2.into();
    case.slices.push(outdated);
}

/// Returns a random case. The same seed always gives the same GPUs and requests.
pub fn generated(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let node = format!("seed-{seed}");
    let models: Vec<&str> = (0..rng.u8(1..6))
        .map(|_| pick(rng, &["t4", "t4", "m4000", "a100"]))
        .collect();
    let mut devices = published_devices(&node, &models);
    let mut allocated = Vec::new();
    for device in &mut devices {
        device.capacity.shares = pick(rng, &[2, 48, 48]);
        match rng.u8(..10) {
            0 => device.fault = Some("xid-79".into()),
            1 => device.kind = Kind::Mig,
            2..6 => {
                for _ in 0..rng.u8(1..3) {
                    let memory = pick(rng, &["1Gi", "3900Mi"]);
                    let sm_percent = pick(rng, &[0, 40]);
                    allocated.push(allocation(&node, &device.name, memory, sm_percent));
                }
            }
            _ => {}
        }
    }
    let claims = (0..pick(rng, &[1, 1, 1, 2]))
        .map(|claim| random_claim(rng, claim))
        .collect();
    let mut case = case(node, &devices, claims);
    case.allocated = allocated;
    add_random_request_policies(rng, &mut case.slices[0]);
    if rng.u8(..8) == 0 {
        add_outdated_slice(&mut case);
    }
    case
}

fn case_on(node: &str, models: &[&str], claims: Vec<Value>) -> Case {
    case(node.into(), &published_devices(node, models), claims)
}

/// Returns a case for each CEL selector in `expressions.txt`.
pub fn expressions() -> Vec<Case> {
    let mut cases = Vec::new();
    for (number, expression) in include_str!("expressions.txt").lines().enumerate() {
        let claim = one(selecting(share("1Gi", 0), expression));
        cases.push(case_on(&format!("cel-{number}"), &["t4"], vec![claim]));
    }
    cases
}

/// Returns cases whose claims cannot be met, and which the 1.34 scheduler allocates all the same.
pub fn upstream_bugs() -> [Case; 3] {
    let distinct = |count: u32, attribute: &str| {
        let several = json!({"deviceClassName": OWN_CLASS, "count": count});
        let mut claim = one(with(share("1Gi", 0), several));
        claim["constraints"] = json!([{"distinctAttribute": format!("{DRIVER}/{attribute}")}]);
        claim
    };
    let all = one(json!({"deviceClassName": EXCLUSIVE_CLASS, "allocationMode": "All"}));
    [
        case_on(
            "equal-values",
            &["t4", "t4"],
            vec![distinct(2, "productName")],
        ),
        case_on("one-remembered", &["t4", "t4"], vec![distinct(3, "uuid")]),
        case_on("all", &["t4"], vec![one(share("1Gi", 0)), all]),
    ]
}
