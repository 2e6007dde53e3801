//! Tests that a program which was written against the last release's crates still compiles and
//! works. The paths here are the old ones on purpose, and must not be updated.
//!
//! `hack/build-released` names the release, and also compiles its own programs against our crates.
#![allow(deprecated, reason = "the old paths are what is tested")]

mod paths;
mod signatures;

use serde_json::json;
use tranche_api::units::Bytes;
use tranche_controller::translate::{
    ASKS_ANNOTATION, Amount, Settings, read_asks, translate_pod, translate_workload,
};
use tranche_driver::{
    ledger::{Access, Book, Entry},
    watchdog::cgroup,
};
use tranche_tests::{assert_has, manifest, text};

const LEDGER_FILE: &[u8] = include_bytes!("../../driver/fixtures/ledger-v1");
const SETTINGS: Settings = Settings {
    replicas: 0,
    max_devices: 8,
};

#[test]
fn released_paths_decode_a_ledger_file_and_add_up_what_it_books() {
    let entry = Entry::decode(LEDGER_FILE).unwrap();
    assert_eq!(entry.name, "trainer-gpu");
    assert_eq!(entry.grants[0].access, Access::Mps);
    assert_eq!(entry.grants[0].memory_limit(), Bytes::gib(3));

    let mut book = Book::default();
    book.insert(entry.into());
    assert_eq!(book.booked("gpu-1f3a9c20").memory, Bytes::gib(3));
    assert!(Entry::decode(&LEDGER_FILE[..100]).is_err());
}

#[test]
fn released_paths_translate_a_pod() {
    let limits = json!({"limits": {"tranche.dev/gpu-memory": "2Gi"}});
    let mut pod = manifest::pod("p", "", limits);
    translate_pod(&mut pod, SETTINGS).unwrap();

    let asks = read_asks(text(&pod["metadata"]["annotations"][ASKS_ANNOTATION]));
    let template = text(&pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]);
    assert_eq!(asks[template].amount, Amount::Memory(Bytes::gib(2)));
}

#[test]
fn released_paths_refuse_a_workload_with_a_message() {
    let limits = json!({"limits": {"tranche.dev/gpu-memory": "2100"}});
    let mut deployment = manifest::workload("Deployment", 1, manifest::pod("p", "", limits));
    let refusal = translate_workload(&mut deployment, None, SETTINGS).unwrap_err();
    assert_has(&refusal, "write tranche.dev/gpu-memory: 2100Mi");
}

#[test]
fn released_paths_find_the_container_in_a_cgroup_file() {
    let id = "ab12".repeat(16);
    let file = format!("0::/kubepods.slice/cri-containerd-{id}.scope\n");
    assert_eq!(cgroup::container_ids(&file).collect::<Vec<_>>(), [&id]);
}
