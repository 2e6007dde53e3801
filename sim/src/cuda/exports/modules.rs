//! CUDA's functions that load and unload modules. A module's code takes GPU memory without a call
//! to any allocating function, so the shim does not see it.

use std::ffi::c_char;

use tranche_api::units::Bytes;

use super::arguments::{PAGE, write_out};
use crate::{
    cuda::{driver::with_driver, records::Handle},
    ffi::{exports, read_string},
    wire::{Code, cuda_error::INVALID_VALUE},
};

exports!(
    // The simulator reads the image as the module's size. Real PTX takes one page.
    fn cuModuleLoadData(out: Option<&mut Handle>, image: *const c_char) -> Result<(), Code> {
        let text = read_string(image).ok_or(INVALID_VALUE)?;
        let size = text.parse().unwrap_or(Bytes(PAGE));
        let module = with_driver(|driver| {
            let handle = driver.new_handle();
            driver.allocate(handle, size)
        })?;
        write_out(out, module)
    }

    fn cuModuleUnload(module: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free(module))
    }
);
