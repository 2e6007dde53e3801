//! These tests check that pods can share a GPU through claims, and that each gets what its claim
//! asks for.

use crate::prelude::*;

#[test]
fn root_and_another_uid_are_each_held_to_their_share() {
    let cluster = TestCluster::beside_others();
    cluster.add(template("share", one(share("3Gi", 25))));
    let pods = [0, 1000].map(|uid| {
        let user = json!({"spec": {"securityContext": {"runAsUser": uid}}});
        let script = "exec gpu-load --memory 128Mi";
        cluster.add_pod(with(pod_from(&format!("uid-{uid}"), script, "share"), user))
    });
    let [root, user] = pods.map(|pod| pod.loaded().running());
    assert_eq!(root.compute_mode(), "Exclusive_Process");
    for pod in [&root, &user] {
        assert_has(
            &pod.try_allocate("2Gi").ok(),
            "cuda:0 of 1: Tesla T4, 10 SMs\nallocated",
        );
        assert_has(&pod.try_allocate("4Gi").failed(), "out of memory");
        let variables =
            pod.exec("echo $TRANCHE_GPU_MEMORY_BYTES $TRANCHE_GPU_MEMORY_FRACTION $GPU_PORTION");
        assert_eq!(variables.ok(), "3221225472 0.862 0.862\n");
    }

    assert_has(&user.exec("ls /run/tranche").failed(), "No such file");
}

#[test]
fn unequal_pods_of_two_namespaces_share_a_gpu_and_containers_share_a_claim_or_have_their_own() {
    let cluster = TestCluster::beside_others();
    let elsewhere = cluster.another_namespace(json!({}));
    cluster.create(&elsewhere, &template("large", one(share("7Gi", 50))));
    let large = pod_from("large", "exec gpu-load --memory 6Gi", "large");
    cluster.create(&elsewhere, &large);
    cluster.add(template("two", one(share("2Gi", 10))));
    cluster.add(template("three", one(share("3Gi", 0))));
    let using = |name, claim| container(name, IDLE, json!({"claims": [{"name": claim}]}));
    let spec = json!({
        "resourceClaims": [
            {"name": "a", "resourceClaimTemplateName": "two"},
            {"name": "b", "resourceClaimTemplateName": "three"},
        ],
        "containers": [
            using("first", "a"),
            using("second", "a"),
            using("third", "b"),
            container("none", IDLE, json!({})),
        ],
    });
    let mixed = cluster
        .add_pod(with(pod("mixed", IDLE, json!({})), json!({"spec": spec})))
        .running();
    let large = cluster.pod_in(&elsewhere, "large").loaded();

    assert_eq!(large.device(), mixed.device());
    let print_limits =
        "echo -n $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
    let limits =
        ["first", "second", "third", "none"].map(|name| mixed.exec_in(name, print_limits).ok());
    assert_eq!(limits, ["0=2048M 10", "0=2048M 10", "0=3072M 100", ""]);
    mixed
        .exec_in("none", "gpu-load --memory 1Mi --seconds 0")
        .failed();
}

#[test]
fn two_requests_on_one_gpu_add_up() {
    let cluster = TestCluster::beside_others();
    let on_one_gpu = json!({
        "requests": [
            {"name": "a", "exactly": share("1Gi", 10)},
            {"name": "b", "exactly": share("2Gi", 20)},
        ],
        "constraints": [{"matchAttribute": "gpu.tranche.dev/uuid"}],
    });
    cluster.add(template("tied", on_one_gpu));
    let pod = cluster.add_pod(pod_from("tied", "exec gpu-load --memory 2500Mi", "tied"));
    assert_has(&pod.wait_log("allocated"), "12 SMs");
}

