//! This module runs the independent parts of a test at the same time.

use std::thread;

/// Calls `check` with each case in a thread of its own, and fails if any of them does.
pub fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    // Panics and the times of tests are reported under the thread's name.
    let name = thread::current().name().unwrap_or_default().to_owned();
    thread::scope(|scope| {
        for case in cases {
            let named = thread::Builder::new().name(name.clone());
            named.spawn_scoped(scope, || check(case)).unwrap();
        }
    });
}
