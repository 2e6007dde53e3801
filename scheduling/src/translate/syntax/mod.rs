//! This module works out what one container asks for. Each syntax has a file, which reads its own
//! resources and annotations into [`Lines`]. This file then combines those, since a container may
//! mix syntaxes. Each error says what to write instead.

mod device_plugin;
pub(crate) mod hami;
pub(crate) mod kai;
mod lines;
pub(crate) mod tranche;

use tranche_api::{
    config::Priority,
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT, GPU_MILLI, GPU_SM_LIMIT, GPU_SM_PERCENT, NVIDIA_GPU},
};

pub use self::lines::Input;
use self::lines::{ALL_MEMORY, Lines};
use super::{
    amounts::{check_gpu_count, whole_gpus},
    options::TranslationOptions,
};
use crate::model::{Amount, GpuRequest};

/// The device plugin's comes last, because its count means something else beside a size.
const SYNTAXES: [Syntax; 4] = [tranche::read, hami::read, kai::read, device_plugin::read];

/// The schedulers of those syntaxes. A pod would wait for ever once its scheduler is uninstalled.
pub const REPLACED_SCHEDULERS: [&str; 2] = [hami::SCHEDULER, kai::SCHEDULER];

type Syntax = fn(Input, &mut Lines) -> Result<(), String>;

/// Returns `None` for a container that has nothing to translate.
pub fn parse_request(input: Input) -> Result<Option<GpuRequest>, String> {
    let mut sizes = input.limits.clone();
    sizes.retain(|name, _| name != GPU_MEMORY_LIMIT && name != GPU_SM_LIMIT);
    let mut lines = Lines::default();
    let request =
        if hami::is_switched_off(&sizes) && !kai::gives_size_to(input.pod, input.container) {
            tranche::read_burst_limits(input.limits, &mut lines)?;
            None
        } else {
            for read in SYNTAXES {
                read(input, &mut lines)?;
            }
            combine(&lines, input.options)?
        };
    let Some(request) = add_burst_limits(request, &lines, input.options)? else {
        return Ok(None);
    };
    let shim = tranche::shim_choice(input.pod.annotations)?;
    Ok(Some(GpuRequest {
        shim,
        filters: lines.filters,
        does_not_yield: lines.priority == Some(Priority::Normal)
            && request.is_share()
            && request.sm_percent == 0,
        ..request
    }))
}

fn combine(lines: &Lines, options: TranslationOptions) -> Result<Option<GpuRequest>, String> {
    let sm_percent = match lines.sm_percents[..] {
        [] => 0,
        [(_, percent)] => percent,
        [(first, _), (second, _), ..] => {
            return Err(format!(
                "{first} and {second} both set the SMs; write only {GPU_SM_PERCENT}"
            ));
        }
    };
    let priority = lines.priority.unwrap_or_default();
    let mut request = match (&lines.sizes[..], lines.default_size) {
        ([(first, _), (second, _), ..], _) => {
            return Err(format!(
                "{first} and {second} both set the size; write only one, such as {GPU_MEMORY}: 2Gi"
            ));
        }
        ([(_, size)], _) => size.clone(),
        ([], Some(amount)) => GpuRequest::new(amount, 0),
        ([], None) if sm_percent > 0 => {
            return Err(format!(
                "{GPU_SM_PERCENT} needs a size beside it; add, say, {GPU_MEMORY}: 2Gi"
            ));
        }
        ([], None) => {
            let with_priority = |request| GpuRequest {
                priority,
                ..request
            };
            return Ok(lines.counted.clone().map(with_priority));
        }
    };
    if sm_percent > 0 && (request.sm_percent > 0 || !request.is_share()) {
        return Err(format!(
            "a fraction already sets the SMs; for a cap of your own, write {GPU_MEMORY}: 2Gi with \
             {GPU_SM_PERCENT}: {sm_percent}"
        ));
    }
    request.sm_percent = request.sm_percent.max(sm_percent);

    let gpus = lines.gpus.unwrap_or(1);
    if lines.is_exclusive && gpus > 0 {
        return whole_gpus(gpus, options).map(Some);
    }
    let request = repeat_on_gpus(request, gpus, options)?;
    Ok(Some(GpuRequest {
        priority,
        ..request
    }))
}

fn repeat_on_gpus(
    request: GpuRequest,
    gpus: i64,
    options: TranslationOptions,
) -> Result<GpuRequest, String> {
    let takes_everything = request.amount == ALL_MEMORY && matches!(request.sm_percent, 0 | 100);
    match gpus {
        ..=0 => Err(format!(
            "it asks for a size on {gpus} GPUs; write {NVIDIA_GPU}: 1, or remove the size"
        )),
        1 => Ok(request),
        _ if takes_everything => whole_gpus(gpus, options),
        _ if request.is_share() => {
            let gpus = check_gpu_count(gpus, options)?;
            Ok(GpuRequest { gpus, ..request })
        }
        _ => Err(format!(
            "two lines give the number of GPUs; for whole ones write only {GPU_MILLI}: {}",
            gpus.saturating_mul(1000)
        )),
    }
}

fn add_burst_limits(
    request: Option<GpuRequest>,
    lines: &Lines,
    options: TranslationOptions,
) -> Result<Option<GpuRequest>, String> {
    let not_a_share = |name| {
        format!(
            "{name} is for a part of a GPU; remove it, or ask for a size such as {GPU_MEMORY}: 2Gi"
        )
    };
    let request = match request {
        Some(request) if request.is_share() => request,
        _ if lines.memory_limit.is_some() => return Err(not_a_share(GPU_MEMORY_LIMIT)),
        _ if lines.sm_limit.is_some() => return Err(not_a_share(GPU_SM_LIMIT)),
        other => return Ok(other),
    };
    if let (Some(limit), Amount::Memory(size)) = (lines.memory_limit, request.amount)
        && limit < size
    {
        return Err(format!(
            "{GPU_MEMORY_LIMIT} is {limit}, below the request of {size}; raise it, or remove it"
        ));
    }
    if let Some(limit) = lines.sm_limit.filter(|limit| *limit < request.sm_percent) {
        return Err(format!(
            "{GPU_SM_LIMIT} is {limit}, below the request of {}% of the SMs; raise it, or remove it",
            request.sm_percent
        ));
    }
    let gets_default = matches!(request.amount, Amount::Fraction(_, 1000))
        && (1..options.fraction_sm_limit).contains(&request.sm_percent);
    Ok(Some(GpuRequest {
        memory_limit: lines.memory_limit,
        sm_limit: lines
            .sm_limit
            .or(gets_default.then_some(options.fraction_sm_limit)),
        ..request
    }))
}

#[cfg(test)]
mod tests;
