//! These tests check that MPS starts when a pod is bound. The kubelet prepares a pod's claims only
//! after it has mounted the pod's volumes, so a missing ConfigMap holds the pod between the two.

use crate::prelude::*;

fn add_pod_that_waits_for_a_volume<'a>(cluster: &'a TestCluster, name: &str) -> Pod<'a> {
    cluster.add(template(name, one(share("3Gi", 25))));
    let spec = json!({
        "volumes": [{"name": "late", "configMap": {"name": name}}],
        "containers": [with(
            container("main", HOLD_1GI, json!({"claims": [{"name": "gpu"}]})),
            json!({"volumeMounts": [{"name": "late", "mountPath": "/late"}]}),
        )],
    });
    cluster.add_pod(with(pod_from(name, HOLD_1GI, name), json!({"spec": spec})))
}

fn wait_server(cluster: &TestCluster) -> Vec<u32> {
    wait_eq("the MPS daemon and its server", 2, || {
        cluster.mps_pids().len()
    });
    cluster.mps_pids()
}

#[test]
fn mps_starts_before_the_prepare_and_stops_if_none_follows() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let never_started = add_pod_that_waits_for_a_volume(&cluster, "never");
    wait_server(&cluster);
    assert_eq!(cluster.list_dir(LEDGER), [""; 0]);
    never_started.delete();
    cluster.wait_clean();

    let late = add_pod_that_waits_for_a_volume(&cluster, "late");
    let server = wait_server(&cluster);
    cluster.kubectl("create configmap late", "").ok();
    let late = late.loaded();
    assert_eq!(cluster.mps_pids(), server);
    assert_has(&late.try_allocate("4Gi").failed(), "out of memory");
}

#[test]
fn a_server_that_was_started_for_a_deleted_pod_does_not_outlive_a_restart_of_the_driver() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = add_pod_that_waits_for_a_volume(&cluster, "never");
    wait_server(&cluster);
    cluster.signal("STOP", &cluster.driver_pids());
    pod.delete();
    cluster.restart_driver();
    cluster.wait_clean();
}
