//! Each test takes the tracker through a series of snapshots and XIDs.

use std::sync::LazyLock;

use tranche_api::{
    device::{Sharing, Version},
    units::Bytes,
};

use super::*;
use crate::{
    config::Config,
    host::root::DriverRoot,
    inventory::{decision::TenantsByUuid, mps_trials::TrialOutcomes},
};

const UUID: &str = "GPU-1f3a9c20-0";

#[derive(Clone, Copy, Debug)]
enum Gpu {
    Idle,
    Computing,
    AwaitsReset,
    AsksForReset,
    RemapFailed,
    Unreadable,
    UnreadableUntilReset,
    Removed,
    ReportsXid(u64),
}

fn snapshot_of(state: Gpu) -> NvmlSnapshot {
    let mut snapshot = NvmlSnapshot::default();
    match state {
        Gpu::Removed => {}
        Gpu::Unreadable => snapshot.unreadable.push((0, "it is lost".into())),
        Gpu::UnreadableUntilReset => {
            snapshot.unreadable.push((0, "it needs a reset".into()));
            snapshot.reset_required.insert(0);
        }
        _ => snapshot.gpus.push(PhysicalGpu {
            uuid: UUID.into(),
            compute_capability: Version(7, 5, 0),
            usable_memory: Some(Bytes::gib(15)),
            compute_processes: matches!(state, Gpu::Computing).into(),
            awaits_reset: matches!(state, Gpu::AwaitsReset),
            remap_failed: matches!(state, Gpu::RemapFailed),
            recovery_action: match state {
                Gpu::AsksForReset => RecoveryAction::Reset,
                _ => RecoveryAction::None,
            },
            ..PhysicalGpu::default()
        }),
    }
    snapshot
}

/// A node with one GPU.
#[derive(Default)]
struct Node {
    has_tenant: bool,
    is_cordoned: bool,
    is_outdated: bool,
}

static NO_TRIALS: LazyLock<TrialOutcomes> = LazyLock::new(Default::default);

fn inputs<'a>(
    config: &'a Config,
    root: &'a DriverRoot,
    tenants: &'a TenantsByUuid,
) -> InventoryInputs<'a> {
    InventoryInputs {
        node: "n",
        config,
        root,
        has_cgroup_v2: true,
        no_mps: None,
        mps_trials: &NO_TRIALS,
        tenants,
        mig_minors: "",
        pcie_root: &|_| None,
        numa_node: &|_| None,
    }
}

fn check(steps: &[(u64, Gpu, &str)]) {
    check_on(Node::default(), steps);
}

/// Each step has a time in seconds, the GPU's state, and what the latest inventory then shows:
/// the GPU's fault or else its sharing, and whether it is released.
fn check_on(node: Node, steps: &[(u64, Gpu, &str)]) {
    let tenants: TenantsByUuid = node
        .has_tenant
        .then(|| (UUID.into(), Sharing::Mps.into()))
        .into_iter()
        .collect();
    let cordoned = node
        .is_cordoned
        .then(|| device_name(Kind::Gpu, UUID))
        .into_iter()
        .collect();
    let config = Config::default();
    let root = DriverRoot::default();
    let inputs = inputs(&config, &root, &tenants);
    let start = Instant::now();
    let mut tracker = Tracker::default();
    for &(seconds, state, expected) in steps {
        let now = start + Duration::from_secs(seconds);
        if let Gpu::ReportsXid(xid) = state {
            tracker.observe_xid(UUID, xid, &inputs.config.health, now);
        }
        if tracker.is_snapshot_due(now) {
            let observation = Observation {
                snapshot: (!tracker.releases_all_gpus()).then(|| snapshot_of(state)),
                released: &tracker.gpus_to_release().clone(),
                cordoned: &cordoned,
                is_outdated: node.is_outdated,
            };
            tracker.observe(observation, &inputs, now);
        }
        let shown = tracker.devices().first().map_or("gone".into(), |device| {
            let state = device
                .published
                .fault
                .as_deref()
                .unwrap_or(device.published.sharing.as_str());
            format!(
                "{state}{}",
                if device.is_released { ", released" } else { "" }
            )
        });
        assert_eq!(shown, expected, "at {seconds} s, {state:?}");
    }
}

#[test]
fn a_hardware_xid_shows_at_once_and_ends_after_a_quiet_minute() {
    check(&[
        (0, Gpu::Idle, "mps"),
        (1, Gpu::ReportsXid(31), "mps"),
        (2, Gpu::ReportsXid(48), "xid-48"),
        (61, Gpu::Idle, "xid-48"),
        (62, Gpu::Idle, "mps"),
    ]);
}

#[test]
fn a_faulty_gpu_stays_out_while_it_awaits_a_reset() {
    check(&[
        (0, Gpu::AwaitsReset, "mps"),
        (1, Gpu::ReportsXid(48), "xid-48"),
        (2, Gpu::AwaitsReset, "xid-48"),
        (100, Gpu::AwaitsReset, "xid-48, released"),
        (101, Gpu::AwaitsReset, "xid-48"),
        (200, Gpu::Idle, "xid-48, released"),
        (201, Gpu::Idle, "xid-48"),
        (260, Gpu::Idle, "mps"),
    ]);
}

