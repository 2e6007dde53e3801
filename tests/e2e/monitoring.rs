//! These tests check the metrics, the alerts and the dashboard, with the real Prometheus.

use std::{fs, process::Command, time::Duration};

use k8s_openapi::jiff::Timestamp;

use crate::{chart, prelude::*, prometheus::*};

fn promtool(arguments: &[&str], input: &str) -> String {
    let mut promtool = Command::new(tool("promtool"));
    CommandOutput::of(promtool.args(arguments), input).ok()
}

/// Returns the dashboard's queries as Grafana sends them when all nodes are selected.
fn dashboard_queries() -> Vec<String> {
    let file = fs::read(checkout().join("deploy/helm/tranche/files/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&file).unwrap();
    let variables = [
        ("$node", ".*"),
        ("$model", ".*"),
        ("$by", "workload"),
        ("$price", "1"),
        ("$__range", "1h"),
        ("$__rate_interval", "1m"),
        ("${step}", "1"),
        ("$step", "1"),
    ];
    items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]))
        .map(|target| {
            let fill_in = |query: String, (name, value): &(&str, &str)| query.replace(name, value);
            variables.iter().fold(text(&target["expr"]).into(), fill_in)
        })
        .collect()
}

#[test]
fn the_alerts_fire_when_they_should_and_the_chart_ships_them() {
    let cases = checkout().join("tests/e2e/alerts.test.yaml");
    promtool(&["test", "rules", cases.to_str().unwrap()], "");

    let values = "monitoring: {serviceMonitor: true, alerts: true, dashboard: true}";
    let objects = chart::objects(values);
    let find = |kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .unwrap()
    };
    let rules = find("PrometheusRule")["spec"].to_string();
    let checked = promtool(&["check", "rules", "/dev/stdin"], &rules);
    assert_has(&checked, "10 rules found");

    let scraped_port = &find("ServiceMonitor")["spec"]["endpoints"][0]["port"];
    let has_scraped_port = |service: &&Value| {
        let ports = items(&service["spec"]["ports"]);
        ports.iter().any(|port| port["name"] == *scraped_port)
    };
    assert_eq!(objects.iter().filter(has_scraped_port).count(), 2);
}

#[test]
fn the_dcgm_exporters_metrics_get_the_labels_of_each_pod_on_the_gpu() {
    let objects = chart::objects("monitoring: {dcgmRules: true}");
    let rules = objects
        .iter()
        .find(|object| object["kind"] == "PrometheusRule")
        .unwrap();
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("rules.yaml"),
        rules["spec"].to_string(),
    )
    .unwrap();
    let cases = directory.path().join("cases.yaml");
    fs::copy(checkout().join("tests/e2e/dcgm.test.yaml"), &cases).unwrap();
    promtool(&["test", "rules", cases.to_str().unwrap()], "");
}

/// Waits for five seconds in which Prometheus has lost no scrape, and returns them as options of
/// `usage`. A scrape times out if the machine stalls, and `usage` rightly leaves that second out.
fn wait_for_fully_scraped_period(cluster: &TestCluster) -> String {
    // The range is longer than the period, whose start needs a sample from before it.
    let is_complete = "count(count_over_time(tranche_claim_memory_used_bytes[7s]) >= 7) == 3 \
                       and min(min_over_time(up[7s])) == 1";
    wait_for("a period with no lost scrape", || {
        // A scrape that began in the last second may still fail.
        let end = Timestamp::from_second(Timestamp::now().as_second() - 1).unwrap();
        let start = end - Duration::from_secs(5);
        let time = format!("--time={end}");
        let output = cluster.run(&[
            "promtool",
            "query",
            "instant",
            &time,
            PROMETHEUS_URL,
            is_complete,
        ]);
        if output.out.contains("=>") {
            Ok(format!("--since {start} --until {end}"))
        } else {
            Err(format!("{output:?}"))
        }
    })
}

/// Compares `usage` with the load of the test below, over five seconds in which that is constant.
fn check_usage(cluster: &TestCluster, period: &str) {
    let usage = |options| {
        let words = format!("tranche usage --prometheus {PROMETHEUS_URL} {period} {options}");
        cluster.kubectl(&words, "").ok()
    };
    let first_row =
        |options| serde_json::from_str::<Value>(&usage(options)).unwrap()["rows"][0].clone();
    let gpu_mib = cluster.metric("driver", &["gpu_memory_capacity_bytes"])[0] >> 20;
    let hours = |mib: u64| mib as f64 / gpu_mib as f64 * 5.0 / 3600.0;

    let row = first_row("--price m4000=2 -o json");
    let (booked, used) = (hours(3 * 2048), hours(616 + 1128 + 1640));
    // Each has booked a larger part of the SMs than of the memory.
    let charged = hours(3 * gpu_mib * 30 / 100);
    for (field, expected) in [
        ("bookedGpuHours", booked),
        ("usedGpuHours", used),
        ("chargedGpuHours", charged),
        ("idleGpuHours", charged - used),
        ("cost", 2.0 * charged),
    ] {
        assert!(
            (row[field].as_f64().unwrap() / expected - 1.0).abs() < 0.02,
            "{field} is not {expected}: {row}"
        );
    }
    assert_eq!(
        (&row["name"], &row["enoughBytes"]),
        (&json!(cluster.ns), &json!(2176_u64 << 20))
    );
    assert_has(
        &usage("--by workload"),
        &format!("{}/pod/uses-512", cluster.ns),
    );
    assert_has(&usage("--by label=app -o csv"), "\nuses-1024,0.000");
    assert_eq!(first_row("--by label=\"}or{ -o json")["name"], "(none)");
}

