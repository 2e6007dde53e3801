//! Collects the XIDs that NVIDIA's driver reports for the node's GPUs.

use nvml_wrapper::{Device, EventSet, bitmasks::event::EventTypes, enums::event::XidError};

use super::Library;

impl Library {
    /// Starts to collect the XIDs of these GPUs. A GPU that cannot report any is left out.
    pub fn watch_xids(&self, uuids: &[String]) -> XidWatch<'_> {
        let Ok(mut set) = self.nvml.create_event_set() else {
            return XidWatch::default();
        };
        let mut gpus = Vec::new();
        for (position, uuid) in uuids.iter().enumerate() {
            let Ok(device) = self.device(uuid) else {
                continue;
            };
            match device.register_events(EventTypes::CRITICAL_XID_ERROR, set) {
                Ok(larger_set) => set = larger_set,
                // A failed registration frees the whole set, so the others have to start again.
                Err(_) => {
                    let mut others = uuids.to_vec();
                    others.remove(position);
                    return self.watch_xids(&others);
                }
            }
            gpus.push(WatchedGpu {
                device,
                uuid: uuid.clone(),
            });
        }
        let set = (!gpus.is_empty()).then_some(set);
        XidWatch { set, gpus }
    }
}

/// An error that NVIDIA's driver has reported for a GPU.
pub struct Xid {
    pub gpu_uuid: String,
    pub code: u64,
}

struct WatchedGpu<'a> {
    device: Device<'a>,
    uuid: String,
}

/// NVML queues the XIDs of some GPUs for as long as this lives.
#[derive(Default)]
pub struct XidWatch<'a> {
    set: Option<EventSet<'a>>,
    gpus: Vec<WatchedGpu<'a>>,
}

impl XidWatch<'_> {
    /// Returns the next XID that is queued.
    pub fn next(&self) -> Option<Xid> {
        let event = self.set.as_ref()?.wait(0).ok()?;
        let Some(XidError::Value(code)) = event.event_data else {
            return None;
        };
        // A lost GPU cannot be asked for its UUID, so it is found by its handle.
        // SAFETY: the handles are only compared.
        let is_source = |gpu: &&WatchedGpu| unsafe { gpu.device.handle() == event.device.handle() };
        let gpu_uuid = self.gpus.iter().find(is_source)?.uuid.clone();
        Some(Xid { gpu_uuid, code })
    }
}
