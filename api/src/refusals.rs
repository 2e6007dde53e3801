//! Words a refused allocation, for the driver's Event and for `why`.

use crate::{names::GPU_MEMORY, sizing::round_up, units::Bytes, usage::Refused};

pub const REASON: &str = "GpuOutOfMemory";

pub struct Share<'a> {
    pub claim: &'a str,
    pub device: &'a str,
    pub request: Bytes,
    pub limit: Bytes,
    pub gpu_memory: Bytes,
}

impl Share<'_> {
    pub fn facts(&self, refused: Refused) -> String {
        let Self {
            claim,
            device,
            request,
            ..
        } = self;
        let Refused {
            held_bytes: held,
            asked_bytes: asked,
            ..
        } = refused;
        format!(
            "claim {claim} held {held} of its {request} on {device}, and was refused {asked} more"
        )
    }

    pub fn way_out(&self, refused: Refused) -> String {
        let enough = round_up(refused.needed());
        if refused.needed() <= self.request {
            "that is within its request, so NVIDIA's driver has refused it, for a limit on one process or because the GPU was full".into()
        } else if enough > self.gpu_memory {
            format!(
                "it needs {GPU_MEMORY}: {enough}, and this GPU has only {}",
                self.gpu_memory
            )
        } else if refused.needed() <= self.limit {
            format!(
                "no memory was free to borrow, and {GPU_MEMORY}: {enough} would have been enough"
            )
        } else {
            format!("{GPU_MEMORY}: {enough} would have been enough")
        }
    }

    pub fn message(&self, refused: Refused) -> String {
        format!("{}; {}", self.facts(refused), self.way_out(refused))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_out_fits_the_cause() {
        let share = Share {
            claim: "c",
            device: "g",
            request: Bytes::gib(2),
            limit: Bytes::gib(4),
            gpu_memory: Bytes::gib(14),
        };
        for (asked, way_out) in [
            (1, "NVIDIA's driver has refused it"),
            (
                3,
                "no memory was free to borrow, and tranche.dev/gpu-memory: 3200Mi would",
            ),
            (
                5,
                "held 104Mi of its 2Gi on g, and was refused 5Gi more; tranche.dev/gpu-memory: 5248Mi would",
            ),
            (20, "this GPU has only 14Gi"),
        ] {
            let message = share.message(Refused {
                count: 1,
                held_bytes: Bytes::mib(104),
                asked_bytes: Bytes::gib(asked),
            });
            assert!(message.contains(way_out), "{message}");
        }
    }
}
