//! `tranche-driver selftest`, on the simulator.

use std::process::{Command, Stdio};

use crate::prelude::*;

fn checks(ran: &Ran, outcome: &str) -> Vec<String> {
    let report = ran.json();
    items(&report["checks"])
        .iter()
        .filter(|line| line["outcome"] == outcome)
        .map(|line| text(&line["check"]).into())
        .collect()
}

#[test]
fn it_passes_on_the_simulator_and_fails_when_limits_are_ignored() {
    let root = SimRoot::serve(&["--gpus=t4"]);
    let passed = root.driver(&["selftest", "--json", "--change-compute-mode"], "");
    assert_eq!(
        (passed.code, checks(&passed, "pass").len(), &passed.json()["simulated"]),
        (Some(0), 9, &json!(true)),
        "{passed:?}"
    );
    root.inject("ignore-limits");
    let failed = root.driver(&["selftest", "--json"], "");
    assert_eq!(checks(&failed, "fail"), ["memory limit", "SM cap", "unequal tenants", "second UID"]);
    assert_eq!(failed.code, Some(1));
}

#[test]
fn it_refuses_a_busy_gpu_and_skips_mps_on_an_old_one() {
    let root = SimRoot::serve(&["--gpus=t4,m4000"]);
    let libraries = root.path().join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let mut load = Command::new(built().join("gpu-load"));
    let mut load = load
        .args(["--memory=1Gi", "--seconds=120"])
        .env("LD_LIBRARY_PATH", libraries)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    wait_text("gpu-load", || Ran::of(&mut Command::new(root.path().join("usr/bin/nvidia-smi")), "").out);
    assert_has(&root.driver(&["selftest"], "").failed(), "GPU 0 is busy");
    assert_has(&root.driver(&["selftest", "--gpu=1"], "").ok(), "SKIP  MPS");
    load.kill().and_then(|()| load.wait()).unwrap();
}
