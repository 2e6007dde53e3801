//! File operations that are atomic and that can be repeated after a crash.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use fs_err::{self as fs, File};

/// A file has this suffix until it has been written in full.
pub const TEMPORARY_SUFFIX: &str = ".tmp";

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    UntilReboot,
    OnDisk,
}

fn temporary_path(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(TEMPORARY_SUFFIX);
    name.into()
}

fn replace(path: &Path, content: &[u8], durability: Durability) -> io::Result<()> {
    let temporary = temporary_path(path);
    let result = File::create(&temporary).and_then(|mut file| {
        file.write_all(content)?;
        if durability == Durability::OnDisk {
            file.sync_data()?;
        }
        fs::rename(&temporary, path)
    });
    if result.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    result
}

/// Writes a file that is made again after a reboot. An unchanged file is left alone, because the
/// container runtime watches the CDI specs.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    replace(path, content, Durability::UntilReboot)
}

/// Writes a file that has to outlast a power failure.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, content, Durability::OnDisk)?;
    sync_parent(path)
}

/// Makes the directory entry of `path` durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(dir) => File::open(dir)?.sync_all(),
        None => Ok(()),
    }
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Removes a file if it exists, and whatever an interrupted write of it has left.
pub fn remove(path: &Path) -> io::Result<()> {
    let _ = fs::remove_file(temporary_path(path));
    ignore_not_found(fs::remove_file(path))
}

/// Removes a directory with its content, if it exists.
pub fn remove_dir(dir: &Path) -> io::Result<()> {
    ignore_not_found(fs::remove_dir_all(dir))
}

/// Lists the names in a directory. A directory that does not exist has none.
pub fn names(dir: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}
