//! This file works out what the GPU resources of one container mean together. Each error says
//! what to write instead.

use std::ops::RangeInclusive;

use tranche_api::{
    config::Priority,
    names::{GPU_MEMORY, GPU_MILLI, GPU_SM_PERCENT, NVIDIA_GPU},
    quantity::Quantity,
    units::Bytes,
};

use super::{
    amounts::{memory_error, percent_error},
    options::Settings,
    resource_limits::{
        HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_PRIORITY, KAI_DEVICES, KAI_FRACTION,
        KAI_MEMORY, ResourceLimits,
    },
};
use crate::model::{Amount, GpuRequest};

/// What HAMi gives a container that names no size.
const ALL_MEMORY: Amount = Amount::Fraction(100, 100);

/// Returns `None` for a container that has nothing to translate.
pub fn parse_request(
    limits: &ResourceLimits,
    settings: Settings,
) -> Result<Option<GpuRequest>, String> {
    let sm_cap = parse_sm_cap(limits)?;
    let gpu_count = limits
        .get(NVIDIA_GPU)
        .and_then(|amount| amount.as_integer());
    let uses_hami = [HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_CORES]
        .iter()
        .any(|name| limits.contains_key(name));
    let priority = match limits.get(HAMI_PRIORITY) {
        Some(level) if *level > Quantity::ZERO => Priority::Low,
        _ => Priority::Normal,
    };

    let mut request = match find_size(limits)? {
        Some(name) => parse_size(name, limits[name], settings)?,
        None if uses_hami && gpu_count == Some(0) => return Ok(None),
        None if uses_hami => GpuRequest::new(ALL_MEMORY, 0),
        None if sm_cap > 0 => {
            return Err(format!(
                "{GPU_SM_PERCENT} needs a size beside it; add, say, {GPU_MEMORY}: 2Gi"
            ));
        }
        None => {
            let request = parse_replicas(gpu_count.unwrap_or(0), settings)?;
            return Ok(request.map(|request| GpuRequest {
                priority,
                ..request
            }));
        }
    };

    if sm_cap > 0 && (request.sm_percent > 0 || !request.is_share()) {
        return Err(format!(
            "a fraction already sets the SMs; for a cap of your own, write {GPU_MEMORY}: 2Gi with \
             {GPU_SM_PERCENT}: {sm_cap}"
        ));
    }
    request.sm_percent = request.sm_percent.max(sm_cap);

    let devices = match limits.get(KAI_DEVICES) {
        Some(devices) => devices.as_integer().unwrap_or(0),
        None => gpu_count.unwrap_or(1),
    };
    let request = repeat_on_devices(request, devices, settings)?;
    Ok(Some(GpuRequest {
        priority,
        ..request
    }))
}

/// Returns 0 for no cap.
fn parse_sm_cap(limits: &ResourceLimits) -> Result<u32, String> {
    match (limits.get(GPU_SM_PERCENT), limits.get(HAMI_CORES)) {
        (Some(_), Some(_)) => Err(format!(
            "{GPU_SM_PERCENT} and {HAMI_CORES} both set the SMs; write only {GPU_SM_PERCENT}"
        )),
        (Some(&percent), None) => match percent_error(GPU_SM_PERCENT, percent) {
            Some(error) => Err(error),
            None => whole_number(GPU_SM_PERCENT, percent, 1..=100),
        },
        (None, Some(&cores)) => whole_number(HAMI_CORES, cores, 0..=100),
        (None, None) => Ok(0),
    }
}

/// The one resource that says how much of a GPU the container wants.
fn find_size(limits: &ResourceLimits) -> Result<Option<&'static str>, String> {
    let sizes = limits
        .iter()
        .filter(|(name, amount)| is_size(name, **amount));
    let names: Vec<&'static str> = sizes.map(|(name, _)| *name).collect();
    match names[..] {
        [] => Ok(None),
        [name] => Ok(Some(name)),
        [first, second, ..] => Err(format!(
            "{first} and {second} both set the size; write only one, such as {GPU_MEMORY}: 2Gi"
        )),
    }
}

fn is_size(name: &str, amount: Quantity) -> bool {
    match name {
        // A whole number is a count of GPUs or of replicas.
        NVIDIA_GPU => amount.as_integer().is_none(),
        // In HAMi, zero means that the resource is not set.
        HAMI_MEMORY | HAMI_PERCENTAGE => amount != Quantity::ZERO,
        GPU_MILLI | GPU_MEMORY | KAI_FRACTION | KAI_MEMORY => true,
        _ => false,
    }
}

