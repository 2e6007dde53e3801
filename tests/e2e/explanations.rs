//! The Events that say why a pod waits, and the repair of overbooked GPUs.

use crate::prelude::*;

#[test]
fn each_obstacle_has_its_own_event_on_the_pod_and_the_claim() {
    let c = Lease::with(
        "t4:2",
        json!({"driver": {"config": {"gpus": [{"gpu": 1, "shares": 1}]}}}),
    );
    wait_eq("tenant limits", ["48", "1"], || {
        c.devices("node-a")
            .iter()
            .map(|gpu| gpu["capacity"]["shares"]["value"].clone())
            .collect::<Vec<_>>()
    });
    let on = |index: u32, request| selecting(request, &format!("@.index == {index}"));
    let first = c.launch("first", on(0, share("12Gi", 0)), IDLE).running();
    c.launch("second", on(1, share("12Gi", 0)), IDLE).running();
    let most = format!(
        "the most free on a matching GPU is 2.5Gi (node-a/{})",
        first.device()
    );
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
        (share("6Gi", 0), format!("GpuFull: needs 6Gi; {most}")),
        (
            share("4Gi", 0),
            format!(
                "GpuFragmented: needs 4Gi; 5Gi is free in total, but split across GPUs: {most}"
            ),
        ),
        (
            on(1, share("1Gi", 0)),
            "has 2.5Gi free, but is at its limit of 1 tenant".into(),
        ),
    ];
    // GPUs are not this one's obstacle.
    c.add(template("small", one(share("1Gi", 0))));
    let cpus = json!({"spec": {"containers": {"0": {"resources": {"requests": {"cpu": "9999"}}}}}});
    let hungry = c.add_pod(with(pod_from("hungry", IDLE, "small"), cpus));
    hungry.wait_event("Insufficient cpu");

    let pods: Vec<_> = (0..)
        .zip(&cases)
        .map(|(n, (request, _))| c.launch(&format!("p{n}"), request.clone(), IDLE))
        .collect();
    for (pod, (_, message)) in pods.iter().zip(&cases) {
        pod.wait_event(message);
        wait_text(message, || {
            c.events(&c.ns, text(&pod.claim()["metadata"]["name"]))
        });
    }
    wait_eq("unmet demand", [6 << 30], || {
        c.metric("controller", &["unmet_memory_bytes", "GpuFull"])
    });
    assert_eq!(
        c.metric("controller", &["node_memory_free_bytes"]),
        [5 << 30]
    );
    let sent = c.list(
        "Event",
        &c.ns,
        "fieldSelector=source=tranche-controller,involvedObject.kind=Pod",
    );
    let count = |name: &str| {
        sent.iter()
            .filter(|event| event["involvedObject"]["name"] == name)
            .count()
    };
    assert_eq!(
        (count("hungry"), count("p4"), sent.len()),
        (0, 1, cases.len()),
        "{sent:#?}"
    );

    c.add_pod(pod_from("filler", IDLE, "small")).running();
    pods[3].assert_waits();
    pods[5].wait_event("4Gi is free in total");
}

#[test]
fn a_surplus_pod_is_replaced_through_its_owner_and_one_without_an_owner_waits() {
    let c = Lease::of("t4:2");
    let keeper = c
        .launch("first", share("12Gi", 0), "exec gpu-load --memory 1Gi")
        .loaded()
        .running();
    c.add(template("five", one(share("5Gi", 0))));
    c.stop("scheduler");
    c.add(workload("Deployment", 1, pod_from("owned", IDLE, "five")));
    let bare = c.add_pod(pod_from("bare", IDLE, "five"));
    let owned = wait_for("the Deployment's pod", || {
        c.pods("owned").pop().ok_or(String::new())
    });
    for pod in [&owned, &bare] {
        let claim = text(&pod.claim()["metadata"]["name"]).to_owned();
        let finalizer =
            json!({"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}});
        c.patch("ResourceClaim", &c.ns, &claim, finalizer);
        c.patch(
            "ResourceClaim",
            &c.ns,
            &format!("{claim}/status"),
            allocation("node-a", &keeper.device(), "5Gi", 0),
        );
    }
    c.start("scheduler");

    owned.wait_event("it is being replaced");
    bare.wait_event("has 2.5Gi and 100% of its SMs free");
    bare.wait_event("it has no owner to replace it");
    c.wait_census(2, 0);
    let replacement = wait_for("one pod", || {
        <[Pod; 1]>::try_from(c.pods("owned")).map_err(|_| String::new())
    });
    assert_ne!(replacement[0].device(), keeper.device());
    keeper.assert_undisturbed();
    bare.assert_waits();
    keeper.delete();
    bare.running();
}
