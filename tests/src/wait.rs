//! These functions wait for a condition, and fail the test with what they last saw if it does not
//! come true in time.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// This is long because several clusters share a small machine.
const TIMEOUT: Duration = Duration::from_secs(120);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Calls `check` until it returns `Ok`. An error should say what was seen instead.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match check() {
            Ok(found) => return found,
            Err(seen) => assert!(
                started.elapsed() < TIMEOUT,
                "gave up waiting for {what}; last seen: {seen}"
            ),
        }
        thread::sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// Calls `read` until it returns `wanted`.
#[track_caller]
pub fn wait_eq<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    wanted: U,
    mut read: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {wanted:?}"), || match read() {
        seen if seen == wanted => Ok(()),
        seen => Err(format!("{seen:?}")),
    });
}

/// Calls `read` until its text contains `part`, and returns that text.
#[track_caller]
pub fn wait_text(part: &str, mut read: impl FnMut() -> String) -> String {
    wait_for(&format!("{part:?}"), || match read() {
        text if text.contains(part) => Ok(text),
        text => Err(text),
    })
}
