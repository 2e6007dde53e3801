//! What the scheduler is asked.

use fastrand::Rng;
use tranche_api::{
    cards,
    device::{Kind, PublishedDevice},
    slices::slices,
};

use super::VERSION;
use crate::prelude::*;

pub struct Case {
    pub node: String,
    pub slices: Vec<Value>,
    /// The statuses of claims that are already allocated.
    pub bookings: Vec<Value>,
    /// The `devices` of each of one pod's claims.
    pub claims: Vec<Value>,
}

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

fn offers(node: &str, models: &[&str]) -> Vec<PublishedDevice> {
    (0..)
        .zip(models)
        .map(|(index, model)| cards::find(model).unwrap().offer(node, index))
        .collect()
}

fn case(node: String, offers: &[PublishedDevice], claims: Vec<Value>) -> Case {
    Case {
        slices: slices(&node, offers, VERSION)
            .iter()
            .map(|slice| json!(slice))
            .collect(),
        node,
        bookings: Vec::new(),
        claims,
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn request(rng: &mut Rng) -> Value {
    let memory = pick(
        rng,
        &[
            "1", "100Mi", "1Gi", "2100Mi", "3Gi", "5G", "7Gi", "1.5Gi", "14848Mi", "20Gi",
        ],
    );
    let mut request = match rng.u8(..10) {
        0..6 => share(memory, pick(rng, &[0, 0, 10, 25, 50, 100])),
        6 => with(
            share(memory, 0),
            json!({"deviceClassName": OWN_CLASS, "count": rng.u8(1..4)}),
        ),
        7 => whole(rng.u32(1..3)),
        8 => {
            json!({"deviceClassName": pick(rng, &[EXCLUSIVE_CLASS, OWN_CLASS]), "allocationMode": "All"})
        }
        _ => json!({"deviceClassName": MIG_CLASS}),
    };
    if rng.u8(..4) == 0 {
        let tests = [
            "@.sharing == 'mps'",
            "@.index > 0",
            "@.productName.contains('T4')",
            "#.memory.isGreaterThan(quantity('10Gi'))",
        ];
        request = selecting(
            request,
            if rng.u8(..12) == 0 {
                "@.index == 0 || @.colour == 'red'"
            } else {
                pick(rng, &tests)
            },
        );
    }
    if rng.u8(..5) == 0 {
        request["tolerations"] =
            json!([{"key": UNHEALTHY_TAINT, "value": pick(rng, &["xid-79", "lost"])}]);
    }
    request
}

fn devices(rng: &mut Rng, claim: u8) -> Value {
    let entry = |n: u8| {
        let name = format!("r{claim}{n}");
        match rng.u8(..10) {
            0 | 1 => {
                json!({"name": name, "firstAvailable": (["a", "b"].map(|name| with(request(rng), json!({"name": name}))))})
            }
            2 => json!({"name": name, "exactly": with(request(rng), json!({"adminAccess": true}))}),
            _ => json!({"name": name, "exactly": request(rng)}),
        }
    };
    let requests: Vec<Value> = (0..3).map(entry).collect();
    let mut devices = json!({"requests": requests[..pick(rng, &[1, 1, 1, 2, 2, 3])]});
    if rng.u8(..4) == 0 {
        let attribute = format!("{DRIVER}/{}", pick(rng, &["uuid", "productName"]));
        devices["constraints"] =
            json!([{pick(rng, &["matchAttribute", "distinctAttribute"]): attribute}]);
    }
    devices
}

pub fn generated(seed: u64) -> Case {
    let (rng, node) = (&mut Rng::with_seed(seed), format!("seed-{seed}"));
    let models: Vec<&str> = (0..rng.u8(1..6))
        .map(|_| pick(rng, &["t4", "t4", "m4000", "a100"]))
        .collect();
    let (mut offers, mut bookings) = (offers(&node, &models), Vec::new());
    for offer in &mut offers {
        offer.capacity.shares = pick(rng, &[2, 48, 48]);
        match rng.u8(..10) {
            0 => offer.fault = Some("xid-79".into()),
            1 => offer.kind = Kind::Mig,
            2..6 => bookings.extend((0..rng.u8(1..3)).map(|_| {
                allocation(
                    &node,
                    &offer.name,
                    pick(rng, &["1Gi", "3900Mi"]),
                    pick(rng, &[0, 40]),
                )
            })),
            _ => {}
        }
    }
    let claims = (0..pick(rng, &[1, 1, 1, 2]))
        .map(|claim| devices(rng, claim))
        .collect();
    let mut case = Case {
        bookings,
        ..case(node, &offers, claims)
    };
    // The driver publishes neither steps nor lists of values, but the evaluator knows both.
    let shared = case.slices[0]["spec"]["devices"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .filter(|device| device["allowMultipleAllocations"] == true);
    for device in shared {
        match rng.u8(..8) {
            0 => {
                device["capacity"]["memory"]["requestPolicy"] =
                    json!({"default": "1Gi", "validValues": ["1Gi", "2Gi", "6Gi"]})
            }
            1 => {
                device["capacity"]["memory"]["requestPolicy"] =
                    json!({"default": "1Gi", "validRange": {"min": "256Mi", "step": "768Mi"}})
            }
            _ => {}
        }
    }
    if rng.u8(..8) == 0 {
        let former = json!(slices(&case.node, &self::offers(&case.node, &["h100"; 4]), VERSION)[0]);
        case.slices[0]["spec"]["pool"]["generation"] = 2.into();
        case.slices.push(with(
            former,
            json!({"metadata": {"name": format!("{}-former", case.node)}}),
        ));
    }
    case
}

pub fn expressions() -> Vec<Case> {
    let one_case = |(n, expression): (usize, &str)| {
        let node = format!("cel-{n}");
        case(
            node.clone(),
            &offers(&node, &["t4"]),
            vec![one(selecting(share("1Gi", 0), expression))],
        )
    };
    include_str!("expressions.txt")
        .lines()
        .enumerate()
        .map(one_case)
        .collect()
}

/// Claims that cannot be met, and that the 1.34 scheduler allocates all the same.
pub fn upstream_bugs() -> [Case; 3] {
    let [equal, remembered] = [
        ("equal-values", 2, "productName"),
        ("one-remembered", 3, "uuid"),
    ]
    .map(|(node, count, attribute)| {
        let request = with(
            share("1Gi", 0),
            json!({"deviceClassName": OWN_CLASS, "count": count}),
        );
        let distinct =
            json!({"constraints": [{"distinctAttribute": format!("{DRIVER}/{attribute}")}]});
        case(
            node.into(),
            &offers(node, &["t4", "t4"]),
            vec![with(one(request), distinct)],
        )
    });
    let all = one(json!({"deviceClassName": EXCLUSIVE_CLASS, "allocationMode": "All"}));
    [
        equal,
        remembered,
        case(
            "all".into(),
            &offers("all", &["t4"]),
            vec![one(share("1Gi", 0)), all],
        ),
    ]
}
