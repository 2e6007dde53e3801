//! Writes the results of NVML's functions to the pointers that their callers pass.

use std::ffi::c_char;

use crate::wire::{
    Code,
    nvml_error::{INSUFFICIENT_SIZE, INVALID_ARGUMENT},
};

pub fn write_out<T>(out: *mut T, value: T) -> Result<(), Code> {
    if out.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    // SAFETY: the caller passes a pointer to a `T`.
    unsafe { out.write(value) };
    Ok(())
}

/// Writes a C string to a buffer of `size` bytes.
pub fn write_text(out: *mut c_char, size: u32, text: &str) -> Result<(), Code> {
    if text.len() >= size as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    for (offset, byte) in text.bytes().chain([0]).enumerate() {
        write_out(out.wrapping_add(offset), byte as c_char)?;
    }
    Ok(())
}

/// The caller sets `count` to the length of its buffer. It is set to the number of items even if
/// they do not fit, so that the caller can try again.
pub fn write_list<T>(out: *mut T, count: Option<&mut u32>, items: Vec<T>) -> Result<(), Code> {
    let count = count.ok_or(INVALID_ARGUMENT)?;
    let buffer_length = *count as usize;
    *count = items.len() as u32;
    if items.len() > buffer_length {
        return Err(INSUFFICIENT_SIZE);
    }
    for (offset, item) in items.into_iter().enumerate() {
        write_out(out.wrapping_add(offset), item)?;
    }
    Ok(())
}
