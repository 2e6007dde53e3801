//! These tests cover the shim, which shows a share as the whole GPU and holds the share's processes
//! to its size. This file has what the tests without a cluster have in common.

mod in_pods;
mod on_nvidias_libraries;
mod on_the_simulator;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use tranche_driver::{
    enforce::shim::{Libraries, Standalone},
    host::{filesystem::Host, root::DriverRoot},
};

pub use self::on_nvidias_libraries::real_libcudas;
use crate::prelude::*;

/// The shim, installed in a temporary directory in front of a driver root's libraries.
struct Installed {
    files: Standalone,
    scratch: tempfile::TempDir,
}

impl Installed {
    fn new(host: &Host, root: &DriverRoot) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let libraries = Libraries::install(&scratch.path().join("shim"), host, root).unwrap();
        let files =
            Standalone::create(&scratch.path().join("lib"), host, root, Some(&libraries)).unwrap();
        Self { files, scratch }
    }

    /// Returns a command whose program finds the shim where it looks for NVIDIA's libraries.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = with_private_dev(program);
        command
            .env("LD_LIBRARY_PATH", &self.files.dir)
            .env("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent");
        command
    }

    /// Runs one function of a Python file in this directory. Anything printed is the shim's doing,
    /// and so a failure.
    #[track_caller]
    fn python(&self, file: &str, function: &str, arguments: &[&Path]) {
        let mut command = self.command(tool("python3"));
        command
            .arg("-B")
            .arg(source(file))
            .arg(function)
            .args(arguments);
        let output = CommandOutput::of(&mut command, "");
        assert_eq!(output.out + &output.err, "", "{function}");
        assert_eq!(output.code, Some(0), "{function}");
    }

    /// Compiles a C file of this directory against the shim.
    #[track_caller]
    fn compile(&self, file: &str, options: &[&str]) -> PathBuf {
        let output = self.scratch.path().join(file).with_extension("");
        let mut cc = Command::new("cc");
        cc.arg(source(file))
            .arg("-L")
            .arg(&self.files.dir)
            .args(options)
            .arg("-o")
            .arg(&output);
        assert_eq!(CommandOutput::of(&mut cc, "").err, "");
        output
    }
}

/// NVIDIA's libraries and programs make device nodes, which must not stay on the machine.
pub fn with_private_dev(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("unshare");
    let script =
        "mount -t tmpfs dev /dev && mkdir /dev/shm && mknod -m 666 /dev/null c 1 3 && exec \"$@\"";
    command
        .args(["--mount", "sh", "-c", script, "sh"])
        .arg(program.as_ref());
    command
}

fn source(file: &str) -> PathBuf {
    checkout().join("tests/e2e/shim").join(file)
}
