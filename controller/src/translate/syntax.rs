//! Reads the GPU lines of one container: ours, NVIDIA's, HAMi's and KAI's.

use std::collections::BTreeMap;

use serde_json::Value;
use tranche_api::{
    config::Priority,
    names::{GPU_MEMORY, GPU_MILLI, GPU_SM_PERCENT, NVIDIA_GPU},
    quantity::Quantity,
    text::clip,
    units::Bytes,
};

use super::{Amount, Ask, Filter, Settings};
use crate::admit::{memory_fault, percent_fault};

const HAMI_MEMORY: &str = "nvidia.com/gpumem";
const HAMI_PERCENTAGE: &str = "nvidia.com/gpumem-percentage";
const HAMI_CORES: &str = "nvidia.com/gpucores";
const HAMI_PRIORITY: &str = "nvidia.com/priority";
pub const KAI_FRACTION: &str = "gpu-fraction";
pub const KAI_MEMORY: &str = "gpu-memory";
const KAI_DEVICES: &str = "gpu-fraction-num-devices";
pub const KAI_CONTAINER: &str = "gpu-fraction-container-name";

pub const RESOURCES: [&str; 8] = [
    NVIDIA_GPU,
    GPU_MILLI,
    GPU_MEMORY,
    GPU_SM_PERCENT,
    HAMI_MEMORY,
    HAMI_PERCENTAGE,
    HAMI_CORES,
    HAMI_PRIORITY,
];

pub type Lines = BTreeMap<&'static str, Quantity>;

fn parse(name: &str, value: &Value) -> Result<Quantity, String> {
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    text.parse()
        .map_err(|_| format!("{name}: {:?} is not a number", clip(&text, 40)))
}

/// The GPU lines in a container's limits and requests.
pub fn lines(container: &Value) -> Result<Lines, String> {
    let mut lines = Lines::new();
    for (name, value) in ["requests", "limits"]
        .iter()
        .filter_map(|list| container["resources"][list].as_object())
        .flatten()
    {
        match RESOURCES.iter().find(|known| *known == name) {
            Some(known)
                if lines
                    .insert(known, parse(name, value)?)
                    .is_some_and(|request| Ok(request) != parse(name, value)) =>
            {
                return Err(format!(
                    "the request and the limit of {name} differ; write only the limit"
                ));
            }
            None if name.starts_with("tranche.dev/") => {
                let nearest = [GPU_MEMORY, GPU_SM_PERCENT, GPU_MILLI]
                    .into_iter()
                    .min_by_key(|known| strsim::levenshtein(known, name));
                return Err(format!(
                    "there is no resource {name}; write {}",
                    nearest.unwrap_or(GPU_MEMORY)
                ));
            }
            _ => {}
        }
    }
    Ok(lines)
}

/// KAI's annotations, as lines of the container that they are for.
pub fn kai_lines(annotations: &Value) -> Result<Lines, String> {
    let present = [KAI_FRACTION, KAI_MEMORY, KAI_DEVICES]
        .into_iter()
        .filter(|name| !annotations[name].is_null());
    present
        .map(|name| Ok((name, parse(name, &annotations[name])?)))
        .collect()
}

pub fn filters(annotations: &Value) -> Vec<Filter> {
    let kinds = [
        ("use-gputype", false, false),
        ("nouse-gputype", false, true),
        ("use-gpuuuid", true, false),
        ("nouse-gpuuuid", true, true),
    ];
    let filter = |(name, by_uuid, exclude): (&str, bool, bool)| {
        let list = annotations[format!("nvidia.com/{name}")].as_str()?;
        let values: Vec<String> = list
            .split(',')
            .map(str::trim)
            .filter(|value| !value.is_empty())
            .map(Into::into)
            .collect();
        (!values.is_empty()).then_some(Filter {
            by_uuid,
            exclude,
            values,
        })
    };
    kinds.into_iter().filter_map(filter).collect()
}

fn whole(name: &str, amount: Quantity, least: i64, most: i64) -> Result<u32, String> {
    let within = amount
        .as_integer()
        .filter(|number| (least..=most).contains(number));
    within
        .map(|number| number as u32)
        .ok_or_else(|| format!("{name} has to be a whole number from {least} to {most}"))
}

/// Thousandths of a GPU, which name either a part of one or whole ones.
fn thousandths(name: &str, milli: i64, caps_sms: bool, settings: Settings) -> Result<Ask, String> {
    match milli {
        ..=0 => Err(format!(
            "{name} has to be at least a thousandth of a GPU; write, say, {NVIDIA_GPU}: 0.5"
        )),
        1..1000 => Ok(Ask::new(
            Amount::Fraction(milli as u32, 1000),
            if caps_sms {
                (milli as u32 / 10).max(1)
            } else {
                0
            },
        )),
        _ if milli % 1000 == 0 => gpus(milli / 1000, settings),
        _ => Err(format!(
            "{name} asks for {} GPUs, but a container gets a part of one or whole ones; write \
             {NVIDIA_GPU}: {}, or {GPU_MILLI}: {}",
            milli as f64 / 1000.0,
            (milli % 1000) as f64 / 1000.0,
            (milli / 1000 + 1).saturating_mul(1000)
        )),
    }
}

