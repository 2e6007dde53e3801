//! KAI Scheduler's syntax: annotations of the pod, which are for one of its containers.

use tranche_api::quantity::Quantity;

use super::lines::{Input, Lines};
use crate::{
    model::{Amount, GpuRequest},
    translate::{
        amounts::{parse_mebibytes, parse_thousandths},
        read::{WrittenContainer, WrittenPod, parse_amount},
    },
};

pub const SCHEDULER: &str = "kai-scheduler";
pub const FRACTION: &str = "gpu-fraction";
pub const MEMORY: &str = "gpu-memory";
const DEVICES: &str = "gpu-fraction-num-devices";
const CONTAINER: &str = "gpu-fraction-container-name";
pub const ANNOTATIONS: [&str; 4] = [FRACTION, MEMORY, DEVICES, CONTAINER];

pub(super) fn read(input: Input, lines: &mut Lines) -> Result<(), String> {
    let container = container_of(input.pod);
    if container.is_some_and(|container| container.path != input.container.path) {
        return Ok(());
    }
    let annotations = input.pod.annotations;
    let get = |name| {
        let value = Some(&annotations[name]).filter(|value| !value.is_null());
        let amount = value.map(|value| parse_amount(name, value)).transpose();
        amount.map_err(|error| format!("annotation {error}"))
    };
    let (fraction, memory, devices) = (get(FRACTION)?, get(MEMORY)?, get(DEVICES)?);
    if fraction.or(memory).is_none() {
        return match devices {
            Some(_) => Err(format!(
                "annotation {DEVICES} needs a size beside it; add, say, {FRACTION}: \"0.5\""
            )),
            None => Ok(()),
        };
    }
    if container.is_none() {
        let name = &annotations[CONTAINER];
        return Err(format!(
            "annotation {CONTAINER} names no container of the pod: {name}"
        ));
    }
    if let Some(fraction) = fraction {
        if fraction > Quantity::whole(1) {
            return Err(format!(
                "{FRACTION} is a part of one GPU; write, say, {FRACTION}: \"0.5\""
            ));
        }
        // KAI's fractions divide only the memory.
        let amount = parse_thousandths(FRACTION, fraction.milli(), input.options)?.amount;
        lines.sizes.push((FRACTION, GpuRequest::new(amount, 0)));
    }
    if let Some(memory) = memory {
        let amount = Amount::Memory(parse_mebibytes(MEMORY, memory)?);
        lines.sizes.push((MEMORY, GpuRequest::new(amount, 0)));
    }
    lines.gpus = devices.map(|count| count.as_integer().unwrap_or(0));
    Ok(())
}

/// The annotations are for the container that they name, or else for the first.
fn container_of<'a>(pod: &'a WrittenPod) -> Option<&'a WrittenContainer<'a>> {
    let name = &pod.annotations[CONTAINER];
    let mut containers = pod.containers.iter();
    containers.find(|container| name.is_null() || *name == container.name)
}

pub fn gives_size_to(pod: &WrittenPod, container: &WrittenContainer) -> bool {
    [FRACTION, MEMORY]
        .iter()
        .any(|name| !pod.annotations[name].is_null())
        && container_of(pod).is_some_and(|its| its.path == container.path)
}
