//! These tests render the Helm chart, and install nothing.

use std::{collections::BTreeSet, process::Command};

use crate::prelude::*;

fn render(version: &str, values: &str) -> CommandOutput {
    let mut helm = Command::new(tool("helm"));
    helm.args(["template", "tranche", "--values=-"])
        .args(["--kube-version", version])
        .arg(checkout().join("deploy/helm/tranche"));
    CommandOutput::of(&mut helm, values)
}

/// Returns the objects that the chart renders with this YAML as its values.
pub fn objects(values: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&render("1.34.3", values).ok()).unwrap()
}

const PLAIN_VALUES: &str = "\
placement: off
translate: {enabled: true, replicas: 4}
maxDevicesPerClaim: 4
controller: {replicas: 1}
driver:
  config:
    cgroupLimits: false
    watchdog: {mode: off, graceSeconds: 4}
    health: {faultXids: [4]}
    gpus: [{gpu: 1, shares: 4}]
simulator: {pools: {a: {gpus: [{model: t4, count: 1}]}}}
";

#[test]
fn values_as_people_save_them_render_the_same() {
    let mut quoted = PLAIN_VALUES.to_owned();
    // A number is matched with the character before it, so that the model t4 stays as it is.
    for word in ["off", "true", "false", " 4", "[4", " 1"] {
        let value = word.trim_start_matches([' ', '[']);
        quoted = quoted.replace(word, &word.replace(value, &format!("\"{value}\"")));
    }
    let with_crlf = PLAIN_VALUES.replace('\n', "\r\n");
    let with_byte_order_mark = format!("\u{feff}{PLAIN_VALUES}");
    let with_comments = format!("# mine\n---\n{}", PLAIN_VALUES.replace('\n', " # why\n"));

    let expected = objects(PLAIN_VALUES);
    assert_ne!(expected, objects("{}"));
    for variant in [quoted, with_crlf, with_byte_order_mark, with_comments] {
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
    let too_many = "{translate: {replicas: 49}, driver: {config: {sharing: mps}}}";
    assert_has(&render("1.34.3", too_many).failed(), "allows 48 pods");
    let twice = "{translate: {replicas: 1}, extendedResourceName: nvidia.com/gpu}";
    assert_has(&render("1.34.3", twice).failed(), "set only one");
    let limits_device_count = |version| {
        let manifests = render(version, "{}").ok();
        manifests.contains("can crash the Kubernetes 1.34 scheduler")
    };
    assert!(limits_device_count("v1.34.1-gke.100"));
    assert!(!limits_device_count("1.35.0"));
    assert!(!limits_device_count("v1.36.2+k3s1"));
}

#[test]
fn no_two_workloads_select_the_same_pods() {
    let all = objects("simulator: {pools: {a: {gpus: []}, b: {gpus: []}}}");
    let workloads = all
        .iter()
        .filter(|object| object["kind"] == "DaemonSet" || object["kind"] == "Deployment");
    let selectors: BTreeSet<_> = workloads
        .map(|object| object["spec"]["selector"].to_string())
        .collect();
    assert_eq!(selectors.len(), 5);
}

/// With these values, the chart renders every kind of pod that it has.
const ALL_PODS: &str = "\
autoscaling: {standIns: true}
simulator: {pools: {a: {gpus: [{model: t4}]}}}
";

/// Returns each pod or pod template, with the name of its object.
fn pods(values: &str) -> Vec<(String, Value)> {
    let pod_of = |object: Value| {
        let pod = match text(&object["kind"]) {
            "Pod" => &object,
            "PodTemplate" => &object["template"],
            "DaemonSet" | "Deployment" | "Job" => &object["spec"]["template"],
            _ => return None,
        };
        Some((text(&object["metadata"]["name"]).into(), pod.clone()))
    };
    let rendered = objects(&format!("{ALL_PODS}{values}"));
    let pods: Vec<_> = rendered.into_iter().filter_map(pod_of).collect();
    assert_eq!(pods.len(), 8);
    pods
}

#[test]
fn rendering_depends_on_nothing_but_the_values_and_the_nodes_taints() {
    assert_eq!(objects(ALL_PODS), objects(ALL_PODS));
    let templates = checkout().join("deploy/helm/tranche/templates");
    for file in std::fs::read_dir(templates).unwrap() {
        let path = file.unwrap().path();
        let template = std::fs::read_to_string(&path).unwrap();
        let others = template.replace(r#"lookup "v1" "Node""#, "");
        assert!(!others.contains("lookup "), "{}", path.display());
    }
}

#[test]
fn every_pod_gets_the_digest_the_labels_and_the_annotations() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let values = format!(
        "image: {{digest: '{digest}'}}\n\
         podLabels: {{team: 7}}\n\
         podAnnotations: {{example.com/scrape: true}}\n"
    );
    for (name, pod) in pods(&values) {
        assert_eq!(pod["metadata"]["labels"]["team"], "7", "{name}");
        let annotations = &pod["metadata"]["annotations"];
        assert_eq!(annotations["example.com/scrape"], "true", "{name}");
        let image = text(&pod["spec"]["containers"][0]["image"]);
        assert_eq!(image.ends_with(&digest), name != "tranche-sim-a", "{name}");
    }
    assert_has(&render("1.34.3", "image: {digest: abc}").failed(), "digest");
}

#[test]
fn only_the_pods_that_need_the_host_are_not_restricted() {
    let cluster = TestCluster::new("t4");
    let namespace =
        cluster.another_namespace(json!({"pod-security.kubernetes.io/enforce": "restricted"}));
    let mut unrestricted = BTreeSet::new();
    for (name, pod) in pods("") {
        let without_references = json!({"serviceAccountName": null, "priorityClassName": null});
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": with(pod["spec"].clone(), without_references),
        });
        if let Err(refusal) = cluster.dry_run(&namespace, &pod) {
            assert_has(&refusal, "violates PodSecurity");
            unrestricted.insert(name);
        }
    }
    let on_the_host = ["tranche-driver", "tranche-mps", "tranche-sim-a"];
    assert_eq!(unrestricted, on_the_host.map(String::from).into());
}

