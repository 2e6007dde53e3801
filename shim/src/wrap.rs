//! Calls the functions of NVIDIA's libraries, and defines the shim's own functions under the same
//! names.

use core::{
    ffi::CStr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::libc;

/// A `CUresult` or an `nvmlReturn_t`.
pub type Status = u32;
pub const SUCCESS: Status = 0;

/// One of NVIDIA's functions, looked up when it is first needed.
pub struct RealFunction {
    library: &'static CStr,
    name: &'static CStr,
    address: AtomicUsize,
}

const NOT_LOOKED_UP: usize = 0;
const MISSING: usize = 1;

impl RealFunction {
    /// `name` ends with a zero byte.
    pub const fn new(library: &'static CStr, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!()
        };
        Self {
            library,
            name,
            address: AtomicUsize::new(NOT_LOOKED_UP),
        }
    }

    /// `None` if this version of NVIDIA's driver does not have it.
    #[inline]
    pub fn address(&self) -> Option<usize> {
        let mut address = self.address.load(Relaxed);
        if address == NOT_LOOKED_UP {
            address = self.look_up();
        }
        (address != MISSING).then_some(address)
    }

    #[cold]
    fn look_up(&self) -> usize {
        let address = libc::find_function(self.library, self.name).unwrap_or(MISSING);
        self.address.store(address, Relaxed);
        address
    }
}

/// A pointer that the program has passed. It is null, or valid for the length of the call.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

impl<T: Copy> Pointer<T> {
    pub fn get(self) -> Option<T> {
        // SAFETY: only the program makes these, and it passes valid pointers or null.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// Changes a result that NVIDIA's function has written.
    pub fn update(self, change: impl FnOnce(T) -> T) {
        if let Some(value) = self.get() {
            // SAFETY: the pointer is valid, and the program passed it to be written to.
            unsafe { self.0.write_unaligned(change(value)) };
        }
    }
}

/// Calls a [`RealFunction`]. The calling module defines `MISSING_FUNCTION`, the status to return if
/// the function does not exist.
macro_rules! call {
    ($function:expr, $($argument:ident: $kind:ty),*) => {
        match $function.address() {
            Some(address) => {
                // SAFETY: the signature is the one that NVIDIA's header gives this name.
                let function = unsafe {
                    core::mem::transmute::<usize, extern "C" fn($($kind),*) -> Status>(address)
                };
                function($($argument),*)
            }
            None => MISSING_FUNCTION,
        }
    };
}

/// Declares functions of NVIDIA's that the shim calls for its own needs. The calling module defines
/// `LIBRARY`, the library that has them.
macro_rules! real_functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        pub fn $name($($argument: $kind),*) -> Status {
            static REAL: $crate::wrap::RealFunction =
                $crate::wrap::RealFunction::new(LIBRARY, concat!(stringify!($name), "\0"));
            $crate::wrap::call!(REAL, $($argument: $kind),*)
        }
    )*};
}

/// Defines the functions that the shim exports. In each body, `real` calls NVIDIA's with the same
/// arguments. Each result passes through the function after `then`.
macro_rules! wrappers {
    (|$real:ident| then $then:path; $(fn $name:ident($($argument:ident: $kind:ty),*) => $body:expr;)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                pub static REAL: $crate::wrap::RealFunction = $crate::wrap::RealFunction::new(
                    super::LIBRARY,
                    concat!(stringify!($name), "\0"),
                );
            }

            #[allow(non_snake_case)]
            #[cfg_attr(shared_object, unsafe(no_mangle))]
            extern "C" fn $name($($argument: $kind),*) -> Status {
                let $real = move || $crate::wrap::call!($name::REAL, $($argument: $kind),*);
                $then($body)
            }
        )*

        /// The address of the shim's function in place of NVIDIA's, if the shim has one.
        #[allow(dead_code, reason = "NVML has no call that returns a function")]
        pub fn wrapper_of(real: usize) -> Option<usize> {
            $(
                if $name::REAL.address() == Some(real) {
                    return Some($name as *const () as usize);
                }
            )*
            None
        }
    };
}

/// The driver gives this address to every name that it adds for the linker's sake. The loader never
/// finds those names here, so only a debugger sees it.
#[cfg_attr(shared_object, unsafe(no_mangle))]
extern "C" fn tranche_forwarded() -> ! {
    libc::abort()
}

pub(crate) use {call, real_functions, wrappers};
