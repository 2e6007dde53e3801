//! Imports every public path of the last release. The test is that this file compiles.
//!
//! Each module of the release has a block of its own, because some names occur in several modules.
#![allow(
    unused_imports,
    reason = "an import is all that it takes to check a path"
)]

mod api_cards {
    use tranche_api::cards::{
        CARDS, Card, DEFAULT_DRIVER, ModelError, architecture, cores_per_sm, find, made_up_uuid,
        parse_list,
    };
}

mod api_cluster {
    use tranche_api::cluster::{Cluster, OLDEST_MINOR, parse_minor};
}

mod api_config {
    use tranche_api::config::{
        API_VERSION, ConfigError, GpuConfig, KIND, Mode, Priority, Settings, settings,
    };
}

mod api_device {
    use tranche_api::device::{
        Kind, MPS_HEADROOM, Offer, Sharing, VOLTA, Version, default_shares, device_name,
    };
}

mod api_event {
    use tranche_api::event::{Notice, Subject};
}

mod api_names {
    use tranche_api::names::{
        BUDGET, CAPACITIES, CAPACITY_GATE, COMPONENT_LABEL, DRIVER, EXCLUSIVE_CLASS, GPU_MEMORY,
        GPU_MILLI, GPU_SM_PERCENT, MANAGED_BY_LABEL, MEMORY, MIG_CLASS, NO_ROOM_REASON, NVIDIA_GPU,
        READY_CONDITION, SHARED_CLASS, SHARES, SM_PERCENT, UNHEALTHY_TAINT, WITHDRAWN_ANNOTATION,
        bare,
    };
}

mod api_quantity {
    use tranche_api::quantity::{NotAQuantity, Quantity};
}

mod api_slices {
    use tranche_api::slices::{Change, plan, probe, slices};
}

mod api_status {
    use tranche_api::status::{
        ClaimUsage, DRIVER_PORT, DeviceStatus, NodeStatus, Problem, STATUS_PATH, Usage,
    };
}

mod api_text {
    use tranche_api::text::{clip, decode, plural, stable_hash};
}

mod api_units {
    use tranche_api::units::{Bytes, CONTEXT_ALLOWANCE, Capacity, MIN_SHARE};
}

mod cuda {
    use tranche_cuda::{Block, Context, Error, OUT_OF_MEMORY};
}

mod driver_cdi {
    use tranche_driver::cdi::{COMMON_NODES, PIPE_DIR, Part, Spec, Supply, parts, spec};
}

mod driver_config {
    use tranche_driver::config::{
        Config, Health, Rule, SharingChoice, Text, Watchdog, WatchdogMode,
    };
}

mod driver_grant {
    use tranche_driver::grant::{Refusal, entry, is_current, results};
}

mod driver_hook {
    use tranche_driver::hook::{Options, Record, arguments, install, list, outcomes, run};
}

mod driver_inventory {
    use tranche_driver::inventory::{
        Card, Circumstances, Device, Instance, Inventory, Survey, decide, problem,
    };
}

mod driver_keeper {
    use tranche_driver::keeper::run;
}

mod driver_keeper_protocol {
    use tranche_driver::keeper::protocol::{
        Holder, Incident, Request, Running, call, receive, send,
    };
}

mod driver_kubelet {
    use tranche_driver::kubelet::{Sockets, dra_socket};
}

mod driver_kubelet_dra {
    use tranche_driver::kubelet::dra::{
        Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest,
        NodePrepareResourcesResponse, NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest,
        NodeUnprepareResourcesResponse,
        dra_plugin_client::DraPluginClient,
        dra_plugin_server::{DraPlugin, DraPluginServer},
    };
}

mod driver_ledger {
    use tranche_driver::ledger::{Access, Book, Entry, Grant, Ledger, Locked, NoRoom};
}

mod driver_monitor {
    use tranche_driver::monitor::{InventoryReceiver, Monitor};
}

mod driver_mps {
    use tranche_driver::mps::{
        Control, Daemon, Error, Launch, Namespace, Protocol, SERVER, probe, wait,
    };
}

mod driver_mps_reply {
    use tranche_driver::mps::reply::{
        ServerState, confirms, memory, nothing, percent, pids, row, server_state,
    };
}

mod driver_paths {
    use tranche_driver::paths::{ClaimUid, Paths};
}

mod driver_plugin {
    use tranche_driver::plugin::{Options, run};
}

mod driver_publish {
    use tranche_driver::publish::{keep_published, probe, sync};
}

mod driver_report {
    use tranche_driver::report::{Means, event, prepared, refusal, write_status};
}

mod driver_root {
    use tranche_driver::root::{
        DriverRoot, Host, Library, Location, MPS_CONTROL, locate, searched_roots, triplet,
    };
}

mod driver_selftest {
    use tranche_driver::selftest::{Options, Report, run};
}

mod driver_selftest_tenant {
    use tranche_driver::selftest::tenant::{Tenant, serve};
}

mod driver_watchdog {
    use tranche_driver::watchdog::{DeviceReading, Pod, Pods, Readings};
}

mod driver_watchdog_cgroup {
    use tranche_driver::watchdog::cgroup::{container_ids, own_path, start_time};
}

mod controller_admit {
    use tranche_controller::admit::{
        Findings, check_claim, check_class, check_pod, memory_fault, percent_fault,
    };
}

mod controller_budget {
    use tranche_controller::budget::{
        Exceeded, RESERVATION_SECONDS, Reservation, check, cost, limit, of, reserved, used,
    };
}

mod controller_eval {
    use tranche_controller::eval::{
        Against, Answer, Evaluator, FUEL, Fit, Matcher, Need, Pick, Selector, Selectors, Suit,
    };
}

mod controller_explain {
    use tranche_controller::explain::{
        Explanation, Reason, Standing, candidates, explain, standing,
    };
}

mod controller_place {
    use tranche_controller::place::{
        Arrival, GATE, PLACEMENT_ANNOTATION, Planner, Strategy, advice, gate,
    };
}

mod controller_place_pace {
    use tranche_controller::place::pace::Queue;
}

mod controller_repair {
    use tranche_controller::repair::{Step, step};
}

mod controller_run {
    use tranche_controller::run::{Options, has_consumable_capacity, run};
}

mod controller_run_uninstall {
    use tranche_controller::run::uninstall::{check_unused, clean_up};
}

mod controller_translate {
    use tranche_controller::translate::{
        ASKS_ANNOTATION, Amount, Ask, Filter, SIZES_ANNOTATION, Settings, Sizes, read_asks,
        template_pointer, translate_pod, translate_workload,
    };
}

mod controller_translate_templates {
    use tranche_controller::translate::templates::{Plan, plan};
}

mod controller_world {
    use tranche_controller::world::{
        Advice, Alternative, Amounts, Attribute, Booking, Card, Claim, ClaimRef, Class, Constraint,
        Demand, Gpu, IDENTITY, Key, Machine, Model, Node, OpenClaim, Pod, Policy, Reach, Request,
        Resources, Taint, Template, Toleration, Tracked, Use, Waiting, Wants, World, barring,
        fingerprint, in_namespace, quantity, sub_requests,
    };
}

mod tests_library {
    use tranche_tests::{
        Cluster, LEDGER, Lease, Pod, Ran, SIM_ROOT, SimRoot, assert_has, built, checkout, items,
        text, tool, wait_eq, wait_for, wait_text,
    };
}

mod tests_manifest {
    use tranche_tests::manifest::{
        IDLE, IMAGE, allocation, claim, class, container, one, pod, pod_from, pod_using, selecting,
        selectors, share, template, whole, with, workload,
    };
}
