//! These tests check that no claim is lost or leaked when the driver dies, or when its ledger is
//! damaged or cannot be written.

use std::fs;

use crate::prelude::*;

fn ledger_file(pod: &Pod) -> String {
    format!("{LEDGER}/{}", text(&pod.claim()["metadata"]["uid"]))
}

/// Writes an allocation that the scheduler would not have made, and expects the node to refuse it.
fn assert_surplus_is_refused(cluster: &TestCluster, device: &str) {
    cluster.add(claim("surplus", one(share("12Gi", 0))));
    let status = allocation(&cluster.node, device, "12Gi", 0);
    cluster.patch("ResourceClaim", &cluster.ns, "surplus/status", status);
    cluster
        .add_pod(pod_using("surplus", IDLE, "resourceClaimName", "surplus"))
        .wait_event("the GPU was overbooked");
}

#[test]
fn a_driver_killed_at_any_step_of_prepare_or_unprepare_loses_and_leaks_nothing() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let bystander = cluster.tenant("bystander");
    let artifacts = cluster.claim_artifacts();
    let crash_at = |name: String, action: &dyn Fn()| {
        let old = cluster.driver_pids();
        cluster.arm_fail_point(&name);
        action();
        cluster.wait_fail_points_reached();
        cluster.wait_new_driver(&old);
    };
    for (prepare_step, unprepare_step) in [
        ("before-ledger", None),
        ("after-ledger", Some("after-cdi")),
        ("after-holder", Some("after-holder")),
        ("after-mps", Some("after-mps")),
        ("after-cdi", Some("after-ledger")),
    ] {
        let pod = cluster.pod(prepare_step);
        crash_at(format!("prepare-{prepare_step}"), &|| {
            drop(cluster.launch(prepare_step, share("3Gi", 25), HOLD_1GI))
        });
        wait_text("Running", || pod.nudge()["status"]["phase"].to_string());
        let pod = pod.loaded();

        let delete = || cluster.delete("Pod", &cluster.ns, prepare_step, json!({}));
        match unprepare_step {
            Some(step) => crash_at(format!("unprepare-{step}"), &delete),
            None => delete(),
        }
        wait_eq("the pod being there", false, || pod.nudge().is_object());
        wait_eq("what is on the node", artifacts.clone(), || {
            cluster.claim_artifacts()
        });
    }
    bystander.assert_undisturbed();
}

#[test]
fn damaged_ledger_files_are_kept_and_rebuilt_and_the_room_stays_booked() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pods = ["truncated", "corrupt", "newer", "missing"].map(|name| cluster.tenant(name));
    let files = pods.each_ref().map(|pod| cluster.file(&ledger_file(pod)));
    let good = fs::read_to_string(&files[0]).unwrap();
    let damage = [
        good[..40].to_owned(),
        good.replace("mps", "mpz"),
        good.replace("tranche-ledger 1", "tranche-ledger 7"),
    ];
    for (file, content) in files.iter().zip(&damage) {
        fs::write(file, content).unwrap();
    }
    fs::remove_file(&files[3]).unwrap();
    cluster.restart_driver();

    wait_eq("rebuilt entries", 4, || {
        cluster
            .node_events()
            .matches("it was rebuilt from claim")
            .count()
    });
    assert_has(
        &cluster.node_events(),
        "it has format 7, and this release reads 1",
    );
    let mut kept = cluster.list_dir(LEDGER);
    kept.retain(|name| name.contains(".damaged-"));
    let contents: Vec<_> = kept
        .iter()
        .map(|name| fs::read_to_string(cluster.file(LEDGER).join(name)).unwrap())
        .collect();
    assert!(
        damage.iter().all(|content| contents.contains(content)),
        "{kept:?}"
    );
    assert_surplus_is_refused(&cluster, &pods[0].device());
    pods.iter().for_each(Pod::assert_undisturbed);
    for name in kept {
        fs::remove_file(cluster.file(LEDGER).join(name)).unwrap();
    }
}

