//! This file reads DeviceClasses, and knows the three that the chart installs.

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{
    config::{ClaimSharing, GpuConfig, Mode},
    names::{DRIVER, EXCLUSIVE_CLASS, MIG_CLASS, SHARED_CLASS},
};

use super::claim_spec::cel_expressions;

#[derive(Clone, Debug)]
pub struct Class {
    pub selectors: Vec<String>,
    /// Whether its selectors or its configuration name our driver.
    pub ours: bool,
    pub mode: Mode,
    pub sharing: ClaimSharing,
    /// The extended resource, such as `nvidia.com/gpu`, that Kubernetes serves from it.
    pub extended_resource: Option<String>,
}

impl Class {
    pub fn read(class: &api::DeviceClass) -> Self {
        let selectors = cel_expressions(&class.spec.selectors);
        let mut read = Self {
            ours: selectors.iter().any(|selector| selector.contains(DRIVER)),
            selectors,
            mode: Mode::default(),
            sharing: ClaimSharing::default(),
            extended_resource: class.spec.extended_resource_name.clone(),
        };
        let entries = class.spec.config.iter().flatten();
        for opaque in entries.filter_map(|entry| entry.opaque.as_ref()) {
            if opaque.driver != DRIVER {
                continue;
            }
            read.ours = true;
            if let Ok(config) = GpuConfig::parse(&opaque.parameters.0) {
                read.mode = config.mode.unwrap_or(read.mode);
                read.sharing = config.sharing.unwrap_or(read.sharing);
            }
        }
        read
    }

    /// The class of this name that the chart installs, if there is one.
    pub fn builtin(name: &str) -> Option<Self> {
        let (kind, mode) = match name {
            SHARED_CLASS => ("gpu", Mode::Shared),
            EXCLUSIVE_CLASS => ("gpu", Mode::Exclusive),
            MIG_CLASS => ("mig", Mode::Exclusive),
            _ => return None,
        };
        let selector = format!(
            "device.driver == \"{DRIVER}\" && device.attributes[\"{DRIVER}\"].type == \"{kind}\""
        );
        Some(Self {
            selectors: vec![selector],
            ours: true,
            mode,
            sharing: ClaimSharing::Auto,
            extended_resource: None,
        })
    }
}
