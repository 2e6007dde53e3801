//! Drives real clusters from `hack/cluster`, for the end-to-end tests and the benchmarks.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api;
mod cluster;
mod lease;
pub mod manifest;
mod node;
mod pods;
mod root;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

pub use cluster::Cluster;
pub use lease::Lease;
pub use node::{LEDGER, SIM_ROOT};
pub use pods::Pod;
pub use root::SimRoot;
use serde_json::Value;

/// Generous: several clusters share a small machine.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The directory of the built binaries.
pub fn built() -> PathBuf {
    let dir = std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .to_owned();
    if dir.ends_with("deps") {
        dir.parent().unwrap().into()
    } else {
        dir
    }
}

/// The directory of all that `hack/setup` has fetched.
pub fn tools() -> PathBuf {
    std::env::var_os("TRANCHE_TOOLS")
        .expect("this test cannot run by itself; use hack/test FILTER")
        .into()
}

/// A program that `hack/setup` has fetched.
pub fn tool(name: &str) -> PathBuf {
    tools().join("bin").join(name)
}

/// Whether `hack/setup` could fetch a file that a test needs. If not, the test says so, and in CI
/// it fails.
#[track_caller]
pub fn was_fetched(file: &Path) -> bool {
    if file.exists() {
        return true;
    }
    let notice = format!("hack/setup could not fetch {}", file.display());
    assert!(std::env::var_os("CI").is_none(), "{notice}");
    // The test runner would hide what `eprintln!` writes.
    let line = format!(
        "NOT RUN: {}: {notice}\n",
        thread::current().name().unwrap_or_default()
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    false
}

/// Polls until `look` is `Ok`. Its last error says what was seen instead.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(seen) => assert!(
                started.elapsed() < PATIENCE,
                "gave up waiting for {what}; last seen: {seen}"
            ),
        }
        thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_millis(400)),
        );
    }
}

/// Polls until `look` gives `wanted`.
#[track_caller]
pub fn wait_eq<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    what: &str,
    wanted: U,
    mut look: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {wanted:?}"), || {
        Some(look())
            .filter(|seen| *seen != wanted)
            .map_or(Ok(()), |seen| Err(format!("{seen:?}")))
    });
}

/// Polls until the text contains `part`, and returns it.
#[track_caller]
pub fn wait_text(part: &str, mut look: impl FnMut() -> String) -> String {
    wait_for(&format!("{part:?}"), || match look() {
        text if text.contains(part) => Ok(text),
        text => Err(text),
    })
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, input).unwrap();
        let output = command
            .stdin(file.reopen().unwrap())
            .output()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            code: output.status.code(),
            out: String::from_utf8_lossy(&output.stdout).into(),
            err: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    /// All that it said, if it failed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_ne!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out + &self.err
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
