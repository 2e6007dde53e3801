//! Each claim is held to its total, and its neighbours are kept safe.

use crate::prelude::*;

const TWO_PROCESSES: &str =
    "gpu-load --memory 2Gi & gpu-load --memory 2Gi & trap exit TERM; sleep inf & wait";

/// Makes the next command load NVIDIA's library itself.
const AROUND_THE_SHIM: &str =
    "ln -sf /usr/lib/tranche/libcuda.real.so /tmp/libcuda.so.1; LD_LIBRARY_PATH=/tmp";

fn processes(pod: &Pod) -> usize {
    pod.exec("nvidia-smi --query-compute-apps=pid --format=csv,noheader")
        .ok()
        .lines()
        .count()
}

#[test]
fn without_the_shim_a_claim_over_its_total_loses_a_process_and_its_neighbours_run_on() {
    let c = Lease::with("t4,m4000", json!({"driver": {"config": {"shim": "off"}}}));
    for (model, held_by) in [
        ("T4", json!(["mps-environment", "watchdog"])),
        ("M4000", json!(["watchdog"])),
    ] {
        let on = |memory| {
            selecting(
                share(memory, 25),
                &format!("@.productName.contains('{model}')"),
            )
        };
        let name = |what: &str| format!("{what}-{}", model.to_lowercase());
        let neighbour = c
            .launch(
                &name("neighbour"),
                on("1Gi"),
                "exec gpu-load --memory 512Mi",
            )
            .loaded()
            .running();

        let double = c.launch(&name("double"), on("3Gi"), TWO_PROCESSES);
        assert_has(&double.wait_event("was stopped"), "over its limit of 3Gi");
        wait_eq("its processes", 1, || processes(&double));
        wait_eq("violations", [1], || {
            c.metric("driver", &["claim_violations_total", &name("double")])
        });
        double.delete();

        let script = "unset CUDA_MPS_PINNED_DEVICE_MEM_LIMIT; exec gpu-load --memory 5Gi";
        c.launch(&name("unset"), on("3Gi"), script)
            .loaded()
            .phase("Failed")
            .wait_event("GpuMemoryExceeded");
        neighbour.assert_undisturbed();
        assert_eq!(
            neighbour.limits()["memory"],
            json!({"limit": "1Gi", "heldBy": held_by})
        );
    }
}

#[test]
fn the_watchdog_stops_a_process_that_goes_around_the_shim() {
    let c = Lease::of("m4000");
    let script = format!("{AROUND_THE_SHIM} exec gpu-load --memory 5Gi");
    c.launch("p", share("3Gi", 0), &script)
        .loaded()
        .phase("Failed")
        .wait_event("GpuMemoryExceeded");
}

#[test]
fn in_warn_mode_nothing_is_stopped_and_a_host_process_is_only_reported() {
    let c = Lease::with(
        "m4000",
        json!({"driver": {"config": {"shim": "off", "watchdog": {"mode": "warn"}}}}),
    );
    let libraries = format!(
        "LD_LIBRARY_PATH={SIM_ROOT}/usr/lib/{}-linux-gnu",
        std::env::consts::ARCH
    );
    let mut host = c
        .command(&["env", &libraries, "gpu-load", "--memory", "1001Mi"])
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let double = c.launch("double", share("3Gi", 0), TWO_PROCESSES);
    double.wait_event("nothing was stopped, because the watchdog only warns");
    wait_text("outside any claim, and is left alone", || {
        c.events("default", "node-a")
    });
    assert_eq!((processes(&double), host.try_wait().unwrap()), (2, None));
    c.signal(
        "TERM",
        &c.pids(|command| command.starts_with("gpu-load --memory 1001Mi")),
    );
    host.wait().unwrap();
}

#[test]
fn from_driver_615_the_cgroup_and_the_mps_server_hold_the_limit() {
    let pool = json!({"pools": {"default": {"driverVersion": "615.71.09"}}});
    let c = Lease::with(
        "t4",
        json!({"simulator": pool, "driver": {"config": {"mpsProtocol": 3}}}),
    );
    let version = || {
        c.devices("node-a")
            .first()
            .map(|gpu| gpu["attributes"]["driverVersion"]["version"].clone())
    };
    wait_eq("the driver's version", Some(json!("615.71.9")), version);
    let pod = c
        .launch("p", share("3Gi", 25), "exec gpu-load --memory 2Gi")
        .loaded()
        .running();
    assert_has(
        &pod.exec(&format!(
            "{AROUND_THE_SHIM} gpu-load --memory 2Gi --seconds 0"
        ))
        .failed(),
        "out of memory",
    );
    assert_has(
        &pod.exec("unset CUDA_MPS_ACTIVE_THREAD_PERCENTAGE; gpu-load --memory 1Mi --seconds 0")
            .ok(),
        "10 SMs",
    );
    wait_eq(
        "what holds it",
        json!(["shim", "cgroup", "mps-namespace", "watchdog"]),
        || pod.limits()["memory"]["heldBy"].clone(),
    );
    pod.assert_undisturbed();
}

#[test]
fn where_protocol_3_is_missing_the_status_gives_the_reason() {
    let c = Lease::with("t4", json!({"driver": {"config": {"mpsProtocol": 3}}}));
    let pod = c.tenant("p");
    assert_has(
        &wait_text("protocol 3 is not available", || {
            pod.limits()["notes"].to_string()
        }),
        "that needs 615",
    );
    assert_eq!(
        pod.limits()["smPercent"],
        json!({"limit": 25, "heldBy": ["mps-environment"]})
    );
}

#[test]
fn a_deleted_pods_clients_are_terminated_before_the_kubelet_kills_them() {
    let c = Lease::of("t4");
    let neighbour = c.tenant("neighbour");
    // The shell ignores SIGTERM, and passes nothing on.
    let stubborn = c
        .launch(
            "stubborn",
            share("3Gi", 25),
            "gpu-load --memory 1Gi; sleep inf",
        )
        .loaded()
        .running();
    c.delete("Pod", &c.ns, "stubborn", json!({"gracePeriodSeconds": 8}));
    let log = c.kubectl("logs --follow stubborn", "").ok();
    assert_has(&log, "810");
    stubborn.delete();
    neighbour.assert_undisturbed();
}

#[test]
fn a_dead_daemon_a_stuck_server_and_a_killed_keeper_come_back_and_the_pods_are_told() {
    let c = Lease::of("t4");
    let pod = c.launch("p", share("3Gi", 25), IDLE).running();
    let works = || {
        wait_text("10 SMs", || {
            pod.exec("gpu-load --memory 2Gi --seconds 0").out
        });
        assert_has(
            &pod.exec("gpu-load --memory 4Gi --seconds 0").failed(),
            "out of memory",
        );
    };
    c.signal(
        "KILL",
        &c.pids(|command| command.contains("nvidia-cuda-mps-control -f")),
    );
    pod.wait_event("because the MPS control daemon died");
    works();
    c.inject("mps-fault 0");
    pod.wait_event("because the MPS server was stuck in FAULT");
    works();
    c.signal(
        "KILL",
        &c.pids(|command| command.starts_with("tranche-driver keeper ")),
    );
    pod.wait_event("because the MPS keeper was restarted");
    works();
    wait_eq("MPS processes", 2, || c.mps_pids().len());
}
