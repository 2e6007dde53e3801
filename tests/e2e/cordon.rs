//! These tests take single GPUs out of service, with `kubectl tranche` and by losing them.

use crate::prelude::*;

fn tranche(cluster: &TestCluster, words: &str) -> CommandOutput {
    cluster.kubectl(&format!("tranche {words}"), "")
}

/// Starts a Deployment with one pod that has a share of any GPU.
fn deployment<'a>(cluster: &'a TestCluster, name: &str) -> Pod<'a> {
    cluster.add(template(name, one(share("3Gi", 25))));
    cluster.add(workload("Deployment", 1, pod_from(name, HOLD_1GI, name)));
    let pod = wait_for("its pod", || {
        cluster.pods(name).pop().ok_or_else(String::new)
    });
    pod.loaded().running()
}

/// Waits until the only pod of a Deployment runs on another device.
#[track_caller]
fn wait_until_moved(cluster: &TestCluster, name: &str, old_pod: &Pod, old_device: &str) {
    let replacement = wait_for("a replacement", || {
        let mut pods = cluster.pods(name).into_iter();
        pods.find(|pod| pod.name != old_pod.name)
            .ok_or_else(|| old_pod.events())
    });
    assert_ne!(replacement.loaded().device(), old_device);
}

fn set_min_available(cluster: &TestCluster, app: &str, pods: u32) {
    cluster.delete("PodDisruptionBudget", &cluster.ns, app, json!({}));
    let words = format!("create pdb {app} --selector=app={app} --min-available={pods}");
    cluster.kubectl(&words, "").ok();
}

#[test]
fn drain_has_the_habits_of_kubectl_drain_and_leaves_a_gpu_that_can_be_reset() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4:2"));
    let node = &cluster.node;
    let web = deployment(&cluster, "web");
    let device = web.device();
    let target = format!("{node}/{device}");
    let bare = cluster
        .launch("bare", on_gpu(0, share("1Gi", 0)), IDLE)
        .running();
    assert_eq!(bare.device(), device);
    let neighbour = cluster
        .launch("neighbour", on_gpu(1, share("2Gi", 10)), HOLD_1GI)
        .loaded();

    for (words, hint) in [
        (format!("cordon {node}").as_str(), "NODE/DEVICE"),
        ("cordon nowhere/0", "there is no node nowhere"),
        (&format!("cordon {node}/7"), &device),
        (&format!("drain {target} --timeout=soon"), "90s"),
    ] {
        assert_has(&tranche(&cluster, words).failed(), hint);
    }
    let rehearsal = tranche(&cluster, &format!("drain {target} --dry-run --force")).ok();
    assert_has(
        &rehearsal,
        &format!("evicting pod {}/bare (dry run)", cluster.ns),
    );
    assert_eq!(cluster.out_of_service(), [""; 0]);

    assert_has(
        &tranche(&cluster, &format!("drain {target}")).failed(),
        "--force",
    );
    assert_eq!(cluster.out_of_service(), ["cordoned"]);
    web.assert_undisturbed();
    bare.assert_undisturbed();

    set_min_available(&cluster, "web", 1);
    let blocked = tranche(&cluster, &format!("drain {target} --force --timeout=5s")).failed();
    assert_has(&blocked, "disruption budget");
    assert_has(&blocked, "not drained within 5s");
    web.assert_undisturbed();

    set_min_available(&cluster, "web", 0);
    assert_has(
        &tranche(&cluster, &format!("drain {target} --force")).ok(),
        &format!("{target} drained"),
    );
    cluster.inject("reset 0");
    wait_until_moved(&cluster, "web", &web, &device);
    assert_has(&cluster.try_inject("reset 1").failed(), "in use");

    // The other GPU's tenants are still watched.
    neighbour
        .exec("tranche-sim draw --memory 4Gi >/dev/null 2>&1 &")
        .ok();
    neighbour.wait_event("was stopped");
    neighbour.assert_undisturbed();

    cluster.restart_driver();
    cluster.inject_when_unused("reset 0");
    let top = tranche(&cluster, "top").ok();
    let row = top.lines().find(|line| line.starts_with(&target));
    assert_has(row.unwrap_or_else(|| panic!("{top}")), "cordoned");
    let waiter = cluster.launch("waiter", on_gpu(0, share("1Gi", 0)), IDLE);
    waiter.wait_event("is cordoned");
    assert_has(
        &tranche(&cluster, "why waiter").failed(),
        &format!("kubectl tranche uncordon {target}"),
    );
    assert_eq!(cluster.metric("driver", &["gpu_cordoned", &device]), [1]);

    assert_has(
        &tranche(&cluster, &format!("uncordon {node}/0")).ok(),
        &format!("{target} uncordoned"),
    );
    waiter.running();
}

#[test]
fn without_device_taints_a_cordon_works_and_pods_with_an_owner_leave_a_lost_gpu() {
    let cluster = TestCluster::dedicated(&[
        "--gpus=t4:2",
        "--gates=DRAConsumableCapacity=true,DRADeviceTaints=false",
        "--set=lostGpus.evictAfterSeconds=2",
    ]);
    let web = deployment(&cluster, "web");
    let device = web.device();
    let target = format!("node-a/{device}");
    let bare = cluster
        .launch("bare", on_gpu(0, share("1Gi", 0)), IDLE)
        .running();

    tranche(&cluster, &format!("cordon {target}")).ok();
    assert_eq!(cluster.devices("node-a").len(), 1);
    let top = tranche(&cluster, "top -o json").json();
    let gpu = items(&top["gpus"])
        .iter()
        .find(|gpu| gpu["name"] == device)
        .unwrap();
    assert_eq!(gpu["health"], "cordoned");
    assert_eq!(items(&gpu["tenants"]).len(), 2);
    let waiter = cluster.launch("waiter", on_gpu(0, share("1Gi", 0)), IDLE);
    waiter.wait_event("cordoned");
    assert_has(
        &tranche(&cluster, "why waiter").failed(),
        &format!("kubectl tranche uncordon {target}"),
    );
    tranche(&cluster, "uncordon node-a/0").ok();
    waiter.running().delete();
    web.assert_undisturbed();

    cluster.inject("xid 0 79");
    wait_until_moved(&cluster, "web", &web, &device);
    bare.wait_event("GpuLost");
    bare.assert_undisturbed();

    // A driver that starts now has never seen the GPU, and knows it only from its ledger.
    cluster.restart_driver();
    wait_text("xid-79", || cluster.driver_status()["problems"].to_string());
}

#[test]
fn drain_says_when_a_claim_brings_replacements_back_to_the_gpu() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4:2"));
    let node = &cluster.node;
    cluster.add(claim("common", one(share("3Gi", 0))));
    cluster.add(workload(
        "Deployment",
        2,
        pod_using("web", IDLE, "resourceClaimName", "common"),
    ));
    cluster.wait_pods(2, 0);
    // One pod always stays, and so the claim stays allocated.
    set_min_available(&cluster, "web", 1);

    assert_has(
        &tranche(&cluster, &format!("drain {node}/0")).failed(),
        &format!("claim {}/common", cluster.ns),
    );
    tranche(&cluster, &format!("uncordon {node}/0")).ok();
}
