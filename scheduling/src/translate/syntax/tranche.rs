//! Tranche's own syntax: a fraction of `nvidia.com/gpu`, and the names under `tranche.dev/`.

use serde_json::Value;
use tranche_api::{
    config::ClaimShim,
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT, GPU_MILLI, GPU_SM_LIMIT, GPU_SM_PERCENT, NVIDIA_GPU},
    text::clip,
};

use super::lines::{Input, Lines};
use crate::{
    model::{Amount, GpuRequest},
    translate::{
        amounts::{parse_memory, parse_percent, parse_thousandths},
        read::ResourceLimits,
    },
};

/// On a pod: `off` keeps the shim out of its generated claims.
pub const SHIM_ANNOTATION: &str = "tranche.dev/shim";

pub(super) fn read(
    Input {
        limits, options, ..
    }: Input,
    lines: &mut Lines,
) -> Result<(), String> {
    let get = |name| limits.get(name).copied();
    // A whole number is the device plugin's count.
    if let Some(fraction) = get(NVIDIA_GPU).filter(|amount| amount.as_integer().is_none()) {
        let size = parse_thousandths(NVIDIA_GPU, fraction.milli(), options)?;
        lines.sizes.push((NVIDIA_GPU, size));
    }
    if let Some(amount) = get(GPU_MEMORY) {
        let memory = Amount::Memory(parse_memory(GPU_MEMORY, amount)?);
        lines.sizes.push((GPU_MEMORY, GpuRequest::new(memory, 0)));
    }
    if let Some(amount) = get(GPU_MILLI) {
        let thousandths = amount.as_integer().ok_or_else(|| {
            format!(
                "{GPU_MILLI} counts thousandths; write {GPU_MILLI}: {}",
                amount.milli()
            )
        })?;
        let size = parse_thousandths(GPU_MILLI, thousandths, options)?;
        lines.sizes.push((GPU_MILLI, size));
    }
    if let Some(amount) = get(GPU_SM_PERCENT) {
        let percent = parse_percent(GPU_SM_PERCENT, amount)?;
        lines.sm_percents.push((GPU_SM_PERCENT, percent));
    }
    read_burst_limits(limits, lines)
}

pub(super) fn read_burst_limits(limits: &ResourceLimits, lines: &mut Lines) -> Result<(), String> {
    let get = |name| limits.get(name).copied();
    if let Some(amount) = get(GPU_MEMORY_LIMIT) {
        lines.memory_limit = Some(parse_memory(GPU_MEMORY_LIMIT, amount)?);
    }
    if let Some(amount) = get(GPU_SM_LIMIT) {
        lines.sm_limit = Some(parse_percent(GPU_SM_LIMIT, amount)?);
    }
    Ok(())
}

pub fn shim_choice(annotations: &Value) -> Result<ClaimShim, String> {
    match &annotations[SHIM_ANNOTATION] {
        Value::Null => Ok(ClaimShim::Auto),
        value => ClaimShim::try_from(value.clone())
            .map_err(|error| format!("annotation {SHIM_ANNOTATION}: {}", clip(&error, 100))),
    }
}
