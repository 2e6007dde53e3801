//! `cuGetProcAddress`, which finds the export that a function's name means in a given version of
//! CUDA.

use std::ffi::c_char;

use super::{
    arguments::{write_optional, write_out},
    blocks::private_mem_alloc,
};
use crate::{
    ffi::{exports, read_string},
    process::own_file,
    wire::{
        Code, Node, Request, Root,
        cuda_error::{INVALID_VALUE, NOT_FOUND},
    },
};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// The version of CUDA that added an export. Most functions got their `_v2` in CUDA 3.2.
fn added_in(export: &str) -> i32 {
    match export {
        "cuCtxCreate_v3" => 11040,
        "cuCtxCreate_v4" => 12050,
        "cuCtxSynchronize_v2" => 13000,
        "cuDeviceGetUuid_v2" => 11040,
        "cuDevicePrimaryCtxRelease_v2" => 11000,
        "cuDevicePrimaryCtxReset_v2" => 11000,
        "cuGetProcAddress_v2" => 12000,
        "cuGraphAddNode_v2" => 12030,
        "cuStreamBeginCapture_v2" => 10010,
        _ => 3020,
    }
}

/// The exports to try, newest first.
fn candidates(name: &str, version: i32, flags: u64) -> Vec<String> {
    let mut candidates = Vec::new();
    if flags & PER_THREAD_DEFAULT_STREAM != 0 {
        candidates.push(format!("{name}_ptsz"));
    }
    for suffix in ["_v4", "_v3", "_v2"] {
        let export = format!("{name}{suffix}");
        if added_in(&export) <= version {
            candidates.push(export);
        }
    }
    candidates.push(name.to_owned());
    candidates
}

/// Whether the fault `bypass-shim` has been injected.
fn bypasses_shim() -> bool {
    let Some(root) = Root::own() else {
        return false;
    };
    let node = root.call::<Node>(&Request::Node);
    node.is_ok_and(|node| node.bypasses_shim)
}

fn find_address(name: &str, version: i32, flags: u64) -> Option<usize> {
    if name == "cuMemAlloc" && bypasses_shim() {
        return Some(private_mem_alloc as *const () as usize);
    }
    // SAFETY: this is the library that is running, so opening it loads nothing.
    let library = unsafe { libloading::Library::new(own_file()?) }.ok()?;
    for export in candidates(name, version, flags) {
        // SAFETY: only the symbol's address is read.
        if let Ok(symbol) = unsafe { library.get::<*const ()>(export.as_bytes()) } {
            return Some(symbol.addr());
        }
    }
    None
}

/// Writes the function's address or null, and returns whether the function was found.
fn get_proc_address(
    name: *const c_char,
    out: Option<&mut usize>,
    version: i32,
    flags: u64,
) -> Result<bool, Code> {
    let name = read_string(name).ok_or(INVALID_VALUE)?;
    let address = find_address(&name, version, flags);
    write_out(out, address.unwrap_or(0))?;
    Ok(address.is_some())
}

exports!(
    fn cuGetProcAddress(
        name: *const c_char,
        out: Option<&mut usize>,
        version: i32,
        flags: u64,
    ) -> Result<(), Code> {
        let found = get_proc_address(name, out, version, flags)?;
        if found { Ok(()) } else { Err(NOT_FOUND) }
    }

    fn cuGetProcAddress_v2(
        name: *const c_char,
        out: Option<&mut usize>,
        version: i32,
        flags: u64,
        missing: Option<&mut u32>,
    ) -> Result<(), Code> {
        let found = get_proc_address(name, out, version, flags)?;
        write_optional(missing, u32::from(!found));
        Ok(())
    }
);
