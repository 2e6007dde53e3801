//! Kubernetes, the node or the chart changes under running pods.

use std::time::{Duration, Instant};

use crate::prelude::*;

const LOAD: &str = "exec gpu-load --memory 1Gi";

#[test]
fn restarts_of_the_kubelet_and_containerd_and_a_minute_without_the_api_disturb_nothing() {
    let c = Lease::own(&["--gpus=t4"]);
    let bystander = c.tenant("bystander");
    let traces = c.traces();
    let slice = || {
        c.list("ResourceSlice", "", "")
            .first()
            .map(|slice| slice["metadata"].clone())
            .unwrap_or_default()
    };
    for component in ["kubelet", "containerd", "apiserver"] {
        let (leaver, before) = (c.tenant(&format!("before-{component}")), slice());
        c.stop(component);
        let stopped = Instant::now();
        // The length of the outage is the fault itself.
        wait_eq("the outage being over", true, || {
            component != "apiserver" || stopped.elapsed() > Duration::from_secs(60)
        });
        c.start(component);
        if component == "kubelet" {
            wait_eq("the wiped slice being back", true, || {
                ![&Value::Null, &before["uid"]].contains(&&slice()["uid"])
            });
        }
        leaver.delete();
        let name = format!("after-{component}");
        wait_for("admission", || {
            c.dry_run(
                &c.ns,
                &pod(&name, IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}})),
            )
        });
        c.tenant(&name).delete();
        wait_eq("what is on the node", traces.clone(), || c.traces());
        bystander.assert_undisturbed();
        assert!(
            component == "kubelet" || slice() == before,
            "a settled slice was written"
        );
    }
}

#[test]
fn an_upgrade_and_a_rollback_keep_the_daemons_while_pods_come_and_go() {
    let mut c = Lease::of("t4");
    c.forget_values();
    let bystander = c.tenant("bystander");
    let (daemons, keeper) = (
        c.mps_pids(),
        c.own_pods("mps")[0]["metadata"]["uid"].clone(),
    );
    let job = with(
        workload(
            "Job",
            2,
            pod_from("work", "gpu-load --memory 1Gi --seconds 1", "bystander"),
        ),
        json!({"spec": {"completions": 10, "backoffLimit": 0}}),
    );
    c.add(job);
    let upgrade = || {
        c.helm(&[
            "--set=simulator.pools.default.gpus[0].model=t4",
            "--set=mps.shmSize=4Gi",
            "--set=driver.config.watchdog.graceSeconds=3",
        ])
        .ok()
    };
    let rollback = || {
        c.run(&["helm", "rollback", "tranche", "-n", "tranche-system"])
            .ok()
    };
    for change in [&upgrade as &dyn Fn() -> String, &rollback, &upgrade] {
        let old = c.driver_pids();
        change();
        wait_eq("the old driver having gone", true, || {
            let now = c.driver_pids();
            assert!(!now.is_empty(), "the node was left without a driver");
            !now.contains(&old[0])
        });
    }
    wait_eq("finished pods", 10, || {
        c.get("Job", &c.ns, "work")["status"]["succeeded"].clone()
    });
    bystander.assert_undisturbed();
    assert_eq!(
        (c.mps_pids(), &c.own_pods("mps")[0]["metadata"]["uid"]),
        (daemons, &keeper)
    );

    bystander.delete();
    wait_eq("the idle keeper being replaced", true, || {
        c.own_pods("mps")
            .iter()
            .any(|pod| pod["metadata"]["uid"] != keeper)
    });
    c.wait_settled();
}

#[test]
fn after_a_reboot_and_after_an_nvidia_upgrade_the_node_puts_itself_right() {
    let c = Lease::own(&["--gpus=t4:2"]);
    c.add(template(
        "share",
        one(selecting(share("3Gi", 25), "@.index == 0")),
    ));
    let pod = c
        .add_pod(with(
            pod_from("p", LOAD, "share"),
            json!({"spec": {"restartPolicy": "Always"}}),
        ))
        .loaded()
        .running();
    let works_with = |node: &str, version: &str| {
        let seen = || {
            pod.exec(
                "ls /dev/nvidia[0-9] /usr/local/nvidia/lib64; gpu-load --memory 1Gi --seconds 0",
            )
            .out
        };
        wait_for("a working share", || match seen() {
            seen if [node, version, "10 SMs"]
                .iter()
                .all(|part| seen.contains(part)) =>
            {
                Ok(())
            }
            seen => Err(seen),
        });
    };
    works_with("/dev/nvidia0", "libcuda.so.580.65.06");

    // The simulator stands for the hardware, so it alone stays up.
    c.stop("kubelet");
    c.signal(
        "KILL",
        &c.pids(|command| command.starts_with("tranche-driver") || command.starts_with("gpu-load")),
    );
    wait_eq("MPS processes", 0, || c.mps_pids().len());
    c.sh("umount /run/tranche/mps/*/shm; rm -r /run/tranche/* /run/cdi/*")
        .ok();
    c.inject("reboot");
    c.start("kubelet");
    works_with("/dev/nvidia1", "libcuda.so.580.65.06");

    // A container keeps the libraries that it started with, and gets the new ones when it starts again.
    c.inject("driver 595.45.04");
    wait_text("595.45.04", || c.sh("cat /run/cdi/*").out);
    c.signal("KILL", &c.pids(|command| command.starts_with("gpu-load")));
    works_with("/dev/nvidia1", "libcuda.so.595.45.04");
    c.clear();
}

#[test]
fn uninstalling_waits_for_the_last_claim_and_leaves_nothing() {
    let c = Lease::own(&["--gpus=t4"]);
    let pod = c
        .add_pod(pod("p", LOAD, json!({"limits": {GPU_MEMORY: "2Gi"}})))
        .loaded();
    let uninstall = || {
        c.run(&[
            "helm",
            "uninstall",
            "tranche",
            "-n",
            "tranche-system",
            "--timeout=120s",
        ])
    };
    assert_has(&uninstall().failed(), "GPUs are still held by 1 claim");
    pod.delete();
    c.wait_clean();
    uninstall().ok();
    let kinds = "resourceslices,deviceclasses,resourceclaimtemplates,mutatingwebhookconfigurations,\
        validatingwebhookconfigurations,validatingadmissionpolicies,clusterroles,daemonsets,pods,leases,secrets";
    let left = || c.run(&["kubectl", "get", kinds, "-A", "-o", "name"]).ok();
    wait_eq("objects left", [""; 0], || {
        left()
            .lines()
            .filter(|line| line.contains("tranche"))
            .map(String::from)
            .collect::<Vec<_>>()
    });
    assert_eq!(
        [
            c.traces(),
            c.names(SIM_ROOT),
            c.names("/var/lib/kubelet/plugins_registry")
        ]
        .concat(),
        [""; 0]
    );
}

#[test]
fn an_mps_server_runs_on_when_nvidias_files_are_replaced() {
    let c = Lease::of("t4");
    let wait_for_version = |version: &str| {
        wait_eq("the published driver version", Some(json!(version)), || {
            c.devices("node-a")
                .first()
                .map(|gpu| gpu["attributes"]["driverVersion"]["version"].clone())
        });
    };
    let tenant = c.tenant("tenant");
    let daemons = c.mps_pids();
    c.inject("driver 595.45.04");
    wait_for_version("595.45.4");
    c.tenant("later").delete();
    assert_eq!(c.mps_pids(), daemons);
    tenant.assert_undisturbed();

    // The keeper still restores the compute mode, although the NVML file that it opened has gone.
    c.clear();
    c.inject("driver 580.65.06");
    wait_for_version("580.65.6");
}