fn parse_size(name: &str, amount: Quantity, settings: Settings) -> Result<GpuRequest, String> {
    let milli = amount.milli();
    match name {
        NVIDIA_GPU => parse_thousandths(name, milli, settings),
        GPU_MILLI => match amount.as_integer() {
            Some(thousandths) => parse_thousandths(name, thousandths, settings),
            None => Err(format!("{name} counts thousandths; write {name}: {milli}")),
        },
        KAI_FRACTION if amount > Quantity::whole(1) => Err(format!(
            "{name} is a part of one GPU; write, say, {name}: \"0.5\""
        )),
        KAI_FRACTION => {
            // KAI's fractions divide only the memory.
            let request = parse_thousandths(name, milli, settings)?;
            Ok(GpuRequest {
                sm_percent: 0,
                ..request
            })
        }
        GPU_MEMORY => match memory_error(name, amount) {
            Some(error) => Err(error),
            None => Ok(GpuRequest::new(Amount::Memory(amount.into()), 0)),
        },
        HAMI_PERCENTAGE => {
            let percent = whole_number(name, amount, 1..=100)?;
            Ok(GpuRequest::new(Amount::Fraction(percent, 100), 0))
        }
        _ => parse_mebibytes(name, amount),
    }
}

/// Thousandths of a GPU name either whole GPUs, or a part of both the memory and the SMs of one.
fn parse_thousandths(name: &str, milli: i64, settings: Settings) -> Result<GpuRequest, String> {
    match milli {
        ..=0 => Err(format!(
            "{name} has to be at least a thousandth of a GPU; write, say, {NVIDIA_GPU}: 0.5"
        )),
        1..1000 => {
            let milli = milli as u32;
            let sm_percent = (milli / 10).max(1);
            Ok(GpuRequest::new(Amount::Fraction(milli, 1000), sm_percent))
        }
        _ if milli % 1000 == 0 => whole_gpus(milli / 1000, settings),
        _ => {
            let requested = milli as f64 / 1000.0;
            let fraction = (milli % 1000) as f64 / 1000.0;
            let rounded_up = (milli / 1000 + 1).saturating_mul(1000);
            Err(format!(
                "{name} asks for {requested} GPUs, but a container gets a part of one or whole \
                 ones; write {NVIDIA_GPU}: {fraction}, or {GPU_MILLI}: {rounded_up}"
            ))
        }
    }
}

fn parse_mebibytes(name: &str, amount: Quantity) -> Result<GpuRequest, String> {
    match whole_number(name, amount, 1..=16 << 20) {
        Ok(mib) => Ok(GpuRequest::new(Amount::Memory(Bytes::mib(mib.into())), 0)),
        Err(_) => Err(format!(
            "{name} is a number of MiB with no unit; write, say, {name}: 3000"
        )),
    }
}

/// A whole number of `nvidia.com/gpu` with nothing beside it counts the device plugin's replicas.
fn parse_replicas(count: i64, settings: Settings) -> Result<Option<GpuRequest>, String> {
    let replicas = settings.replicas;
    if count <= 0 || replicas == 0 {
        return Ok(None);
    }
    if replicas == 1 {
        return whole_gpus(count, settings).map(Some);
    }
    if count > i64::from(replicas) {
        return Err(format!(
            "{NVIDIA_GPU}: {count} is more than the {replicas} replicas of one GPU; for whole \
             GPUs write, say, {GPU_MILLI}: 2000"
        ));
    }
    Ok(Some(GpuRequest::new(
        Amount::Fraction(count as u32, replicas),
        0,
    )))
}

/// A count beside a size means that size on each of so many GPUs.
fn repeat_on_devices(
    request: GpuRequest,
    devices: i64,
    settings: Settings,
) -> Result<GpuRequest, String> {
    let takes_everything = request.amount == ALL_MEMORY && matches!(request.sm_percent, 0 | 100);
    match devices {
        ..=0 => Err(format!(
            "it asks for a size on {devices} GPUs; write {NVIDIA_GPU}: 1, or remove the size"
        )),
        1 => Ok(request),
        _ if takes_everything => whole_gpus(devices, settings),
        _ if request.is_share() => {
            let gpus = check_gpu_count(devices, settings)?;
            Ok(GpuRequest { gpus, ..request })
        }
        _ => Err(format!(
            "two lines give the number of GPUs; for whole ones write only {GPU_MILLI}: {}",
            devices.saturating_mul(1000)
        )),
    }
}

fn whole_gpus(count: i64, settings: Settings) -> Result<GpuRequest, String> {
    let count = check_gpu_count(count, settings)?;
    Ok(GpuRequest::new(Amount::Gpus(count), 0))
}

fn check_gpu_count(count: i64, settings: Settings) -> Result<u32, String> {
    let max = settings.max_devices;
    match u32::try_from(count) {
        Ok(count) if count <= max => Ok(count),
        _ => Err(format!(
            "it asks for {count} GPUs, and the most is {max}; ask for fewer, or raise the chart \
             value maxDevicesPerClaim"
        )),
    }
}

