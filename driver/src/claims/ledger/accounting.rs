//! The prepared claims in memory, and the rule that no device has more booked than it holds. This
//! module does no I/O.

use std::{collections::BTreeMap, sync::Arc};

use tranche_api::{device::Sharing, units::Capacity};

use super::record::{Access, PreparedClaim, PreparedDevice};
use crate::host::paths::ClaimUid;

/// The scheduler has allocated a claim that does not fit beside the device's tenants.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "{device} has {} and {}% of its SMs free, with {} of {} tenants, but the claim needs {}; the \
     GPU was overbooked, and the pod can start when a tenant leaves",
    .free.memory, .free.sm_percent, .tenants, .total.shares, .needed
)]
pub struct NoRoom {
    pub device: String,
    pub total: Capacity,
    pub free: Capacity,
    pub tenants: usize,
    pub needed: Capacity,
}

#[derive(Default)]
pub struct PreparedClaims {
    by_uid: BTreeMap<ClaimUid, Arc<PreparedClaim>>,
    /// With this index, checking a claim looks only at the tenants of its own devices.
    tenants_by_device: BTreeMap<String, Vec<ClaimOnDevice>>,
}

struct ClaimOnDevice {
    claim: ClaimUid,
    /// This is `None` if it has the device to itself.
    gpu_sharing: Option<Sharing>,
    booked: Capacity,
    may_burst: bool,
}

impl PreparedClaims {
    pub fn get(&self, uid: &ClaimUid) -> Option<&Arc<PreparedClaim>> {
        self.by_uid.get(uid)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<PreparedClaim>> {
        self.by_uid.values()
    }

    fn tenants(&self, device: &str) -> &[ClaimOnDevice] {
        self.tenants_by_device
            .get(device)
            .map_or(&[], Vec::as_slice)
    }

    pub fn booked(&self, device: &str) -> Capacity {
        self.tenants(device)
            .iter()
            .map(|tenant| tenant.booked)
            .sum()
    }

    /// Whether another claim may use more of the device's memory than it has booked.
    pub(crate) fn has_burst_beside(&self, claim: &ClaimUid, device: &str) -> bool {
        self.tenants(device)
            .iter()
            .any(|tenant| tenant.may_burst && tenant.claim != *claim)
    }

    /// Checks that `claim` fits beside all other claims. An earlier record of the same claim does
    /// not count. `capacity_of` gives a device's capacity by its name.
    pub fn check(
        &self,
        claim: &PreparedClaim,
        capacity_of: impl Fn(&str) -> Capacity,
    ) -> Result<(), NoRoom> {
        for prepared in claim.booking() {
            self.check_device(claim, prepared, capacity_of(&prepared.device))?;
        }
        Ok(())
    }

    fn check_device(
        &self,
        claim: &PreparedClaim,
        prepared: &PreparedDevice,
        total: Capacity,
    ) -> Result<(), NoRoom> {
        let device = &prepared.device;
        let own: Vec<_> = claim
            .booking()
            .filter(|own| own.device == *device)
            .collect();
        let tenants = self.tenants(device).iter();
        let others: Vec<_> = tenants.filter(|tenant| tenant.claim != claim.uid).collect();

        let needed: Capacity = own.iter().map(|own| own.booked).sum();
        let has_exclusive_tenant = others.iter().any(|tenant| tenant.gpu_sharing.is_none());
        let free = if has_exclusive_tenant {
            Capacity::default()
        } else {
            total - others.iter().map(|tenant| tenant.booked).sum()
        };
        let fits = if prepared.access == Access::Exclusive {
            others.is_empty() && own.len() == 1
        } else {
            let sharing = prepared.gpu_sharing();
            needed.fits_in(free) && others.iter().all(|tenant| tenant.gpu_sharing == sharing)
        };
        if fits {
            return Ok(());
        }
        Err(NoRoom {
            device: device.clone(),
            total,
            free,
            tenants: others.len(),
            needed,
        })
    }

    pub fn insert(&mut self, claim: Arc<PreparedClaim>) {
        self.remove(&claim.uid);
        for prepared in claim.booking() {
            let tenants = self
                .tenants_by_device
                .entry(prepared.device.clone())
                .or_default();
            tenants.push(ClaimOnDevice {
                claim: claim.uid.clone(),
                gpu_sharing: prepared.gpu_sharing(),
                booked: prepared.booked,
                may_burst: prepared.burst.memory.is_some(),
            });
        }
        self.by_uid.insert(claim.uid.clone(), claim);
    }

    pub fn remove(&mut self, uid: &ClaimUid) {
        let Some(claim) = self.by_uid.remove(uid) else {
            return;
        };
        for prepared in &claim.devices {
            if let Some(tenants) = self.tenants_by_device.get_mut(&prepared.device) {
                tenants.retain(|tenant| tenant.claim != *uid);
            }
        }
        self.tenants_by_device
            .retain(|_, tenants| !tenants.is_empty());
    }
}
