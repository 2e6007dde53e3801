//! Tells the shim what a claim's ended processes still hold. Their slots count no longer, so the
//! share could otherwise be filled a second time.

use std::{collections::BTreeMap, sync::Arc};

use tranche_api::units::Bytes;

use super::enforcer::Shim;
use crate::{claims::ledger::PreparedClaim, host::paths::ClaimUid};

/// What has last been written, by device name and claim.
#[derive(Default)]
pub struct Leftovers(BTreeMap<String, BTreeMap<ClaimUid, Bytes>>);

impl Leftovers {
    /// A claim that is not in `present` has nothing left behind. Each is written once at first,
    /// because an earlier driver may have written another figure.
    pub fn write(
        &mut self,
        shim: &Shim,
        device: &str,
        claims: &[Arc<PreparedClaim>],
        present: &BTreeMap<ClaimUid, Bytes>,
    ) {
        let earlier = self.0.remove(device).unwrap_or_default();
        let mut written = BTreeMap::new();
        for claim in claims.iter().filter(|claim| claim.uses(device)) {
            let bytes = present.get(&claim.uid).copied().unwrap_or_default();
            let write = || {
                let shares = shim.share_files(claim, device);
                shares
                    .first()
                    .is_none_or(|share| share.set_left_behind(bytes.0).is_ok())
            };
            if earlier.get(&claim.uid) == Some(&bytes) || write() {
                written.insert(claim.uid.clone(), bytes);
            }
        }
        self.0.insert(device.into(), written);
    }
}