fn whole_number(name: &str, amount: Quantity, range: RangeInclusive<i64>) -> Result<u32, String> {
    match amount.as_integer() {
        Some(number) if range.contains(&number) => Ok(number as u32),
        _ => {
            let (min, max) = range.into_inner();
            Err(format!(
                "{name} has to be a whole number from {min} to {max}"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use Amount::*;

    use super::*;
    use crate::translate::resource_limits::GPU_RESOURCES;

    fn full_name(short: &'static str) -> &'static str {
        let suffix = format!("/{short}");
        let resource = GPU_RESOURCES
            .into_iter()
            .find(|name| name.ends_with(&suffix));
        resource.unwrap_or(short.trim_start_matches("kai:"))
    }

    /// Parses limits that are written as `gpu=1 gpumem=3000`.
    fn parse(text: &'static str, replicas: u32) -> Result<Option<GpuRequest>, String> {
        let mut limits = ResourceLimits::new();
        for entry in text.split(' ') {
            let (name, amount) = entry.split_once('=').unwrap();
            limits.insert(full_name(name), amount.parse().unwrap());
        }
        parse_request(
            &limits,
            Settings {
                replicas,
                max_devices: 8,
            },
        )
    }

    fn mib(count: u64) -> Amount {
        Memory(Bytes::mib(count))
    }

    #[test]
    fn a_count_beside_a_size_means_that_size_on_each_gpu() {
        for (text, amount) in [
            ("gpu=2 gpumem=4000", mib(4000)),
            ("gpu=2 gpu-memory=4Gi", mib(4096)),
            ("gpu=2 gpumem-percentage=50", Fraction(50, 100)),
            (
                "kai:gpu-fraction=0.5 kai:gpu-fraction-num-devices=2",
                Fraction(500, 1000),
            ),
        ] {
            let expected = GpuRequest {
                gpus: 2,
                ..GpuRequest::new(amount, 0)
            };
            assert_eq!(parse(text, 0), Ok(Some(expected)), "{text}");
        }
    }

    #[test]
    fn every_syntax_means_what_it_says() {
        for (text, replicas, amount, sm_percent) in [
            ("gpu=0.333", 0, Fraction(333, 1000), 33),
            ("gpu-milli=500", 0, Fraction(500, 1000), 50),
            ("gpu-milli=2000", 0, Gpus(2), 0),
            ("gpu-memory=2100Mi sm-percent=20", 0, mib(2100), 20),
            ("gpu=2", 1, Gpus(2), 0),
            ("gpu=1", 16, Fraction(1, 16), 0),
            ("gpu=1 gpumem=3k gpucores=30", 16, mib(3000), 30),
            ("gpumem-percentage=50", 0, Fraction(50, 100), 0),
            ("gpu=1 gpucores=30", 0, Fraction(100, 100), 30),
            ("gpu=2 gpumem-percentage=100", 0, Gpus(2), 0),
            ("kai:gpu-fraction=0.5", 0, Fraction(500, 1000), 0),
            ("kai:gpu-memory=2000", 0, mib(2000), 0),
        ] {
            let expected = GpuRequest::new(amount, sm_percent);
            assert_eq!(parse(text, replicas), Ok(Some(expected)), "{text}");
        }
    }

    #[test]
    fn a_plain_count_is_left_alone_if_it_or_the_replicas_are_zero() {
        assert_eq!(parse("gpu=1", 0), Ok(None));
        assert_eq!(parse("gpu=0", 4), Ok(None));
    }

    #[test]
    fn hamis_priority_holds_with_a_size_and_with_replicas() {
        for text in ["gpu=1 priority=1", "gpumem-percentage=1 priority=1"] {
            let request = parse(text, 4).unwrap().unwrap();
            assert_eq!(request.priority, Priority::Low, "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused_with_what_to_write() {
        for (text, hint) in [
            (
                "gpu=1.5",
                "write nvidia.com/gpu: 0.5, or tranche.dev/gpu-milli: 2000",
            ),
            ("gpu=0.5 gpu-memory=2Gi", "write only one"),
            ("gpu=0.5 sm-percent=20", "already sets the SMs"),
            ("gpu-memory=2100", "write tranche.dev/gpu-memory: 2100Mi"),
            ("gpu-milli=0.5", "write tranche.dev/gpu-milli: 500"),
            ("sm-percent=20", "needs a size"),
            ("gpu=9 gpumem=3000", "the most is 8"),
            ("gpumem=3Gi", "with no unit"),
            ("gpu=2 gpu-milli=2000", "two lines give the number"),
            ("gpu=-0.5", "at least a thousandth"),
            ("gpu-milli=9223372036854775807", "whole ones"),
        ] {
            let error = parse(text, 0).unwrap_err();
            assert!(error.contains(hint), "{text}: {error}");
        }
    }
}