/// Checks that `usage` needs no `--prometheus` where exactly one Service looks like Prometheus.
fn check_usage_finds_prometheus(cluster: &TestCluster, period: &str) {
    let usage = |options: &str| cluster.sh(&format!("kubectl tranche usage {period} {options}"));
    let first_row = format!("\n{},", cluster.ns);
    assert_has(&usage("").failed(), "no Service looks like Prometheus");

    // The API server forwards only to a pod's address. This pod has the node's, as Prometheus does.
    let on_node = json!({
        "metadata": {"labels": {"app": "prometheus"}},
        "spec": {"hostNetwork": true},
    });
    cluster.add_pod(with(pod("prometheus", IDLE, json!({})), on_node));
    let service = json!({
        "kind": "Service",
        "metadata": {"name": "prometheus-operated"},
        "spec": {"selector": {"app": "prometheus"}, "ports": [{"port": 9090}]},
    });
    cluster.add(service.clone());
    wait_text(&first_row, || {
        let output = usage("-o csv");
        output.out + &output.err
    });

    let other = cluster.another_namespace(json!({}));
    cluster.create(&other, &service);
    let address = |namespace: &str| format!("{namespace}/prometheus-operated:9090");
    let refusal = usage("").failed();
    assert_has(&refusal, "several Prometheus servers");
    assert_has(&refusal, &address(&other));
    let as_user = format!(
        "--as reader-of-{} -o csv --prometheus {}",
        cluster.ns,
        address(&cluster.ns)
    );
    assert_has(&usage(&as_user).failed(), "the ClusterRole tranche-reader");
    cluster.sh(&format!("kubectl create clusterrolebinding reader-of-{0} --clusterrole=tranche-reader --user=reader-of-{0}", cluster.ns)).ok();
    wait_text(&first_row, || usage(&as_user).out);
    let chosen = format!("-o csv --prometheus {}", address(&cluster.ns));
    assert_has(&usage(&chosen).ok(), &first_row);
}

#[test]
fn three_pods_show_three_figures_in_the_metrics_the_dashboard_and_the_usage_report() {
    // NVML tells the SM use of each process only where there is no MPS.
    let cluster = TestCluster::new("m4000");
    let pods = [(512, 5), (1024, 25), (1536, 60)].map(|(mib, busy)| {
        let script = format!("exec gpu-load --memory {mib}Mi --busy {busy} --work kernel");
        let name = format!("uses-{mib}");
        cluster.add(template(&name, one(share("2Gi", 30))));
        cluster.add_pod(workload("Pod", 1, pod_from(&name, &script, &name)))
    });
    let figures = |name| {
        let of_pod = |pod: &Pod| {
            let label = format!("pod=\"{}\"", pod.name);
            cluster.metric("driver", &[name, &label, &cluster.ns])
        };
        pods.iter().flat_map(of_pod).collect::<Vec<_>>()
    };
    // Each figure includes 104Mi for the CUDA context.
    wait_eq("memory in use", [616 << 20, 1128 << 20, 1640 << 20], || {
        figures("claim_memory_used_bytes")
    });
    wait_for("three SM figures", || {
        match figures("claim_sm_used_percent")[..] {
            [low, middle, high] if 0 < low && low < middle && middle < high => Ok(()),
            ref other => Err(format!("{other:?}")),
        }
    });

    let container = ["container_info", "pod=\"uses-512\"", "container=\"main\""];
    assert_eq!(cluster.metric("driver", &container), [1]);

    let prometheus = start_prometheus(&cluster);
    let queries = dashboard_queries();
    assert_eq!(queries.len(), 24);
    for query in queries {
        // promtool prints each sample as `labels => value`.
        wait_text("=>", || {
            let output = cluster.run(&["promtool", "query", "instant", PROMETHEUS_URL, &query]);
            format!("{query}: {output:?}")
        });
    }
    let period = wait_for_fully_scraped_period(&cluster);
    check_usage(&cluster, &period);
    check_usage_finds_prometheus(&cluster, &period);
    stop_prometheus(&cluster, prometheus);

    pods[0].delete();
    wait_eq("series", 2, || {
        cluster
            .metric("driver", &["claim_memory_booked_bytes"])
            .len()
    });
}
