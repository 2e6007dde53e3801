//! XIDs, and an NVML that misbehaves.

use crate::prelude::*;

fn taints(c: &Lease) -> Vec<String> {
    c.devices("node-a")
        .iter()
        .map(|gpu| text(&gpu["taints"][0]["value"]).into())
        .collect()
}

#[test]
fn a_hardware_fault_keeps_pods_off_until_recovery_and_an_application_fault_changes_nothing() {
    let c = Lease::with(
        "t4:3",
        json!({"driver": {"config": {"health": {"recoverSeconds": 1, "applicationXids": [48]}}}}),
    );
    let on = |index: u32| selecting(share("1Gi", 0), &format!("@.index == {index}"));
    // The 1.34 kubelet shows health only for a claim that has the same name as the pod's reference to it.
    c.add(claim("gpu", one(on(2))));
    let tenant = c
        .add_pod(pod_using("tenant", IDLE, "resourceClaimName", "gpu"))
        .running();
    // Events arrive in order, so the last one's taint shows that the others have been seen.
    ["xid 0 31", "xid 1 48", "xid 2 79"]
        .into_iter()
        .for_each(|fault| c.inject(fault));
    wait_eq("taints", ["", "", "xid-79"], || taints(&c));
    let health = || {
        tenant.get()["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0]["resources"]
            [0]["health"]
            .clone()
    };
    wait_eq("the kubelet's report", "Unhealthy", health);
    assert_eq!(c.metric("driver", &["gpu_healthy", &tenant.device()]), [0]);

    let kept_off = c.launch("kept-off", on(2), "exec gpu-load --memory 512Mi");
    kept_off.wait_event("matches, but is unhealthy (xid-79)");
    c.launch("welcome", on(0), IDLE).running();
    c.inject("recover 2");
    kept_off.loaded();
    wait_eq("the kubelet's report", "Healthy", health);
}

#[test]
fn without_nvml_the_driver_registers_unprepares_and_says_why() {
    let c = Lease::of("t4");
    for (fault, cure, why) in [
        ("hang", "clear", "NvmlHanging"),
        ("uninstall", "driver 580.65.06", "NoNvidiaDriver"),
    ] {
        let pod = c
            .launch(&format!("before-{fault}"), whole(1), IDLE)
            .running();
        c.inject(fault);
        if fault == "hang" {
            c.restart_driver();
        }
        wait_text(why, || c.events("default", "node-a"));
        wait_eq("published GPUs", 0, || c.devices("node-a").len());
        pod.delete();
        assert_eq!(c.names(LEDGER), [""; 0]);
        c.inject(cure);
        wait_eq("published GPUs", 1, || c.devices("node-a").len());
    }
    c.tenant("afterwards");
}

#[test]
fn a_gpu_whose_optional_fields_are_all_missing_still_works() {
    let c = Lease::of("t4");
    ["brand", "cores", "minor", "pci", "utilization"]
        .into_iter()
        .for_each(|field| c.inject(&format!("unsupported {field}")));
    let sm_count = || {
        c.devices("node-a")
            .first()
            .map(|gpu| gpu["attributes"]["smCount"]["int"].clone())
    };
    wait_eq("its SM count", Some(json!(0)), sm_count);
    c.tenant("p");
    c.inject("clear");
    wait_eq("its SM count", Some(json!(40)), sm_count);
}

#[test]
fn an_xid_is_noticed_while_sampling_takes_longer_than_its_interval() {
    let c = Lease::with(
        "t4:2",
        json!({"driver": {"config": {"health": {"recoverSeconds": 1}}}}),
    );
    let pod = c
        .launch("p", selecting(whole(1), "@.index == 0"), IDLE)
        .running();
    c.inject("slow 150");
    // The sample that shows this process was taken after NVML became slow.
    pod.exec("gpu-load --memory 1Gi >/dev/null 2>&1 &").ok();
    wait_eq("its usage being seen", true, || {
        c.metric("driver", &["claim_memory_used_bytes"]) > vec![1 << 30]
    });
    c.inject("xid 1 79");
    wait_eq("taints", ["", "xid-79"], || taints(&c));
    c.inject("clear");
    c.inject("recover 1");
    wait_eq("taints", ["", ""], || taints(&c));
}

#[test]
fn an_mps_daemon_that_fails_to_start_once_is_tried_again() {
    let c = Lease::of("t4");
    let tool = format!("{SIM_ROOT}/usr/bin/nvidia-cuda-mps-control");
    let gpu = || c.driver_status()["devices"][0].clone();
    c.sh(&format!("mv {tool} {tool}.good; touch {tool}")).ok();
    c.restart_driver();
    wait_eq("its sharing", "timeslice", || {
        gpu()["offer"]["sharing"].clone()
    });
    let reason = gpu()["sharingReason"].to_string();
    c.sh(&format!("mv {tool}.good {tool}")).ok();
    wait_eq("its sharing", Some(json!("mps")), || {
        c.devices("node-a")
            .first()
            .map(|gpu| gpu["attributes"]["sharing"]["string"].clone())
    });
    assert!(
        !reason.contains("555"),
        "the driver's version is blamed: {reason}"
    );
}
