//! This file defines the outcome of checking one object.

use k8s_openapi::api::resource::v1::OpaqueDeviceConfiguration;
use tranche_api::{config::GpuConfig, names::DRIVER};

use crate::selector::CEL_COST_LIMIT;

/// The API server waits for a check, so its selectors get a part of the usual limit.
pub(super) const ADMISSION_COST_LIMIT: u64 = CEL_COST_LIMIT / 8;

#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    /// The object is refused if there are any.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl Findings {
    /// All errors in one line, or `None` if the object is allowed.
    pub fn refusal(&self) -> Option<String> {
        (!self.errors.is_empty()).then(|| self.errors.join("; also, "))
    }

    /// Returns the valid configurations for our driver, and records an error for each invalid one.
    pub(super) fn parse_configs<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a OpaqueDeviceConfiguration>,
    ) -> Vec<GpuConfig> {
        let mut configs = Vec::new();
        for opaque in entries.filter(|opaque| opaque.driver == DRIVER) {
            match GpuConfig::parse(&opaque.parameters.0) {
                Ok(config) => configs.push(config),
                Err(error) => self.errors.push(error.to_string()),
            }
        }
        configs
    }
}
