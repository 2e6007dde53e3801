//! The argument types that several of the exported functions take, and the functions that write a
//! result for the caller.

use crate::{
    cuda::records::Ordinal,
    wire::{Code, cuda_error::INVALID_VALUE},
};

/// The size of a page of GPU memory.
pub const PAGE: u64 = 2 << 20;
const LOCATION_DEVICE: u32 = 1;

/// An argument that the simulator does not read.
pub type Unused = usize;

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kinds: [u32; 2],
    location_kind: u32,
    location_id: Ordinal,
}

impl Properties {
    /// Returns `None` for the host's memory.
    pub fn device(&self) -> Option<Ordinal> {
        (self.location_kind == LOCATION_DEVICE).then_some(self.location_id)
    }
}

/// Writes a result. A null pointer is an error.
pub fn write_out<T>(out: Option<&mut T>, value: T) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = value;
    Ok(())
}

/// Writes a result for which the caller may pass a null pointer.
pub fn write_optional<T>(out: Option<&mut T>, value: T) {
    if let Some(out) = out {
        *out = value;
    }
}
