//! These tests check the simulator itself: that it follows a node's pool label, and that it keeps
//! off a node with a real GPU.

use std::{fs, process::Command};

use crate::prelude::*;

#[test]
fn a_relabelled_node_gets_its_new_pool_and_one_without_a_pool_reports_no_problem() {
    // The odd product name has to survive the chart, the command line and the metrics.
    let pools = json!({
        "large": {"gpus": [{"model": "h100", "count": 2}]},
        "old": {
            "driverVersion": "470.256.02",
            "gpus": [{"name": "Tesla \"K80\" $(X)", "memory": "11441Mi"}],
        },
    });
    let cluster = TestCluster::with_values("t4", json!({"simulator": {"pools": pools}}));
    let relabel = |pool: Value, products: &[&str]| {
        let patch = json!({"metadata": {"labels": {"tranche.dev/simulated-pool": pool}}});
        cluster.patch("Node", "", "node-a", patch);
        wait_eq("the published GPUs", products, || {
            cluster.device_fields("/attributes/productName/string")
        });
    };
    relabel("large".into(), &["NVIDIA H100 80GB HBM3"; 2]);
    assert_eq!(
        cluster.devices("node-a")[0]["attributes"]["simulated"]["bool"],
        true
    );
    let pod = cluster.launch("p", whole(2), HOLD_1GI).loaded().running();
    let table = pod.exec("nvidia-smi").ok();
    assert_eq!(table.matches("NVIDIA H100").count(), 2, "{table}");
    assert_eq!(table.matches("gpu-load").count(), 1, "{table}");
    pod.delete();

    relabel("old".into(), &["Tesla \"K80\" $(X)"]);
    assert_has(
        &cluster.scrape("driver", "/metrics"),
        r#"product="Tesla \"K80\" $(X)""#,
    );
    relabel(Value::Null, &[]);
    wait_eq("the simulator's files", [""; 0], || {
        cluster.list_dir(SIM_ROOT)
    });
    cluster.restart_driver();
    assert_eq!(cluster.list("ResourceSlice", "", "").len(), 0);
    assert_eq!(cluster.driver_status()["problems"], json!([]));
    relabel("default".into(), &["Tesla T4"]);
}

#[test]
fn a_node_with_a_real_gpu_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let card = dir.path().join("pci/0000:01:00.0");
    fs::create_dir_all(&card).unwrap();
    // These are NVIDIA's PCI vendor ID and the class of a 3D controller.
    fs::write(card.join("vendor"), "0x10de\n").unwrap();
    fs::write(card.join("class"), "0x030200\n").unwrap();
    let mut serve = Command::new(built().join("tranche-sim"));
    serve
        .current_dir(&dir)
        .args(["--root=root", "serve", "--gpus=t4", "--pci=pci"]);
    assert_has(
        &CommandOutput::of(&mut serve, "").failed(),
        "has a real NVIDIA GPU",
    );
}
