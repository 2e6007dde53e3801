//! The errors of loading CUDA and of calling it.

use std::ffi::c_int;

/// `CUDA_ERROR_OUT_OF_MEMORY`.
pub const OUT_OF_MEMORY: c_int = 2;
/// `CUDA_ERROR_NOT_READY`.
pub(crate) const NOT_READY: c_int = 600;
/// `CUDA_ERROR_NOT_SUPPORTED`.
pub(crate) const NOT_SUPPORTED: c_int = 801;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load CUDA; was a GPU given to this container? {0}")]
    Load(#[from] libloading::Error),
    #[error("{call} failed with CUDA error {code}")]
    Call { call: &'static str, code: c_int },
    #[error("cannot fork: {0}")]
    Fork(nix::Error),
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.code() == Some(OUT_OF_MEMORY)
    }

    /// Whether this GPU or this version of NVIDIA's driver lacks the function.
    pub fn is_not_supported(&self) -> bool {
        self.code() == Some(NOT_SUPPORTED)
    }

    pub(crate) fn code(&self) -> Option<c_int> {
        match self {
            Self::Load(_) | Self::Fork(_) => None,
            Self::Call { code, .. } => Some(*code),
        }
    }
}
