//! Gives each installed library and tool the version of its driver. They are all copies of the same
//! two files, so the version is appended to each copy.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::OnceLock,
};

use crate::{process::own_file, wire::Node};

const MARKER: &str = "\ndriver version ";
const MAX_STAMP_LENGTH: usize = 64;

pub fn stamp(file: &Path, version: &str) -> io::Result<()> {
    write!(
        OpenOptions::new().append(true).open(file)?,
        "{MARKER}{version}"
    )
}

fn read_stamp(file: &Path) -> Option<String> {
    let file = File::open(file).ok()?;
    let mut end = [0; MAX_STAMP_LENGTH];
    let offset = file.metadata().ok()?.len().checked_sub(end.len() as u64)?;
    file.read_exact_at(&mut end, offset).ok()?;
    let end = String::from_utf8_lossy(&end);
    Some(end.rsplit_once(MARKER)?.1.into())
}

/// NVIDIA's libraries work only with the kernel module of their own version. A library keeps its
/// version for as long as it is loaded, even when its file is replaced.
pub fn matches_kernel_module(node: &Node) -> bool {
    static OWN_VERSION: OnceLock<Option<String>> = OnceLock::new();
    let own = OWN_VERSION.get_or_init(|| read_stamp(&own_file()?));
    own.as_ref().is_none_or(|version| *version == node.driver)
}
