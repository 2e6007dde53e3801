//! Pods that share a GPU through claims.

use crate::prelude::*;

const LOAD: &str = "exec gpu-load --memory 1Gi";

#[test]
fn root_and_another_uid_are_each_held_to_their_share() {
    let c = Lease::of("t4");
    c.add(template("share", one(share("3Gi", 25))));
    let pods = [0, 1000].map(|uid| {
        let user = json!({"spec": {"securityContext": {"runAsUser": uid}}});
        c.add_pod(with(
            pod_from(
                &format!("uid-{uid}"),
                "exec gpu-load --memory 128Mi",
                "share",
            ),
            user,
        ))
    });
    let [root, user] = pods.map(|pod| pod.loaded().running());
    assert_eq!(c.compute_modes(), ["Exclusive_Process"]);
    for pod in [&root, &user] {
        assert_has(
            &pod.exec("gpu-load --memory 2Gi --seconds 0").ok(),
            "cuda:0 of 1: Tesla T4, 10 SMs\nallocated",
        );
        assert_has(
            &pod.exec("gpu-load --memory 4Gi --seconds 0").failed(),
            "out of memory",
        );
        assert_eq!(
            pod.exec("echo $TRANCHE_GPU_MEMORY_BYTES $TRANCHE_GPU_MEMORY_FRACTION")
                .ok(),
            "3221225472 0.862\n"
        );
    }

    let control = |line: &str| {
        user.exec(&format!(
            "cd /tmp; ln -sf /bin/tranche-sim nvidia-cuda-mps-control; echo {line} | ./nvidia-cuda-mps-control"
        ))
        .ok()
    };
    assert_has(
        &control("set_default_device_pinned_mem_limit 0 1M"),
        "Insufficient privileges",
    );
    assert_has(&control("quit"), "Not enough privilege");
    assert_eq!(control("get_default_device_pinned_mem_limit 0"), "14G\n");
    assert_has(
        &user.exec("rm /run/tranche-mps/control").failed(),
        "Permission denied",
    );
    assert_has(&user.exec("ls /run/tranche").failed(), "No such file");
}

