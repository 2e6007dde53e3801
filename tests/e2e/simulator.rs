//! Simulated pools.

use std::{fs, process::Command};

use crate::prelude::*;

#[test]
fn a_relabelled_node_gets_its_new_pool_and_one_without_a_pool_is_left_in_peace() {
    let pools = json!({
        "large": {"gpus": [{"model": "h100", "count": 2}]},
        "old": {"driverVersion": "470.256.02", "gpus": [{"name": "Tesla \"K80\" $(X)", "memory": "11441Mi"}]},
    });
    let c = Lease::with("t4", json!({"simulator": {"pools": pools}}));
    let relabel = |pool: Value, products: &[&str]| {
        c.patch(
            "Node",
            "",
            "node-a",
            json!({"metadata": {"labels": {"tranche.dev/simulated-pool": pool}}}),
        );
        let product = |gpu: &Value| gpu["attributes"]["productName"]["string"].clone();
        wait_eq("the published GPUs", products, || {
            c.devices("node-a").iter().map(product).collect::<Vec<_>>()
        });
    };
    relabel("large".into(), &["NVIDIA H100 80GB HBM3"; 2]);
    assert_eq!(
        c.devices("node-a")[0]["attributes"]["simulated"]["bool"],
        true
    );
    let pod = c
        .launch("p", whole(2), "exec gpu-load --memory 1Gi")
        .loaded()
        .running();
    let table = pod.exec("nvidia-smi").ok();
    assert_eq!(
        [
            table.matches("NVIDIA H100").count(),
            table.matches("gpu-load").count()
        ],
        [2, 1],
        "{table}"
    );
    pod.delete();

    relabel("old".into(), &["Tesla \"K80\" $(X)"]);
    assert_has(
        &c.scrape("driver", "/metrics"),
        r#"product="Tesla \"K80\" $(X)""#,
    );
    relabel(Value::Null, &[]);
    wait_eq("the simulator's files", [""; 0], || c.names(SIM_ROOT));
    c.restart_driver();
    assert_eq!(
        (
            c.list("ResourceSlice", "", "").len(),
            &c.driver_status()["problems"]
        ),
        (0, &json!([]))
    );
    relabel("default".into(), &["Tesla T4"]);
}

#[test]
fn a_node_with_a_real_gpu_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let card = dir.path().join("pci/0000:01:00.0");
    fs::create_dir_all(&card).unwrap();
    fs::write(card.join("vendor"), "0x10de\n")
        .and_then(|()| fs::write(card.join("class"), "0x030200\n"))
        .unwrap();
    let mut serve = Command::new(built().join("tranche-sim"));
    serve
        .current_dir(&dir)
        .args(["--root=root", "serve", "--gpus=t4", "--pci=pci"]);
    assert_has(&Ran::of(&mut serve, "").failed(), "has a real NVIDIA GPU");
}
