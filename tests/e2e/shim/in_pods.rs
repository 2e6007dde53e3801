//! These tests check the shim in the pods of a real cluster.

use std::fs;

use crate::prelude::*;

const PRINT_TOTAL: &str = "nvidia-smi --query-gpu=memory.total --format=csv,noheader";
const LIBRARIES: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev/shim";

fn pod_with_memory(name: &str, memory: &str) -> Value {
    pod(name, IDLE, json!({"limits": {GPU_MEMORY: memory}}))
}

#[track_caller]
fn assert_no_violation(pod: &Pod) {
    let events = pod.events();
    assert!(!events.contains("GpuMemoryExceeded"), "{events}");
}

#[test]
fn a_program_sees_its_share_and_a_second_process_gets_only_what_is_left() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000,h100"));
    for (model, cuda_total) in [("M4000", "3992Mi"), ("H100", "3700Mi")] {
        let selector = format!("@.productName.contains('{model}')");
        let request = selecting(share("4Gi", 0), &selector);
        let script = format!("gpu-load --percent 90 & {IDLE}");
        let pod = cluster
            .launch(&model.to_lowercase(), request, &script)
            .running();
        assert_has(
            &pod.wait_log("allocated"),
            &format!("CUDA reports a total of {cuda_total}"),
        );
        assert_eq!(pod.exec(PRINT_TOTAL).ok(), "4096 MiB\n");
        assert!(pod.has_shim(), "{}", pod.limits());

        // The limit must not depend on variables that a program could drop.
        let second = "env -i /bin/gpu-load --memory 1Gi --seconds 0";
        assert_has(&pod.exec(second).failed(), "out of memory");
        pod.exec("kill -9 $(pidof gpu-load); while pidof gpu-load; do :; done")
            .ok();
        assert_has(&pod.exec(second).ok(), "allocated 1Gi");
        pod.assert_undisturbed();
        assert_no_violation(&pod);
    }
}

#[test]
fn containers_of_different_users_are_counted_together() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000"));
    cluster.add(template("share", one(share("3Gi", 0))));
    let other = with(
        container("other", IDLE, json!({"claims": [{"name": "gpu"}]})),
        json!({"securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": true}}),
    );
    let mut object = pod_from("p", "exec gpu-load --memory 2Gi", "share");
    object["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(other);
    let pod = cluster.add_pod(object).loaded().running();
    let too_much = pod.exec_in("other", "gpu-load --memory 1Gi --seconds 0");
    assert_has(&too_much.failed(), "out of memory");
    pod.exec_in("other", "gpu-load --memory 512Mi --seconds 0")
        .ok();
    let overwrite_limit =
        "echo memory 1 >/usr/lib/tranche/shares/$(ls /usr/lib/tranche/shares | grep limit)";
    assert_has(&pod.exec(overwrite_limit).failed(), "Read-only");
}

#[test]
fn a_pod_can_opt_out_and_a_whole_gpu_has_no_shim() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4:2"));
    let opted_out = cluster
        .add_pod(without_shim(pod_with_memory("opted-out", "3Gi")))
        .running();
    let whole = cluster.launch("whole", whole(1), IDLE).running();
    for pod in [&opted_out, &whole] {
        assert_eq!(pod.exec(PRINT_TOTAL).ok(), "15360 MiB\n");
    }
    assert!(!opted_out.has_shim());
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
fn a_failed_trial_keeps_the_shim_off_unless_it_is_forced_on_and_running_pods_keep_what_they_have() {
    let mut cluster = TestCluster::new("m4000");
    let set_shim = |cluster: &mut TestCluster, choice: &str| {
        cluster.reconfigure(json!({"driver": {"config": {"shim": choice}}}))
    };
    cluster.inject("bypass-shim");
    // The driver tries the shim out before its first use, and remembers a trial that has passed.
    cluster.restart_driver();
    cluster.add_pod(pod_with_memory("auto", "1Gi")).running();
    set_shim(&mut cluster, "on");
    cluster.add_pod(pod_with_memory("on", "1Gi")).running();
    cluster.inject("clear");
    set_shim(&mut cluster, "off");
    cluster.add_pod(pod_with_memory("off", "1Gi")).running();

    for (name, note) in [
        ("auto", "twice 10Mi was allocated in a share of 16Mi"),
        ("off", "driver.config.shim is off"),
    ] {
        let pod = cluster.pod(name);
        assert!(!pod.has_shim());
        assert_has(&pod.limits()["notes"].to_string(), note);
        assert_eq!(pod.exec(PRINT_TOTAL).ok(), "8192 MiB\n");
    }
    assert!(cluster.pod("on").has_shim());
    assert_has(
        &cluster.pod("on").try_allocate("1Gi").failed(),
        "out of memory",
    );
}

