//! Runs the machine's own PyTorch, JAX, Triton and CuPy on a share, with the shim and without it.
//!
//! The programs are in `frameworks/`. Each prints one line of JSON, unless it is asked to serve.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tranche_api::units::Bytes;

use super::{report::CannotRun, shim_checks::Share};
use crate::{
    enforce::shim::{Standalone, trial::GpuAccess},
    host::child,
};

const RUN_TIMEOUT: Duration = Duration::from_secs(60);

const FILES: [(&str, &str); 6] = [
    ("serve.py", include_str!("frameworks/serve.py")),
    ("measure.py", include_str!("frameworks/measure.py")),
    ("with_cupy.py", include_str!("frameworks/with_cupy.py")),
    ("with_jax.py", include_str!("frameworks/with_jax.py")),
    (
        "with_pytorch.py",
        include_str!("frameworks/with_pytorch.py"),
    ),
    ("with_triton.py", include_str!("frameworks/with_triton.py")),
];

pub struct Framework {
    pub name: &'static str,
    program: &'static str,
    /// The value of `PYTORCH_CUDA_ALLOC_CONF`. Each of PyTorch's allocators uses other functions
    /// of CUDA.
    allocator: Option<&'static str>,
}

pub const PYTORCH: Framework = Framework {
    name: "PyTorch",
    program: "with_pytorch.py",
    allocator: None,
};
pub const JAX: Framework = Framework {
    name: "JAX",
    program: "with_jax.py",
    allocator: None,
};
pub const CUPY: Framework = Framework {
    name: "CuPy",
    program: "with_cupy.py",
    allocator: None,
};

pub const ALL: [Framework; 6] = [
    PYTORCH,
    JAX,
    Framework {
        name: "Triton",
        program: "with_triton.py",
        allocator: None,
    },
    CUPY,
    Framework {
        name: "PyTorch with expandable segments",
        allocator: Some("expandable_segments:True"),
        ..PYTORCH
    },
    Framework {
        name: "PyTorch with cudaMallocAsync",
        allocator: Some("backend:cudaMallocAsync"),
        ..PYTORCH
    },
];

#[derive(Deserialize)]
struct Measurement {
    version: String,
    /// The largest figure that the framework gives for the card's memory.
    total: Bytes,
    step_microseconds: f64,
}

pub struct Runner<'a> {
    pub python: &'a Path,
    pub share: &'a Share<'a>,
    pub without_shim: Standalone,
    /// For the programs, their output and their caches.
    pub dir: PathBuf,
    pub deadline: Instant,
}

impl Runner<'_> {
    pub fn write_programs(&self) -> Result<()> {
        for (name, text) in FILES {
            fs::write(self.dir.join(name), text)?;
        }
        Ok(())
    }

    pub fn check(&self, framework: &Framework) -> Result<String> {
        // What does not work without the shim says nothing about the shim.
        let plain = self
            .run(framework, &self.without_shim, None)
            .map_err(|error| CannotRun(format!("{error:#}")))?;
        let size = self.share.size;
        let shared = self.run(framework, &self.share.files, Some(size))?;
        ensure!(
            shared.total <= size,
            "it sees {} in a share of {size}",
            shared.total
        );
        Ok(format!(
            "{} sees {}Mi, gets 90% and is refused more; a step takes {:.1} µs, and {:.1} µs \
             without the shim",
            shared.version,
            shared.total.floor_mib(),
            shared.step_microseconds,
            plain.step_microseconds
        ))
    }

    pub fn errors_file(&self) -> PathBuf {
        self.dir.join("errors")
    }

    pub fn command(
        &self,
        framework: &Framework,
        libraries: &Standalone,
        access: &GpuAccess,
    ) -> Result<Command> {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let library_dirs = [libraries.dir.clone()]
            .into_iter()
            .chain(env::split_paths(&inherited));
        let mut command = Command::new(self.python);
        command
            .arg(self.dir.join(framework.program))
            .envs(access.environment.iter().cloned())
            .envs(
                framework
                    .allocator
                    .map(|setting| ("PYTORCH_CUDA_ALLOC_CONF", setting)),
            )
            .env("LD_LIBRARY_PATH", env::join_paths(library_dirs)?)
            // In a container, Triton finds the shim in the loader's cache. With no cache of its
            // own, it links anew.
            .env("TRITON_LIBCUDA_PATH", &libraries.dir)
            .env("TRITON_CACHE_DIR", libraries.dir.join("triton"))
            .env("CUPY_CACHE_DIR", self.dir.join("cupy-cache"))
            .stderr(File::create(self.errors_file())?);
        Ok(command)
    }

    fn run(
        &self,
        framework: &Framework,
        libraries: &Standalone,
        share: Option<Bytes>,
    ) -> Result<Measurement> {
        let timeout = RUN_TIMEOUT.min(self.deadline.saturating_duration_since(Instant::now()));
        let output = self.dir.join("output");
        let mut process = self
            .command(framework, libraries, &self.share.access)?
            .args(share.map(|size| size.0.to_string()))
            .stdin(Stdio::null())
            .stdout(File::create(&output)?)
            .spawn()
            .with_context(|| format!("cannot start {}", self.python.display()))?;
        let Some(status) = child::wait(&mut process, timeout)? else {
            process.kill()?;
            process.wait()?;
            ensure!(
                timeout == RUN_TIMEOUT,
                CannotRun("the check's time is used up".into())
            );
            bail!("it did not end within {timeout:?}");
        };
        ensure!(
            status.success(),
            "{} ({status})",
            last_line(&self.errors_file())?
        );
        Ok(serde_json::from_str(&last_line(&output)?)?)
    }
}

pub fn last_line(file: &Path) -> Result<String> {
    let bytes = fs::read(file)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim().lines().last().unwrap_or_default().into())
}
