//! This benchmark measures what the shim adds to a program's start, an allocation, a free and a launch.
//! It runs `program.c` with and without the shim, in front of a libcuda that does nothing.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Result, bail, ensure};
use tranche_api::units::Bytes;
use tranche_driver::{
    enforce::shim::{Libraries, Limit, Standalone},
    host::{
        filesystem::Host,
        root::{DriverRoot, Library},
    },
};
use tranche_tests::{CommandOutput, checkout};

use super::report::{Report, percentile};

const RUNS: usize = 201;
const SHARE: Bytes = Bytes::gib(4);

/// What one run of `program.c` has measured.
struct Run {
    start: Duration,
    allocation: Duration,
    free: Duration,
    thousand_launches: Duration,
    /// The GPU's total memory, as the program saw it.
    total: Bytes,
}

pub fn run(report: &mut Report) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let dir = scratch.path();
    let program = dir.join("program");
    let libcuda = dir.join("libcuda.so");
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
    let installed = Libraries::install(&dir.join("shim"), &host, &root)?;
    let with_shim = Standalone::create(&dir.join("with"), &host, &root, Some(&installed))?;
    let without_shim = Standalone::create(&dir.join("without"), &host, &root, None)?;
    let limit = Limit {
        burst_bytes: None,
        has_driver: false,
        gpu_uuid: "GPU-00000000-0000-0000-0000-000000000000".into(),
        memory_bytes: SHARE.0,
        context_bytes: 0,
    };
    let files = with_shim.add_share("bench", &limit)?;

    // The two kinds of run alternate, so that a change in the machine's speed affects both.
    let mut with = Vec::new();
    let mut without = Vec::new();
    for _ in 0..RUNS {
        with.push(run_once(&program, &with_shim)?);
        without.push(run_once(&program, &without_shim)?);
    }
    ensure!(
        with.iter().all(|run| run.total == SHARE),
        "the program did not go through the shim"
    );

    ensure!(
        !files.read_activity()?.active.is_zero(),
        "the launches were not counted"
    );

    let added_ms = |part: fn(&Run) -> Duration| {
        let median = |runs: &[Run]| percentile(&runs.iter().map(part).collect::<Vec<_>>(), 50);
        median(&with) - median(&without)
    };
    let start_ms = added_ms(|run| run.start);
    let allocation_ns = added_ms(|run| run.allocation) * 1e6;
    let free_ns = added_ms(|run| run.free) * 1e6;
    report.add("added to a program's start, p50", start_ms, "ms");
    report.add("added to an allocation, p50", allocation_ns, "ns");
    report.add("added to a free, p50", free_ns, "ns");
    report.add(
        "added to a launch, p50",
        added_ms(|run| run.thousand_launches) * 1e3,
        "ns",
    );
    Ok(())
}

fn compile(source: &str, options: &[&str], output: &Path) {
    let source = checkout().join("hack/dev/src/bench/shim").join(source);
    let mut cc = Command::new("cc");
    cc.arg("-O2")
        .arg(source)
        .args(options)
        .arg("-o")
        .arg(output);
    CommandOutput::of(&mut cc, "").ok();
}

fn run_once(program: &Path, libraries: &Standalone) -> Result<Run> {
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", &libraries.dir);
    let output = CommandOutput::of(&mut command, "").ok();
    let numbers: Vec<u64> = output
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    let [start, allocation, free, launches, total] = numbers[..] else {
        bail!("the program printed {output:?}")
    };
    Ok(Run {
        start: Duration::from_nanos(start),
        allocation: Duration::from_nanos(allocation),
        free: Duration::from_nanos(free),
        thousand_launches: Duration::from_nanos(launches),
        total: Bytes(total),
    })
}
