//! These tests check that running pods are safe while Kubernetes, the node or the chart changes
//! under them.

use std::time::{Duration, Instant};

use crate::prelude::*;

fn stop_the_api_for_a_minute(cluster: &Cluster) {
    // Kubernetes' own clients would back off, and take up to another minute to come back.
    let clients = ["kubelet ", "kube-scheduler ", "kube-controller-manager "]
        .map(|name| cluster.pids_of(name))
        .concat();
    assert_eq!(clients.len(), 3);
    let pods = ["driver", "controller"]
        .map(|name| cluster.component_pods(name))
        .concat();
    let processes = || {
        cluster.pids(|command| {
            command.starts_with("tranche-driver plugin")
                || command.starts_with("tranche-controller run")
        })
    };
    let before = processes();
    cluster.signal("STOP", &clients);
    cluster.stop("apiserver");
    // The length of the outage is itself the fault that is tested.
    let stopped = Instant::now();
    wait_eq("the outage being over", true, || {
        pods.iter().for_each(|pod| cluster.assert_live(pod));
        stopped.elapsed() > Duration::from_secs(60)
    });
    cluster.start("apiserver");
    wait_for("the API server", || {
        cluster.request("GET", "/readyz", &Value::Null)
    });
    cluster.signal("CONT", &clients);
    assert_eq!(processes(), before);
}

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
        if component == "apiserver" {
            stop_the_api_for_a_minute(&cluster);
        } else {
            cluster.stop(component);
            cluster.start(component);
        }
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
fn uninstalling_is_refused_harmlessly_until_the_last_claim_has_gone_and_then_leaves_nothing() {
    let replace_plugin = "--set=translate.replicas=1";
    let cluster = TestCluster::dedicated(&["--gpus=t4", replace_plugin]);
    let pod = cluster
        .add_pod(pod("p", HOLD_1GI, json!({"limits": {GPU_MEMORY: "2Gi"}})))
        .loaded();
    let uninstall = || cluster.sh("helm uninstall tranche -n tranche-system --timeout=120s");
    assert_has(&uninstall().failed(), "GPUs are still held by 1 claim");
    let status = || {
        cluster
            .sh("helm status tranche -n tranche-system -o json")
            .json()["info"]["status"]
            .clone()
    };
    assert_eq!(status(), "deployed");
    cluster.helm(&[replace_plugin]).ok();

    // Without a controller, the refusal comes later, and names the step that undoes it.
    cluster.scale_controller(0);
    let step = "helm rollback tranche 2 --namespace tranche-system";
    assert_has(&uninstall().failed(), step);
    cluster.sh(step).ok();
    assert_eq!(status(), "deployed");
    pod.assert_undisturbed();

    pod.delete();
    cluster.wait_clean();
    let node = || cluster.sh("kubectl get node node-a -o json").ok();
    wait_text(NVIDIA_GPU, node);
    uninstall().ok();
    assert!(!node().contains("nvidia.com/"), "{}", node());
    assert_eq!(cluster.list("RuntimeClass", "", "").len(), 0);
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
fn tranche_is_upgraded_and_its_tenants_end_on_a_node_that_an_administrator_has_tainted() {
    let mut cluster = TestCluster::new("t4");
    let tenant = cluster.tenant("tenant");
    let taint = |taints| cluster.patch("Node", "", "node-a", json!({"spec": {"taints": taints}}));
    let old = cluster.driver_pids();
    taint(json!([{"key": "example.com/repairs", "effect": "NoSchedule"}]));
    cluster
        .helm(&[
            "--set=simulator.pools.default.gpus[0].model=t4",
            "--set=log.level=debug",
        ])
        .ok();
    wait_eq("a new driver", true, || {
        ![vec![], old.clone()].contains(&cluster.driver_pids())
    });
    tenant.delete();
    cluster.wait_clean();
    cluster.wait_ready();
    taint(json!(null));
    cluster.forget_values();
}
