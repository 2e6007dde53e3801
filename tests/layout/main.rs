//! Tests that imports run in one direction, both within each crate and between the crates.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod circles;
mod imports;
mod modules;
mod workspace;

use std::fs;

use tranche_tests::checkout;

#[test]
fn layout_has_no_import_circle() {
    let roots = workspace::crate_roots(checkout());
    assert!(roots.iter().any(|root| root.ends_with("driver/src/lib.rs")));
    let mut report = String::new();
    for root in roots {
        for circle in circles::find(&root, &|path| fs::read_to_string(path).ok()) {
            report += &format!("{}: {circle}\n", root.display());
        }
    }
    assert!(
        report.is_empty(),
        "these modules import each other:\n{report}"
    );
}

#[track_caller]
fn assert_builds_without(package: &str, unwanted: &str) {
    let dependencies = workspace::dependencies(checkout(), package);
    // Every package uses this one, so its absence would mean that Cargo's output was misread.
    assert!(dependencies.contains("tranche-api"), "{dependencies:?}");
    assert!(
        !dependencies.contains(unwanted),
        "{package} depends on {unwanted}; see: cargo tree --package {package} --invert {unwanted}"
    );
}

#[test]
fn layout_keeps_the_controller_out_of_the_kubectl_plugin_and_the_driver() {
    assert_builds_without("kubectl-tranche", "tranche-controller");
    assert_builds_without("tranche-driver", "tranche-controller");
}

#[test]
fn layout_keeps_the_api_client_and_the_async_runtime_out_of_scheduling() {
    assert_builds_without("tranche-scheduling", "kube-client");
    assert_builds_without("tranche-scheduling", "tokio");
}
