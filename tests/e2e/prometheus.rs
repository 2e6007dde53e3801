//! This module runs the real Prometheus beside a test's cluster.

use std::{
    fs,
    process::{Child, Stdio},
};

use crate::prelude::*;

/// Where Prometheus answers on the node.
pub const PROMETHEUS_URL: &str = "http://127.0.0.1:9090";

/// Starts Prometheus in the node's network namespace, where it scrapes the driver and the
/// controllers.
pub fn start_prometheus(cluster: &TestCluster) -> Child {
    let pods = [
        cluster.component_pods("driver"),
        cluster.component_pods("controller"),
    ]
    .concat();
    let targets: Vec<String> = pods
        .iter()
        .map(|pod| format!("{}:9421", text(&pod["status"]["podIP"])))
        .collect();
    let token = cluster.token_with_role("prometheus", Some("tranche-metrics"));
    let config = json!({
        "scrape_configs": [{
            "job_name": "tranche",
            "scrape_interval": "1s",
            "honor_labels": true,
            "scheme": "https",
            "tls_config": {"insecure_skip_verify": true},
            "authorization": {"credentials": token},
            "static_configs": [{"targets": targets}],
        }],
    });
    fs::write(cluster.file("/run/prometheus.json"), config.to_string()).unwrap();
    cluster
        .command(&["prometheus"])
        .arg("--config.file=/run/prometheus.json")
        .arg(format!(
            "--storage.tsdb.path=/run/prometheus-{}",
            cluster.ns
        ))
        .arg("--web.listen-address=:9090")
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

pub fn stop_prometheus(cluster: &TestCluster, mut prometheus: Child) {
    cluster.signal("TERM", &cluster.pids_of("prometheus "));
    prometheus.wait().unwrap();
}

/// Returns the values of an instant query, which are none until Prometheus answers.
pub fn query(cluster: &TestCluster, query: &str) -> Vec<f64> {
    let output = cluster.run(&[
        "promtool",
        "query",
        "instant",
        "--format=json",
        PROMETHEUS_URL,
        query,
    ]);
    let samples: Value = serde_json::from_str(&output.out).unwrap_or_default();
    items(&samples)
        .iter()
        .map(|sample| text(&sample["value"][1]).parse().unwrap())
        .collect()
}