fn gpus(count: i64, settings: Settings) -> Result<Ask, String> {
    gpu_count(count, settings).map(|count| Ask::new(Amount::Gpus(count), 0))
}

fn gpu_count(count: i64, settings: Settings) -> Result<u32, String> {
    let allowed = u32::try_from(count)
        .ok()
        .filter(|count| *count <= settings.max_devices);
    allowed.ok_or_else(|| {
        format!(
            "it asks for {count} GPUs, and the most is {}; ask for fewer, or raise the chart \
             value maxDevicesPerClaim",
            settings.max_devices
        )
    })
}

fn mebibytes(name: &str, amount: Quantity) -> Result<Ask, String> {
    let count = whole(name, amount, 1, 16 << 20)
        .map_err(|_| format!("{name} is a number of MiB with no unit; write, say, {name}: 3000"))?;
    Ok(Ask::new(Amount::Memory(Bytes::mib(count.into())), 0))
}

/// `None` for a container that has nothing to translate.
pub fn ask(lines: &Lines, settings: Settings) -> Result<Option<Ask>, String> {
    let get = |name: &str| lines.get(name).copied();
    let count = get(NVIDIA_GPU).and_then(Quantity::as_integer);
    let is_size = |name: &&str| match *name {
        NVIDIA_GPU => count.is_none(),
        // In HAMi, zero means that the line is not set.
        HAMI_MEMORY | HAMI_PERCENTAGE => get(name) != Some(Quantity::ZERO),
        name => [GPU_MILLI, GPU_MEMORY, KAI_FRACTION, KAI_MEMORY].contains(&name),
    };
    let sizes: Vec<&str> = lines.keys().copied().filter(is_size).collect();
    let hami = [HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_CORES]
        .iter()
        .any(|name| lines.contains_key(name));
    let cap = match (get(GPU_SM_PERCENT), get(HAMI_CORES)) {
        (Some(_), Some(_)) => {
            return Err(format!(
                "{GPU_SM_PERCENT} and {HAMI_CORES} both set the SMs; write only {GPU_SM_PERCENT}"
            ));
        }
        (Some(percent), None) => percent_fault(GPU_SM_PERCENT, percent)
            .map_or_else(|| whole(GPU_SM_PERCENT, percent, 1, 100), Err)?,
        (None, Some(cores)) => whole(HAMI_CORES, cores, 0, 100)?,
        (None, None) => 0,
    };
    let priority = if get(HAMI_PRIORITY) > Some(Quantity::ZERO) {
        Priority::Low
    } else {
        Priority::default()
    };
    let mut ask = match sizes[..] {
        [first, second, ..] => {
            return Err(format!(
                "{first} and {second} both set the size; write only one, such as {GPU_MEMORY}: 2Gi"
            ));
        }
        [] if hami && count == Some(0) => return Ok(None),
        [] if hami => Ask::new(Amount::Fraction(100, 100), 0),
        [] if cap > 0 => {
            return Err(format!(
                "{GPU_SM_PERCENT} needs a size beside it; add, say, {GPU_MEMORY}: 2Gi"
            ));
        }
        [] => return Ok(replicas(count, settings)?.map(|ask| Ask { priority, ..ask })),
        [name] => {
            let amount = lines[name];
            match name {
                NVIDIA_GPU => thousandths(name, amount.milli(), true, settings)?,
                GPU_MILLI => thousandths(
                    name,
                    amount.as_integer().ok_or(format!(
                        "{name} counts thousandths; write {name}: {}",
                        amount.milli()
                    ))?,
                    true,
                    settings,
                )?,
                KAI_FRACTION if amount > Quantity::whole(1) => {
                    return Err(format!(
                        "{name} is a part of one GPU; write, say, {name}: \"0.5\""
                    ));
                }
                KAI_FRACTION => thousandths(name, amount.milli(), false, settings)?,
                GPU_MEMORY => memory_fault(name, amount)
                    .map_or(Ok(Ask::new(Amount::Memory(amount.into()), 0)), Err)?,
                HAMI_PERCENTAGE => Ask::new(Amount::Fraction(whole(name, amount, 1, 100)?, 100), 0),
                _ => mebibytes(name, amount)?,
            }
        }
    };
    if cap > 0 && (ask.sm_percent > 0 || matches!(ask.amount, Amount::Gpus(_))) {
        return Err(format!(
            "a fraction already sets the SMs; for a cap of your own, write {GPU_MEMORY}: 2Gi with \
             {GPU_SM_PERCENT}: {cap}"
        ));
    }
    ask.sm_percent = ask.sm_percent.max(cap);
    let devices = get(KAI_DEVICES)
        .map(|devices| devices.as_integer().unwrap_or(0))
        .or(count)
        .unwrap_or(1);
    if devices > 1 && ask.amount == Amount::Fraction(100, 100) && ask.sm_percent.is_multiple_of(100)
    {
        ask = gpus(devices, settings)?;
    } else if devices > 1 {
        if matches!(ask.amount, Amount::Gpus(_)) {
            return Err(format!(
                "two lines give the number of GPUs; for whole ones write only {GPU_MILLI}: {}",
                devices.saturating_mul(1000)
            ));
        }
        ask.gpus = gpu_count(devices, settings)?;
    } else if devices < 1 {
        return Err(format!(
            "it asks for a size on {devices} GPUs; write {NVIDIA_GPU}: 1, or remove the size"
        ));
    }
    Ok(Some(Ask { priority, ..ask }))
}

