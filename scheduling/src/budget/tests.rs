use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1 as core,
    resource::v1::{ResourceClaim, ResourceClaimTemplate},
};
use serde_json::{Value, json};
use tranche_api::units::Bytes;

use super::*;
use crate::{
    model::OwnerPod,
    state::{ClusterState, fixtures::*},
};

const T4_MIB: u64 = 14848;

fn used(state: &ClusterState, namespace: &str) -> Bytes {
    Usage::of_claims(&Charges::new(state), namespace)
        .total()
        .memory
}

#[test]
fn a_whole_gpu_counts_as_the_largest_that_it_could_get() {
    let spec = claim_spec(whole_gpus(2)).into();
    let charge = Charges::new(&cluster(&["t4:2", "m4000"]))
        .of_spec(&spec)
        .charge;
    assert_eq!(charge.memory, Bytes::mib(2 * T4_MIB));
}

#[test]
fn without_any_gpu_whole_ones_are_admitted_by_the_sizes_to_come_or_else_one_at_a_time() {
    for (expected_mib, expected) in [(Some(T4_MIB), 4), (None, 1)] {
        let mut state = cluster(&[]);
        expected_mib
            .into_iter()
            .for_each(|mib| state.expect_gpu_size(mib));
        set_budget(&mut state, "gpu-memory", "64Gi");
        let mut reservations = BTreeMap::new();
        let admitted = (0..9).filter(|number| {
            reserve(
                &state,
                &mut reservations,
                &number.to_string(),
                whole_gpus(1),
                None,
            )
        });
        assert_eq!(admitted.count(), expected);
    }
}

#[test]
fn an_allocation_is_refused_if_its_gpu_is_larger_than_the_budget() {
    let mut state = cluster(&["t4"]);
    let claim = state.allocate_exclusive("n0", "g0", "14848Mi");
    for (limit, is_allowed) in [("15Gi", true), ("10Gi", false)] {
        set_budget(&mut state, "gpu-memory", limit);
        assert_eq!(
            check_allocation(&state, &claim, &state.claims()[&claim]).is_ok(),
            is_allowed
        );
    }
}

#[test]
fn a_claim_that_is_tried_again_and_again_counts_once() {
    let mut state = cluster(&["t4"]);
    set_budget(&mut state, "gpu-memory", "8Gi");
    add_template_of_2_gib(&mut state);
    add_pair(&mut state, "p", "");
    let mut reservations = BTreeMap::new();
    for number in 0..9 {
        reserve(
            &state,
            &mut reservations,
            &number.to_string(),
            share_of("2Gi"),
            Some("p"),
        );
    }
    assert_eq!(admit_share(&state, &reservations, "4Gi"), Ok(()));
}

fn new_claim(name: &str, devices: Value, pod: Option<&str>) -> NewClaim {
    NewClaim {
        key: key(name),
        spec: claim_spec(devices).into(),
        owner: pod.map(owner),
    }
}

fn add_template_of_2_gib(state: &mut ClusterState) {
    state.apply::<ResourceClaimTemplate>(&parse(json!({
        "metadata": {"namespace": "ns", "name": "two"},
        "spec": {"spec": {"devices": share_of("2Gi")}},
    })));
}

#[test]
fn an_exclusive_claim_counts_as_its_gpu_or_else_as_what_it_was_allocated() {
    let mut state = cluster(&["t4"]);
    state.allocate_exclusive("n0", "g0", "12Gi");
    assert_eq!(used(&state, "ns"), Bytes::mib(T4_MIB));

    let mut unpublished = cluster(&[]);
    unpublished.allocate_exclusive("n0", "g0", "12Gi");
    assert_eq!(used(&unpublished, "ns"), Bytes::gib(12));
}

fn reservation(name: &str, gib: u64) -> (String, ClaimReservation) {
    let stored = json!({"namespace": "ns", "name": name, "bytes": gib << 30, "expires": 0});
    (name.into(), parse(stored))
}

