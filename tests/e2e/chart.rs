//! The chart, rendered without a cluster.

use std::process::Command;

use crate::prelude::*;

fn render(version: &str, values: &str) -> Ran {
    let mut helm = Command::new(tool("helm"));
    helm.args([
        "template",
        "tranche",
        "--kube-version",
        version,
        "--values=-",
    ])
    .arg(checkout().join("deploy/helm/tranche"));
    Ran::of(&mut helm, values)
}

pub fn objects(values: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&render("1.34.3", values).ok()).unwrap()
}

#[test]
fn values_as_people_save_them_render_the_same() {
    let clean = "placement: off\ntranslate: {enabled: true, replicas: 4}\nmaxDevicesPerClaim: \
                 4\ncontroller: {replicas: 1}\ndriver:\n  config:\n    cgroupLimits: false\n    \
                 watchdog: {mode: off, graceSeconds: 4}\n    health: {faultXids: [4]}\n    gpus: \
                 [{gpu: 1, shares: 4}]\nsimulator: {pools: {a: {gpus: [{model: t4, count: 1}]}}}\n";
    let quoted =
        ["off", "true", "false", " 4", "[4", " 1"]
            .iter()
            .fold(clean.to_owned(), |text, word| {
                let value = word.trim_start_matches([' ', '[']);
                text.replace(word, &word.replace(value, &format!("\"{value}\"")))
            });
    let expected = objects(clean);
    assert_ne!(expected, objects("{}"));
    for variant in [
        quoted,
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("# mine\n---\n{}", clean.replace('\n', " # why\n")),
    ] {
        assert_eq!(objects(&variant), expected, "{variant}");
    }
}

#[test]
fn old_clusters_and_misspelt_values_are_refused() {
    assert_has(
        &render("1.33.5", "{}").failed(),
        "Tranche needs Kubernetes 1.34 or later",
    );
    assert_has(&render("1.34.3", "placment: pack").failed(), "placment");
    let guards_count = |version| {
        render(version, "{}")
            .ok()
            .contains("can crash the Kubernetes 1.34 scheduler")
    };
    assert_eq!(
        ["v1.34.1-gke.100", "1.35.0", "v1.36.2+k3s1"].map(guards_count),
        [true, false, false]
    );
}

#[test]
fn no_two_workloads_select_the_same_pods() {
    let all = objects("simulator: {pools: {a: {gpus: []}, b: {gpus: []}}}");
    let workloads = all
        .iter()
        .filter(|object| object["kind"] == "DaemonSet" || object["kind"] == "Deployment");
    let selectors: std::collections::BTreeSet<_> = workloads
        .map(|object| object["spec"]["selector"].to_string())
        .collect();
    assert_eq!(selectors.len(), 5);
}
