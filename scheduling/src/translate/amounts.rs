//! This file recognises amounts that cannot be what the user meant, and suggests what was.

use tranche_api::{
    names::{GPU_MILLI, NVIDIA_GPU},
    quantity::Quantity,
    units::Bytes,
};

use super::options::TranslationOptions;
use crate::model::{Amount, GpuRequest};

/// No program runs in fewer MiB than this. Such a number is a slip for thousands of them.
const FEWEST_MIB: i64 = 100;
/// A number of MiB above this is one of bytes.
const MOST_MIB: i64 = 1 << 20;

/// Many times the memory of any GPU.
const MAX_MEMORY: Bytes = Bytes::gib(16 * 1024);

/// What is wrong with an amount of GPU memory in the field `name`, if anything.
pub fn memory_error(name: &str, amount: Quantity) -> Option<String> {
    let bytes = Bytes::from(amount);
    if amount <= Quantity::ZERO {
        return Some(format!(
            "{name} has to be above zero; write, say, {name}: 2Gi"
        ));
    }
    if bytes > MAX_MEMORY {
        return Some(format!(
            "{name} is more than {MAX_MEMORY}, which no GPU has; write, say, {name}: 2Gi"
        ));
    }
    if bytes >= Bytes::mib(1) {
        return None;
    }
    let milli = amount.milli();
    Some(match amount.as_integer() {
        None => format!("{name}: {milli}m is in thousandths of a byte; write {name}: {milli}Mi"),
        Some(count @ ..128) => format!("{name}: {count} is in bytes; write {name}: {count}Gi"),
        Some(count) => format!("{name}: {count} is in bytes; write {name}: {count}Mi"),
    })
}

/// What is wrong with a percentage of SMs in the field `name`, if anything.
pub fn percent_error(name: &str, amount: Quantity) -> Option<String> {
    if amount <= Quantity::ZERO {
        return Some(format!(
            "{name} has to be from 1 to 100; for no cap, leave it out"
        ));
    }
    let milli = amount.milli();
    match amount.as_integer() {
        Some(1..=100) => None,
        None if milli < 1000 => {
            let percent = (milli / 10).max(1);
            Some(format!(
                "{name} is a percentage, not a fraction; write {name}: {percent}"
            ))
        }
        None if milli < 100_000 => {
            let percent = milli / 1000;
            Some(format!(
                "{name} has to be a whole number; write {name}: {percent}"
            ))
        }
        _ => Some(format!(
            "{name} is a percentage of one GPU; write {name}: 100 at most"
        )),
    }
}

pub fn parse_memory(name: &str, amount: Quantity) -> Result<Bytes, String> {
    memory_error(name, amount).map_or(Ok(amount.into()), Err)
}

pub fn parse_percent(name: &str, amount: Quantity) -> Result<u32, String> {
    percent_error(name, amount).map_or(Ok(amount.ceil() as u32), Err)
}

/// Thousandths of a GPU name either whole GPUs, or a part of both the memory and the SMs of one.
pub fn parse_thousandths(
    name: &str,
    milli: i64,
    options: TranslationOptions,
) -> Result<GpuRequest, String> {
    match milli {
        ..=0 => Err(format!(
            "{name} has to be at least a thousandth of a GPU; write, say, {NVIDIA_GPU}: 0.5"
        )),
        1..1000 => {
            let milli = milli as u32;
            let sm_percent = (milli / 10).max(1);
            Ok(GpuRequest::new(Amount::Fraction(milli, 1000), sm_percent))
        }
        _ if milli % 1000 == 0 => whole_gpus(milli / 1000, options),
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

/// Reads a size that HAMi or KAI writes as a plain number of MiB.
pub fn parse_mebibytes(name: &str, amount: Quantity) -> Result<Bytes, String> {
    let milli = amount.milli();
    let (problem, meant) = match amount.as_integer() {
        Some(mib @ FEWEST_MIB..=MOST_MIB) => return Ok(Bytes::mib(mib as u64)),
        _ if milli <= 0 => ("has to be above zero".into(), 3000),
        Some(mib @ ..FEWEST_MIB) => (
            format!("is {mib} (Kubernetes reads {milli}m as {mib})"),
            milli,
        ),
        Some(bytes) => (
            "takes no suffix such as Mi or Gi".into(),
            (bytes >> 20).clamp(FEWEST_MIB, MOST_MIB),
        ),
        None => (format!("is {} ({milli}m)", amount.as_f64()), milli),
    };
    Err(format!(
        "{name} {problem}, and its unit is MiB; write {name}: {meant}"
    ))
}

pub fn whole_gpus(count: i64, options: TranslationOptions) -> Result<GpuRequest, String> {
    let count = check_gpu_count(count, options)?;
    Ok(GpuRequest::new(Amount::Gpus(count), 0))
}

pub fn check_gpu_count(count: i64, options: TranslationOptions) -> Result<u32, String> {
    let max = options.max_devices;
    match u32::try_from(count) {
        Ok(count) if count <= max => Ok(count),
        _ => Err(format!(
            "it asks for {count} GPUs, and the most is {max}; ask for fewer, or raise the chart \
             value maxDevicesPerClaim"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistaken_amount_of_memory_gets_the_one_that_was_meant() {
        for (written, meant) in [
            ("2100", "2100Mi"),
            ("3k", "3000Mi"),
            ("2100m", "2100Mi"),
            ("3", "3Gi"),
            ("8Ei", "2Gi"),
            ("-1Gi", "2Gi"),
        ] {
            let error = memory_error("memory", written.parse().unwrap()).unwrap();
            assert!(error.ends_with(&format!("memory: {meant}")), "{error}");
        }
        for valid in ["1.1Gi", "2100M", "1Mi"] {
            assert_eq!(memory_error("memory", valid.parse().unwrap()), None);
        }
    }

    #[test]
    fn a_mistaken_percentage_gets_the_one_that_was_meant() {
        for (written, ending) in [
            ("0.5", ": 50"),
            ("12.5", ": 12"),
            ("150", ": 100 at most"),
            ("0", "leave it out"),
        ] {
            let error = percent_error("smPercent", written.parse().unwrap()).unwrap();
            assert!(error.ends_with(ending), "{error}");
        }
    }
}
