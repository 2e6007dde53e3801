//! Finds out what the node's `nvidia-cdi-hook` can do. An old one fails on a command that it does
//! not know, and that would keep the container from starting.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{child, filesystem::Host};

/// This command lets a container use the CUDA forward compatibility libraries of its image.
pub const ENABLE_CUDA_COMPAT: &str = "enable-cuda-compat";

/// Asks each hook only once.
#[derive(Default)]
pub struct HookProbe {
    known: Mutex<Option<Answer>>,
}

struct Answer {
    hook: PathBuf,
    has_cuda_compat: bool,
}

impl HookProbe {
    pub fn has_cuda_compat(&self, host: &Host, hook: &Path) -> bool {
        let mut known = self.known.lock();
        if let Some(answer) = known.as_ref().filter(|answer| answer.hook == hook) {
            return answer.has_cuda_compat;
        }
        match child::run_in_root(&host.0, hook, "--help") {
            Ok(help) => {
                let has_cuda_compat = help.contains(ENABLE_CUDA_COMPAT);
                *known = Some(Answer {
                    hook: hook.into(),
                    has_cuda_compat,
                });
                has_cuda_compat
            }
            Err(error) => {
                tracing::warn!("{error:#}");
                false
            }
        }
    }
}
