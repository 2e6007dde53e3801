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
    tenants: BTreeMap<String, Vec<(ClaimUid, Access, Capacity)>>,
}

fn counted(entry: &Entry) -> impl Iterator<Item = &Grant> {
    entry.grants.iter().filter(|grant| grant.access != Access::Admin)
}

impl Book {
    pub fn get(&self, uid: &ClaimUid) -> Option<&Arc<Entry>> {
        self.entries.get(uid)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries.values()
    }

    pub fn booked(&self, device: &str) -> Capacity {
        self.tenants.get(device).into_iter().flatten().map(|(.., booked)| *booked).sum()
    }

    /// By GPU UUID: how its present tenants share it.
    pub fn sharing(&self) -> BTreeMap<String, Sharing> {
        let grants = self.entries().flat_map(|entry| counted(entry));
        grants.map(|grant| (grant.uuid.clone(), grant.access.sharing().unwrap_or(Sharing::None))).collect()
    }

    /// Whether `entry` fits beside all other claims. An earlier entry of the same claim does not count.
    pub fn check(&self, entry: &Entry, total: impl Fn(&str) -> Capacity) -> Result<(), NoRoom> {
        for grant in counted(entry) {
            let own = || counted(entry).filter(|own| own.device == grant.device);
            let others = || self.tenants.get(&grant.device).into_iter().flatten().filter(|(uid, ..)| *uid != entry.uid);
            let (total, tenants) = (total(&grant.device), others().count());
            let needed = own().map(|own| own.booked).sum::<Capacity>();
            let taken_whole = others().any(|(_, access, _)| *access == Access::Exclusive);
            let free =
                if taken_whole { Capacity::default() } else { total - others().map(|(.., booked)| *booked).sum() };
            let fits = match grant.access {
                Access::Exclusive => tenants == 0 && own().count() == 1,
                access => needed.fits_in(free) && others().all(|(_, other, _)| *other == access),
            };
            if !fits {
                return Err(NoRoom { device: grant.device.clone(), total, free, tenants, needed });
            }
        }
        Ok(())
    }

    pub fn insert(&mut self, entry: Arc<Entry>) {
        self.remove(&entry.uid);
        for grant in counted(&entry) {
            self.tenants.entry(grant.device.clone()).or_default().push((entry.uid.clone(), grant.access, grant.booked));
        }
        self.entries.insert(entry.uid.clone(), entry);
    }

    pub fn remove(&mut self, uid: &ClaimUid) {
        for grant in self.entries.remove(uid).iter().flat_map(|entry| &entry.grants) {
            let left = self.tenants.get_mut(&grant.device).map(|tenants| {
                tenants.retain(|(tenant, ..)| tenant != uid);
                tenants.len()
            });
            if left == Some(0) {
                self.tenants.remove(&grant.device);
            }
        }
    }
}