fn admit_share(
    state: &ClusterState,
    reservations: &BTreeMap<String, ClaimReservation>,
    memory: &str,
) -> Result<(), String> {
    let admitted = admit(
        state,
        &new_claim("c", share_of(memory), None),
        reservations,
        0,
    );
    admitted.map(drop).map_err(|error| error.to_string())
}

#[test]
fn held_waiting_and_reserved_memory_each_count_once() {
    let mut state = cluster(&["t4"]);
    set_budget(&mut state, "gpu-memory", "8Gi");
    let held = state.allocate("n0", "g0", "3Gi", 0);
    state.add_pending_pod(share_of("2Gi"));
    let reservations = BTreeMap::from([reservation(held.name(), 3), reservation("new", 1)]);

    assert_eq!(admit_share(&state, &reservations, "2Gi"), Ok(()));
    assert_eq!(
        admit_share(&state, &reservations, "3Gi").unwrap_err(),
        "exceeded quota gpu: requests.tranche.dev/gpu-memory asked: 3Gi, used: 6Gi, limit: 8Gi"
    );
    state.delete::<ResourceClaim>(held);
    assert_eq!(admit_share(&state, &reservations, "5Gi"), Ok(()));
}

#[test]
fn a_claim_that_is_deleted_after_its_budget_does_not_count_against_the_next_one() {
    let mut state = cluster(&["t4"]);
    let held = state.allocate("n0", "g0", "3Gi", 0);
    let reservations = BTreeMap::from([reservation(held.name(), 3)]);
    state.delete::<ResourceClaim>(held.clone());
    set_budget(&mut state, "gpu-memory", "8Gi");
    state.forget_older_deletions();
    assert_eq!(admit_share(&state, &reservations, "8Gi"), Ok(()));
    state.forget_older_deletions();
    assert!(!state.was_deleted(held.name()));
}

fn set_budget(state: &mut ClusterState, resource: &str, limit: &str) {
    state.apply::<core::ResourceQuota>(&parse(json!({
        "metadata": {"namespace": "ns", "name": "gpu"},
        "spec": {"hard": {format!("requests.tranche.dev/{resource}"): limit}},
    })));
}

fn owner(name: &str) -> OwnerPod {
    OwnerPod {
        name: name.into(),
        uid: name.into(),
    }
}

/// Admits a claim, and stores its reservation under its name.
fn reserve(
    state: &ClusterState,
    reservations: &mut BTreeMap<String, ClaimReservation>,
    name: &str,
    devices: Value,
    pod: Option<&str>,
) -> bool {
    let result = admit(state, &new_claim(name, devices, pod), reservations, 0);
    result
        .map(|reservation| reservations.extend(reservation.map(|each| (name.into(), each))))
        .is_ok()
}

#[test]
fn budgets_on_sms_and_on_whole_gpus_count_every_way_of_asking() {
    let quarter = share(json!({"memory": "1Gi", "smPercent": "25"}));
    for (resource, limit, devices, expected) in [
        ("sm-percent", "100", quarter.clone(), 4),
        ("sm-percent", "250", whole_gpus(1), 2),
        ("sm-percent", "0", share_of("1Gi"), 9),
        ("whole-gpus", "5", whole_gpus(2), 2),
        ("whole-gpus", "1", share(json!({})), 1),
        ("whole-gpus", "0", quarter, 9),
    ] {
        let mut state = cluster(&["t4:2"]);
        set_budget(&mut state, resource, limit);
        let mut reservations = BTreeMap::new();
        let admitted = (0..9).filter(|number| {
            reserve(
                &state,
                &mut reservations,
                &number.to_string(),
                devices.clone(),
                None,
            )
        });
        assert_eq!(admitted.count(), expected, "{resource}: {devices}");
    }
}

