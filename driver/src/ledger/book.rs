//! The prepared claims in memory, and the rule that no device holds more than it has. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use tranche_api::{device::Sharing, units::Capacity};

use super::{Access, Entry, Grant};
use crate::paths::ClaimUid;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "{device} has {} and {}% of its SMs free, with {} of {} tenants, but the claim needs {}; the GPU was overbooked, \
     and the pod can start when a tenant leaves",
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
pub struct Book {
    entries: BTreeMap<ClaimUid, Arc<Entry>>,
    /// So that admitting a claim looks only at its own devices' tenants.
    tenants: BTreeMap<String, Vec<Tenant>>,
}

struct Tenant {
    claim: ClaimUid,
    /// `None` if it has the device to itself.
    gpu_sharing: Option<Sharing>,
    booked: Capacity,
}

fn counted(entry: &Entry) -> impl Iterator<Item = &Grant> {
    entry
        .grants
        .iter()
        .filter(|grant| grant.access != Access::Admin)
}

impl Book {
    pub fn get(&self, uid: &ClaimUid) -> Option<&Arc<Entry>> {
        self.entries.get(uid)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries.values()
    }

    pub fn booked(&self, device: &str) -> Capacity {
        self.tenants
            .get(device)
            .into_iter()
            .flatten()
            .map(|tenant| tenant.booked)
            .sum()
    }

    /// By GPU UUID: how its present tenants share it.
    pub fn sharing(&self) -> BTreeMap<String, Sharing> {
        let grants = self.entries().flat_map(|entry| counted(entry));
        grants
            .map(|grant| {
                (
                    grant.uuid.clone(),
                    grant.gpu_sharing().unwrap_or(Sharing::None),
                )
            })
            .collect()
    }

    /// Whether `entry` fits beside all other claims. An earlier entry of the same claim does not
    /// count.
    pub fn check(&self, entry: &Entry, total: impl Fn(&str) -> Capacity) -> Result<(), NoRoom> {
        for grant in counted(entry) {
            let own = || counted(entry).filter(|own| own.device == grant.device);
            let others = || {
                self.tenants
                    .get(&grant.device)
                    .into_iter()
                    .flatten()
                    .filter(|tenant| tenant.claim != entry.uid)
            };
            let (total, tenants) = (total(&grant.device), others().count());
            let needed = own().map(|own| own.booked).sum::<Capacity>();
            let taken_whole = others().any(|tenant| tenant.gpu_sharing.is_none());
            let free = if taken_whole {
                Capacity::default()
            } else {
                total - others().map(|tenant| tenant.booked).sum()
            };
            let fits = match grant.access {
                Access::Exclusive => tenants == 0 && own().count() == 1,
                _ => {
                    needed.fits_in(free)
                        && others().all(|tenant| tenant.gpu_sharing == grant.gpu_sharing())
                }
            };
            if !fits {
                return Err(NoRoom {
                    device: grant.device.clone(),
                    total,
                    free,
                    tenants,
                    needed,
                });
            }
        }
        Ok(())
    }

    pub fn insert(&mut self, entry: Arc<Entry>) {
        self.remove(&entry.uid);
        for grant in counted(&entry) {
            let tenant = Tenant {
                claim: entry.uid.clone(),
                gpu_sharing: grant.gpu_sharing(),
                booked: grant.booked,
            };
            self.tenants
                .entry(grant.device.clone())
                .or_default()
                .push(tenant);
        }
        self.entries.insert(entry.uid.clone(), entry);
    }

    pub fn remove(&mut self, uid: &ClaimUid) {
        for grant in self
            .entries
            .remove(uid)
            .iter()
            .flat_map(|entry| &entry.grants)
        {
            let left = self.tenants.get_mut(&grant.device).map(|tenants| {
                tenants.retain(|tenant| tenant.claim != *uid);
                tenants.len()
            });
            if left == Some(0) {
                self.tenants.remove(&grant.device);
            }
        }
    }
}
