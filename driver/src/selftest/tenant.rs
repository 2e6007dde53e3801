//! A CUDA process that the self-test directs, a line at a time.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use tranche_api::units::Bytes;
use tranche_cuda::Context;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The tenant's side.
pub fn serve(library: &Path) -> Result<()> {
    let answer = |result: Result<String, tranche_cuda::Error>| match result {
        Ok(text) => println!("{text}"),
        Err(error) if error.is_out_of_memory() => println!("full"),
        Err(error) => println!("{error}"),
    };
    let context = match Context::open(library) {
        Ok(context) => context,
        Err(error) => {
            answer(Err(error));
            return Ok(());
        }
    };
    answer(context.sm_count().map(|count| count.to_string()));
    for line in std::io::stdin().lines() {
        let line = line?;
        let (verb, size) = line.split_once(' ').context("no size")?;
        let block =
            if verb == "managed" { context.allocate_managed(size.parse()?) } else { context.allocate(size.parse()?) };
        answer(block.and_then(|block| context.fill(block)).map(|()| "ok".into()));
    }
    Ok(())
}

pub struct Tenant {
    child: Child,
    answers: Receiver<String>,
    pub sm_count: u32,
}

impl Tenant {
    pub fn start(library: &Path, environment: &[(&str, String)], uid: Option<u32>) -> Result<Self> {
        // Through /proc, so that another UID needs no access to this program's directory.
        let mut command = Command::new("/proc/self/exe");
        command.arg("selftest-tenant").arg(library).env_clear().envs(environment.iter().cloned());
        if let Some(uid) = uid {
            command.uid(uid).gid(uid);
        }
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (output, (sender, answers)) = (child.stdout.take().context("no output")?, mpsc::channel());
        thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut tenant = Self { child, answers, sm_count: 0 };
        let first = tenant.answer()?;
        tenant.sm_count = first.parse().ok().with_context(|| format!("no context: {first}"))?;
        Ok(tenant)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn answer(&self) -> Result<String> {
        self.answers
            .recv_timeout(TIMEOUT)
            .ok()
            .with_context(|| format!("the CUDA process hung or died within {TIMEOUT:?}"))
    }

    fn ask(&mut self, verb: &str, size: Bytes) -> Result<bool> {
        writeln!(self.child.stdin.as_mut().context("no input")?, "{verb} {}", size.0)?;
        match self.answer()?.as_str() {
            "ok" => Ok(true),
            "full" => Ok(false),
            error => bail!("{error}"),
        }
    }

    /// Whether it could allocate `size` more, and write to it.
    pub fn allocates(&mut self, size: Bytes) -> Result<bool> {
        self.ask("plain", size)
    }

    pub fn allocates_managed(&mut self, size: Bytes) -> Result<bool> {
        self.ask("managed", size)
    }
}

impl Drop for Tenant {
    /// The end of its input lets it leave by itself, which is the safe way under MPS.
    fn drop(&mut self) {
        self.child.stdin = None;
        if !matches!(crate::mps::wait(&mut self.child, Duration::from_secs(2)), Ok(Some(_))) {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
