//! These tests unpack the archive that `hack/hardware` builds, and run its checks on the simulator.

use std::{fs, path::PathBuf, process::Command};

use crate::{prelude::*, selftest::checks_with};

struct UnpackedArchive {
    dir: tempfile::TempDir,
}

impl UnpackedArchive {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut build = Command::new(checkout().join("hack/hardware"));
        build
            .env("TRANCHE_PREBUILT", "1")
            .env("TRANCHE_PROFILE", built().file_name().unwrap());
        let next_step = CommandOutput::of(build.arg(dir.path().join("check.tar.gz")), "").ok();
        assert_eq!(
            next_step,
            "tar -xzf check.tar.gz && tranche-hardware-check/run\n"
        );
        let mut tar = Command::new("tar");
        tar.args(["-xzf", "check.tar.gz"]).current_dir(&dir);
        CommandOutput::of(&mut tar, "").ok();
        Self { dir }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join("tranche-hardware-check").join(name)
    }

    /// The simulator runs no kernels, so the only framework that Python finds is a stand-in for
    /// CuPy.
    fn run(&self, sim: &SimRoot, options: &[&str]) -> CommandOutput {
        let mut command = Command::new(self.file("run"));
        command
            .arg("--driver-root")
            .arg(sim.path())
            .arg("--python")
            .arg(tool("python3"))
            .args(options);
        command
            .env("PYTHONPATH", checkout().join("tests/e2e/stand-ins"))
            .env("PYTHONDONTWRITEBYTECODE", "1");
        CommandOutput::of(&mut command, "")
    }
}

#[test]
fn it_passes_on_the_simulator_and_fails_when_limits_are_ignored_or_the_shim_is_bypassed() {
    let archive = UnpackedArchive::new();
    let sim = SimRoot::serve(&["--gpus=h100"]);
    let passed = archive.run(&sim, &["--json"]);
    let report = passed.json();
    assert_eq!(passed.code, Some(0), "{}", passed.out);
    assert_eq!(checks_with(&report, "pass").len(), 29, "{}", passed.out);
    assert!(checks_with(&report, "pass").contains(&"CuPy"));
    assert!(checks_with(&report, "skip").contains(&"PyTorch"));

    assert!(checks_with(&report, "pass").contains(&"activity: CuPy under MPS"));
    assert!(checks_with(&report, "skip").contains(&"activity: JAX under MPS"));
    for answer in [
        "CuPy with 1Gi frees 1",
        "its calls wait meanwhile: yes; activity shows that it wants to run: yes",
        "CuPy cannot be parked; Lock fails",
    ] {
        assert_has(&passed.out, answer);
    }

    sim.inject("ignore-limits");
    assert_has(&archive.run(&sim, &[]).failed(), "FAIL  memory limit");
    sim.inject("clear");
    sim.inject("bypass-shim");
    let report = archive.run(&sim, &[]).failed();
    for check in [
        "shim: trial ",
        "shim: trial under MPS",
        "shim: second process",
        "shim: cuMemAlloc ",
        "CuPy",
    ] {
        assert_has(&report, &format!("FAIL  {check}"));
    }
}

#[test]
fn it_runs_on_an_old_card_and_with_its_own_glibc() {
    let archive = UnpackedArchive::new();
    let sim = SimRoot::serve(&["--gpus=m4000"]);
    // With a loader that does not exist, the program fails to start as it does on too old a glibc.
    let mut program = fs::read(archive.file("tranche-driver")).unwrap();
    let loader = program
        .windows(9)
        .position(|bytes| bytes == b"/ld-linux")
        .unwrap();
    program[loader + 1] = b'X';
    fs::write(archive.file("tranche-driver"), program).unwrap();

    let report = archive.run(&sim, &[]).ok();
    for part in [
        "SKIP  MPS",
        "PASS  shim: second process",
        "PASS  activity: CuPy  ",
        "0 failed",
        "This GPU is simulated",
    ] {
        assert_has(&report, part);
    }
}

#[test]
fn beside_another_process_it_checks_the_shim_and_starts_no_mps() {
    let archive = UnpackedArchive::new();
    let sim = SimRoot::serve(&["--gpus=t4"]);
    let _other = sim.hold("1Gi");
    let report = archive.run(&sim, &[]).ok();
    assert_has(&report, "SKIP  self-test");
    assert_has(&report, "PASS  shim: second process");
    assert!(!report.contains("under MPS"), "{report}");
    let _more = sim.hold("8Gi");
    assert_has(
        &archive.run(&sim, &[]).failed(),
        "is busy with 2 compute process",
    );
}
