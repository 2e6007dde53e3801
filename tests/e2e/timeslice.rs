//! Claims that do without MPS on a GPU that has it.

use crate::prelude::*;

/// A sidecar writes a file to a volume at `/dev/shm`, which the container with the GPU has too.
fn pair() -> Value {
    let mount = json!({"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]});
    let main = container("main", IDLE, json!({"limits": {GPU_MEMORY: "2Gi"}}));
    let sidecar = container(
        "sidecar",
        &format!("echo hello >/dev/shm/frame; {IDLE}"),
        json!({}),
    );
    let spec = json!({
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "containers": [with(main, mount.clone()), with(sidecar, mount)],
    });
    with(pod("pair", IDLE, json!({})), json!({"spec": spec}))
}

fn two_cards() -> Value {
    pod(
        "two-cards",
        IDLE,
        json!({"limits": {NVIDIA_GPU: "2", "nvidia.com/gpumem": "4000"}}),
    )
}

/// Returns kubectl's warnings.
fn create(c: &Lease, object: &Value) -> String {
    let ran = c.kubectl("create -f -", &object.to_string());
    assert_eq!(ran.code, Some(0), "{ran:?}");
    ran.err
}

#[test]
fn containers_keep_their_own_dev_shm_beside_a_tenant_of_mps() {
    let c = Lease::of("t4");
    let elsewhere = c.another_namespace(json!({}));
    c.create(&elsewhere, &template("share", one(share("3Gi", 25))));
    c.create(
        &elsewhere,
        &pod_from("other", "exec gpu-load --memory 1Gi", "share"),
    );
    let other = c.pod_in(&elsewhere, "other").loaded().running();
    assert_eq!(c.compute_modes(), ["Exclusive_Process"]);

    assert_has(
        &create(&c, &pair()),
        "it is time-sliced and its SMs are not capped",
    );
    let pair = c.pod("pair").running();
    wait_text("hello", || pair.exec("cat /dev/shm/frame").out);
    other.exec("cat /dev/shm/frame").failed();
    assert_has(
        &pair.exec("gpu-load --memory 1Gi --seconds 0").ok(),
        "40 SMs",
    );
    assert_has(
        &pair.exec("gpu-load --memory 2Gi --seconds 0").failed(),
        "out of memory",
    );
    assert_has(
        &other.exec("gpu-load --memory 1Gi --seconds 0").ok(),
        "10 SMs",
    );
    assert_eq!(c.compute_modes(), ["Default"]);

    pair.delete();
    wait_eq("the compute mode", ["Exclusive_Process"], || {
        c.compute_modes()
    });
    other.assert_undisturbed();
}

#[test]
fn a_container_has_a_share_of_each_of_two_gpus_and_mps_starts_beside_it() {
    let c = Lease::with("t4:2", json!({"translate": {"replicas": 1}}));
    assert_has(
        &create(&c, &two_cards()),
        "it has a share of each of 2 GPUs",
    );
    let pod = c.pod("two-cards").running();
    assert_eq!(
        pod.exec("nvidia-smi --query-gpu=memory.total --format=csv,noheader")
            .ok(),
        "4000 MiB\n4000 MiB\n"
    );
    pod.exec(
        "gpu-load --device 0 --memory 3Gi >/tmp/0 2>&1 & gpu-load --device 1 --memory 1Gi >/tmp/1 \
         2>&1 &",
    )
    .ok();
    wait_eq("loaded processes", 2, || {
        pod.exec("cat /tmp/0 /tmp/1")
            .out
            .matches("allocated")
            .count()
    });
    assert_has(
        &pod.exec("gpu-load --device 0 --memory 2Gi --seconds 0")
            .failed(),
        "out of memory",
    );
    pod.exec("gpu-load --device 1 --memory 2Gi --seconds 0")
        .ok();

    assert_has(&c.tenant("later").wait_log("allocated"), "10 SMs");
    assert_eq!(c.compute_modes(), ["Default"; 2]);
}

#[test]
fn a_claim_can_ask_for_it_unless_the_administrator_forbids_it() {
    let mut c = Lease::with("t4:2", json!({"translate": {"replicas": 1}}));
    let parameters =
        json!({"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuConfig", "sharing": "timeslice"});
    let devices = with(
        one(share("2Gi", 25)),
        json!({"config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}]}),
    );
    c.add(template("plain", devices.clone()));
    assert_has(
        &c.add_pod(pod_from("p", "exec gpu-load --memory 1Gi", "plain"))
            .wait_log("allocated"),
        "40 SMs",
    );
    assert_eq!(c.mps_pids(), [0; 0]);

    c.reconfigure(json!({"driver": {"config": {"allowTimesliceClaims": false}}}));
    for object in [claim("plain", devices), two_cards()] {
        wait_text("allowTimesliceClaims", || {
            c.dry_run(&c.ns, &object).err().unwrap_or_default()
        });
    }
    assert_has(&create(&c, &pair()), "is replaced by a tmpfs");
    c.pod("p").assert_undisturbed();
}
