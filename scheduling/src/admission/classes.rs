//! This file checks DeviceClasses.

use std::cell::Cell;

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{
    device::{Kind, PublishedDevice},
    names::DRIVER,
};

use super::findings::{ADMISSION_COST_LIMIT, Findings};
use crate::{
    model::{Class, Gpu},
    selector::SelectorResult,
    state::ClusterState,
};

pub fn check_class(state: &ClusterState, class: &api::DeviceClass) -> Findings {
    let mut findings = Findings::default();
    let entries = class.spec.config.iter().flatten();
    findings.parse_configs(entries.filter_map(|entry| entry.opaque.as_ref()));

    let has_placeholders = state.cluster().placeholders(1) > 0;
    if has_placeholders && selects_placeholders(state, &Class::read(class)) {
        findings.warnings.push(format!(
            "this class selects placeholders, which are not GPUs, and pods that get one cannot \
             start; add device.attributes[\"{DRIVER}\"].type == \"gpu\""
        ));
    }
    findings
}

fn selects_placeholders(state: &ClusterState, class: &Class) -> bool {
    let placeholder = any_placeholder(state);
    let cel_cost_left = Cell::new(ADMISSION_COST_LIMIT);
    class.selectors.iter().all(|source| {
        let selector = state.selectors().get(source, &cel_cost_left);
        let result = selector.map(|selector| selector.test(&placeholder, &cel_cost_left));
        result == Some(SelectorResult::Yes)
    })
}

/// A published placeholder, or else one as the driver would publish it.
fn any_placeholder(state: &ClusterState) -> Gpu {
    let mut devices = state.nodes().iter().flat_map(|node| &node.gpus);
    if let Some(published) = devices.find(|gpu| gpu.placeholder) {
        return published.clone();
    }
    let device = PublishedDevice {
        kind: Kind::Placeholder,
        ..PublishedDevice::default()
    };
    Gpu::read(&device.to_device(state.cluster()))
}