#[test]
fn network_policies_are_optional_and_name_ports_that_their_pods_have() {
    let policies = |values: &str| {
        let mut all = objects(values);
        all.retain(|object| object["kind"] == "NetworkPolicy");
        all
    };
    assert_eq!(policies("{}").len(), 0);
    let policies = policies("networkPolicy: {enabled: true}");
    let pods = pods("");
    let mut open_ports = Vec::new();
    for policy in &policies {
        let name = text(&policy["metadata"]["name"]);
        let (_, pod) = pods.iter().find(|(owner, _)| owner == name).unwrap();
        let labels = &pod["metadata"]["labels"];
        let selector = policy["spec"]["podSelector"]["matchLabels"].clone();
        assert_eq!(with(labels.clone(), selector), *labels);
        for rule in items(&policy["spec"]["ingress"]) {
            let wanted = text(&rule["ports"][0]["port"]);
            let ports = items(&pod["spec"]["containers"][0]["ports"]);
            assert!(ports.iter().any(|port| port["name"] == wanted));
            open_ports.push(format!("{name}:{wanted}"));
        }
    }
    open_ports.sort();
    let expected = [
        "tranche-controller:http",
        "tranche-controller:webhook",
        "tranche-driver:http",
    ];
    assert_eq!(open_ports, expected);
}

#[test]
fn cluster_autoscaler_evicts_neither_the_driver_nor_the_keeper() {
    let annotation = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
    let mut staying = pods("");
    staying.retain(|(_, pod)| pod["metadata"]["annotations"][annotation] == "false");
    let names: Vec<_> = staying.into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["tranche-driver", "tranche-mps"]);
}

#[test]
fn aks_is_told_to_leave_the_webhooks_alone() {
    let mut webhooks = objects("{}");
    webhooks.retain(|object| text(&object["kind"]).ends_with("WebhookConfiguration"));
    assert_eq!(webhooks.len(), 2);
    for object in webhooks {
        assert_eq!(
            object["metadata"]["annotations"]["admissions.enforcer/disabled"],
            "true"
        );
    }
}
