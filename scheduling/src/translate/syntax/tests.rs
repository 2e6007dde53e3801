use Amount::*;
use serde_json::json;

use tranche_api::{config::Priority, units::Bytes};

use super::*;
use crate::{model::resource_names::GPU_RESOURCES, translate::WrittenPod};

/// Parses limits that are written as `gpu=1 gpumem=3000`. An annotation starts with `kai:`.
fn parse_with(text: &str, options: TranslationOptions) -> Result<Option<GpuRequest>, String> {
    let mut pod = json!({"spec": {"containers": [{"name": "a"}]}});
    for entry in text.split(' ') {
        let (short, amount) = entry.split_once('=').unwrap();
        let suffix = format!("/{short}");
        let resource = GPU_RESOURCES
            .into_iter()
            .find(|name| name.ends_with(&suffix));
        let field = match short.strip_prefix("kai:") {
            Some(name) => &mut pod["metadata"]["annotations"][name],
            None => {
                &mut pod["spec"]["containers"][0]["resources"]["limits"][resource.unwrap_or(short)]
            }
        };
        *field = amount.into();
    }
    let pod = &WrittenPod::read(&pod)?;
    let container = &pod.containers[0];
    parse_request(Input {
        pod,
        container,
        limits: &container.limits,
        options,
    })
}

fn parse(text: &str, replicas: u32) -> Result<Option<GpuRequest>, String> {
    parse_with(
        text,
        TranslationOptions {
            replicas,
            ..Default::default()
        },
    )
}

fn burst_limits(
    text: &str,
    fraction_sm_limit: u32,
) -> Result<(Option<Bytes>, Option<u32>), String> {
    let options = TranslationOptions {
        fraction_sm_limit,
        ..Default::default()
    };
    let request = parse_with(text, options)?.unwrap();
    Ok((request.memory_limit, request.sm_limit))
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
        ("gpumem=3000 gpumem-percentage=50", 0, mib(3000), 0),
        ("gpumem-percentage=101", 0, Fraction(100, 100), 0),
        ("gpu=1 gpumem=3000 gpucores=100", 0, Gpus(1), 0),
        ("gpu=2 gpucores=150", 0, Gpus(2), 0),
        ("gpu.shared=1", 4, Fraction(1, 4), 0),
        ("gpu.shared=1 gpu-memory=1Gi", 4, mib(1024), 0),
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
    assert_eq!(parse("gpu=0 gpumem=3000", 4), Ok(None));
    assert_eq!(parse("nvidia.com/mig-1g.5gb=1", 0), Ok(None));
}

#[test]
fn hamis_priority_holds_with_a_size_and_with_replicas() {
    for text in ["gpu=1 priority=1", "gpumem-percentage=1 priority=1"] {
        let request = parse(text, 4).unwrap().unwrap();
        assert_eq!(request.priority, Priority::Low, "{text}");
    }
    for (text, expected) in [
        ("gpumem=3000 priority=0", true),
        ("gpumem=3000 gpucores=10 priority=0", false),
        ("gpumem=3000", false),
    ] {
        let request = parse(text, 4).unwrap().unwrap();
        assert_eq!(request.does_not_yield, expected, "{text}");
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
        ("gpumem=3Gi", "write nvidia.com/gpumem: 3072"),
        ("gpumem=3000m", "reads 3000m as 3"),
        ("gpumem=2500m", "write nvidia.com/gpumem: 2500"),
        ("kai:gpu-memory=8", "write gpu-memory: 8000"),
        ("gpucores=0.3", "write nvidia.com/gpucores: 30"),
        (
            "gpumem-percentage=0.5",
            "write nvidia.com/gpumem-percentage: 50",
        ),
        ("gpu.shared=0.5", "write nvidia.com/gpu: 0.5"),
        ("nvidia.com/mig-1g.5gb=1 gpu-memory=1Gi", "has its own size"),
        ("gpu=2 gpu-milli=2000", "two lines give the number"),
        ("gpu=-0.5", "at least a thousandth"),
        ("gpu-milli=9223372036854775807", "whole ones"),
    ] {
        let error = parse(text, 0).unwrap_err();
        assert!(error.contains(hint), "{text}: {error}");
    }
}

#[test]
fn a_limit_is_what_the_container_wrote_or_the_default_for_a_fraction() {
    for (text, default, expected) in [
        (
            "gpu-memory=2Gi gpu-memory-limit=12Gi",
            100,
            (Some(Bytes::gib(12)), None),
        ),
        ("gpu-milli=250 sm-limit=50", 100, (None, Some(50))),
        ("gpu-milli=250", 100, (None, Some(100))),
        ("gpu-milli=250", 0, (None, None)),
        ("gpu-milli=750", 50, (None, None)),
        ("gpu-milli=1000", 100, (None, None)),
        ("gpu-memory=2Gi sm-percent=20", 100, (None, None)),
    ] {
        assert_eq!(burst_limits(text, default), Ok(expected), "{text}");
    }
}

#[test]
fn a_limit_that_cannot_hold_is_refused() {
    for (text, hint) in [
        (
            "gpu-memory=2Gi gpu-memory-limit=1Gi",
            "below the request of 2Gi",
        ),
        ("gpu-memory=2Gi gpu-memory-limit=4000", "4000Mi"),
        ("gpu-milli=500 sm-limit=25", "below the request of 50%"),
        ("gpu-milli=500 sm-limit=101", "100"),
        ("gpu-milli=1000 sm-limit=50", "for a part of a GPU"),
        ("gpu-memory-limit=1Gi", "for a part of a GPU"),
        ("gpumem=0 sm-limit=50", "for a part of a GPU"),
    ] {
        let error = burst_limits(text, 0).unwrap_err();
        assert!(error.contains(hint), "{text}: {error}");
    }
}
