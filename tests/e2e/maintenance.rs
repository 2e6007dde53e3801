//! These tests take a node through reboots, upgrades of NVIDIA's driver, resets and failing cards.

use std::fs;

use crate::prelude::*;

const OLD_DRIVER: &str = "580.65.06";
const NEW_DRIVER: &str = "595.45.04";

fn problem_reasons(cluster: &Cluster) -> Vec<String> {
    let status = cluster.driver_status();
    items(&status["problems"])
        .iter()
        .map(|problem| text(&problem["reason"]).into())
        .collect()
}

/// Waits until a new process in the pod can use its share, with this version of NVIDIA's driver.
#[track_caller]
fn wait_until_share_works(pod: &Pod, version: &str) {
    let script = format!(
        "ls /usr/local/nvidia/lib64/libcuda.so.{version} && gpu-load --memory 1Gi --seconds 0"
    );
    wait_text("10 SMs", || pod.exec(&script).out);
}

#[test]
fn after_a_reboot_the_driver_loads_nvidia_uvm_and_makes_the_device_nodes() {
    let cluster = TestCluster::on_own_node(Node::Fresh("t4:2"));
    cluster.add(template("share", one(on_gpu(0, share("3Gi", 25)))));
    let restarts = json!({"spec": {"restartPolicy": "Always"}});
    let pod = cluster
        .add_pod(with(pod_from("p", HOLD_1GI, "share"), restarts))
        .loaded()
        .running();

    cluster.reboot();
    wait_until_share_works(&pod, OLD_DRIVER);
    assert_eq!(pod.exec("ls /dev/nvidia[0-9]").ok(), "/dev/nvidia1\n");
    assert_has(
        &cluster.sh("cat /run/cdi/*").ok(),
        &format!("{SIM_ROOT}/dev/nvidiactl"),
    );
    // NVML and the MPS server look in the `/dev` of their own containers.
    for program in ["tranche-driver plugin", "tranche-driver keeper "] {
        let dev = format!("/proc/{}/root/dev", cluster.pids_of(program)[0]);
        cluster
            .sh(&format!("cd {dev}; ls nvidiactl nvidia-uvm nvidia1"))
            .ok();
    }

    // With no program that could load the module, the node offers nothing and says why.
    let in_root = |script: &str| cluster.sh(&format!("cd {SIM_ROOT}; {script}")).ok();
    in_root("rm usr/bin/nvidia-modprobe; sed -i /nvidia-uvm/d proc/devices; rm dev/nvidia-uvm");
    wait_text("nvidia-uvm is not loaded", || cluster.node_events());
    cluster.wait_in_service(0);

    // A driver root that is a whole file system, like the GPU Operator's, has its own modprobe.
    fs::copy(
        tool("busybox"),
        cluster.file(&format!("{SIM_ROOT}/usr/bin/sh")),
    )
    .unwrap();
    in_root(
        r#"printf '%s\n' '#!/usr/bin/sh' 'echo "509 $1" >>/proc/devices' >modprobe
               chmod +x modprobe; mkdir sbin; mv modprobe sbin"#,
    );
    cluster.wait_in_service(2);
    pod.delete();
    cluster.tenant("afterwards");
}

#[test]
fn after_a_package_upgrade_tenants_run_on_and_are_watched_and_the_node_asks_for_a_reboot() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let tenant = cluster.tenant("tenant");
    let daemons = cluster.mps_pids();

    cluster.inject(&format!("upgrade-packages {NEW_DRIVER}"));
    wait_eq("why the GPU is out", ["needs-reboot"], || {
        cluster.out_of_service()
    });
    assert_has(
        &wait_text("RebootNeeded", || cluster.node_events()),
        NEW_DRIVER,
    );
    let later = cluster.launch("later", share("1Gi", 0), IDLE);
    later.wait_event("needs-reboot");
    later.delete();

    wait_until_share_works(&tenant, OLD_DRIVER);
    tenant
        .exec("tranche-sim draw --memory 4Gi >/dev/null 2>&1 &")
        .ok();
    tenant.wait_event("was stopped");
    tenant.assert_undisturbed();
    assert_eq!(cluster.mps_pids(), daemons);

    // This also waits for the compute mode, although the NVML that changed it has been deleted.
    cluster.clear();
    cluster.restart_driver();
    wait_eq("the problems", ["RebootNeeded"], || {
        problem_reasons(&cluster)
    });
    cluster.inject(&format!("upgrade-packages {OLD_DRIVER}"));
    cluster.wait_in_service(1);
}

#[test]
fn the_driver_lets_go_of_nvml_while_the_gpu_operator_pauses_its_clients() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    assert_has(&cluster.try_inject("uninstall").failed(), "in use");
    let tenant = cluster.tenant("tenant");

    cluster.while_operator_pauses(|| {
        cluster.wait_in_service(0);
        wait_text("the watchdog is blind", || {
            tenant.limits()["notes"].to_string()
        });
        // The driver still unprepares, and one that starts during the pause leaves NVML closed.
        tenant.delete();
        cluster.restart_driver();
        wait_eq("the problems", ["PausedByGpuOperator"], || {
            problem_reasons(&cluster)
        });
        cluster.inject("uninstall");
        cluster.inject(&format!("driver {OLD_DRIVER}"));
    });
    cluster.wait_in_service(1);
    cluster.tenant("afterwards");
}

