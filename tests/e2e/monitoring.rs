//! Metrics, alerts and the dashboard.

use std::{
    fs,
    process::{Command, Stdio},
};

use crate::prelude::*;

#[test]
fn the_alerts_fire_when_they_should_and_the_chart_ships_them() {
    let mut promtool = Command::new(tool("promtool"));
    Ran::of(
        promtool
            .args(["test", "rules"])
            .arg(checkout().join("tests/e2e/alerts.test.yaml")),
        "",
    )
    .ok();
    let objects =
        crate::chart::objects("monitoring: {serviceMonitor: true, alerts: true, dashboard: true}");
    let find = |kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .unwrap()
    };
    let rules = find("PrometheusRule")["spec"].to_string();
    assert_has(
        &Ran::of(
            Command::new(tool("promtool")).args(["check", "rules", "/dev/stdin"]),
            &rules,
        )
        .ok(),
        "8 rules found",
    );
    let port = &find("ServiceMonitor")["spec"]["endpoints"][0]["port"];
    assert_eq!(
        objects
            .iter()
            .filter(|object| items(&object["spec"]["ports"])
                .iter()
                .any(|own| own["name"] == *port))
            .count(),
        2
    );
}

#[test]
fn three_pods_show_three_figures_and_every_dashboard_query_has_data() {
    let c = Lease::of("t4");
    let pods = [(1, 20), (2, 60), (3, 100)].map(|(gib, busy)| {
        c.launch(
            &format!("uses-{gib}"),
            share("4Gi", 30),
            &format!("exec gpu-load --memory {gib}Gi --busy {busy}"),
        )
    });
    let figures = |name| {
        pods.iter()
            .flat_map(|pod| c.metric("driver", &[name, &format!("pod=\"{}\"", pod.name), &c.ns]))
            .collect::<Vec<_>>()
    };
    wait_eq(
        "memory in use",
        [1128 << 20, 2152 << 20, 3176 << 20],
        || figures("claim_memory_used_bytes"),
    );
    wait_for("three SM figures", || {
        match figures("claim_sm_used_percent")[..] {
            [low, middle, high] if 0 < low && low < middle && middle < high && high <= 30 => Ok(()),
            ref other => Err(format!("{other:?}")),
        }
    });

    let own = [c.own_pods("driver"), c.own_pods("controller")].concat();
    let targets: Vec<String> = own
        .iter()
        .map(|pod| format!("{}:9420", text(&pod["status"]["podIP"])))
        .collect();
    let job = json!({"job_name": "tranche", "scrape_interval": "1s", "honor_labels": true, "static_configs": [{"targets": targets}]});
    fs::write(
        c.file("/run/prometheus.json"),
        json!({"scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    let flags = [
        "--config.file=/run/prometheus.json",
        "--storage.tsdb.path=/run/prometheus",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let mut prometheus = c
        .command(&["prometheus"])
        .args(flags)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let dashboard: Value = serde_json::from_slice(
        &fs::read(checkout().join("deploy/helm/tranche/files/dashboard.json")).unwrap(),
    )
    .unwrap();
    let targets: Vec<&Value> = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]))
        .collect();
    assert_eq!(targets.len(), 15);
    for query in targets
        .iter()
        .map(|target| text(&target["expr"]).replace("$node", ".*"))
    {
        wait_text("=>", || {
            format!(
                "{query}: {:?}",
                c.run(&[
                    "promtool",
                    "query",
                    "instant",
                    "http://127.0.0.1:9090",
                    &query
                ])
            )
        });
    }
    c.signal(
        "TERM",
        &c.pids(|command| command.starts_with("prometheus ")),
    );
    prometheus.wait().unwrap();

    pods[0].delete();
    wait_eq("series", 2, || {
        c.metric("driver", &["claim_memory_booked_bytes"]).len()
    });
}
