//! This test checks the stand-in pods, by themselves and under doubles of the autoscalers.

use tranche_tests::autoscaling::{FanOut, OPTIONS};

use crate::prelude::*;

fn gpus_asked(cluster: &TestCluster) -> Vec<Value> {
    let gpus =
        |pod: &Value| pod["spec"]["containers"][0]["resources"]["limits"][NVIDIA_GPU].clone();
    cluster.stand_ins().iter().map(gpus).collect()
}

#[test]
fn waiting_pods_get_just_the_nodes_that_they_need_from_zero() {
    let cluster = TestCluster::dedicated(&OPTIONS);
    cluster.wait_webhook();
    let of_plugin = json!({"cpu": "64", "memory": "256Gi", "pods": "110", NVIDIA_GPU: "8"});
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "of-plugin", "labels": {"kubernetes.io/hostname": "of-plugin"}},
        "status": {"capacity": of_plugin, "allocatable": of_plugin},
    });
    cluster.create("", &node);
    cluster.create("", &json!({"kind": "Node", "metadata": {"name": "of-dra"}}));
    let pool = json!({"name": "of-dra", "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": NVIDIA_DRIVER, "nodeName": "of-dra", "pool": pool});
    cluster.create(
        "",
        &json!({"kind": "ResourceSlice", "metadata": {"name": "of-dra"}, "spec": spec}),
    );
    for name in ["of-plugin", "of-dra"] {
        wait_eq("the label", "true", || {
            cluster.get("Node", "", name)["metadata"]["labels"][DEVICE_PLUGIN_LABEL].clone()
        });
    }
    cluster.patch("Node", "", "of-plugin", json!({"spec": {"taints": null}}));
    let quarter = pod_with_limits("quarter", json!({NVIDIA_GPU: "0.25"}));
    cluster.add(workload("Deployment", 7, quarter.clone()));
    cluster.add(pod_with_limits("huge", json!({GPU_MEMORY: "1Ti"})));
    let held_back = cluster.another_namespace(json!({}));
    cluster.create(&held_back, &budget("1Gi"));
    cluster.create(&held_back, &workload("Deployment", 3, quarter));
    cluster.wait_pods(0, 8);
    wait_eq("the stand-ins' GPUs", ["1", "1"], || gpus_asked(&cluster));

    // The need goes while no controller runs, so the next leader finds stand-ins that it never made.
    cluster.scale_controller(0);
    cluster.clear();
    assert_eq!(cluster.stand_ins().len(), 2);
    cluster.scale_controller(1);
    wait_eq("stand-ins", 0, || cluster.stand_ins().len());
    cluster.wait_webhook();

    // The first starts with nothing known of the nodes, and the second with what the first has shown.
    for autoscaler in ["karpenter", "cluster-autoscaler"] {
        let fan_out = cluster.fan_out(&cluster.ns, autoscaler, "t4:2", 45);
        assert_eq!(
            fan_out,
            FanOut {
                nodes: 3,
                launched: 3
            },
            "{autoscaler}"
        );
    }
}
