//! The values of `CUresult` with which the simulator reports a failure.

use super::code::Code;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const DEVICE_UNAVAILABLE: Code = 46;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const MAP_FAILED: Code = 205;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const NOT_PERMITTED: Code = 800;
pub const NOT_SUPPORTED: Code = 801;
pub const SYSTEM_DRIVER_MISMATCH: Code = 803;
pub const MPS_CONNECTION_FAILED: Code = 805;
pub const MPS_RPC_FAILURE: Code = 806;
pub const MPS_SERVER_NOT_READY: Code = 807;
pub const MPS_MAX_CLIENTS_REACHED: Code = 808;
pub const MPS_CLIENT_TERMINATED: Code = 810;
pub const UNKNOWN: Code = 999;