#[test]
fn eight_gpus_take_32_quarters_and_whole_gpus_stay_apart_from_shares() {
    let cluster = TestCluster::new("t4:8");
    let early = cluster.tenant("early");
    let exclusive = cluster
        .launch("whole", whole(2), HOLD_1GI)
        .loaded()
        .running();
    let taken: Vec<String> = exclusive
        .results()
        .iter()
        .map(|result| text(&result["device"]).into())
        .collect();
    assert_eq!(taken.len(), 2, "{taken:?}");
    assert_ne!(taken[0], taken[1]);
    assert!(!taken.contains(&early.device()), "{taken:?}");
    assert_eq!(exclusive.exec("nvidia-smi -L").ok().lines().count(), 2);
    assert_eq!(exclusive.exec("echo -n $CUDA_MPS_PIPE_DIRECTORY").ok(), "");

    let quarter = pod_from("quarter", HOLD_1GI, "early");
    cluster.add(workload("Deployment", 31, quarter));
    cluster.wait_pods(25, 8);
    let allocations = cluster.allocations_by_device(&cluster.ns);
    for device in taken {
        assert_eq!(allocations[&format!("node-a/{device}")], 1);
    }
    exclusive.delete();
    cluster.wait_pods(32, 0);
    wait_eq("tenants of each GPU", vec![4; 8], || {
        cluster.allocation_counts(&cluster.ns)
    });
}

#[test]
fn no_accepted_claim_crashes_the_scheduler_or_defeats_the_accounting() {
    let cluster = TestCluster::new("t4");
    let scheduler_pid = || std::fs::read_to_string(cluster.dir.join("pids/scheduler")).unwrap();
    let pid_before = scheduler_pid();
    let admins = cluster.another_namespace(json!({"resource.kubernetes.io/admin-access": "true"}));
    let own_class = format!("mine-{}", cluster.ns);
    let any_gpu = "device.driver == 'gpu.tranche.dev' && @.type == 'gpu'";
    cluster.add(class(&own_class, any_gpu));
    let small_shares = |count: u32| {
        let patch = json!({"deviceClassName": own_class, "count": count});
        with(share("128Mi", 0), patch)
    };
    let in_every_form = |request: Value| {
        let alternative = with(request.clone(), json!({"name": "a"}));
        let first_available =
            json!({"requests": [{"name": "gpu", "firstAvailable": [alternative]}]});
        let admin_access = one(with(request.clone(), json!({"adminAccess": true})));
        [one(request), first_available, admin_access]
    };
    // Only the scheduler of 1.34 crashes on these.
    let mut accepted = Vec::new();
    if kubernetes_minor() == 34 {
        for devices in in_every_form(small_shares(12)) {
            let refusal = cluster.try_create(&admins, &claim("many", devices));
            assert_has(&refusal.unwrap_err(), "count above 8");
        }
    } else {
        accepted.push(with(
            small_shares(12),
            json!({"capacity": {"requests": {"memory": "2Gi"}}}),
        ));
    }
    let huge = claim("huge", one(share("8Ei", 0)));
    assert_has(
        &cluster.try_create(&cluster.ns, &huge).unwrap_err(),
        "which no GPU has",
    );

    // With the webhook down, only the admission policies are left, and they accept these claims.
    cluster.scale_controller(0);
    let without_capacity = json!({"deviceClassName": own_class, "count": 20});
    accepted.extend([small_shares(8), without_capacity, share("8Ei", 0)]);
    let pods = 3 * accepted.len();
    for (number, devices) in accepted.into_iter().flat_map(in_every_form).enumerate() {
        let name = format!("c{number}");
        cluster.create(&admins, &claim(&name, devices));
        cluster.create(&admins, &pod_using(&name, IDLE, "resourceClaimName", &name));
    }
    // From 1.36, the eight small shares need eight GPUs.
    let running = if kubernetes_minor() < 36 { 3 } else { 0 };
    cluster.wait_pods_in(&admins, running, pods - running);
    cluster.delete("Pod", &admins, "", json!({}));
    wait_eq("allocations", 0, || {
        cluster.allocations_by_device(&admins).len()
    });

    // The scheduler still counts correctly, and has not been restarted.
    cluster.add(template("half", one(share("7Gi", 0))));
    // It can overbook a GPU for pods that arrive together, and no controller runs to repair that.
    for name in ["first", "second"] {
        cluster.add_pod(pod_from(name, IDLE, "half")).running();
    }
    cluster.add_pod(pod_from("third", IDLE, "half"));
    cluster.wait_pods(2, 1);
    assert_eq!(scheduler_pid(), pid_before);
    cluster.delete("DeviceClass", "", &own_class, json!({}));
    cluster.scale_controller(2);
}

