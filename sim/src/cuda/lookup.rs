//! `cuGetProcAddress`: which export a name means in a version of CUDA.

use crate::{
    visible::own_file,
    wire::{Node, Request, Root},
};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// Forms that came later than CUDA 3.2, where most functions got their `_v2`. Each has the version
/// that brought it.
const LATER_FORMS: [(&str, i32); 9] = [
    ("cuCtxCreate_v3", 11040),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxSynchronize_v2", 13000),
    ("cuDeviceGetUuid_v2", 11040),
    ("cuDevicePrimaryCtxRelease_v2", 11000),
    ("cuDevicePrimaryCtxReset_v2", 11000),
    ("cuGetProcAddress_v2", 12000),
    ("cuGraphAddNode_v2", 12030),
    ("cuStreamBeginCapture_v2", 10010),
];

/// The names to try, newest first.
fn candidates(name: &str, version: i32, flags: u64) -> Vec<String> {
    let since = |form: &str| {
        LATER_FORMS
            .iter()
            .find(|(known, _)| *known == form)
            .map_or(3020, |(_, since)| *since)
    };
    let numbered = (2..=4)
        .rev()
        .map(|number| format!("{name}_v{number}"))
        .filter(|form| since(form) <= version);
    let per_thread = (flags & PER_THREAD_DEFAULT_STREAM != 0).then(|| format!("{name}_ptsz"));
    per_thread
        .into_iter()
        .chain(numbered)
        .chain([name.to_owned()])
        .collect()
}

pub fn find(name: &str, version: i32, flags: u64) -> Option<usize> {
    let bypasses_shim = || {
        Root::own()?
            .call::<Node>(&Request::Node)
            .ok()
            .map(|node| node.bypasses_shim)
    };
    if name == "cuMemAlloc" && bypasses_shim() == Some(true) {
        return Some(super::private_mem_alloc as *const () as usize);
    }
    // SAFETY: this is the library that is running, so opening it loads nothing. Only addresses are
    // read.
    unsafe {
        let library = libloading::Library::new(own_file()?).ok()?;
        let address = |form: &String| {
            library
                .get::<*const ()>(form.as_bytes())
                .ok()
                .map(|symbol| symbol.addr())
        };
        candidates(name, version, flags).iter().find_map(address)
    }
}
