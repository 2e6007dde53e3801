//! This test upgrades from the chart and image of the last release while tenants run.
//! `hack/build-released` provides both.

use std::{collections::BTreeMap, fs, path::PathBuf};

use crate::prelude::*;

const RELEASED_IMAGE: &str = "localhost/tranche:released";
const TODAYS_IMAGE: &str = "localhost/tranche:dev";
const PRINT_TOTAL: &str = "nvidia-smi --query-gpu=memory.total --format=csv,noheader";

/// Returns the path of a file that `hack/build-released` has made.
fn released(name: &str) -> PathBuf {
    let path = built().with_file_name("released").join(name);
    assert!(path.exists(), "{path:?} is missing; run: hack/test upgrade");
    path
}

/// `hack/test` holds this lock while it builds the release, beside the first tests.
fn wait_for_build() {
    let lock = fs::File::create(built().with_file_name("released.lock")).unwrap();
    lock.lock().unwrap();
}

fn install_release(cluster: &Cluster) {
    let mut import = cluster.command(&["ctr", "-n", "k8s.io", "images", "import"]);
    CommandOutput::of(import.arg(released("image.tar")), "").ok();
    let chart = released("source/deploy/helm/tranche");
    // Other tolerations than today's would restart the simulator, which stands for the hardware.
    let tolerations = "--set=tolerations[0].operator=Exists";
    cluster
        .helm_with_chart(&chart, &["--set=image.tag=released", tolerations])
        .ok();
    for component in ["driver", "controller", "mps"] {
        wait_for_image(cluster, component, RELEASED_IMAGE);
    }
    wait_eq("GPUs", 2, || cluster.devices("node-a").len());
    cluster.wait_webhook();
}

/// This cannot use `wait_ready`, because the keeper stays out of date while it has tenants.
fn upgrade_to_today(cluster: &Cluster) {
    cluster.helm(&[]).ok();
    wait_for_image(cluster, "driver", TODAYS_IMAGE);
    wait_for_image(cluster, "controller", TODAYS_IMAGE);
    wait_eq("one registered driver", true, || {
        cluster.driver_pids().len() == 1 && cluster.driver_status()["registered"] == true
    });
    cluster.wait_webhook();
}

/// Waits until all of a component's pods are ready and have this image, and no other is left.
#[track_caller]
fn wait_for_image(cluster: &Cluster, component: &str, image: &str) {
    let is_ready_with_image = |pod: &Value| {
        pod["spec"]["containers"][0]["image"] == image
            && pod["status"]["containerStatuses"][0]["ready"] == true
    };
    wait_eq(&format!("{component} running {image}"), true, || {
        let pods = cluster.all_component_pods(component);
        !pods.is_empty() && pods.iter().all(is_ready_with_image)
    });
}

/// Waits until a claim for 6Gi is refused because the namespace already uses this much.
#[track_caller]
fn wait_for_budget_refusal(cluster: &TestCluster, used: &str) {
    let too_large = claim("too-large", one(share("6Gi", 0)));
    wait_text(&format!("asked: 6Gi, used: {used}, limit: 25Gi"), || {
        let admitted = cluster.dry_run(&cluster.ns, &too_large);
        admitted.err().unwrap_or("the claim was admitted".into())
    });
}

/// Returns the content of each ledger file by its name.
fn ledger_files(cluster: &Cluster) -> BTreeMap<String, String> {
    let read = |name: String| {
        let content = fs::read_to_string(cluster.file(LEDGER).join(&name)).unwrap();
        (name, content)
    };
    cluster.list_dir(LEDGER).into_iter().map(read).collect()
}

/// What changes if the keeper or MPS is restarted.
#[derive(Debug, PartialEq)]
struct MpsProcesses {
    keeper_pod_uid: Value,
    keeper_restarts: Value,
    pids: Vec<u32>,
}

