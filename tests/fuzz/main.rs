//! These tests feed randomly damaged input to the code that parses what comes from outside. The
//! random numbers have a fixed seed, so a failure repeats.
//!
//! `TRANCHE_FUZZ_ROUNDS=1000000 hack/test fuzz` runs them for longer.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{env, panic::catch_unwind};

use fastrand::Rng;
use serde_json::{Value, json};
use tranche_api::{quantity::Quantity, text::stable_hash};
use tranche_driver::{
    claims::{cdi, ledger::PreparedClaim},
    config::Config,
    host::{mps::reply, process},
};
use tranche_scheduling::translate::{Settings, translate_pod, translate_workload};

/// These are inserted into the input, because parsers tend to trip over them.
const TOKENS: &[&str] = &[
    "0",
    "-1",
    "1.5",
    "18446744073709551616",
    "9223372036854775807",
    "e999999999",
    "e-40",
    "Ei",
    "Mi",
    "G",
    "m",
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "\n",
    "\r\n",
    ":",
    ",",
    "/",
    ")",
    "\"",
    "&a ",
    "*a",
    "- ",
    "é",
    "\u{feff}",
    "\0",
];

/// Replaces one to three short pieces of `valid`.
fn mutate(rng: &mut Rng, valid: &str) -> Vec<u8> {
    let mut bytes = valid.as_bytes().to_vec();
    for _ in 0..rng.u8(1..4) {
        let from = rng.usize(..=bytes.len());
        let word_length = bytes[from..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric())
            .count();
        let to = if rng.bool() {
            from + word_length
        } else {
            (from + rng.usize(..8)).min(bytes.len())
        };
        let new = match rng.u8(..6) {
            0 => Vec::new(),
            1 => vec![rng.u8(..)],
            2 => bytes[from..to].repeat(rng.usize(2..40)),
            _ => TOKENS[rng.usize(..TOKENS.len())].into(),
        };
        bytes.splice(from..to, new);
    }
    bytes
}

/// Calls `accepts` with mutations of the valid `examples`. It must not panic. It also has to accept
/// some inputs and refuse others, or else the mutations do not reach deep into the parser.
fn fuzz(examples: &[&str], accepts: fn(&[u8]) -> bool) {
    let rounds = env::var("TRANCHE_FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    let mut rng = Rng::with_seed(1);
    let mut accepted = 0;
    for example in examples.iter().cycle().take(rounds) {
        let input = mutate(&mut rng, example);
        match catch_unwind(|| accepts(&input)) {
            Ok(true) => accepted += 1,
            Ok(false) => {}
            Err(_) => panic!("on {:?}", String::from_utf8_lossy(&input)),
        }
    }
    assert!((1..rounds).contains(&accepted));
}

#[test]
fn fuzz_config() {
    let config = "sharing: auto\n\
                  watchdog: {mode: off, graceSeconds: 2}\n\
                  health:\n  faultXids: [13]\n\
                  gpus:\n- {gpu: 0, memory: 100Gi, shares: \"8\"}\n";
    fuzz(&[config], |input| Config::parse(input).is_ok());
}

#[test]
fn fuzz_mps_replies() {
    let replies = [
        "512M\n",
        "14G\n",
        "25.0\n",
        "12\n13\n",
        "ACTIVE\n",
        "tranche,0,77,READY\n",
    ];
    fuzz(&replies, |input| {
        let text = &String::from_utf8_lossy(input);
        let percent = reply::percent(text);
        assert!(percent.is_none_or(|percent| (0.0..=100.0).contains(&percent)));
        let memory = reply::memory(text);
        assert!(memory.is_none_or(|memory| reply::confirms(memory, memory)));
        let parsed = [
            percent.is_some(),
            memory.is_some(),
            reply::pids(text).is_some(),
            reply::server_state(text).is_some(),
            reply::row(text, "tranche").is_some(),
        ];
        parsed.contains(&true)
    });
}

#[test]
fn fuzz_cgroup_paths() {
    let id = "ab12".repeat(16);
    let cgroup_v2 = format!("0::/kubepods.slice/cri-containerd-{id}.scope\n");
    let cgroup_v1 = format!("4:memory:/k8s.io/{id}\n0::/\n");
    fuzz(&[&cgroup_v2, &cgroup_v1], |input| {
        let text = &String::from_utf8_lossy(input);
        let path = process::cgroup_path(text).unwrap_or_default();
        let ids: Vec<&str> = process::container_ids(path).collect();
        assert!(ids.iter().all(|id| id.len() == 64 && text.contains(id)));
        !ids.is_empty()
    });
}

#[test]
fn fuzz_ledger() {
    let (_, body) = include_str!("../../driver/fixtures/ledger-v1")
        .split_once('\n')
        .unwrap();
    fuzz(&[body], |input| {
        assert!(PreparedClaim::parse(input).is_err());
        // The header gets the right checksum, so that the damage reaches the parser behind it.
        let body = String::from_utf8_lossy(input);
        let file = format!("tranche-ledger 1 {:016x}\n{body}", stable_hash(&body));
        let Ok(claim) = PreparedClaim::parse(file.as_bytes()) else {
            return false;
        };
        assert_eq!(PreparedClaim::parse(&claim.encode()).unwrap(), claim);
        // Whatever decodes goes on into a CDI spec, which must not panic either.
        cdi::cdi_devices(&claim);
        true
    });
}

#[test]
fn fuzz_quantities() {
    fuzz(&["2100Mi", "1.5e3", "-500m", "8Ei"], |input| {
        let Ok(amount) = String::from_utf8_lossy(input).parse::<Quantity>() else {
            return false;
        };
        assert!(amount.ceil() > 0 || amount <= Quantity::ZERO);
        true
    });
}

#[test]
fn fuzz_translation() {
    let containers = |limits: Value| json!([{"name": "a", "resources": {"limits": limits}}]);
    let fraction = json!({
        "spec": {
            "containers": containers(json!({"nvidia.com/gpu": "0.5"})),
            "initContainers": containers(json!({"tranche.dev/gpu-milli": 1})),
        },
    });
    let hami_limits =
        json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 30, "nvidia.com/gpucores": 5});
    let hami = json!({"spec": {"containers": containers(hami_limits)}});
    let kai = json!({
        "metadata": {"annotations": {"gpu-fraction": "0.5"}},
        "spec": {"containers": containers(Value::Null), "tolerations": null},
    });
    let pods = [fraction, hami, kai].map(|pod| pod.to_string());
    fuzz(&pods.each_ref().map(String::as_str), |input| {
        let Ok(mut pod) = serde_json::from_slice::<Value>(input) else {
            return false;
        };
        let settings = Settings {
            replicas: 4,
            max_devices: 8,
        };
        let mut workload = json!({"spec": {"template": pod}});
        let workload_is_accepted = translate_workload(&mut workload, None, settings.into()).is_ok();
        translate_pod(&mut pod, settings.into()).is_ok() && workload_is_accepted
    });
}
