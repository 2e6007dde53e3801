//! Helps to define the C functions that the simulated `libcuda.so.1` and `libnvidia-ml.so.1`
//! export.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use crate::wire::Code;

/// Exports each function under its own name, with the C calling convention. A body returns a
/// `Result`, so that it can use `?`, and the caller gets a status code.
///
/// Call it with parentheses, because rustfmt does not format what stands between a macro's braces.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> $crate::wire::Code {
            #[allow(clippy::too_many_arguments, reason = "NVIDIA gives the signatures")]
            fn body($($argument: $kind),*) -> $result $body
            $crate::ffi::to_status(body($($argument),*))
        }
    )*};
}
pub(crate) use exports;

/// In both CUDA and NVML, the status 0 means success.
pub fn to_status(result: Result<(), Code>) -> Code {
    result.err().unwrap_or(0)
}

/// Copies a string argument of an exported function. Returns `None` for a null pointer.
pub fn read_string(pointer: *const c_char) -> Option<String> {
    if pointer.is_null() {
        return None;
    }
    // SAFETY: the program that calls the exported function passes a C string.
    let text = unsafe { CStr::from_ptr(pointer) };
    Some(text.to_string_lossy().into_owned())
}
