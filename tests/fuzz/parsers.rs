//! This file lists the code that parses what comes from outside, for both fuzzers.

use std::{cell::Cell, sync::LazyLock};

use serde_json::{Value, json};
use tranche_api::{
    cluster::Cluster,
    quantity::Quantity,
    text::{self, stable_hash},
};
use tranche_driver::{
    claims::{cdi, ledger::PreparedClaim},
    config::Config,
    host::{mps::reply, process},
};
use tranche_scheduling::{
    selector::{CEL_COST_LIMIT, SelectorCache, SelectorResult},
    state::ClusterState,
    translate::{PodContext, TranslationOptions, translate_pod, translate_workload},
};
use tranche_shim::format::Limit;

pub struct Parser {
    pub name: &'static str,
    /// Valid inputs, from which the fuzzers start.
    pub examples: fn() -> Vec<String>,
    /// Tells whether the input is valid, and panics if the result breaks one of the parser's rules.
    pub accepts: fn(&[u8]) -> bool,
    /// The seeded test divides its rounds by this.
    pub slowness: usize,
}

const fn parser(
    name: &'static str,
    examples: fn() -> Vec<String>,
    accepts: fn(&[u8]) -> bool,
) -> Parser {
    Parser {
        name,
        examples,
        accepts,
        slowness: 1,
    }
}

pub const PARSERS: &[Parser] = &[
    parser("config", configs, |input| Config::parse(input).is_ok()),
    parser("mps-reply", mps_replies, accepts_mps_reply),
    parser("cgroup", cgroup_files, accepts_cgroup_file),
    parser("ledger", ledger_bodies, accepts_ledger_body),
    parser("quantity", quantities, accepts_quantity),
    parser("translation", pods, accepts_pod),
    parser("shim-limit", shim_limits, accepts_shim_limit),
    parser("text", texts, |input| text::decode(input).is_ok()),
    Parser {
        slowness: 10,
        ..parser("selector", selectors, accepts_selector)
    },
];

fn owned(examples: &[&str]) -> Vec<String> {
    examples.iter().map(|&example| example.into()).collect()
}

fn configs() -> Vec<String> {
    owned(&["sharing: auto\n\
             watchdog: {mode: off, graceSeconds: 2}\n\
             health:\n  faultXids: [13]\n\
             gpus:\n- {gpu: 0, memory: 100Gi, shares: \"8\"}\n"])
}

fn mps_replies() -> Vec<String> {
    owned(&[
        "512M\n",
        "14G\n",
        "25.0\n",
        "12\n13\n",
        "ACTIVE\n",
        "tranche,0,77,READY\n",
    ])
}

fn accepts_mps_reply(input: &[u8]) -> bool {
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
}

fn cgroup_files() -> Vec<String> {
    let id = "ab12".repeat(16);
    let cgroup_v2 = format!("0::/kubepods.slice/cri-containerd-{id}.scope\n");
    let cgroup_v1 = format!("4:memory:/k8s.io/{id}\n0::/\n");
    vec![cgroup_v2, cgroup_v1]
}

fn accepts_cgroup_file(input: &[u8]) -> bool {
    let text = &String::from_utf8_lossy(input);
    let path = process::cgroup_path(text).unwrap_or_default();
    let ids: Vec<&str> = process::container_ids(path).collect();
    assert!(ids.iter().all(|id| id.len() == 64 && text.contains(id)));
    !ids.is_empty()
}

fn ledger_bodies() -> Vec<String> {
    let file = include_str!("../../driver/fixtures/ledger-v1");
    owned(&[file.split_once('\n').unwrap().1])
}

fn accepts_ledger_body(input: &[u8]) -> bool {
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
}

fn quantities() -> Vec<String> {
    owned(&["2100Mi", "1.5e3", "-500m", "8Ei"])
}

fn accepts_quantity(input: &[u8]) -> bool {
    let Ok(amount) = String::from_utf8_lossy(input).parse::<Quantity>() else {
        return false;
    };
    assert!(amount.ceil() > 0 || amount <= Quantity::ZERO);
    true
}

fn pods() -> Vec<String> {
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
    [fraction, hami, kai].map(|pod| pod.to_string()).into()
}

fn accepts_pod(input: &[u8]) -> bool {
    let Ok(mut pod) = serde_json::from_slice::<Value>(input) else {
        return false;
    };
    let options = TranslationOptions {
        replicas: 4,
        ..Default::default()
    };
    let mut workload = json!({"spec": {"template": pod}});
    let workload_is_accepted = translate_workload(&mut workload, None, "helm", options).is_ok();
    translate_pod(&mut pod, options, &PodContext::default()).is_ok() && workload_is_accepted
}

fn shim_limits() -> Vec<String> {
    let limit = Limit {
        gpu_uuid: "GPU-0123".into(),
        memory_bytes: 3 << 30,
        burst_bytes: Some(6 << 30),
        context_bytes: 100 << 20,
        has_driver: true,
    };
    vec![limit.encode()]
}

fn accepts_shim_limit(input: &[u8]) -> bool {
    Limit::decode(&String::from_utf8_lossy(input)).is_some()
}

fn texts() -> Vec<String> {
    owned(&["\u{feff}café: 1\r\n"])
}

fn selectors() -> Vec<String> {
    let lines = include_str!("../e2e/oracle/expressions.txt").lines();
    let attributes = "device.attributes['gpu.tranche.dev']";
    lines.map(|line| line.replace('@', attributes)).collect()
}

static ONE_GPU: LazyLock<ClusterState> = LazyLock::new(|| {
    let slice = json!({
        "metadata": {"name": "a"},
        "spec": {
            "driver": "gpu.tranche.dev",
            "nodeName": "a",
            "pool": {"name": "a", "generation": 1, "resourceSliceCount": 1},
            "devices": [{
                "name": "gpu-0",
                "attributes": {
                    "type": {"string": "gpu"},
                    "smCount": {"int": 40},
                    "cudaComputeCapability": {"version": "7.5.0"},
                },
                "capacity": {"memory": {"value": "15Gi"}},
            }],
        },
    });
    let slice: k8s_openapi::api::resource::v1::ResourceSlice =
        serde_json::from_value(slice).unwrap();
    let mut state = ClusterState::new(Cluster::CURRENT);
    state.apply(&slice);
    state
});

fn accepts_selector(input: &[u8]) -> bool {
    let budget = Cell::new(CEL_COST_LIMIT);
    let Some(selector) = SelectorCache::default().get(&String::from_utf8_lossy(input), &budget)
    else {
        return false;
    };
    let result = selector.test(ONE_GPU.one_gpu_per_model()[0], &budget);
    matches!(result, SelectorResult::Yes | SelectorResult::No)
}
