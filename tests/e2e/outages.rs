//! These tests check that running pods are safe while Kubernetes, the node or the chart changes
//! under them.

use std::time::{Duration, Instant};

use crate::prelude::*;

#[test]
fn restarts_of_the_kubelet_and_containerd_and_a_minute_without_the_api_disturb_nothing() {
    let cluster = TestCluster::dedicated(&["--gpus=t4"]);
    let bystander = cluster.tenant("bystander");
    let artifacts = cluster.claim_artifacts();
    let slice_metadata = || {
        cluster
            .list("ResourceSlice", "", "")
            .first()
            .map(|slice| slice["metadata"].clone())
            .unwrap_or_default()
    };
    for component in ["kubelet", "containerd", "apiserver"] {
        let leaving = cluster.tenant(&format!("before-{component}"));
        let before = slice_metadata();
        cluster.stop(component);
        if component == "apiserver" {
            // The length of the outage is itself the fault that is tested.
            let stopped = Instant::now();
            wait_eq("the outage being over", true, || {
                stopped.elapsed() > Duration::from_secs(60)
            });
        }
        cluster.start(component);
        if component == "kubelet" {
            // A kubelet that starts deletes its node's slices, and the driver has to publish again.
            wait_eq("a new slice", true, || {
                let uid = &slice_metadata()["uid"];
                !uid.is_null() && *uid != before["uid"]
            });
        }
        leaving.delete();
        let name = format!("after-{component}");
        let translated = pod(&name, IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
        wait_for("admission", || cluster.dry_run(&cluster.ns, &translated));
        cluster.tenant(&name).delete();
        wait_eq("what is on the node", artifacts.clone(), || {
            cluster.claim_artifacts()
        });
        bystander.assert_undisturbed();
        assert!(
            component == "kubelet" || slice_metadata() == before,
            "the slice was written although nothing had changed"
        );
    }
}

#[test]
fn an_upgrade_and_a_rollback_keep_the_daemons_while_pods_come_and_go() {
    let mut cluster = TestCluster::new("t4");
    cluster.forget_values();
    let bystander = cluster.tenant("bystander");
    let daemons = cluster.mps_pids();
    let keeper = cluster.component_pods("mps")[0]["metadata"]["uid"].clone();
    let short_pod = pod_from("work", "gpu-load --memory 1Gi --seconds 1", "bystander");
    let ten_times = json!({"spec": {"completions": 10, "backoffLimit": 0}});
    cluster.add(with(workload("Job", 2, short_pod), ten_times));
    let upgrade = || {
        cluster
            .helm(&[
                "--set=simulator.pools.default.gpus[0].model=t4",
                "--set=mps.shmSize=4Gi",
                "--set=driver.config.watchdog.graceSeconds=3",
            ])
            .ok()
    };
    let rollback = || {
        cluster
            .run(&["helm", "rollback", "tranche", "-n", "tranche-system"])
            .ok()
    };
    for change in [&upgrade as &dyn Fn() -> String, &rollback, &upgrade] {
        let old = cluster.driver_pids();
        change();
        wait_eq("the old driver having gone", true, || {
            let now = cluster.driver_pids();
            assert!(!now.is_empty(), "the node was left without a driver");
            !now.contains(&old[0])
        });
    }
    wait_eq("finished pods", 10, || {
        cluster.get("Job", &cluster.ns, "work")["status"]["succeeded"].clone()
    });
    bystander.assert_undisturbed();
    assert_eq!(cluster.mps_pids(), daemons);
    assert_eq!(cluster.component_pods("mps")[0]["metadata"]["uid"], keeper);

    bystander.delete();
    wait_eq("the idle keeper being replaced", true, || {
        cluster
            .component_pods("mps")
            .iter()
            .any(|pod| pod["metadata"]["uid"] != keeper)
    });
    cluster.wait_ready();
}

#[test]
fn after_a_reboot_and_after_an_nvidia_upgrade_the_node_puts_itself_right() {
    let cluster = TestCluster::dedicated(&["--gpus=t4:2"]);
    cluster.add(template("share", one(on_gpu(0, share("3Gi", 25)))));
    let restarts = json!({"spec": {"restartPolicy": "Always"}});
    let pod = cluster
        .add_pod(with(pod_from("p", HOLD_1GI, "share"), restarts))
        .loaded()
        .running();
    let wait_until_pod_has = |device_node: &str, library: &str| {
        let script =
            "ls /dev/nvidia[0-9] /usr/local/nvidia/lib64; gpu-load --memory 1Gi --seconds 0";
        wait_for("a working share", || {
            let seen = pod.exec(script).out;
            if seen.contains(device_node) && seen.contains(library) && seen.contains("10 SMs") {
                Ok(())
            } else {
                Err(seen)
            }
        });
    };
    wait_until_pod_has("/dev/nvidia0", "libcuda.so.580.65.06");

    // This imitates a reboot. The simulator stands for the hardware, so it alone stays up.
    cluster.stop("kubelet");
    let processes = [
        cluster.pids_of("tranche-driver"),
        cluster.pids_of("gpu-load"),
    ]
    .concat();
    cluster.signal("KILL", &processes);
    wait_eq("MPS processes", 0, || cluster.mps_pids().len());
    cluster
        .sh("umount /run/tranche/mps/*/shm; rm -r /run/tranche/* /run/cdi/*")
        .ok();
    cluster.inject("reboot");
    cluster.start("kubelet");
    wait_until_pod_has("/dev/nvidia1", "libcuda.so.580.65.06");

    // A container keeps the libraries that it started with, and gets the new ones when it starts
    // again.
    cluster.inject("driver 595.45.04");
    wait_text("595.45.04", || cluster.sh("cat /run/cdi/*").out);
    cluster.signal("KILL", &cluster.pids_of("gpu-load"));
    wait_until_pod_has("/dev/nvidia1", "libcuda.so.595.45.04");
    cluster.clear();
}

#[test]
fn uninstalling_waits_for_the_last_claim_and_leaves_nothing() {
    let cluster = TestCluster::dedicated(&["--gpus=t4"]);
    let pod = cluster
        .add_pod(pod("p", HOLD_1GI, json!({"limits": {GPU_MEMORY: "2Gi"}})))
        .loaded();
    let uninstall = || cluster.sh("helm uninstall tranche -n tranche-system --timeout=120s");
    assert_has(&uninstall().failed(), "GPUs are still held by 1 claim");
    pod.delete();
    cluster.wait_clean();
    uninstall().ok();
    let kinds = [
        "resourceslices",
        "deviceclasses",
        "resourceclaimtemplates",
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
        "validatingadmissionpolicies",
        "clusterroles",
        "daemonsets",
        "pods",
        "leases",
        "secrets",
    ]
    .join(",");
    wait_eq("objects left", [""; 0], || {
        let names = cluster
            .run(&["kubectl", "get", &kinds, "-A", "-o", "name"])
            .ok();
        let ours = names.lines().filter(|name| name.contains("tranche"));
        ours.map(String::from).collect::<Vec<_>>()
    });
    assert_eq!(cluster.claim_artifacts(), [""; 0]);
    assert_eq!(cluster.list_dir(SIM_ROOT), [""; 0]);
    assert_eq!(
        cluster.list_dir("/var/lib/kubelet/plugins_registry"),
        [""; 0]
    );
}

#[test]
fn an_mps_server_runs_on_when_nvidias_files_are_replaced() {
    let cluster = TestCluster::new("t4");
    let wait_for_version = |version: &str| {
        wait_eq("the published driver version", [version], || {
            cluster.device_fields("/attributes/driverVersion/version")
        });
    };
    let tenant = cluster.tenant("tenant");
    let daemons = cluster.mps_pids();
    cluster.inject("driver 595.45.04");
    wait_for_version("595.45.4");
    cluster.tenant("later").delete();
    assert_eq!(cluster.mps_pids(), daemons);
    tenant.assert_undisturbed();

    // The keeper still restores the compute mode, although the NVML file that it opened has gone.
    cluster.clear();
    cluster.inject("driver 580.65.06");
    wait_for_version("580.65.6");
}