#[test]
fn a_gpu_that_stops_answering_stays_listed_and_one_that_is_removed_does_not() {
    check(&[
        (0, Gpu::Idle, "mps"),
        (5, Gpu::Unreadable, "lost"),
        (500, Gpu::Unreadable, "lost"),
        (501, Gpu::Removed, "gone"),
    ]);
}

#[test]
fn only_a_process_that_was_there_at_the_start_keeps_mps_off() {
    check(&[
        (0, Gpu::Computing, "timeslice"),
        (4, Gpu::Idle, "timeslice"),
        (5, Gpu::Idle, "mps"),
        (10, Gpu::Computing, "mps"),
    ]);
}

#[test]
fn a_gpu_that_asks_for_a_reset_is_released_and_looked_at_again_each_minute() {
    check(&[
        (0, Gpu::AsksForReset, "needs-reset"),
        (1, Gpu::Unreadable, "needs-reset, released"),
        (60, Gpu::Idle, "needs-reset, released"),
        (61, Gpu::Idle, "needs-reset"),
        (120, Gpu::Idle, "mps"),
    ]);
}

#[test]
fn a_gpu_is_released_only_without_tenants() {
    for (has_tenant, suffix) in [(false, ", released"), (true, "")] {
        let node = || Node {
            has_tenant,
            ..Node::default()
        };
        for (node, gpu, shown) in [
            (
                Node {
                    is_cordoned: true,
                    ..node()
                },
                Gpu::Idle,
                "mps",
            ),
            (
                Node {
                    is_outdated: true,
                    ..node()
                },
                Gpu::Idle,
                "needs-reboot",
            ),
            (node(), Gpu::AsksForReset, "needs-reset"),
        ] {
            check_on(
                node,
                &[(0, gpu, shown), (1, gpu, &format!("{shown}{suffix}"))],
            );
        }
    }
}

#[test]
fn a_gpu_that_has_tenants_is_lost_even_if_it_was_never_seen() {
    let node = Node {
        has_tenant: true,
        ..Node::default()
    };
    check_on(
        node,
        &[
            (0, Gpu::Removed, "lost"),
            (1, Gpu::Idle, "lost"),
            (60, Gpu::Idle, "mps"),
        ],
    );
}

#[test]
fn a_gpu_that_answers_only_that_it_needs_a_reset_is_released_and_not_lost() {
    check(&[
        (0, Gpu::Idle, "mps"),
        (5, Gpu::UnreadableUntilReset, "needs-reset"),
        (6, Gpu::UnreadableUntilReset, "needs-reset, released"),
    ]);
}

#[test]
fn a_card_that_a_reset_cannot_cure_stays_out_and_is_not_released() {
    check(&[
        (0, Gpu::RemapFailed, "remap-failed"),
        (999, Gpu::RemapFailed, "remap-failed"),
    ]);
}

/// Each GPU is an index and the digit that its UUID repeats.
fn snapshot_with(gpus: &[(u32, &str)]) -> NvmlSnapshot {
    let card = |&(index, digit): &(u32, &str)| PhysicalGpu {
        index,
        uuid: format!("GPU-{}", digit.repeat(8)),
        minor: Some(index),
        ..snapshot_of(Gpu::Idle).gpus.remove(0)
    };
    NvmlSnapshot {
        gpus: gpus.iter().map(card).collect(),
        ..NvmlSnapshot::default()
    }
}

/// Shows the tracker two GPUs, of which the first is cordoned.
fn observe_two_gpus(tracker: &mut Tracker, config: &str, now: Instant) {
    let config = Config::parse(config.as_bytes()).unwrap();
    let observation = Observation {
        snapshot: Some(snapshot_with(&[(0, "a"), (1, "b")])),
        released: &GpuIndexes::new(),
        cordoned: &["gpu-aaaaaaaa".into()].into(),
        is_outdated: false,
    };
    tracker.observe(
        observation,
        &inputs(&config, &DriverRoot::default(), &TenantsByUuid::new()),
        now,
    );
}

#[test]
fn an_excluded_gpu_does_not_keep_nvml_open() {
    let mut tracker = Tracker::default();
    observe_two_gpus(
        &mut tracker,
        "gpus: [{gpu: 1, exclude: true}]",
        Instant::now(),
    );
    assert!(tracker.releases_all_gpus());
}

#[test]
fn a_gpu_that_takes_the_index_of_a_released_one_is_noticed_and_releasing_pauses() {
    let now = Instant::now();
    let mut tracker = Tracker::default();
    observe_two_gpus(&mut tracker, "", now);
    let released = tracker.gpus_to_release().clone();
    assert_eq!(released, [0].into());
    assert!(!tracker.detect_renumbering(&snapshot_with(&[(1, "b")]), &released, now));
    assert!(tracker.detect_renumbering(&snapshot_with(&[]), &released, now));
    assert!(tracker.detect_renumbering(&snapshot_with(&[(1, "a")]), &released, now));

    observe_two_gpus(&mut tracker, "", now);
    assert!(tracker.gpus_to_release().is_empty());
    observe_two_gpus(&mut tracker, "", now + RENUMBERING_PAUSE);
    assert_eq!(*tracker.gpus_to_release(), released);
}
