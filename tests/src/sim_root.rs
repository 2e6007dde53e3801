//! This module runs the simulator on a temporary driver root, for tests that need no cluster.

use std::{
    env::consts::ARCH,
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{CommandOutput, assert_has, built};

/// These tests take turns. All at once, they would hold up the first clusters, and one at a time they
/// run while those wait.
static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

/// A simulated driver root. Dropping it stops the simulator and removes the directory.
pub struct SimRoot {
    dir: tempfile::TempDir,
    daemon: Child,
    _turn: ReentrantMutexGuard<'static, ()>,
}

/// A process that holds GPU memory until this is dropped.
pub struct Load(Child);

impl Drop for Load {
    fn drop(&mut self) {
        kill(&mut self.0);
    }
}

impl SimRoot {
    /// Starts the simulator with options of `tranche-sim serve`, and waits until it is ready.
    pub fn serve(options: &[&str]) -> Self {
        let turn = TURN.lock();
        let dir = tempfile::tempdir().unwrap();
        // The self-test runs a process as another user, who has to reach the libraries.
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        let daemon = simulator(dir.path())
            .args(["serve", "--beside-real-gpus"])
            .args(options)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut root = Self {
            dir,
            daemon,
            _turn: turn,
        };
        let mut output = BufReader::new(root.daemon.stdout.take().unwrap());
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        assert_has(&line, "simulating");
        root
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Injects a fault into the simulated GPUs. `tranche-sim inject help` lists the faults.
    pub fn inject(&self, fault: &str) {
        let mut command = simulator(self.path());
        command.arg("inject").args(fault.split(' '));
        CommandOutput::of(&mut command, "").ok();
    }

    /// Starts a process that holds `memory` of the first GPU.
    pub fn hold(&self, memory: &str) -> Load {
        let libraries = self.path().join(format!("usr/lib/{ARCH}-linux-gnu"));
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

    /// Runs `tranche-driver` with this directory as the host's root.
    pub fn driver(&self, words: &[&str], input: &str) -> CommandOutput {
        let mut command = Command::new(built().join("tranche-driver"));
        command.arg("--host-root").arg(self.path()).args(words);
        CommandOutput::of(&mut command, input)
    }
}

impl Drop for SimRoot {
    fn drop(&mut self) {
        kill(&mut self.daemon);
    }
}

fn simulator(root: &Path) -> Command {
    let mut command = Command::new(built().join("tranche-sim"));
    command.arg("--root").arg(root);
    command
}

fn kill(child: &mut Child) {
    let _ = child.kill().and_then(|()| child.wait());
}