#[test]
fn on_a_full_disk_prepare_fails_cleanly_and_unprepare_works() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let mount = format!("mkdir -p {LEDGER}; mount -t tmpfs -o size=64k small {LEDGER}");
    cluster.sh(&mount).ok();
    let [stays, leaves] = ["stays", "leaves"].map(|name| cluster.tenant(name));
    cluster
        .sh(&format!("cat /dev/zero >{LEDGER}/.filler"))
        .failed();
    let blocked = cluster.launch("blocked", share("3Gi", 25), IDLE);
    blocked.wait_event("No space left on device");
    let doctor = format!("tranche doctor --no-probe --node {}", cluster.node);
    assert_has(
        &cluster.kubectl(&doctor, "").failed(),
        "is full, so no new pod gets its GPU",
    );
    assert_eq!(cluster.list_dir("/run/cdi").len(), 2);
    leaves.delete();
    wait_text("Running", || blocked.nudge()["status"]["phase"].to_string());
    stays.assert_undisturbed();
    fs::remove_file(cluster.file(&format!("{LEDGER}/.filler"))).unwrap();
    cluster.clear();
    cluster.sh(&format!("umount {LEDGER}")).ok();
}

#[test]
fn a_pod_force_deleted_while_the_driver_is_down_leaves_nothing() {
    let cluster = TestCluster::new("t4");
    let bystander = cluster.tenant("bystander");
    let artifacts = cluster.claim_artifacts();
    cluster
        .launch("forced", share("11Gi", 0), HOLD_1GI)
        .loaded();
    // A node selector that matches no node takes the driver away.
    let set_driver_selector = |value: Value| {
        let pod_spec = json!({"nodeSelector": {"nowhere": value}});
        let patch = json!({"spec": {"template": {"spec": pod_spec}}});
        cluster.patch("DaemonSet", SYSTEM_NAMESPACE, "tranche-driver", patch);
    };
    set_driver_selector("x".into());
    wait_eq("drivers", 0, || cluster.driver_pids().len());
    cluster.delete(
        "Pod",
        &cluster.ns,
        "forced",
        json!({"gracePeriodSeconds": 0}),
    );
    wait_eq("claims", 1, || {
        cluster.list("ResourceClaim", &cluster.ns, "").len()
    });
    assert_eq!(cluster.list_dir(LEDGER).len(), 2);
    set_driver_selector(Value::Null);

    wait_eq("what is on the node", artifacts, || {
        cluster.claim_artifacts()
    });
    cluster.launch("next", share("11Gi", 0), IDLE).running();
    bystander.assert_undisturbed();
}

#[test]
fn a_damaged_ledger_file_of_a_gpu_that_does_not_answer_is_rebuilt_when_the_gpu_returns() {
    let cluster = with_quick_recovery(Node::Reused("t4:2"));
    let tenant = cluster
        .launch("tenant", on_gpu(1, share("3Gi", 25)), IDLE)
        .running();
    let specs = cluster.list_dir("/run/cdi");
    cluster.inject("xid 1 79");
    fs::write(cluster.file(&ledger_file(&tenant)), "damaged").unwrap();
    cluster.restart_driver();

    // The other GPU goes on taking pods, and a prepare begins with a look at the damaged files.
    wait_eq("published GPUs", 1, || cluster.devices(&cluster.node).len());
    cluster
        .launch("elsewhere", on_gpu(0, share("3Gi", 25)), IDLE)
        .running()
        .delete();
    assert_eq!(cluster.list_dir("/run/cdi"), specs);

    cluster.inject("recover 1");
    wait_text("it was rebuilt from claim", || cluster.node_events());
    tenant.assert_undisturbed();
    cluster.sh(&format!("rm {LEDGER}/*.damaged-*")).ok();
}

#[test]
fn a_driver_whose_nvml_thread_panics_exits_and_is_restarted() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let old = cluster.driver_pids();
    cluster.arm_fail_point("monitor-panics");
    cluster.wait_new_driver(&old);
    cluster.tenant("afterwards");
}