#[test]
fn the_libraries_of_another_release_stay_until_their_last_claim_has_gone() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000"));
    let pod = cluster.add_pod(pod_with_memory("p", "2Gi")).running();
    // A release with another shim names its directory differently.
    let claim_uid = text(&pod.claim()["metadata"]["uid"]).to_owned();
    let record = cluster.file(&format!("/run/tranche/shim/{claim_uid}/record.json"));
    let mut stored: Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    let earlier = format!("{LIBRARIES}/earlier");
    fs::rename(
        cluster.file(text(&stored["libraries"]["Ok"])),
        cluster.file(&earlier),
    )
    .unwrap();
    stored["libraries"]["Ok"] = earlier.clone().into();
    fs::write(record, stored.to_string()).unwrap();
    cluster.restart_driver();

    cluster.add_pod(pod_with_memory("next", "2Gi")).running();
    assert_eq!(cluster.list_dir(LIBRARIES).len(), 2);
    assert_has(&pod.try_allocate("2Gi").failed(), "out of memory");
    pod.exec("gpu-load --percent 90 --seconds 0").ok();
    pod.delete();
    cluster.restart_driver();
    wait_eq("the earlier libraries being there", false, || {
        cluster.file(&earlier).exists()
    });
    assert_eq!(cluster.pod("next").exec(PRINT_TOTAL).ok(), "2048 MiB\n");
}

#[test]
fn memory_that_no_allocation_shows_is_measured_and_charged() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000"));
    let script = "exec gpu-load --memory 1Gi --module 512Mi";
    let pod = cluster
        .launch("p", share("3Gi", 0), script)
        .loaded()
        .running();
    wait_text("1640 MiB", || {
        pod.exec("nvidia-smi --query-gpu=memory.used --format=csv,noheader")
            .ok()
    });
    assert_has(&pod.try_allocate("1500Mi").failed(), "out of memory");
}

#[test]
fn a_full_share_may_load_modules_up_to_a_margin() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000"));
    let fill_then_load = |code: &str| format!("exec gpu-load --percent 99 {code}");
    let launch = |name, code| cluster.launch(name, share("2Gi", 0), &fill_then_load(code));
    let within = launch("within", "--module 300Mi").loaded().running();
    launch("module", "--module 700Mi").wait_log("out of memory");
    // Nothing unloads a kernel, so the shim cannot refuse it.
    launch("kernel", "--kernel 700Mi").wait_event("GpuMemoryExceeded");
    within.assert_undisturbed();
    assert_no_violation(&within);
}

#[test]
fn a_container_with_a_share_and_a_whole_gpu_keeps_the_shim_in_either_order() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000:2"));
    cluster.add(template(
        "share",
        with_config(one(share("2Gi", 0)), json!({"sharing": "timeslice"})),
    ));
    cluster.add(template("whole", one(whole(1))));
    for order in [["share", "whole"], ["whole", "share"]] {
        let claims = order.map(|name| json!({"name": name}));
        let templates = order.map(|name| json!({"name": name, "resourceClaimTemplateName": name}));
        let manifest = pod(order[0], IDLE, json!({"claims": claims}));
        let manifest = with(manifest, json!({"spec": {"resourceClaims": templates}}));
        let pod = cluster.add_pod(manifest).running();
        let totals = pod.exec(&format!("{PRINT_TOTAL} | sort")).ok();
        assert_eq!(totals, "2048 MiB\n8192 MiB\n");
        pod.delete();
    }
}
