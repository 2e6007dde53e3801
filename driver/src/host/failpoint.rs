//! Fail points are places where a test can make the driver fail. Release builds have none.
//!
//! A test arms one by creating the file `fail/<name>` in the run directory. The driver removes the
//! file as it fails, so the next driver passes the same place.

use nix::sys::signal::{Signal, raise};

use super::paths::Paths;

fn is_armed(paths: &Paths, name: &str) -> bool {
    cfg!(debug_assertions) && std::fs::remove_file(paths.run_dir.join("fail").join(name)).is_ok()
}

/// Kills the whole process if the fail point is armed.
pub fn kill_at(paths: &Paths, name: &str) {
    if is_armed(paths, name) {
        let _ = raise(Signal::SIGKILL);
    }
}

/// Stops the whole process if the fail point is armed, until it gets SIGCONT.
pub fn stop_at(paths: &Paths, name: &str) {
    if is_armed(paths, name) {
        let _ = raise(Signal::SIGSTOP);
    }
}

/// Makes the calling thread panic if the fail point is armed.
pub fn panic_at(paths: &Paths, name: &str) {
    assert!(!is_armed(paths, name), "fail point {name}");
}