fn add_claim(state: &mut ClusterState, name: &str, pod: &str, devices: Value, status: Value) {
    let owners =
        [json!({"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod, "controller": true})];
    state.apply::<ResourceClaim>(&parse(json!({
        "metadata": {"namespace": "ns", "name": name, "uid": name, "ownerReferences": owners},
        "spec": {"devices": devices},
        "status": status,
    })));
}

fn add_pair(state: &mut ClusterState, name: &str, node: &str) {
    let claims = ["a", "b"].map(|name| json!({"name": name, "resourceClaimTemplateName": "two"}));
    state.apply::<core::Pod>(&parse(json!({
        "metadata": {"namespace": "ns", "name": name, "uid": name},
        "spec": {"containers": [], "resourceClaims": claims, "nodeName": node},
    })));
}

#[test]
fn the_first_claim_of_a_pod_takes_the_budget_for_all_whether_it_has_been_seen_or_not() {
    for is_seen in [false, true] {
        let mut state = cluster(&["t4"]);
        set_budget(&mut state, "gpu-memory", "6Gi");
        add_template_of_2_gib(&mut state);
        add_pair(&mut state, "first", "");
        add_pair(&mut state, "second", "");
        let mut reservations = BTreeMap::new();
        assert!(reserve(
            &state,
            &mut reservations,
            "first-a",
            share_of("2Gi"),
            Some("first")
        ));
        if is_seen {
            add_claim(&mut state, "first-a", "first", share_of("2Gi"), json!({}));
            reservations.clear();
        }
        assert!(!reserve(
            &state,
            &mut reservations,
            "second-a",
            share_of("2Gi"),
            Some("second")
        ));
        assert!(reserve(
            &state,
            &mut reservations,
            "first-b",
            share_of("2Gi"),
            Some("first")
        ));
        // A claim that only names the pod as its owner gets no part of that.
        assert!(!reserve(
            &state,
            &mut reservations,
            "forged",
            share_of("3Gi"),
            Some("first")
        ));
    }
}

#[test]
fn a_claim_counts_as_its_largest_alternative_until_its_own_pod_is_bound() {
    let alternatives = [
        json!({"name": "whole", "deviceClassName": "exclusive.gpu.tranche.dev"}),
        json!({"name": "small", "deviceClassName": "shared.gpu.tranche.dev", "capacity": {"requests": {"memory": "1Gi"}}}),
    ];
    let devices = json!({"requests": [{"name": "gpu", "firstAvailable": alternatives}]});
    let status =
        json!({"allocation": {"devices": {"results": [allocation_result("n0", "g0", "1Gi", 0)]}}});
    let mut state = cluster(&["t4"]);
    add_claim(&mut state, "flex", "p", devices, status);
    assert_eq!(used(&state, "ns"), Bytes::mib(T4_MIB));
    add_pair(&mut state, "p", "n0");
    assert_eq!(used(&state, "ns"), Bytes::gib(1));
}

#[test]
fn only_what_is_allocated_beyond_the_limit_is_reported() {
    let mut state = cluster(&["t4"]);
    set_budget(&mut state, "gpu-memory", "4Gi");
    state.allocate("n0", "g0", "4Gi", 0);
    state.add_pending_pod(share_of("2Gi"));
    assert_eq!(quota_events(&state), []);
    state.allocate("n0", "g0", "1Gi", 0);
    assert!(quota_events(&state)[0].message.contains("hold 5Gi"));
}

#[test]
fn a_reservation_of_each_release_opens_whole_and_keeps_its_keys() {
    let first = json!({"namespace": "ns", "name": "c", "bytes": 1024, "expires": 7});
    let read: ClaimReservation = parse(first);
    assert_eq!((read.bytes, read.expires, read.pod), (Bytes(1024), 7, None));

    let second = json!({
        "namespace": "ns", "name": "c", "bytes": 1024, "expires": 7, "smPercent": 25, "wholeGpus": 1,
        "pod": {"name": "p", "uid": "u"},
        "podTotal": {"memory": 2048, "smPercent": 50, "wholeGpus": 2},
    });
    assert_eq!(json!(parse::<ClaimReservation>(second.clone())), second);
}
