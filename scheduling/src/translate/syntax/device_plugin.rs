//! The syntax of NVIDIA's device plugin: a number of GPUs, of their replicas, or of MIG instances.

use tranche_api::{
    names::{GPU_MILLI, NVIDIA_GPU},
    quantity::Quantity,
};

use super::lines::{Input, Lines};
use crate::model::{
    Amount, GpuRequest, Mig,
    resource_names::{is_device_plugin_resource, mig_profile},
};
use crate::translate::{
    amounts::whole_gpus,
    options::{MigStrategy, TranslationOptions},
    read::ResourceLimits,
};

pub(super) fn read(
    Input {
        limits, options, ..
    }: Input,
    lines: &mut Lines,
) -> Result<(), String> {
    if !lines.has_size() {
        lines.counted = parse_count(limits, options)?;
    } else if lines.gpus.is_none() {
        lines.gpus = Some(count_beside_size(limits)?);
    }
    Ok(())
}

/// Returns `None` if the container has none of these resources, or the device plugin serves them.
fn parse_count(
    limits: &ResourceLimits,
    options: TranslationOptions,
) -> Result<Option<GpuRequest>, String> {
    let mut amounts = limits
        .iter()
        .filter(|(name, _)| is_device_plugin_resource(name));
    if options.replicas == 0 && amounts.all(|(_, amount)| amount.as_integer().is_some()) {
        return Ok(None);
    }
    let Some((name, count)) = find_count(limits)? else {
        return Ok(None);
    };
    if let Some(profile) = mig_profile(name) {
        return Ok(Some(GpuRequest {
            mig: Mig::Profile(profile.into()),
            ..whole_gpus(count, options)?
        }));
    }
    let replicas = if name == NVIDIA_GPU && options.naming.rename_by_default {
        1
    } else {
        options.replicas
    };
    let mut request = if replicas == 1 {
        whole_gpus(count, options)?
    } else if count <= i64::from(replicas) {
        GpuRequest::new(Amount::Fraction(count as u32, replicas), 0)
    } else {
        return Err(format!(
            "{name}: {count} is more than the {replicas} replicas of one GPU; for whole GPUs \
             write, say, {GPU_MILLI}: 2000"
        ));
    };
    if options.naming.mig_strategy == MigStrategy::Single {
        request.mig = Mig::Any;
    }
    Ok(Some(request))
}

/// The number of GPUs on which a container wants the size that another of its lines gives.
fn count_beside_size(limits: &ResourceLimits) -> Result<i64, String> {
    match find_count(limits)? {
        Some((name, _)) if mig_profile(name).is_some() => Err(format!(
            "the MIG instance of {name} has its own size; remove either that line or the size"
        )),
        Some((_, count)) => Ok(count),
        None => Ok(limits
            .get(NVIDIA_GPU)
            .and_then(|zero| zero.as_integer())
            .unwrap_or(1)),
    }
}

/// The one resource of which the container wants a whole number.
fn find_count(limits: &ResourceLimits) -> Result<Option<(&str, i64)>, String> {
    let mut found = None;
    for (name, amount) in limits {
        if !is_device_plugin_resource(name) || *amount <= Quantity::ZERO {
            continue;
        }
        let Some(count) = amount.as_integer() else {
            if name == NVIDIA_GPU {
                continue;
            }
            return Err(format!(
                "{name} has to be a whole number; for a part of a GPU write {NVIDIA_GPU}: {}",
                amount.as_f64()
            ));
        };
        if let Some((first, _)) = found.replace((name.as_str(), count)) {
            return Err(format!(
                "it asks for both {first} and {name}; write only one, or write a claim with a \
                 request for each"
            ));
        }
    }
    Ok(found)
}
