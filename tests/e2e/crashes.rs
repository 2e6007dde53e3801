//! The driver dies, or loses what it stored.

use std::fs;

use crate::prelude::*;

fn ledger_file(pod: &Pod) -> String {
    format!("{LEDGER}/{}", text(&pod.claim()["metadata"]["uid"]))
}

/// Writes an allocation that the scheduler would not have made, and expects the node to refuse it.
fn assert_surplus_is_refused(c: &Lease, device: &str) {
    c.add(claim("surplus", one(share("12Gi", 0))));
    c.patch(
        "ResourceClaim",
        &c.ns,
        "surplus/status",
        allocation("node-a", device, "12Gi", 0),
    );
    c.add_pod(pod_using("surplus", IDLE, "resourceClaimName", "surplus"))
        .wait_event("the GPU was overbooked");
}

#[test]
fn a_driver_killed_at_any_step_of_prepare_or_unprepare_loses_and_leaks_nothing() {
    let c = Lease::of("t4");
    let bystander = c.tenant("bystander");
    let (traces, points) = (c.traces(), c.file("/run/tranche/fail"));
    fs::create_dir_all(&points).unwrap();
    let prepare = [
        "before-ledger",
        "after-ledger",
        "after-holder",
        "after-mps",
        "after-cdi",
    ];
    for (step, undo) in
        prepare
            .into_iter()
            .zip(["", "after-cdi", "after-holder", "after-mps", "after-ledger"])
    {
        fs::write(points.join(format!("prepare-{step}")), "").unwrap();
        let pod = c.launch(step, share("3Gi", 25), "exec gpu-load --memory 1Gi");
        wait_eq("fail points", [""; 0], || c.names("/run/tranche/fail"));
        wait_text("Running", || pod.nudge()["status"]["phase"].to_string());
        let pod = pod.loaded();
        if !undo.is_empty() {
            fs::write(points.join(format!("unprepare-{undo}")), "").unwrap();
        }
        pod.delete();
        assert_eq!(c.names("/run/tranche/fail"), [""; 0]);
        wait_eq("what is on the node", traces.clone(), || c.traces());
    }
    bystander.assert_undisturbed();
}

#[test]
fn damaged_ledger_files_are_kept_and_rebuilt_and_the_room_stays_booked() {
    let c = Lease::of("t4");
    let pods = ["truncated", "corrupt", "newer", "missing"].map(|name| c.tenant(name));
    let files = pods.each_ref().map(|pod| c.file(&ledger_file(pod)));
    let good = fs::read_to_string(&files[0]).unwrap();
    let damage = [
        good[..40].to_owned(),
        good.replace("mps", "mpz"),
        good.replace("tranche-ledger 1", "tranche-ledger 7"),
    ];
    files
        .iter()
        .zip(&damage)
        .for_each(|(file, content)| fs::write(file, content).unwrap());
    fs::remove_file(&files[3]).unwrap();
    c.restart_driver();

    wait_eq("rebuilt entries", 4, || {
        c.events("default", "node-a")
            .matches("it was rebuilt from claim")
            .count()
    });
    assert_has(
        &c.events("default", "node-a"),
        "it has format 7, and this release reads 1",
    );
    let kept: Vec<String> = c
        .names(LEDGER)
        .into_iter()
        .filter(|name| name.contains(".damaged-"))
        .collect();
    let contents: Vec<_> = kept
        .iter()
        .map(|name| fs::read_to_string(c.file(&format!("{LEDGER}/{name}"))).unwrap())
        .collect();
    assert!(
        damage.iter().all(|content| contents.contains(content)),
        "{kept:?}"
    );
    assert_surplus_is_refused(&c, &pods[0].device());
    pods.iter().for_each(Pod::assert_undisturbed);
    kept.iter()
        .for_each(|name| fs::remove_file(c.file(&format!("{LEDGER}/{name}"))).unwrap());
}

#[test]
fn on_a_full_disk_prepare_fails_cleanly_and_unprepare_works() {
    let c = Lease::of("t4");
    c.sh(&format!(
        "mkdir -p {LEDGER}; mount -t tmpfs -o size=64k small {LEDGER}"
    ))
    .ok();
    let [stays, leaves] = ["stays", "leaves"].map(|name| c.tenant(name));
    c.sh(&format!("cat /dev/zero >{LEDGER}/.filler")).failed();
    let blocked = c.launch("blocked", share("3Gi", 25), IDLE);
    blocked.wait_event("No space left on device");
    assert_eq!(c.names("/run/cdi").len(), 2);
    leaves.delete();
    wait_text("Running", || blocked.nudge()["status"]["phase"].to_string());
    stays.assert_undisturbed();
    fs::remove_file(c.file(&format!("{LEDGER}/.filler"))).unwrap();
    c.clear();
    c.sh(&format!("umount {LEDGER}")).ok();
}

#[test]
fn a_pod_force_deleted_while_the_driver_is_down_leaves_nothing() {
    let c = Lease::of("t4");
    let bystander = c.tenant("bystander");
    let traces = c.traces();
    c.launch("forced", share("11Gi", 0), "exec gpu-load --memory 1Gi")
        .loaded();
    let selector = |value: Value| json!({"spec": {"template": {"spec": {"nodeSelector": {"nowhere": value}}}}});
    c.patch(
        "DaemonSet",
        "tranche-system",
        "tranche-driver",
        selector("x".into()),
    );
    wait_eq("drivers", 0, || c.driver_pids().len());
    c.delete("Pod", &c.ns, "forced", json!({"gracePeriodSeconds": 0}));
    wait_eq("claims", 1, || c.list("ResourceClaim", &c.ns, "").len());
    assert_eq!(c.names(LEDGER).len(), 2);
    c.patch(
        "DaemonSet",
        "tranche-system",
        "tranche-driver",
        selector(Value::Null),
    );

    wait_eq("what is on the node", traces, || c.traces());
    c.launch("next", share("11Gi", 0), IDLE).running();
    bystander.assert_undisturbed();
}

#[test]
fn a_damaged_ledger_file_of_a_gpu_that_does_not_answer_is_rebuilt_when_the_gpu_returns() {
    let c = Lease::with(
        "t4:2",
        json!({"driver": {"config": {"health": {"recoverSeconds": 1}}}}),
    );
    let on = |index: u32| selecting(share("3Gi", 25), &format!("@.index == {index}"));
    let tenant = c.launch("tenant", on(1), IDLE).running();
    let specs = c.names("/run/cdi");
    c.inject("xid 1 79");
    fs::write(c.file(&ledger_file(&tenant)), "damaged").unwrap();
    c.restart_driver();

    // The other GPU goes on taking pods, and a prepare begins with a look at the damaged files.
    wait_eq("published GPUs", 1, || c.devices("node-a").len());
    c.launch("elsewhere", on(0), IDLE).running().delete();
    assert_eq!(c.names("/run/cdi"), specs);

    c.inject("recover 1");
    wait_text("it was rebuilt from claim", || {
        c.events("default", "node-a")
    });
    tenant.assert_undisturbed();
    c.sh(&format!("rm {LEDGER}/*.damaged-*")).ok();
}

#[test]
fn a_driver_whose_nvml_thread_panics_exits_and_is_restarted() {
    let c = Lease::of("t4");
    let old = c.driver_pids();
    c.sh("mkdir -p /run/tranche/fail; touch /run/tranche/fail/monitor-panics")
        .ok();
    wait_eq("a new driver", true, || {
        c.driver_pids() != old && c.driver_status()["registered"] == true
    });
    c.tenant("afterwards");
}
