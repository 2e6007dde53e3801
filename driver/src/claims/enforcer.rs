//! The interface between preparing a claim and the ways of holding it to its size.
//!
//! To add a way, write a module in `enforce` that implements [`Enforcer`], and add it to the list
//! that `serve` passes to [`super::setup::NodeSetup`].

use std::io;

use anyhow::Result;

use super::{
    cdi::DeviceSetup,
    ledger::{Access, PreparedClaim, PreparedDevice},
};
use crate::{
    host::{paths::ClaimUid, root::DriverRoot},
    inventory::Device,
};

/// All methods may block. `prepare` and `unprepare` are called under the claim's lock, and any
/// number of times: after a crash, after a reboot and once a minute. So they have to be repeatable.
pub trait Enforcer: Send + Sync {
    /// Sets up what the claim needs on the node, and adds to the CDI edits of its devices. It sees
    /// what the enforcers before it have added.
    fn prepare(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        devices: &mut [DeviceSetup],
    ) -> Result<()>;

    /// Removes all that `prepare` has set up. It must work without NVML and the API server.
    fn unprepare(&self, claim: &ClaimUid) -> Result<()>;

    /// Lists the claims for which it has something on the node, so that leftovers can be removed.
    fn claims(&self) -> io::Result<Vec<ClaimUid>>;

    /// After `prepare`: whether the share can start on a GPU whose tenants may be bursting.
    fn has_room_beside_bursts(&self, _claim: &PreparedClaim, _device: &str) -> bool {
        true
    }

    /// Says what it does for one share at present. `gpu` is `None` if the node has lost the GPU.
    fn status(
        &self,
        claim: &ClaimUid,
        share: &PreparedDevice,
        gpu: Option<&Device>,
    ) -> EnforcementStatus;

    /// After `prepare`: why it cannot promise that a burst of this share harms no neighbour.
    fn obstacle_to_bursts(&self, _claim: &ClaimUid, _share: &PreparedDevice) -> Option<String> {
        None
    }

    /// Removes what several claims had in common, once none of them needs it.
    fn remove_unused(&self) -> Result<()> {
        Ok(())
    }
}

/// One enforcer's part in a share's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EnforcementStatus {
    /// Its name in `memory.heldBy`, if it holds the share to its memory.
    pub holds_memory: Option<&'static str>,
    /// Its name in `smPercent.heldBy`, if it caps the share's SMs.
    pub holds_sms: Option<&'static str>,
    /// Why it does less than it could.
    pub note: Option<String>,
    /// How the share uses its GPU, if that is not how it was meant to.
    pub access: Option<Access>,
}

impl EnforcementStatus {
    pub fn holding_memory(name: &'static str) -> Self {
        Self {
            holds_memory: Some(name),
            ..Self::default()
        }
    }

    pub fn inactive(reason: String) -> Self {
        Self {
            note: Some(reason),
            ..Self::default()
        }
    }
}
