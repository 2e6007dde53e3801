//! This module knows where the source, the built programs and the fetched tools are.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    thread,
};

/// The root of the repository.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The directory of the built programs, such as `target/debug`.
pub fn built() -> PathBuf {
    let program = env::current_exe().unwrap();
    let dir = program.parent().unwrap();
    // Cargo keeps test programs one level below the others.
    if dir.ends_with("deps") {
        dir.parent().unwrap().into()
    } else {
        dir.into()
    }
}

/// The directory of everything that `hack/setup` has fetched.
pub fn tools() -> PathBuf {
    env::var_os("TRANCHE_TOOLS")
        .expect("this test cannot run by itself; use hack/test FILTER")
        .into()
}

/// 34 if the clusters run Kubernetes 1.34.
pub fn kubernetes_minor() -> u32 {
    let minor = env::var("TRANCHE_KUBERNETES_MINOR");
    let minor = minor.expect("this test cannot run by itself; use hack/test FILTER");
    minor.parse().unwrap()
}

/// The path of a program that `hack/setup` has fetched.
pub fn tool(name: &str) -> PathBuf {
    tools().join("bin").join(name)
}

/// Whether `hack/setup` could fetch a file that a test needs. If it could not, this prints that the
/// test was not run, and in CI it fails the test.
#[track_caller]
pub fn was_fetched(file: &Path) -> bool {
    if file.exists() {
        return true;
    }
    let notice = format!("hack/setup could not fetch {}", file.display());
    assert!(env::var_os("CI").is_none(), "{notice}");
    say_not_run(&notice);
    false
}

pub fn say_not_run(notice: &str) {
    let test = thread::current();
    let line = format!("NOT RUN: {}: {notice}\n", test.name().unwrap_or_default());
    // The test runner would hide what `eprintln!` writes.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
