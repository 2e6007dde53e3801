//! HAMi's syntax: sizes beside `nvidia.com/gpu`, and annotations that choose among GPUs.

use serde_json::Value;
use tranche_api::{config::Priority, names::NVIDIA_GPU, quantity::Quantity};

use super::lines::{ALL_MEMORY, Input, Lines};
use crate::{
    model::{
        Amount, Filter, GpuLimit, GpuRequest,
        resource_names::{HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_PRIORITY, HAMI_RESOURCES},
    },
    translate::{
        amounts::{parse_mebibytes, parse_percent},
        read::ResourceLimits,
    },
};

pub const SCHEDULER: &str = "hami-scheduler";

/// Each with whether it lists UUIDs and not types, and whether it excludes them.
pub const FILTER_ANNOTATIONS: [(&str, bool, bool); 4] = [
    ("nvidia.com/use-gputype", false, false),
    ("nvidia.com/nouse-gputype", false, true),
    ("nvidia.com/use-gpuuuid", true, false),
    ("nvidia.com/nouse-gpuuuid", true, true),
];

/// What HAMi's first releases wrote for a percentage that is not set.
const UNSET_PERCENTAGE: Quantity = Quantity::whole(101);

pub(super) fn read(Input { pod, limits, .. }: Input, lines: &mut Lines) -> Result<(), String> {
    // Zero means that a resource is not set.
    let get = |name| {
        limits
            .get(name)
            .copied()
            .filter(|amount| *amount != Quantity::ZERO)
    };
    let percentage = get(HAMI_PERCENTAGE).filter(|amount| *amount != UNSET_PERCENTAGE);
    // HAMi ignores the percentage beside an amount of memory.
    if let Some(amount) = get(HAMI_MEMORY) {
        let memory = Amount::Memory(parse_mebibytes(HAMI_MEMORY, amount)?);
        lines.sizes.push((HAMI_MEMORY, GpuRequest::new(memory, 0)));
    } else if let Some(amount) = percentage {
        let fraction = Amount::Fraction(parse_percent(HAMI_PERCENTAGE, amount)?, 100);
        lines
            .sizes
            .push((HAMI_PERCENTAGE, GpuRequest::new(fraction, 0)));
    }
    if let Some(cores) = get(HAMI_CORES) {
        // HAMi takes more than 100 for 100.
        let percent = parse_percent(HAMI_CORES, cores.min(Quantity::whole(100)))?;
        lines.sm_percents.push((HAMI_CORES, percent));
        lines.is_exclusive = percent == 100;
    }
    if [HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_CORES]
        .iter()
        .any(|name| limits.contains_key(*name))
    {
        lines.default_size = Some(ALL_MEMORY);
    }
    lines.priority = limits
        .get(HAMI_PRIORITY)
        .map(|number| match *number > Quantity::ZERO {
            true => Priority::Low,
            false => Priority::Normal,
        });
    lines.filters = read_filters(pod.annotations);
    Ok(())
}

fn read_filters(annotations: &Value) -> Vec<Filter> {
    let read = |(name, by_uuid, exclude): (&str, bool, bool)| {
        let entries = annotations[name].as_str()?.split(',').map(str::trim);
        let values: Vec<String> = entries
            .filter(|value| !value.is_empty())
            .map(Into::into)
            .collect();
        (!values.is_empty()).then_some(Filter {
            by_uuid,
            exclude,
            values,
        })
    };
    FILTER_ANNOTATIONS.into_iter().filter_map(read).collect()
}

/// Whether the container has HAMi's resources and yet wants no GPU: they are beside
/// `nvidia.com/gpu: 0`, or they are all zero.
pub fn is_switched_off(limits: &ResourceLimits) -> bool {
    let is_hamis = |name: &String| HAMI_RESOURCES.contains(&name.as_str());
    limits.keys().any(is_hamis)
        && limits
            .keys()
            .all(|name| name == NVIDIA_GPU || is_hamis(name))
        && (limits.get(NVIDIA_GPU) == Some(&Quantity::ZERO)
            || limits.values().all(|amount| *amount == Quantity::ZERO))
}

/// Whether a container has no limit that HAMi would not understand.
pub fn understands(limits: &ResourceLimits) -> bool {
    limits.iter().all(|(name, amount)| {
        HAMI_RESOURCES.contains(&name.as_str())
            || (name == NVIDIA_GPU && amount.as_integer().is_some())
    })
}

/// HAMi's resources add up to one request, so a LimitRange's default fills in what is left open.
/// This returns the defaults that do not.
pub fn contradicting_defaults(
    mut defaults: ResourceLimits,
    written: &ResourceLimits,
    limit_ranges: &[GpuLimit],
) -> ResourceLimits {
    let is_size = |name: &str| name == HAMI_MEMORY || name == HAMI_PERCENTAGE;
    let has_size = written.keys().any(|name| is_size(name));
    // A default size wins in HAMi, and a percentage could otherwise exceed the maximum.
    let has_maximum = |name: &str| {
        limit_ranges
            .iter()
            .any(|limit| limit.resource == name && limit.max.is_some())
    };
    let has_other_defaults = defaults.values().any(|amount| *amount > Quantity::ZERO);
    defaults.retain(|name, amount| match name.as_str() {
        // Its zero keeps the other defaults from giving every container a GPU.
        NVIDIA_GPU if written.is_empty() && has_other_defaults => false,
        _ if *amount == Quantity::ZERO => true,
        HAMI_MEMORY if has_maximum(name) => false,
        name => has_size && is_size(name),
    });
    defaults
}