#[test]
fn a_failing_card_stays_out_across_restarts_and_one_that_asks_for_a_reset_can_be_reset() {
    let cluster = with_quick_recovery(Node::Reused("t4:3"));
    let node = &cluster.node;
    cluster.inject("remap-pending 0");
    cluster.inject("recovery-action 1 1");
    cluster.inject("remap-failure 2");
    let both_are_out = || {
        wait_eq("why GPUs are out", ["needs-reset", "remap-failed"], || {
            cluster.out_of_service()
        })
    };
    both_are_out();
    wait_text("GpuResetAdvised", || cluster.node_events());
    let neighbour = cluster.tenant("neighbour");

    cluster.restart_driver();
    wait_eq("the problems", ["GpuUnhealthy"; 2], || {
        problem_reasons(&cluster)
    });
    both_are_out();

    cluster.kubectl(&format!("tranche drain {node}/2"), "").ok();
    cluster.inject_when_unused("reset 2");
    cluster
        .kubectl(&format!("tranche uncordon {node}/2"), "")
        .ok();
    cluster.inject_when_unused("reset 1");
    wait_eq("why GPUs are out", ["remap-failed"], || {
        cluster.out_of_service()
    });
    neighbour.assert_undisturbed();

    cluster.inject("recover 0");
    cluster.inject("recover 2");
    cluster.wait_in_service(3);
}

#[test]
fn a_restart_of_the_driver_does_not_end_the_quiet_period_after_an_xid() {
    let mut cluster = TestCluster::with_values(
        "t4",
        json!({"driver": {"config": {"health": {"recoverSeconds": 3600}}}}),
    );
    cluster.inject("xid 0 48");
    wait_eq("why the GPU is out", ["xid-48"], || {
        cluster.out_of_service()
    });

    cluster.restart_driver();
    let fault = wait_for("an inventory", || {
        let status = cluster.driver_status();
        let gpu = items(&status["devices"]).first();
        gpu.map(|gpu| gpu["offer"]["fault"].clone())
            .ok_or_else(String::new)
    });
    assert_eq!(fault, "xid-48");
    cluster.reconfigure(json!({"driver": {"config": {"health": {"recoverSeconds": 1}}}}));
}

#[test]
fn a_node_with_tenants_lives_through_an_upgrade_a_drain_a_reboot_the_operator_and_a_failed_card() {
    let cluster = with_quick_recovery(Node::Fresh("t4:2"));
    let node = &cluster.node;
    let modes_at_start = cluster.compute_modes();
    for (name, gpu) in [("first", 0), ("second", 1)] {
        cluster.add(template(name, one(on_gpu(gpu, share("3Gi", 25)))));
        cluster.add(workload("Deployment", 1, pod_from(name, HOLD_1GI, name)));
    }
    let wait_for_tenants = |version| {
        cluster.wait_pods(2, 0);
        let tenants = ["first", "second"].map(|app| cluster.pods(app).remove(0).loaded());
        for tenant in &tenants {
            wait_until_share_works(tenant, version);
        }
        tenants
    };
    let on_both_gpus = |command: &str| {
        cluster
            .kubectl(&format!("tranche {command} {node}/0 {node}/1"), "")
            .ok()
    };
    let [first, second] = wait_for_tenants(OLD_DRIVER);

    cluster.inject(&format!("upgrade-packages {NEW_DRIVER}"));
    wait_eq("why GPUs are out", ["needs-reboot"; 2], || {
        cluster.out_of_service()
    });
    first.assert_undisturbed();
    cluster.kubectl(&format!("tranche drain {node}/0"), "").ok();
    wait_until_share_works(&second, OLD_DRIVER);
    second.assert_undisturbed();
    assert_eq!(cluster.compute_modes(), ["Default", "Exclusive_Process"]);
    cluster.kubectl(&format!("tranche drain {node}/1"), "").ok();
    assert_eq!(cluster.compute_modes(), modes_at_start);

    cluster.reboot();
    wait_eq("why GPUs are out", ["cordoned"; 2], || {
        cluster.out_of_service()
    });
    cluster.wait_pods(0, 2);
    on_both_gpus("uncordon");
    wait_for_tenants(NEW_DRIVER)
        .iter()
        .for_each(Pod::assert_undisturbed);

    // With its drain turned on, the Operator evicts the node's pods during the pause.
    cluster.while_operator_pauses(|| {
        cluster.wait_in_service(0);
        cluster
            .pods_in_phase("Running")
            .iter()
            .for_each(Pod::assert_undisturbed);
        cluster
            .pods_in_phase("Running")
            .iter()
            .for_each(Pod::delete);
        cluster.inject("driver 615.71.09");
    });
    let [first, second] = wait_for_tenants("615.71.09");

    cluster.inject("remap-failure 1");
    wait_eq("why GPUs are out", ["remap-failed"], || {
        cluster.out_of_service()
    });
    second.assert_undisturbed();
    cluster.kubectl(&format!("tranche drain {node}/1"), "").ok();
    cluster.inject("reset 1");
    cluster
        .kubectl(&format!("tranche uncordon {node}/1"), "")
        .ok();
    wait_eq("why GPUs are out", ["remap-failed"], || {
        cluster.out_of_service()
    });
    cluster.wait_pods(1, 1);
    first.assert_undisturbed();

    cluster.clear();
    assert_eq!(cluster.compute_modes(), modes_at_start);
}
