//! What the shim adds to a program's start, an allocation and a free, in front of a libcuda that
//! does nothing.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Result, bail, ensure};
use tranche_api::units::Bytes;
use tranche_driver::{
    enforce::shim::{Libraries, Limit, Standalone},
    root::{DriverRoot, Host, Library},
};
use tranche_tests::{Ran, checkout};

use super::report::{Report, percentile};

const RUNS: usize = 201;
const SHARE: Bytes = Bytes::gib(4);

/// One run of `program.c`.
struct Run {
    start: Duration,
    allocation: Duration,
    free: Duration,
    total: Bytes,
}

fn compile(source: &str, options: &[&str], output: &Path) {
    let source = checkout().join("hack/dev/src/bench/shim").join(source);
    Ran::of(
        Command::new("cc")
            .arg("-O2")
            .arg(source)
            .args(options)
            .arg("-o")
            .arg(output),
        "",
    )
    .ok();
}

fn run_once(program: &Path, libraries: &Standalone) -> Result<Run> {
    let output = Ran::of(
        Command::new(program).env("LD_LIBRARY_PATH", &libraries.dir),
        "",
    )
    .ok();
    let numbers: Vec<u64> = output
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    let [start, allocation, free, total] = numbers[..] else {
        bail!("the program printed {output:?}")
    };
    let [start, allocation, free] = [start, allocation, free].map(Duration::from_nanos);
    Ok(Run {
        start,
        allocation,
        free,
        total: Bytes(total),
    })
}

pub fn run(report: &mut Report) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (program, libcuda) = (
        scratch.path().join("program"),
        scratch.path().join("libcuda.so"),
    );
    compile("program.c", &["-ldl"], &program);
    compile(
        "libcuda.c",
        &["-shared", "-fPIC", "-Wl,-Bsymbolic"],
        &libcuda,
    );

    let library = |name: &str| Library {
        path: libcuda.clone(),
        names: vec![name.into()],
    };
    let root = DriverRoot {
        libraries: ["libcuda.so.1", "libnvidia-ml.so.1"].map(library).into(),
        ..Default::default()
    };
    let host = Host("/".into());
    let installed = Libraries::install(&scratch.path().join("shim"), &host, &root)?;
    let with_shim =
        Standalone::create(&scratch.path().join("with"), &host, &root, Some(&installed))?;
    let without_shim = Standalone::create(&scratch.path().join("without"), &host, &root, None)?;
    let gpu_uuid = "GPU-00000000-0000-0000-0000-000000000000".into();
    with_shim.add_share(
        "bench",
        &Limit {
            gpu_uuid,
            memory_bytes: SHARE.0,
            context_bytes: 0,
        },
    )?;

    let (mut with, mut without) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        with.push(run_once(&program, &with_shim)?);
        without.push(run_once(&program, &without_shim)?);
    }
    ensure!(
        with.iter().all(|run| run.total == SHARE),
        "the program did not go through the shim"
    );

    let added_ms = |part: fn(&Run) -> Duration| {
        let median = |runs: &[Run]| percentile(&runs.iter().map(part).collect::<Vec<_>>(), 50);
        median(&with) - median(&without)
    };
    report.add(
        "added to a program's start, p50",
        added_ms(|run| run.start),
        "ms",
    );
    report.add(
        "added to an allocation, p50",
        added_ms(|run| run.allocation) * 1e6,
        "ns",
    );
    report.add("added to a free, p50", added_ms(|run| run.free) * 1e6, "ns");
    Ok(())
}
