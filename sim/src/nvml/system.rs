//! NVML's functions that start the library and report the driver's versions.

use std::ffi::c_char;

use super::{
    handles::query_node,
    output::{write_out, write_text},
};
use crate::{ffi::exports, hardware::cuda_version, wire::Code};

/// The library keeps no state, so starting it only checks that the daemon answers.
fn initialise() -> Result<(), Code> {
    query_node()?;
    Ok(())
}

exports!(
    fn nvmlInit() -> Result<(), Code> {
        initialise()
    }

    fn nvmlInit_v2() -> Result<(), Code> {
        initialise()
    }

    fn nvmlInitWithFlags(_flags: u32) -> Result<(), Code> {
        initialise()
    }

    fn nvmlShutdown() -> Result<(), Code> {
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(out: *mut c_char, size: u32) -> Result<(), Code> {
        write_text(out, size, &query_node()?.driver)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(out: *mut i32) -> Result<(), Code> {
        write_out(out, cuda_version(&query_node()?.driver))
    }
);
