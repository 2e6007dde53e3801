//! These tests run `tranche-driver selftest` on the simulator.

use crate::prelude::*;

/// Returns the names of the checks in a JSON report that have this outcome.
pub fn checks_with<'a>(report: &'a Value, outcome: &str) -> Vec<&'a str> {
    items(&report["checks"])
        .iter()
        .filter(|line| line["outcome"] == outcome)
        .map(|line| text(&line["check"]))
        .collect()
}

#[test]
fn it_passes_on_the_simulator_and_fails_when_limits_are_ignored() {
    let root = SimRoot::serve(&["--gpus=t4"]);
    let passed = root.driver(&["selftest", "--json", "--change-compute-mode"], "");
    let report = passed.json();
    assert_eq!(passed.code, Some(0), "{passed:?}");
    assert_eq!(checks_with(&report, "pass").len(), 11, "{passed:?}");
    assert_eq!(report["simulated"], true, "{passed:?}");

    root.inject("ignore-limits");
    let failed = root.driver(&["selftest", "--json"], "");
    assert_eq!(
        checks_with(&failed.json(), "fail"),
        ["memory limit", "SM cap", "unequal tenants", "second UID"]
    );
    assert_eq!(failed.code, Some(1));
}

#[test]
fn each_trial_fails_on_a_driver_that_does_not_keep_tenants_apart() {
    let report_on = |root: &SimRoot| root.driver(&["selftest", "--json"], "").json();
    let old = SimRoot::serve(&["--gpus=t4", "--driver-version=570.148.08"]);
    assert_eq!(
        checks_with(&report_on(&old), "fail"),
        ["trial: own /dev/shm"]
    );

    let new = SimRoot::serve(&["--gpus=t4", "--driver-version=615.71.09"]);
    assert!(checks_with(&report_on(&new), "pass").contains(&"trial of protocol 3: gate"));
    new.inject("new-mps-handshake");
    assert_eq!(
        checks_with(&report_on(&new), "fail"),
        ["trial: gate", "trial of protocol 3: gate"]
    );
}

#[test]
fn it_refuses_a_busy_gpu_and_skips_mps_on_an_old_one() {
    let root = SimRoot::serve(&["--gpus=t4,m4000"]);
    let _load = root.hold("1Gi");
    assert_has(&root.driver(&["selftest"], "").failed(), "GPU 0 is busy");
    assert_has(&root.driver(&["selftest", "--gpu=1"], "").ok(), "SKIP  MPS");
}
