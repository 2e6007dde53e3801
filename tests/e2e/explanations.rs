//! These tests check the Events that say why a pod waits, and what the controller does about a pod
//! that was put on a GPU without room.

use crate::prelude::*;

#[test]
fn each_obstacle_has_its_own_event_on_the_pod_and_the_claim() {
    let cluster = TestCluster::with_values(
        "t4:2",
        json!({"driver": {"config": {"gpus": [{"gpu": 1, "shares": 1}]}}}),
    );
    wait_eq("tenant limits", ["48", "1"], || {
        cluster.device_fields("/capacity/shares/value")
    });
    let first = cluster
        .launch("first", on_gpu(0, share("12Gi", 0)), IDLE)
        .running();
    cluster
        .launch("second", on_gpu(1, share("12Gi", 0)), IDLE)
        .running();
    let most_free = format!(
        "the most free on a matching GPU is 2.5Gi (node-a/{})",
        first.device()
    );
    // Each case is a request, and the Event that its pod has to get.
    let cases = [
        (
            with(
                share("1Gi", 0),
                json!({"deviceClassName": "shard.gpu.tranche.dev"}),
            ),
            "NoSuchDeviceClass: there is no DeviceClass shard.gpu.tranche.dev; write \
             deviceClassName: shared."
                .to_owned(),
        ),
        (
            selecting(share("1Gi", 0), "@.brand == 'Quadro'"),
            "NoMatchingGpu: none of 2 GPUs matches selector \
             \"device.attributes['gpu.tranche.dev'].brand == 'Quadro'\""
                .into(),
        ),
        (
            selecting(share("1Gi", 0), "@.colour == 'red'"),
            "fails on a GPU of node-a: no such key: colour".into(),
        ),
        (
            share("20Gi", 0),
            "GpuTooSmall: needs 20Gi; the largest matching GPU has 14.5Gi (node-a/".into(),
        ),
        (share("6Gi", 0), format!("GpuFull: needs 6Gi; {most_free}")),
        (
            share("4Gi", 0),
            format!(
                "GpuFragmented: needs 4Gi; 5Gi is free in total, but split across GPUs: {most_free}"
            ),
        ),
        (
            on_gpu(1, share("1Gi", 0)),
            "has 2.5Gi free, but is at its limit of 1 tenant".into(),
        ),
    ];
    // This pod waits for CPUs and not for a GPU, so it must get no Event from Tranche.
    cluster.add(template("small", one(share("1Gi", 0))));
    let cpus = json!({"spec": {"containers": {"0": {"resources": {"requests": {"cpu": "9999"}}}}}});
    let needs_cpus = cluster.add_pod(with(pod_from("needs-cpus", IDLE, "small"), cpus));
    needs_cpus.wait_event("Insufficient cpu");

    let pods: Vec<_> = (0..)
        .zip(&cases)
        .map(|(n, (request, _))| cluster.launch(&format!("p{n}"), request.clone(), IDLE))
        .collect();
    for (pod, (_, message)) in pods.iter().zip(&cases) {
        pod.wait_event(message);
        wait_text(message, || {
            cluster.events(&cluster.ns, text(&pod.claim()["metadata"]["name"]))
        });
    }
    wait_eq("unmet demand", [6 << 30], || {
        cluster.metric("controller", &["unmet_memory_bytes", "GpuFull"])
    });
    assert_eq!(
        cluster.metric("controller", &["node_memory_free_bytes"]),
        [5 << 30]
    );
    let sent = cluster.list(
        "Event",
        &cluster.ns,
        "fieldSelector=source=tranche-controller,involvedObject.kind=Pod",
    );
    let sent_to = |name: &str| {
        sent.iter()
            .filter(|event| event["involvedObject"]["name"] == name)
            .count()
    };
    assert_eq!(sent_to("needs-cpus"), 0, "{sent:#?}");
    assert_eq!(sent_to("p4"), 1, "{sent:#?}");
    assert_eq!(sent.len(), cases.len(), "{sent:#?}");

    // An explanation is sent again when its numbers change.
    cluster.add_pod(pod_from("filler", IDLE, "small")).running();
    pods[3].assert_waits();
    pods[5].wait_event("4Gi is free in total");
}

#[test]
fn a_surplus_pod_is_replaced_through_its_owner_and_one_without_an_owner_waits() {
    let cluster = TestCluster::new("t4:2");
    let first = cluster
        .launch("first", share("12Gi", 0), HOLD_1GI)
        .loaded()
        .running();
    cluster.add(template("five", one(share("5Gi", 0))));
    // With the scheduler stopped, the test can allocate both claims to a GPU that has no room.
    cluster.stop("scheduler");
    cluster.add(workload("Deployment", 1, pod_from("owned", IDLE, "five")));
    let bare = cluster.add_pod(pod_from("bare", IDLE, "five"));
    let owned = wait_for("the Deployment's pod", || {
        cluster.pods("owned").pop().ok_or(String::new())
    });
    for pod in [&owned, &bare] {
        let claim = text(&pod.claim()["metadata"]["name"]).to_owned();
        let finalizer =
            json!({"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}});
        cluster.patch("ResourceClaim", &cluster.ns, &claim, finalizer);
        let status = allocation("node-a", &first.device(), "5Gi", 0);
        cluster.patch(
            "ResourceClaim",
            &cluster.ns,
            &format!("{claim}/status"),
            status,
        );
    }
    cluster.start("scheduler");

    owned.wait_event("it is being replaced");
    bare.wait_event("has 2.5Gi and 100% of its SMs free");
    bare.wait_event("it has no owner to replace it");
    cluster.wait_pods(2, 0);
    let [replacement] = wait_for("one pod", || {
        <[Pod; 1]>::try_from(cluster.pods("owned")).map_err(|pods| format!("{} pods", pods.len()))
    });
    assert_ne!(replacement.device(), first.device());
    first.assert_undisturbed();
    bare.assert_waits();
    first.delete();
    bare.running();
}