/// A whole number of `nvidia.com/gpu` and nothing else.
fn replicas(count: Option<i64>, settings: Settings) -> Result<Option<Ask>, String> {
    match (count, settings.replicas) {
        (None | Some(..=0), _) | (_, 0) => Ok(None),
        (Some(count), 1) => gpus(count, settings).map(Some),
        (Some(count), of) if count <= of.into() => {
            Ok(Some(Ask::new(Amount::Fraction(count as u32, of), 0)))
        }
        (Some(count), of) => Err(format!(
            "{NVIDIA_GPU}: {count} is more than the {of} replicas of one GPU; for whole GPUs \
             write, say, {GPU_MILLI}: 2000"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_lines(text: &'static str, replicas: u32) -> Result<Option<Ask>, String> {
        let name = |short: &'static str| {
            RESOURCES
                .into_iter()
                .find(|full| full.ends_with(&format!("/{short}")))
                .unwrap_or(short.trim_start_matches("kai:"))
        };
        let lines = text
            .split(' ')
            .map(|line| line.split_once('=').unwrap())
            .map(|(short, value)| (name(short), value.parse().unwrap()))
            .collect();
        ask(
            &lines,
            Settings {
                replicas,
                max_devices: 8,
            },
        )
    }

    fn read(text: &'static str, replicas: u32) -> Result<Option<(Amount, u32)>, String> {
        parse_lines(text, replicas).map(|ask| ask.map(|ask| (ask.amount, ask.sm_percent)))
    }

    #[test]
    fn a_count_beside_a_size_means_that_size_on_each_gpu() {
        for (text, amount) in [
            ("gpu=2 gpumem=4000", Amount::Memory(Bytes::mib(4000))),
            ("gpu=2 gpu-memory=4Gi", Amount::Memory(Bytes::gib(4))),
            ("gpu=2 gpumem-percentage=50", Amount::Fraction(50, 100)),
            (
                "kai:gpu-fraction=0.5 kai:gpu-fraction-num-devices=2",
                Amount::Fraction(500, 1000),
            ),
        ] {
            assert_eq!(
                parse_lines(text, 0),
                Ok(Some(Ask {
                    gpus: 2,
                    ..Ask::new(amount, 0)
                })),
                "{text}"
            );
        }
    }

    #[test]
    fn every_syntax_means_what_it_says() {
        use Amount::*;
        for (text, replicas, meaning) in [
            ("gpu=0.333", 0, Some((Fraction(333, 1000), 33))),
            ("gpu-milli=500", 0, Some((Fraction(500, 1000), 50))),
            ("gpu-milli=2000", 0, Some((Gpus(2), 0))),
            (
                "gpu-memory=2100Mi sm-percent=20",
                0,
                Some((Memory(Bytes::mib(2100)), 20)),
            ),
            ("gpu=1", 0, None),
            ("gpu=0", 4, None),
            ("gpu=2", 1, Some((Gpus(2), 0))),
            ("gpu=1", 16, Some((Fraction(1, 16), 0))),
            (
                "gpu=1 gpumem=3k gpucores=30",
                16,
                Some((Memory(Bytes::mib(3000)), 30)),
            ),
            ("gpumem-percentage=50", 0, Some((Fraction(50, 100), 0))),
            ("gpu=1 gpucores=30", 0, Some((Fraction(100, 100), 30))),
            ("gpu=2 gpumem-percentage=100", 0, Some((Gpus(2), 0))),
            ("kai:gpu-fraction=0.5", 0, Some((Fraction(500, 1000), 0))),
            (
                "kai:gpu-memory=2000",
                0,
                Some((Memory(Bytes::mib(2000)), 0)),
            ),
        ] {
            assert_eq!(read(text, replicas), Ok(meaning), "{text}");
        }
    }

    #[test]
    fn hamis_priority_holds_with_a_size_and_with_replicas() {
        for size in [NVIDIA_GPU, HAMI_PERCENTAGE] {
            let lines = [size, HAMI_PRIORITY]
                .map(|name| (name, Quantity::whole(1)))
                .into();
            assert_eq!(
                ask(
                    &lines,
                    Settings {
                        replicas: 4,
                        max_devices: 8
                    }
                )
                .unwrap()
                .unwrap()
                .priority,
                Priority::Low
            );
        }
    }

    #[test]
    fn nonsense_is_refused_with_the_line_to_write() {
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
            let error = read(text, 0).unwrap_err();
            assert!(error.contains(hint), "{text}: {error}");
        }
    }
}