impl MpsProcesses {
    fn of(cluster: &Cluster) -> Self {
        let keeper = &cluster.component_pods("mps")[0];
        Self {
            keeper_pod_uid: keeper["metadata"]["uid"].clone(),
            keeper_restarts: keeper["status"]["containerStatuses"][0]["restartCount"].clone(),
            pids: cluster.mps_pids(),
        }
    }
}

#[test]
fn an_upgrade_from_the_last_release_restarts_nothing_and_new_pods_start_beside_the_old() {
    wait_for_build();
    let cluster = TestCluster::dedicated(&["--gpus=t4:2", "--no-install"]);
    install_release(&cluster);

    // One GPU is taken whole, so every share lands on the other, under the same MPS server.
    cluster.add(budget("25Gi"));
    let whole_gpu = cluster
        .launch("whole", whole(1), HOLD_1GI)
        .loaded()
        .running();
    let old_share = cluster.tenant("old-share");
    let translated = pod(
        "translated",
        HOLD_1GI,
        json!({"limits": {GPU_MEMORY: "2Gi", GPU_MEMORY_LIMIT: "6Gi"}}),
    );
    let translated = cluster.add_pod(translated).loaded().running();
    wait_for_budget_refusal(&cluster, "19.5Gi");
    assert_has(&translated.start("gpu-load --memory 3Gi"), "allocated");
    old_share.exec("touch /dev/shm/before").ok();
    let mps = MpsProcesses::of(&cluster);
    assert_eq!(mps.pids.len(), 2, "a control daemon and a server");
    let ledger = ledger_files(&cluster);
    assert_eq!(ledger.len(), 3);
    let assert_nothing_restarted = || {
        for tenant in [&whole_gpu, &old_share, &translated] {
            tenant.assert_undisturbed();
        }
        assert_eq!(MpsProcesses::of(&cluster), mps);
        assert_has(&old_share.try_allocate("1Gi").ok(), "10 SMs");
        old_share.exec("ls /dev/shm/before").ok();
        assert_eq!(cluster.pids_of("gpu-load --memory 3Gi").len(), 1);
    };

    upgrade_to_today(&cluster);
    assert_nothing_restarted();
    assert_eq!(ledger_files(&cluster), ledger);
    wait_for_budget_refusal(&cluster, "19.5Gi");

    // The old keeper's tenants share a /dev/shm and the daemon's socket, so a new pod stays out.
    let new_share = cluster.tenant("new-share");
    assert_eq!(new_share.device(), old_share.device());
    assert_has(&new_share.wait_log("allocated"), "40 SMs");
    assert_has(&new_share.limits()["notes"].to_string(), "no MPS: ");
    new_share
        .exec("! grep tranche/mps /proc/self/mountinfo")
        .ok();
    assert_eq!(new_share.exec("ls -A /dev/shm").ok(), "");
    assert_eq!(new_share.exec(PRINT_TOTAL).ok(), "3072 MiB\n");

    // The old shim does not count, and NVML cannot tell under MPS.
    let idle_seconds = |pod: &Pod| {
        cluster.metric(
            "driver",
            &["claim_idle_seconds", &format!("pod=\"{}\"", pod.name)],
        )
    };
    wait_eq("figures for the new pod", 1, || {
        idle_seconds(&new_share).len()
    });
    assert_eq!(idle_seconds(&old_share), [0; 0]);

    wait_for_budget_refusal(&cluster, "22.5Gi");
    assert_nothing_restarted();
    new_share.assert_undisturbed();
    let mut old_claims_now = ledger_files(&cluster);
    old_claims_now.retain(|name, _| ledger.contains_key(name));
    assert_eq!(old_claims_now, ledger);

    // With no client left, the controller replaces the keeper. The time-sliced pod runs on.
    old_share.delete();
    translated.delete();
    wait_for_image(&cluster, "mps", TODAYS_IMAGE);
    cluster.wait_ready();
    assert_has(&cluster.tenant("last").wait_log("allocated"), "10 SMs");
    new_share.assert_undisturbed();
    cluster.clear();
}
