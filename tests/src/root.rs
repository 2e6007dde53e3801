//! A simulated driver root in a temporary directory, with no cluster.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use crate::{Ran, assert_has, built};

pub struct SimRoot {
    dir: tempfile::TempDir,
    daemon: Child,
}

/// A process that holds GPU memory until this is dropped.
pub struct Load(Child);

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl SimRoot {
    /// Takes the options of `tranche-sim serve`.
    pub fn serve(options: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        let mut command = Command::new(built().join("tranche-sim"));
        command
            .arg("--root")
            .arg(dir.path())
            .args(["serve", "--beside-real-gpus"])
            .args(options);
        let mut root = Self {
            daemon: command.stdout(Stdio::piped()).spawn().unwrap(),
            dir,
        };
        let mut line = String::new();
        BufReader::new(root.daemon.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_has(&line, "simulating");
        root
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn inject(&self, fault: &str) {
        let mut command = Command::new(built().join("tranche-sim"));
        Ran::of(
            command
                .arg("--root")
                .arg(self.path())
                .arg("inject")
                .args(fault.split(' ')),
            "",
        )
        .ok();
    }

    /// Starts a process that holds `memory` of the first GPU.
    pub fn hold(&self, memory: &str) -> Load {
        let libraries = self
            .path()
            .join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        let mut command = Command::new(built().join("gpu-load"));
        command
            .args(["--memory", memory])
            .env("LD_LIBRARY_PATH", libraries)
            .stdout(Stdio::piped());
        let mut load = Load(command.spawn().unwrap());
        let mut lines = BufReader::new(load.0.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("allocated")));
        load
    }

    /// `tranche-driver`, with this root as the host's.
    pub fn driver(&self, words: &[&str], input: &str) -> Ran {
        Ran::of(
            Command::new(built().join("tranche-driver"))
                .arg("--host-root")
                .arg(self.path())
                .args(words),
            input,
        )
    }
}

impl Drop for SimRoot {
    fn drop(&mut self) {
        let _ = self.daemon.kill().and_then(|()| self.daemon.wait());
    }
}
