//! The shim in pods of a real cluster.

use std::fs;

use crate::prelude::*;

const TOTAL: &str = "nvidia-smi --query-gpu=memory.total --format=csv,noheader";
const LIBRARIES: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev/shim";

fn with_memory(name: &str, memory: &str) -> Value {
    pod(name, IDLE, json!({"limits": {GPU_MEMORY: memory}}))
}

fn has_shim(pod: &Pod) -> bool {
    let held_by = wait_for("the claim's status", || {
        pod.limits()["memory"]["heldBy"]
            .as_array()
            .cloned()
            .ok_or(pod.events())
    });
    held_by.contains(&json!("shim"))
}

#[test]
fn a_program_sees_its_share_and_a_second_process_gets_only_what_is_left() {
    let c = Lease::of("m4000,h100");
    for (model, cuda_total) in [("M4000", "3992Mi"), ("H100", "3700Mi")] {
        let request = selecting(
            share("4Gi", 0),
            &format!("@.productName.contains('{model}')"),
        );
        let pod = c
            .launch(
                &model.to_lowercase(),
                request,
                &format!("gpu-load --percent 90 & {IDLE}"),
            )
            .running();
        assert_has(
            &pod.wait_log("allocated"),
            &format!("CUDA reports a total of {cuda_total}"),
        );
        assert_eq!(pod.exec(TOTAL).ok(), "4096 MiB\n");
        assert!(has_shim(&pod), "{}", pod.limits());

        let second = "env -i LD_LIBRARY_PATH=$LD_LIBRARY_PATH \
                      CUDA_MPS_PIPE_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY /bin/gpu-load --memory 1Gi \
                      --seconds 0";
        assert_has(&pod.exec(second).failed(), "out of memory");
        pod.exec("kill -9 $(pidof gpu-load); while pidof gpu-load; do :; done")
            .ok();
        assert_has(&pod.exec(second).ok(), "allocated 1Gi");
        pod.assert_undisturbed();
        assert!(
            !pod.events().contains("GpuMemoryExceeded"),
            "{}",
            pod.events()
        );
    }
}

#[test]
fn containers_of_different_users_are_counted_together() {
    let c = Lease::of("m4000");
    c.add(template("share", one(share("3Gi", 0))));
    let other = with(
        container("other", IDLE, json!({"claims": [{"name": "gpu"}]})),
        json!({"securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": true}}),
    );
    let mut object = pod_from("p", "exec gpu-load --memory 2Gi", "share");
    object["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(other);
    let pod = c.add_pod(object).loaded().running();
    assert_has(
        &pod.exec_in("other", "gpu-load --memory 1Gi --seconds 0")
            .failed(),
        "out of memory",
    );
    pod.exec_in("other", "gpu-load --memory 512Mi --seconds 0")
        .ok();
    assert_has(
        &pod.exec(
            "echo memory 1 >/usr/lib/tranche/shares/$(ls /usr/lib/tranche/shares | grep limit)",
        )
        .failed(),
        "Read-only",
    );
}

#[test]
fn a_pod_can_opt_out_and_a_whole_gpu_has_no_shim() {
    let c = Lease::of("t4:2");
    let opted_out = c
        .add_pod(without_shim(with_memory("opted-out", "3Gi")))
        .running();
    let whole = c.launch("whole", whole(1), IDLE).running();
    for pod in [&opted_out, &whole] {
        assert_eq!(pod.exec(TOTAL).ok(), "15360 MiB\n");
    }
    assert!(!has_shim(&opted_out));
    assert_has(
        &opted_out.limits()["notes"].to_string(),
        "no shim: the claim has opted out",
    );
    assert_eq!(
        opted_out.exec("echo $TRANCHE_GPU_MEMORY_FRACTION").ok(),
        "0.166\n"
    );
}

#[test]
fn a_failed_trial_keeps_it_off_unless_it_is_forced_on_and_running_pods_keep_what_they_have() {
    let mut c = Lease::of("m4000");
    let set = |c: &mut Lease, choice: &str| {
        c.reconfigure(json!({"driver": {"config": {"shim": choice}}}))
    };
    c.inject("bypass-shim");
    // A driver remembers a trial that has passed.
    c.restart_driver();
    c.add_pod(with_memory("auto", "1Gi")).running();
    set(&mut c, "on");
    c.add_pod(with_memory("on", "1Gi")).running();
    c.inject("clear");
    set(&mut c, "off");
    c.add_pod(with_memory("off", "1Gi")).running();

    for (name, note) in [
        ("auto", "twice 10Mi was allocated in a share of 16Mi"),
        ("off", "driver.config.shim is off"),
    ] {
        let pod = c.pod(name);
        assert!(!has_shim(&pod));
        assert_has(&pod.limits()["notes"].to_string(), note);
        assert_eq!(pod.exec(TOTAL).ok(), "8192 MiB\n");
    }
    assert!(has_shim(&c.pod("on")));
    assert_has(
        &c.pod("on")
            .exec("gpu-load --memory 1Gi --seconds 0")
            .failed(),
        "out of memory",
    );
}

#[test]
fn the_libraries_of_another_release_stay_until_their_last_claim_has_gone() {
    let c = Lease::of("m4000");
    let pod = c.add_pod(with_memory("p", "2Gi")).running();
    // A release with another shim names its directory differently.
    let record = c.file(&format!(
        "/run/tranche/shim/{}/record.json",
        text(&pod.claim()["metadata"]["uid"])
    ));
    let mut stored: Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    let earlier = format!("{LIBRARIES}/earlier");
    fs::rename(c.file(text(&stored["libraries"]["Ok"])), c.file(&earlier)).unwrap();
    stored["libraries"]["Ok"] = earlier.clone().into();
    fs::write(record, stored.to_string()).unwrap();
    c.restart_driver();

    c.add_pod(with_memory("next", "2Gi")).running();
    assert_eq!(c.names(LIBRARIES).len(), 2);
    assert_has(
        &pod.exec("gpu-load --memory 2Gi --seconds 0").failed(),
        "out of memory",
    );
    pod.exec("gpu-load --percent 90 --seconds 0").ok();
    pod.delete();
    c.restart_driver();
    wait_eq("the earlier libraries being there", false, || {
        c.file(&earlier).exists()
    });
    assert_eq!(c.pod("next").exec(TOTAL).ok(), "2048 MiB\n");
}

#[test]
fn memory_that_no_allocation_shows_is_measured_and_charged() {
    let c = Lease::of("m4000");
    let pod = c
        .launch(
            "p",
            share("3Gi", 0),
            "exec gpu-load --memory 1Gi --module 512Mi",
        )
        .loaded()
        .running();
    wait_text("1640 MiB", || {
        pod.exec("nvidia-smi --query-gpu=memory.used --format=csv,noheader")
            .ok()
    });
    assert_has(
        &pod.exec("gpu-load --memory 1500Mi --seconds 0").failed(),
        "out of memory",
    );
}

#[test]
fn a_full_share_may_load_modules_up_to_a_margin() {
    let c = Lease::of("m4000");
    let fill_then_load = |module: &str| format!("exec gpu-load --percent 99 --module {module}");
    let within = c
        .launch("within", share("2Gi", 0), &fill_then_load("300Mi"))
        .loaded()
        .running();
    let beyond = c.launch("beyond", share("2Gi", 0), &fill_then_load("700Mi"));
    wait_text("GpuMemoryExceeded", || beyond.events());
    within.assert_undisturbed();
    assert!(
        !within.events().contains("GpuMemoryExceeded"),
        "{}",
        within.events()
    );
}
