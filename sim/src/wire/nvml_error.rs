//! The values of `nvmlReturn_t` with which the simulator reports a failure.

use super::code::Code;

pub const INVALID_ARGUMENT: Code = 2;
pub const NOT_SUPPORTED: Code = 3;
pub const NO_PERMISSION: Code = 4;
pub const NOT_FOUND: Code = 6;
pub const INSUFFICIENT_SIZE: Code = 7;
pub const DRIVER_NOT_LOADED: Code = 9;
pub const TIMEOUT: Code = 10;
pub const FUNCTION_NOT_FOUND: Code = 13;
pub const GPU_IS_LOST: Code = 15;
pub const LIB_RM_VERSION_MISMATCH: Code = 18;
pub const IN_USE: Code = 19;
