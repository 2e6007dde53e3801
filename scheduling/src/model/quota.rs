//! This file reads the GPU memory budget that a ResourceQuota sets.

use k8s_openapi::api::core::v1::ResourceQuota;
use tranche_api::{names::BUDGET, units::Bytes};

use super::capacity::parse_quantity;

/// A quota with scopes sets no budget, because scopes select pods and budgets count claims.
pub fn gpu_memory_limit(quota: &ResourceQuota) -> Option<Bytes> {
    let spec = quota.spec.as_ref()?;
    if spec.scopes.is_some() || spec.scope_selector.is_some() {
        return None;
    }
    let limit = spec.hard.as_ref()?.get(BUDGET)?;
    Some(parse_quantity(limit).into())
}
