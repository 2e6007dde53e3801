//! File operations that can be repeated, and that name their path when they fail.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

pub const TEMPORARY: &str = ".tmp";

pub fn at<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn temporary(path: &Path) -> OsString {
    let mut name = path.as_os_str().to_owned();
    name.push(TEMPORARY);
    name
}

fn replace(path: &Path, content: &[u8], durable: bool) -> io::Result<()> {
    let temporary = temporary(path);
    let written = File::create(&temporary).and_then(|mut file| {
        file.write_all(content)?;
        if durable {
            file.sync_data()?;
        }
        fs::rename(&temporary, path)
    });
    if written.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    at(path, written)
}

/// Atomic, for files that are made again after a reboot. An unchanged file is left alone: others
/// watch it.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        Ok(())
    } else {
        replace(path, content, false)
    }
}

pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, content, true)?;
    path.parent().map_or(Ok(()), sync_dir)
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    at(dir, File::open(dir).and_then(|dir| dir.sync_all()))
}

/// Also removes what an interrupted write of `path` has left.
pub fn remove(path: &Path) -> io::Result<()> {
    let _ = fs::remove_file(temporary(path));
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => at(path, result),
    }
}

/// The names in a directory; none if it does not exist.
pub fn names(dir: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => at(dir, entries)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect(),
    }
}
