//! Places where a test can make the driver die. Release builds have none.

use crate::paths::Paths;

/// Kills the process if `<run>/fail/<name>` exists, and removes that file so that the next one
/// lives.
#[cfg(debug_assertions)]
pub fn pass(paths: &Paths, name: &str) {
    if std::fs::remove_file(paths.run_dir.join("fail").join(name)).is_ok() {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}

#[cfg(not(debug_assertions))]
pub fn pass(_: &Paths, _: &str) {}
