//! Puts back the variables through which a process finds MPS and gets its limits. A login over SSH
//! starts without them, and any program can change them. A process may only ask for less.

use alloc::format;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{
    format::{CONTAINER_DIR, MIB, MPS_ENVIRONMENT},
    libc::{self, File},
    wrap::{SUCCESS, Status},
};

const MEMORY_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

/// CUDA reads the variables only once.
static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

/// The CUDA runtime can initialise CUDA through a private table, where the shim does not see it.
#[cfg_attr(shared_object, used, unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = restore;

pub fn initialise(real: impl FnOnce() -> Status) -> Status {
    if !IS_INITIALISED.load(Relaxed) {
        restore();
    }
    let status = real();
    IS_INITIALISED.fetch_or(status == SUCCESS, Relaxed);
    status
}

extern "C" fn restore() {
    let file = File::open_to_read(&format!("{CONTAINER_DIR}/{MPS_ENVIRONMENT}"));
    let text = file.and_then(|file| file.read_text()).unwrap_or_default();
    for (name, of_share) in text.lines().filter_map(|line| line.split_once('=')) {
        // Setting a variable is not safe beside other threads, so it is done only if it has to be.
        if !libc::variable(name).is_some_and(|own| is_within(name, &own, of_share)) {
            libc::set_variable(name, of_share);
        }
    }
}

/// The most that MPS lets this process hold.
pub fn process_memory_limit() -> Option<u64> {
    parse_memory_limit(&libc::variable(MEMORY_LIMIT)?)
}

/// MPS takes a value that it cannot read for no limit, so only the plainest forms are kept.
fn is_within(name: &str, own: &str, of_share: &str) -> bool {
    let is_lower =
        |parse: fn(&str) -> Option<u64>| parse(own).is_some_and(|own| Some(own) <= parse(of_share));
    own == of_share
        || match name {
            MEMORY_LIMIT => is_lower(parse_memory_limit),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" => is_lower(parse_percent),
            "CUDA_MPS_CLIENT_PRIORITY" => own == "1",
            _ => false,
        }
}

fn parse_digits(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Rounds up to a whole percent.
fn parse_percent(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let percent = parse_digits(whole)?.checked_add(parse_digits(fraction)?.min(1))?;
    (percent > 0).then_some(percent)
}

fn parse_memory_limit(text: &str) -> Option<u64> {
    let size = text.strip_prefix("0=")?;
    let size = size.strip_suffix('B').unwrap_or(size);
    let (digits, unit) = match size.strip_suffix('G') {
        Some(digits) => (digits, 1024 * MIB),
        None => (size.strip_suffix('M')?, MIB),
    };
    parse_digits(digits)?
        .checked_mul(unit)
        .filter(|bytes| *bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_keeps_only_a_value_that_plainly_asks_for_less() {
        for (name, of_share, kept, replaced) in [
            (
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
                "25",
                &["25", "10", "12.5", "25.0"][..],
                &["", "0", "26", "25.1", "-1", "1e2", "nan", "10 "][..],
            ),
            (
                MEMORY_LIMIT,
                "0=3072M",
                &["0=1G", "0=3GB", "0=512M"],
                &[
                    "",
                    "0=0M",
                    "0=4G",
                    "0=1G,1=1G",
                    "1=1G",
                    "0=99999999999999999G",
                ],
            ),
            ("CUDA_MPS_CLIENT_PRIORITY", "0", &["0", "1"], &["", "2"]),
            ("CUDA_MPS_CLIENT_PRIORITY", "1", &["1"], &["0"]),
            ("CUDA_MPS_PIPE_DIRECTORY", "/a", &["/a"], &["", "/b"]),
        ] {
            for own in kept.iter().chain(replaced) {
                assert_eq!(
                    is_within(name, own, of_share),
                    kept.contains(own),
                    "{name}={own}"
                );
            }
        }
    }
}
