//! Directs a framework's process that runs `frameworks/serve.py`.

use std::{
    io::Write,
    path::PathBuf,
    process::Child,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use super::{
    frameworks::{Framework, Runner, last_line},
    report::CannotRun,
};
use crate::{
    enforce::shim::{Standalone, trial::GpuAccess},
    host::child,
};

/// For all that one process is asked.
const TIMEOUT: Duration = Duration::from_secs(45);

pub struct FrameworkProcess {
    child: Child,
    replies: Receiver<String>,
    errors_file: PathBuf,
    deadline: Instant,
}

impl FrameworkProcess {
    /// A framework that does not start is a [`CannotRun`]. Another check says whether the shim is to blame.
    pub fn start(
        runner: &Runner,
        framework: &Framework,
        libraries: &Standalone,
        access: &GpuAccess,
    ) -> Result<Self> {
        let deadline = Instant::now() + TIMEOUT;
        ensure!(
            deadline <= runner.deadline,
            CannotRun("the check's time is used up".into())
        );
        let mut command = runner.command(framework, libraries, access)?;
        // JAX would otherwise take more than the check's MPS server allows.
        command
            .arg("serve")
            .env("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
        let cannot_run = |error: anyhow::Error| CannotRun(format!("{error:#}"));
        let (child, replies) =
            child::spawn_with_replies(&mut command).map_err(|error| cannot_run(error.into()))?;
        let process = Self {
            child,
            replies,
            errors_file: runner.errors_file(),
            deadline,
        };
        process.answer::<()>().map_err(cannot_run)?;
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn ask(&mut self, request: &str, amount: u64) -> Result<()> {
        let input = self.child.stdin.as_mut().context("no input")?;
        Ok(writeln!(input, "{request} {amount}")?)
    }

    /// Returns `None` if the process is still at it after `wait`.
    pub fn answer_within<T: DeserializeOwned>(&self, wait: Duration) -> Result<Option<T>> {
        ensure!(
            Instant::now() < self.deadline,
            "it did not end within {TIMEOUT:?}"
        );
        match self.replies.recv_timeout(wait) {
            Ok(line) => Ok(Some(serde_json::from_str(&line)?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!(last_line(&self.errors_file)?),
        }
    }

    pub fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        loop {
            if let Some(answer) = self.answer_within(Duration::from_secs(1))? {
                return Ok(answer);
            }
        }
    }
}

impl Drop for FrameworkProcess {
    fn drop(&mut self) {
        child::end_by_closing_input(&mut self.child);
    }
}
