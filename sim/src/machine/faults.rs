//! Applies an injected fault to the state of the node's GPUs.

use std::time::Duration;

use tranche_api::units::Bytes;

use super::{Context, Machine, XidEvent};
use crate::wire::{Code, Condition, Fault, Role, cuda_error, nvml_error};

const XID_FALLEN_OFF_THE_BUS: u64 = 79;

impl Machine {
    pub(super) fn inject(&mut self, fault: Fault) -> Result<(), Code> {
        match fault {
            Fault::Xid { gpu, .. }
            | Fault::Recover { gpu }
            | Fault::RemapPending { gpu }
            | Fault::RemapFailure { gpu }
            | Fault::RecoveryAction { gpu, .. }
            | Fault::Reset { gpu }
            | Fault::MpsFault { gpu }
                if gpu >= self.gpus.len() =>
            {
                return Err(nvml_error::INVALID_ARGUMENT);
            }
            Fault::Xid { gpu, xid } => self.report_xid(gpu, xid),
            Fault::Recover { gpu } => {
                self.lost.remove(&gpu);
                self.conditions.remove(&gpu);
            }
            Fault::RemapPending { gpu } => self.condition(gpu).remap_pending = true,
            Fault::RemapFailure { gpu } => self.condition(gpu).remap_failed = true,
            Fault::RecoveryAction { gpu, action } => self.condition(gpu).recovery_action = action,
            Fault::Reset { gpu } if self.is_in_use(gpu) => return Err(nvml_error::IN_USE),
            Fault::Reset { gpu } => self.reset(gpu),
            Fault::MpsFault { gpu } => {
                let is_server =
                    |context: &Context| context.gpu == gpu && context.role == Role::Server;
                self.set_error(is_server, Some(cuda_error::UNKNOWN));
            }
            Fault::Hang => self.hanging = true,
            Fault::Slow { millis } => self.query_time = Duration::from_millis(millis),
            Fault::Skew { size } => self.skew = size,
            Fault::IgnoreLimits => self.ignore_limits = true,
            Fault::BypassShim => self.bypasses_shim = true,
            Fault::NewMpsHandshake => self.has_new_mps_handshake = true,
            Fault::Unsupported { field } => self.unsupported.push(field),
            Fault::Clear => {
                self.hanging = false;
                self.query_time = Duration::ZERO;
                self.skew = Bytes(0);
                self.ignore_limits = false;
                self.bypasses_shim = false;
                self.has_new_mps_handshake = false;
                self.unsupported.clear();
            }
            Fault::UpgradePackages { version } => self.installed = version,
            Fault::Driver { .. } | Fault::Uninstall if self.is_module_in_use() => {
                return Err(nvml_error::IN_USE);
            }
            Fault::Driver { version } => {
                self.installed.clone_from(&version);
                self.driver = version;
            }
            // Only the files change, and the daemon removes those.
            Fault::Uninstall => {}
            Fault::Reboot => self.reboot(),
        }
        Ok(())
    }

    fn condition(&mut self, gpu: usize) -> &mut Condition {
        self.conditions.entry(gpu).or_default()
    }

    fn is_module_in_use(&self) -> bool {
        !self.nvml_users.is_empty() || !self.contexts.is_empty()
    }

    fn is_in_use(&self, gpu: usize) -> bool {
        self.nvml_users
            .values()
            .any(|attached| attached.contains(&gpu))
            || self.contexts.values().any(|context| context.gpu == gpu)
    }

    fn report_xid(&mut self, gpu: usize, xid: u64) {
        self.events.push(XidEvent { gpu, xid });
        if xid == XID_FALLEN_OFF_THE_BUS {
            self.lost.insert(gpu);
            let is_affected =
                |context: &Context| context.gpu == gpu && context.role != Role::Server;
            self.set_error(is_affected, Some(cuda_error::UNKNOWN));
        }
    }

    /// A failed remapping is recorded in the card itself, and so outlasts a reset.
    fn reset(&mut self, gpu: usize) {
        self.lost.remove(&gpu);
        self.compute_modes.remove(&gpu);
        let condition = self.condition(gpu);
        *condition = Condition {
            remap_failed: condition.remap_failed,
            ..Condition::default()
        };
    }

    /// Forgets all state, and gives each GPU another minor number, as a real reboot can.
    fn reboot(&mut self) {
        let mut gpus = std::mem::take(&mut self.gpus);
        for (position, gpu) in gpus.iter_mut().enumerate() {
            gpu.minor = (gpu.minor + 1) % 64;
            self.reset(position);
        }
        *self = Self {
            conditions: std::mem::take(&mut self.conditions),
            // The events stay, because NVML's event sets find the next one by its number.
            events: std::mem::take(&mut self.events),
            ..Self::new(self.installed.clone(), gpus, self.pid_namespace.clone())
        };
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::{hardware, machine::Caller, wire::Request};

    #[test]
    fn open_nvml_blocks_a_change_of_driver_and_an_attached_gpu_blocks_its_reset() {
        let gpus = hardware::parse("n", "t4:2").unwrap();
        let mut node = Machine::new("580.65.06".into(), gpus, String::new());
        let caller = Caller::default();
        node.handle(&caller, Request::Attach(0), Instant::now())
            .unwrap();

        assert_eq!(node.inject(Fault::Uninstall), Err(nvml_error::IN_USE));
        assert_eq!(
            node.inject(Fault::Reset { gpu: 0 }),
            Err(nvml_error::IN_USE)
        );
        assert_eq!(node.inject(Fault::Reset { gpu: 1 }), Ok(()));

        node.close(caller.connection);
        assert_eq!(node.inject(Fault::Uninstall), Ok(()));
        assert_eq!(node.inject(Fault::Reset { gpu: 0 }), Ok(()));
    }
}