#[test]
fn unequal_pods_of_two_namespaces_share_a_gpu_and_containers_share_a_claim_or_have_their_own() {
    let c = Lease::of("t4");
    let elsewhere = c.another_namespace(json!({}));
    c.create(&elsewhere, &template("large", one(share("7Gi", 50))));
    c.create(
        &elsewhere,
        &pod_from("large", "exec gpu-load --memory 6Gi", "large"),
    );
    c.add(template("two", one(share("2Gi", 10))));
    c.add(template("three", one(share("3Gi", 0))));
    let user = |name, claim| container(name, IDLE, json!({"claims": [{"name": claim}]}));
    let spec = json!({
        "resourceClaims": [{"name": "a", "resourceClaimTemplateName": "two"}, {"name": "b", "resourceClaimTemplateName": "three"}],
        "containers": [user("first", "a"), user("second", "a"), user("third", "b"), container("none", IDLE, json!({}))],
    });
    let mixed = c
        .add_pod(with(pod("mixed", IDLE, json!({})), json!({"spec": spec})))
        .running();
    let large = c.pod_in(&elsewhere, "large").loaded();

    assert_eq!(large.device(), mixed.device());
    let limits = ["first", "second", "third", "none"].map(|name| {
        mixed
            .exec_in(
                name,
                "echo -n $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            )
            .ok()
    });
    assert_eq!(limits, ["0=2048M 10", "0=2048M 10", "0=3072M 100", ""]);
    mixed
        .exec_in("none", "gpu-load --memory 1Mi --seconds 0")
        .failed();
}

#[test]
fn tied_requests_add_up_and_a_pods_own_dev_shm_does_not_break_cuda() {
    let c = Lease::of("t4");
    let requests = json!([{"name": "a", "exactly": share("1Gi", 10)}, {"name": "b", "exactly": share("2Gi", 20)}]);
    c.add(template(
        "tied",
        json!({"requests": requests, "constraints": [{"matchAttribute": "gpu.tranche.dev/uuid"}]}),
    ));
    let shm = json!({"spec": {
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "containers": {"0": {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}},
    }});
    let pod = c.add_pod(with(
        pod_from("tied", "exec gpu-load --memory 2500Mi", "tied"),
        shm,
    ));
    assert_has(&pod.wait_log("allocated"), "12 SMs");
}

#[test]
fn eight_gpus_take_32_quarters_and_whole_gpus_stay_apart_from_shares() {
    let c = Lease::of("t4:8");
    let early = c.tenant("early");
    let exclusive = c.launch("whole", whole(2), LOAD).loaded().running();
    let taken: Vec<String> = exclusive
        .results()
        .iter()
        .map(|result| text(&result["device"]).into())
        .collect();
    assert!(
        taken.len() == 2 && taken[0] != taken[1] && !taken.contains(&early.device()),
        "{taken:?}"
    );
    assert_eq!(exclusive.exec("nvidia-smi -L").ok().lines().count(), 2);
    assert_eq!(exclusive.exec("echo -n $CUDA_MPS_PIPE_DIRECTORY").ok(), "");

    c.add(workload(
        "Deployment",
        31,
        pod_from("quarter", LOAD, "early"),
    ));
    c.wait_census(25, 8);
    assert!(
        taken
            .iter()
            .all(|device| c.tenancy(&c.ns)[&format!("node-a/{device}")] == 1)
    );
    exclusive.delete();
    c.wait_census(32, 0);
    wait_eq("tenants of each GPU", vec![4; 8], || {
        c.tenancy(&c.ns).into_values().collect::<Vec<_>>()
    });
}

#[test]
fn no_accepted_claim_crashes_the_scheduler_or_defeats_the_accounting() {
    let c = Lease::of("t4");
    let scheduler = || std::fs::read_to_string(c.dir.join("pids/scheduler")).unwrap();
    let (before, admins) = (
        scheduler(),
        c.another_namespace(json!({"resource.kubernetes.io/admin-access": "true"})),
    );
    let own_class = format!("mine-{}", c.ns);
    c.add(class(
        &own_class,
        "device.driver == 'gpu.tranche.dev' && @.type == 'gpu'",
    ));
    let many = |count: u32| {
        with(
            share("128Mi", 0),
            json!({"deviceClassName": own_class, "count": count}),
        )
    };
    let forms = |request: Value| {
        let listed = json!({"requests": [{"name": "gpu", "firstAvailable": [with(request.clone(), json!({"name": "a"}))]}]});
        [
            one(request.clone()),
            listed,
            one(with(request, json!({"adminAccess": true}))),
        ]
    };
    for devices in forms(many(12)) {
        assert_has(
            &c.try_create(&admins, &claim("many", devices)).unwrap_err(),
            "count above 8",
        );
    }
    assert_has(
        &c.try_create(&c.ns, &claim("huge", one(share("8Ei", 0))))
            .unwrap_err(),
        "which no GPU has",
    );

    // What the policies let through, with the webhook out of the way.
    c.scale_controller(0);
    let unnamed = json!({"deviceClassName": own_class, "count": 20});
    let accepted = [forms(many(8)), forms(unnamed), forms(share("8Ei", 0))].concat();
    for (at, devices) in accepted.iter().enumerate() {
        c.create(&admins, &claim(&format!("c{at}"), devices.clone()));
        c.create(
            &admins,
            &pod_using(
                &format!("c{at}"),
                IDLE,
                "resourceClaimName",
                &format!("c{at}"),
            ),
        );
    }
    wait_eq("running and refused pods", (3, 6), || c.census(&admins));
    c.delete("Pod", &admins, "", json!({}));
    wait_eq("allocations", 0, || c.tenancy(&admins).len());
    c.add(template("half", one(share("7Gi", 0))));
    c.add(workload("Deployment", 3, pod_from("half", IDLE, "half")));
    c.wait_census(2, 1);
    assert_eq!(scheduler(), before);
    c.delete("DeviceClass", "", &own_class, json!({}));
    c.scale_controller(2);
}

#[test]
fn selectors_pick_the_card_on_a_mixed_node_and_an_m4000_is_time_sliced() {
    let c = Lease::of("m4000,t4,a100,h100");
    let cases = [
        ("name", "@.productName.contains('T4')", "Tesla T4"),
        (
            "capability",
            "@.cudaComputeCapability == semver('8.0.0')",
            "NVIDIA A100",
        ),
        (
            "memory",
            "#.memory.isGreaterThan(quantity('60Gi'))",
            "NVIDIA H100",
        ),
        ("old-1", "@.sharing == 'timeslice'", "Quadro M4000"),
        ("old-2", "@.architecture == 'Maxwell'", "Quadro M4000"),
    ];
    let pods = cases
        .map(|(name, selector, _)| c.launch(name, selecting(share("2Gi", 25), selector), LOAD));
    for (pod, (.., product)) in pods.iter().zip(cases) {
        assert_has(
            &pod.wait_log("allocated"),
            &format!("cuda:0 of 1: {product}"),
        );
    }
    assert_eq!(
        c.compute_modes(),
        [
            "Default",
            "Exclusive_Process",
            "Exclusive_Process",
            "Exclusive_Process"
        ]
    );
    let pipes = pods.map(|pod| pod.running().exec("stat -c %i /run/tranche-mps").out);
    assert!(
        pipes[0] != pipes[1] && pipes[1] != pipes[2] && pipes[3].is_empty(),
        "{pipes:?}"
    );
}

#[test]
fn with_the_gate_off_whole_gpus_work_and_shares_are_refused_by_name() {
    let c = Lease::own(&[
        "--gpus=t4:2",
        "--gates=DRAConsumableCapacity=false",
        "--set=driver.config.health.recoverSeconds=1",
    ]);
    assert_has(
        &c.try_create(&c.ns, &claim("share", one(share("1Gi", 0))))
            .unwrap_err(),
        CAPACITY_GATE,
    );
    let half = pod("half", IDLE, json!({"limits": {NVIDIA_GPU: "500m"}}));
    for object in [half.clone(), workload("Deployment", 1, half.clone())] {
        assert_has(&c.try_create(&c.ns, &object).unwrap_err(), CAPACITY_GATE);
    }
    assert_has(
        &c.kubectl("tranche plan -f -", &half.to_string()).failed(),
        CAPACITY_GATE,
    );
    c.launch("whole", whole(1), LOAD).loaded();
    let doctor = c.kubectl("tranche doctor", "").failed();
    assert_has(&doctor, "DRAConsumableCapacity is off");
    assert_has(&doctor, "a probe pod was given its GPU");

    // Without device taints, a faulty GPU is withdrawn.
    c.inject("xid 1 79");
    wait_eq("published GPUs", 1, || c.devices("node-a").len());
    c.inject("recover 1");
    wait_eq("published GPUs", 2, || c.devices("node-a").len());

    c.scale_controller(0);
    c.launch("unchecked", share("1Gi", 0), LOAD)
        .wait_event("because the feature gate DRAConsumableCapacity is off");
}

#[test]
fn a_gpu_that_is_claimed_whole_does_not_grow_until_it_is_free() {
    let mut c = Lease::with(
        "t4",
        json!({"driver": {"config": {"gpus": [{"reservedMemory": "2Gi"}]}}}),
    );
    let memory = |c: &Lease| {
        c.devices("node-a")
            .first()
            .map(|gpu| gpu["capacity"]["memory"]["value"].clone())
    };
    wait_eq("its memory", Some(json!("12800Mi")), || memory(&c));
    c.launch("whole", whole(1), IDLE).running();
    c.reconfigure(json!({"driver": {"config": {"gpus": []}}}));
    assert_eq!(
        c.driver_status()["devices"][0]["offer"]["capacity"]["memoryBytes"],
        12800_u64 << 20
    );

    let share = c.launch("share", share("1Gi", 0), IDLE);
    share.wait_event("GpuFull");
    c.pod("whole").delete();
    share.running();
    wait_eq("its memory", Some(json!("14848Mi")), || memory(&c));
}