#[test]
fn selectors_pick_the_card_on_a_mixed_node_and_an_m4000_is_time_sliced() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000,t4,a100,h100"));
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
    let pods = cases.map(|(name, selector, _)| {
        cluster.launch(name, selecting(share("2Gi", 25), selector), HOLD_1GI)
    });
    for (pod, (.., product)) in pods.iter().zip(cases) {
        assert_has(
            &pod.wait_log("allocated"),
            &format!("cuda:0 of 1: {product}"),
        );
    }
    assert_eq!(
        cluster.compute_modes(),
        [
            "Default",
            "Exclusive_Process",
            "Exclusive_Process",
            "Exclusive_Process"
        ]
    );
    // Each GPU with MPS has a pipe directory of its own, and the M4000 has none.
    let inodes = pods.map(|pod| pod.running().exec("stat -c %i /run/tranche-mps").out);
    let [t4, a100, h100, m4000, _] = inodes;
    assert_ne!(t4, a100);
    assert_ne!(a100, h100);
    assert_eq!(m4000, "");
}

#[test]
fn with_the_gate_off_whole_gpus_work_and_shares_are_refused_by_name() {
    let cluster = TestCluster::dedicated(&[
        "--gpus=t4:2",
        "--gates=DRAConsumableCapacity=false,DRADeviceTaints=false,DRAExtendedResource=true",
        "--set=extendedResourceName=nvidia.com/gpu",
        "--set=driver.config.health.recoverSeconds=1",
    ]);
    let share_claim = claim("share", one(share("1Gi", 0)));
    let refusal = cluster.try_create(&cluster.ns, &share_claim).unwrap_err();
    assert_has(&refusal, CAPACITY_GATE);
    let half = pod("half", IDLE, json!({"limits": {NVIDIA_GPU: "500m"}}));
    for object in [half.clone(), workload("Deployment", 1, half.clone())] {
        let refusal = cluster.try_create(&cluster.ns, &object).unwrap_err();
        assert_has(&refusal, CAPACITY_GATE);
        assert_has(&refusal, "Kubernetes 1.36");
    }
    assert_has(
        &cluster
            .kubectl("tranche plan -f -", &half.to_string())
            .failed(),
        CAPACITY_GATE,
    );
    cluster.launch("whole", whole(1), HOLD_1GI).loaded();
    let doctor = cluster.kubectl("tranche doctor", "").failed();
    assert_has(&doctor, "DRAConsumableCapacity is off");
    assert_has(&doctor, "a probe pod was given its GPU");

    // The scheduler makes this pod's claim, and names it only in the pod's status.
    let extended = pod("extended", HOLD_1GI, json!({"limits": {NVIDIA_GPU: "1"}}));
    let extended = cluster.add_pod(extended).loaded();
    wait_eq("its memory", [1128 << 20], || {
        cluster.metric("driver", &["claim_memory_used_bytes", "pod=\"extended\""])
    });
    assert_has(&cluster.kubectl("tranche top", "").ok(), "/extended");
    extended.delete();

    // Without device taints, a faulty GPU is withdrawn.
    cluster.inject("xid 1 79");
    wait_eq("published GPUs", 1, || cluster.devices("node-a").len());
    cluster.inject("recover 1");
    wait_eq("published GPUs", 2, || cluster.devices("node-a").len());

    cluster.scale_controller(0);
    cluster
        .launch("unchecked", share("1Gi", 0), HOLD_1GI)
        .wait_event("because the feature gate DRAConsumableCapacity is off");
}

#[test]
fn a_gpu_that_is_claimed_whole_does_not_grow_until_it_is_free() {
    let mut cluster = TestCluster::with_values(
        "t4",
        json!({"driver": {"config": {"gpus": [{"reservedMemory": "2Gi"}]}}}),
    );
    let memory = |cluster: &TestCluster| cluster.device_fields("/capacity/memory/value");
    wait_eq("its memory", ["12800Mi"], || memory(&cluster));
    cluster.launch("whole", whole(1), IDLE).running();
    cluster.reconfigure(json!({"driver": {"config": {"gpus": []}}}));
    assert_eq!(
        cluster.driver_status()["devices"][0]["offer"]["capacity"]["memoryBytes"],
        12800_u64 << 20
    );

    let share = cluster.launch("share", share("1Gi", 0), IDLE);
    share.wait_event("GpuFull");
    cluster.pod("whole").delete();
    share.running();
    wait_eq("its memory", ["14848Mi"], || memory(&cluster));
}
