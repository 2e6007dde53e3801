//! Reads facts about processes from the loader and from `/proc`: the file that this code runs from,
//! and a process's name, cgroup and PID namespace.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use nix::libc;

/// The shared object or the program that this code was loaded from.
pub fn own_file() -> Option<PathBuf> {
    match file_known_to_loader() {
        Some(file) if is_library(&file) => Some(fs::canonicalize(&file).unwrap_or(file)),
        _ => std::env::current_exe().ok(),
    }
}

fn file_known_to_loader() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success its file name lives as long as this object is
    // loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_file as *const libc::c_void, &mut info) != 0;
        if !found || info.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    Some(PathBuf::from(OsStr::from_bytes(name.to_bytes())))
}

fn is_library(file: &Path) -> bool {
    file.file_name()
        .is_some_and(|name| name.as_bytes().starts_with(b"lib"))
}

/// Identifies the PID namespace of `process`, which is a PID or `self`.
pub fn pid_namespace(process: &str) -> String {
    let link = fs::read_link(format!("/proc/{process}/ns/pid")).unwrap_or_default();
    link.to_string_lossy().into_owned()
}

/// The PID namespace of a process, and the PID that it has there.
pub fn pid_in_own_namespace(pid: u32) -> Option<(String, u32)> {
    let status = read_proc_file(pid, "status");
    let line = status.lines().find(|line| line.starts_with("NSpid:"))?;
    let innermost_pid = line.split_whitespace().last()?.parse().ok()?;
    Some((pid_namespace(&pid.to_string()), innermost_pid))
}

pub fn name(pid: u32) -> String {
    read_proc_file(pid, "comm").trim().into()
}

/// The last component of a process's cgroup.
pub fn cgroup_name(pid: u32) -> String {
    let cgroups = read_proc_file(pid, "cgroup");
    let v1_line = cgroups.lines().find(|line| line.contains(":memory:"));
    let line = v1_line.or(cgroups.lines().last()).unwrap_or_default();
    line.rsplit('/').next().unwrap_or_default().into()
}

fn read_proc_file(pid: u32, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    // The kernel can cut a process's name in the middle of a character.
    String::from_utf8_lossy(&bytes).into_owned()
}
