//! Seeded mutation fuzzing of what parses outside input. `TRANCHE_FUZZ_ROUNDS=1000000 hack/test
//! fuzz` runs longer.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::panic::catch_unwind;

use fastrand::Rng;
use serde_json::{Value, json};
use tranche_api::{quantity::Quantity, text::stable_hash};
use tranche_controller::translate::{Settings, translate_pod, translate_workload};
use tranche_driver::{config::Config, ledger::Entry, mps::reply, watchdog::cgroup};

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

fn mutate(rng: &mut Rng, seed: &str) -> Vec<u8> {
    let mut bytes = seed.as_bytes().to_vec();
    for _ in 0..rng.u8(1..4) {
        let from = rng.usize(..=bytes.len());
        let word = bytes[from..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric())
            .count();
        let to = if rng.bool() {
            from + word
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

/// `accepts` must not panic, and has to both take and turn down some inputs, or the mutations reach
/// nothing.
fn fuzz(seeds: &[&str], accepts: fn(&[u8]) -> bool) {
    let (rounds, mut rng) = (
        std::env::var("TRANCHE_FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap()),
        Rng::with_seed(1),
    );
    let accepted = (0..rounds).filter(|round| {
        let input = mutate(&mut rng, seeds[round % seeds.len()]);
        catch_unwind(|| accepts(&input))
            .unwrap_or_else(|_| panic!("on {:?}", String::from_utf8_lossy(&input)))
    });
    assert!((1..rounds).contains(&accepted.count()));
}

#[test]
fn fuzz_config() {
    let seed = "sharing: auto\nwatchdog: {mode: off, graceSeconds: 2}\nhealth:\n  faultXids: \
                [13]\ngpus:\n- {gpu: 0, memory: 100Gi, shares: \"8\"}\n";
    fuzz(&[seed], |input| Config::parse(input).is_ok());
}

#[test]
fn fuzz_mps_replies() {
    fuzz(
        &[
            "512M\n",
            "14G\n",
            "25.0\n",
            "12\n13\n",
            "ACTIVE\n",
            "tranche,0,77,READY\n",
        ],
        |input| {
            let text = &String::from_utf8_lossy(input);
            let percent =
                reply::percent(text).inspect(|percent| assert!((0.0..=100.0).contains(percent)));
            let memory = reply::memory(text).inspect(|read| assert!(reply::confirms(*read, *read)));
            let others = [
                reply::pids(text).is_some(),
                reply::server_state(text).is_some(),
                reply::row(text, "tranche").is_some(),
            ];
            percent.is_some() || memory.is_some() || others.contains(&true)
        },
    );
}

#[test]
fn fuzz_cgroup_paths() {
    let id = "ab12".repeat(16);
    let stat = format!("7 (a) b) S {}", "1 ".repeat(20));
    fuzz(
        &[
            &format!("0::/kubepods.slice/cri-containerd-{id}.scope\n"),
            &format!("4:memory:/k8s.io/{id}\n0::/\n"),
            &stat,
        ],
        |input| {
            let text = &String::from_utf8_lossy(input);
            let ids = cgroup::container_ids(text)
                .inspect(|id| assert!(id.len() == 64 && text.contains(id)));
            ids.count() > 0 || cgroup::start_time(text).is_some()
        },
    );
}

#[test]
fn fuzz_ledger() {
    let (_, body) = include_str!("../../driver/fixtures/ledger-v1")
        .split_once('\n')
        .unwrap();
    fuzz(&[body], |input| {
        assert!(Entry::decode(input).is_err());
        // With a right checksum, so that the damage reaches the parser behind it.
        let body = String::from_utf8_lossy(input);
        let entry = Entry::decode(
            format!("tranche-ledger 1 {:016x}\n{body}", stable_hash(&body)).as_bytes(),
        );
        entry
            .inspect(|entry| assert_eq!(Entry::decode(&entry.encode()).as_ref(), Ok(entry)))
            .map(|entry| tranche_driver::cdi::parts(&entry))
            .is_ok()
    });
}

#[test]
fn fuzz_quantities() {
    fuzz(&["2100Mi", "1.5e3", "-500m", "8Ei"], |input| {
        String::from_utf8_lossy(input)
            .parse::<Quantity>()
            .inspect(|amount| assert!(amount.ceil() > 0 || *amount <= Quantity::ZERO))
            .is_ok()
    });
}

#[test]
fn fuzz_translation() {
    let container = |limits: Value| json!([{"name": "a", "resources": {"limits": limits}}]);
    let pods = [
        json!({"spec": {"containers": container(json!({"nvidia.com/gpu": "0.5"})), "initContainers": container(json!({"tranche.dev/gpu-milli": 1}))}}),
        json!({"spec": {"containers": container(json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 30, "nvidia.com/gpucores": 5}))}}),
        json!({"metadata": {"annotations": {"gpu-fraction": "0.5"}}, "spec": {"containers": container(Value::Null), "tolerations": null}}),
    ];
    fuzz(
        &pods
            .map(|pod| pod.to_string())
            .each_ref()
            .map(String::as_str),
        |input| {
            let (Ok(mut pod), settings) = (
                serde_json::from_slice::<Value>(input),
                Settings {
                    replicas: 4,
                    max_devices: 8,
                },
            ) else {
                return false;
            };
            let in_workload =
                translate_workload(&mut json!({"spec": {"template": pod}}), None, settings);
            translate_pod(&mut pod, settings).is_ok() && in_workload.is_ok()
        },
    );
}
