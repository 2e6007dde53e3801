//! CUDA's functions that load and unload code. Code takes GPU memory without a call to any
//! allocating function, and nothing says beforehand how much.

use std::ffi::c_char;

use tranche_api::units::Bytes;

use super::arguments::{PAGE, Unused, write_out};
use crate::{
    cuda::{driver::with_driver, records::Handle},
    ffi::{exports, read_string},
    wire::{Code, cuda_error::INVALID_VALUE},
};

/// The simulator reads `text` as the size of the code. Real PTX takes one page.
fn load(out: Option<&mut Handle>, text: *const c_char) -> Result<(), Code> {
    let text = read_string(text).ok_or(INVALID_VALUE)?;
    let size = text.parse().unwrap_or(Bytes(PAGE));
    let code = with_driver(|driver| {
        let handle = driver.new_handle();
        driver.allocate(handle, size)
    })?;
    write_out(out, code)
}

exports!(
    fn cuModuleLoadData(out: Option<&mut Handle>, image: *const c_char) -> Result<(), Code> {
        load(out, image)
    }

    fn cuModuleUnload(module: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free(module))
    }

    // CUDA loads a kernel when it is first needed, and no call unloads it alone.
    fn cuModuleGetFunction(
        out: Option<&mut Handle>,
        _module: Handle,
        name: *const c_char,
    ) -> Result<(), Code> {
        load(out, name)
    }

    fn cuLibraryLoadData(
        out: Option<&mut Handle>,
        image: *const c_char,
        _jit_options: Unused,
        _jit_values: Unused,
        _jit_count: u32,
        _options: Unused,
        _values: Unused,
        _count: u32,
    ) -> Result<(), Code> {
        load(out, image)
    }

    fn cuLibraryUnload(library: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free(library))
    }
);
