//! NVML's functions that start the library and report the driver's versions.

use std::ffi::c_char;

use nvml_wrapper_sys::bindings::NVML_INIT_FLAG_NO_ATTACH;

use super::{
    handles::query_node,
    output::{write_out, write_text},
    session::{self, Attach},
};
use crate::{ffi::exports, hardware::cuda_version, wire::Code};

exports!(
    fn nvmlInit() -> Result<(), Code> {
        session::open(Attach::AllGpus)
    }

    fn nvmlInit_v2() -> Result<(), Code> {
        session::open(Attach::AllGpus)
    }

    fn nvmlInitWithFlags(flags: u32) -> Result<(), Code> {
        let attaches_all = flags & NVML_INIT_FLAG_NO_ATTACH == 0;
        session::open(if attaches_all {
            Attach::AllGpus
        } else {
            Attach::OnDemand
        })
    }

    fn nvmlShutdown() -> Result<(), Code> {
        session::close();
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(out: *mut c_char, size: u32) -> Result<(), Code> {
        write_text(out, size, &query_node()?.driver)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(out: *mut i32) -> Result<(), Code> {
        write_out(out, cuda_version(&query_node()?.driver))
    }
);
