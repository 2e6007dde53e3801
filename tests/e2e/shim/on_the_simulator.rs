//! These tests run programs through the shim, on a 4Gi share of each of two simulated GPUs. The
//! programs are in `scenarios.py`, and many of them repeat failures that HAMi's users have
//! reported.

use tranche_api::units::Bytes;
use tranche_driver::{
    config::Config,
    enforce::shim::Limit,
    host::{
        filesystem::Host,
        root::{self, DriverRoot},
    },
};

use super::Installed;
use crate::prelude::*;

fn scenario(name: &str) {
    let sim = SimRoot::serve(&["--gpus=t4:3"]);
    let host = Host(sim.path().into());
    let config = Config::default();
    let location = root::locate(&host, &config).unwrap();
    let shim = Installed::new(&host, &DriverRoot::read(&host, &config, &location));
    let found = sim.driver(&["discover"], "").json();
    // The third GPU gets no share, so the shim has to leave it alone.
    for (index, device) in items(&found["devices"]).iter().take(2).enumerate() {
        let gpu_uuid = text(&device["offer"]["uuid"]).into();
        let limit = Limit {
            burst_bytes: None,
            has_driver: false,
            gpu_uuid,
            memory_bytes: Bytes::gib(4).0,
            context_bytes: Bytes::mib(104).0,
        };
        shim.files
            .add_share(&format!("share-{index}"), &limit)
            .unwrap();
    }
    shim.python("scenarios.py", name, &[]);
}

/// Defines a test for each function of `scenarios.py` that is named.
macro_rules! scenarios {
    ($($name:ident,)*) => {$(
        #[test]
        fn $name() {
            scenario(stringify!($name));
        }
    )*};
}

scenarios! {
    null_pointers_and_unknown_addresses_are_passed_on,
    the_old_forms_with_32_bit_sizes_are_counted,
    cycles_through_pools_do_not_drift,
    a_pool_that_keeps_freed_memory_is_charged_and_gives_way,
    memory_that_was_just_freed_on_a_stream_can_be_allocated_another_way,
    a_refusal_does_not_spoil_a_capture,
    a_refusal_does_not_spoil_a_recapture,
    large_code_is_charged_at_once_and_refused_beyond_the_share,
    an_executable_graph_is_charged,
    a_process_beyond_the_last_slot_gets_no_memory,
    a_pool_of_managed_memory_is_counted,
    processes_are_counted_together_on_overlayfs,
    virtual_memory_is_charged_to_its_own_device_until_its_last_use,
    the_end_of_a_context_refunds_its_blocks,
    a_whole_gpu_beside_shares_is_left_alone,
    eight_processes_that_start_together_stay_within_the_share,
    threads_that_race_get_exactly_the_share,
    a_process_killed_at_any_moment_blocks_nobody,
    a_forked_child_does_not_keep_its_dead_parents_count,
    the_limit_holds_with_an_empty_environment,
    a_damaged_usage_file_stops_no_program,
    it_starts_no_thread_and_keeps_no_descriptor,
}
