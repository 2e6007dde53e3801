//! These tests check what is reported of each claim's work under MPS, where NVML cannot tell it.

use crate::{prelude::*, prometheus::*};

fn worker(name: &str, options: &str) -> Value {
    pod(
        name,
        &format!("exec gpu-load {options}"),
        json!({"limits": {GPU_MEMORY: "2Gi"}}),
    )
}

fn keda_query(namespace: &str) -> String {
    let manifest =
        std::fs::read_to_string(checkout().join("deploy/keda/scaled-object.yaml")).unwrap();
    let manifest: Value = serde_saphyr::from_str(&manifest).unwrap();
    text(&manifest["spec"]["triggers"][0]["metadata"]["query"])
        .replace("default", namespace)
        .replace("2m", "10s")
}

/// Waits until the one value of a query is within a tenth of `expected`.
#[track_caller]
fn wait_near(cluster: &TestCluster, expression: &str, expected: f64) {
    wait_for(&format!("{expression} to be {expected}"), || {
        match query(cluster, expression)[..] {
            [seen] if (seen - expected).abs() <= 0.1 => Ok(()),
            ref other => Err(format!("{other:?}")),
        }
    });
}

#[test]
fn under_mps_prometheus_has_each_pods_activity_and_usage_is_fair_and_safe() {
    // Beside other tests, its programs would lack the processor time to be as busy as they are told.
    let cluster = TestCluster::new("t4");
    cluster.patch(
        "Namespace",
        "",
        &cluster.ns,
        json!({"metadata": {"labels": {"team": "vision"}}}),
    );
    let prometheus = start_prometheus(&cluster);
    cluster.add(worker("notebook", "--memory 1792Mi"));
    cluster.add(workload(
        "Deployment",
        1,
        worker("web", "--memory 256Mi --busy 30 --work kernel"),
    ));
    let all_sms =
        json!({"spec": {"containers": {"0": {"resources": {"limits": {GPU_SM_PERCENT: "100"}}}}}});
    cluster.add(with(
        worker("hog", "--memory 256Mi --busy 90 --work kernel"),
        all_sms,
    ));
    cluster.add(worker("fixed", "--percent 50"));
    let swallows = format!("gpu-load --memory 3Gi; {IDLE}");
    cluster.add(pod(
        "refused",
        &swallows,
        json!({"limits": {GPU_MEMORY: "2Gi"}}),
    ));
    let spike = "gpu-load --memory 1600Mi --seconds 0; exec gpu-load --memory 128Mi";
    cluster.add(pod("spiky", spike, json!({"limits": {GPU_MEMORY: "2Gi"}})));
    cluster.wait_pods(6, 0);

    for (name, part) in [("hog", 0.9), ("web-.*", 0.3), ("notebook", 0.0)] {
        wait_near(
            &cluster,
            &format!("rate(tranche_claim_active_seconds_total{{pod=~'{name}'}}[10s])"),
            part,
        );
    }
    wait_near(&cluster, &keda_query(&cluster.ns), 0.3);
    assert!(cluster.metric("driver", &["gpu_sm_used_percent"]) > vec![0]);
    assert_eq!(
        cluster.metric("driver", &["claim_sm_used_percent", "pod=\"hog\""]),
        [0; 0]
    );
    wait_near(
        &cluster,
        "min_over_time(tranche_claim_idle_seconds{pod='notebook'}[6s]) >= bool 10",
        1.0,
    );
    assert_eq!(
        cluster.metric("driver", &["claim_idle_seconds", "pod=\"hog\""]),
        [0]
    );
    let top = cluster.kubectl("tranche top", "").ok();
    assert_has(
        top.lines().find(|line| line.contains("/notebook")).unwrap(),
        " idle ",
    );

    let usage = |by: &str| {
        cluster
            .kubectl(
                &format!(
                    "tranche usage --prometheus {PROMETHEUS_URL} --since 4s --by {by} -o json"
                ),
                "",
            )
            .json()
    };
    let by_workload = usage("workload");
    let row = |name: &str| {
        items(&by_workload["rows"])
            .iter()
            .find(|row| text(&row["name"]).ends_with(name))
            .unwrap()
    };
    let ratio = |name: &str, part: &str, whole: &str| {
        row(name)[part].as_f64().unwrap() / row(name)[whole].as_f64().unwrap()
    };
    assert!(
        ratio("notebook", "idleGpuHours", "chargedGpuHours") > 0.99,
        "{by_workload}"
    );
    assert!(
        ratio("hog", "chargedGpuHours", "bookedGpuHours") > 7.0,
        "{by_workload}"
    );
    assert!(
        ratio("hog", "idleGpuHours", "chargedGpuHours") < 0.25,
        "{by_workload}"
    );
    // Its peak is too short for any scrape.
    assert_eq!(row("spiky")["enoughBytes"], 2176_u64 << 20);
    assert_eq!(row("refused")["enoughBytes"], 4_u64 << 30);
    assert_eq!(
        (
            &row("fixed")["enoughBytes"],
            &row("fixed")["takesFixedPart"]
        ),
        (&json!(2_u64 << 30), &json!(true))
    );
    assert_eq!(usage("label=team")["rows"][0]["name"], "vision");
    stop_prometheus(&cluster, prometheus);

    let why = wait_text("GpuCrowded", || {
        cluster.kubectl("tranche why deploy/web", "").ok()
    });
    assert_has(&why, "at work beside it\nNext step: book SMs");
}

#[test]
fn no_kind_of_work_looks_idle_and_neither_does_a_claim_that_cannot_be_seen() {
    let cluster = TestCluster::beside_others();
    let idle_seconds = |name: &str| cluster.pod(name).metric("claim_idle_seconds").pop();
    let long = |work: &str| {
        worker(
            work,
            &format!("--memory 128Mi --busy 100 --period 600000 --work {work}"),
        )
    };
    let kinds = ["kernel", "copy", "polled", "graph"];
    let pods = kinds.map(|work| cluster.add_pod(long(work)));
    let unseen = cluster.add_pod(without_shim(worker("unseen", "--memory 128Mi")));
    let unwaited = cluster.add_pod(long("unwaited"));
    for pod in pods.iter().chain([&unseen, &unwaited]) {
        pod.wait_log("allocated");
    }
    cluster.add(worker("server", "--memory 128Mi"));
    wait_eq("a server that only polls being idle", true, || {
        idle_seconds("server") >= Some(8)
    });
    for name in kinds {
        assert!(matches!(idle_seconds(name), Some(..3)), "{name}");
    }
    assert_eq!(
        [idle_seconds("unseen"), idle_seconds("unwaited")],
        [None; 2]
    );

    unseen.delete();
    let video = cluster.add_pod(long("video")).loaded();
    wait_eq("the encoder's work to be seen", None, || {
        idle_seconds("server")
    });
    assert!(idle_seconds(&video.name) < Some(3));
}
