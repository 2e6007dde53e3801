//! Reads what the tenants of one GPU hold and want, from their usage files and from NVML's sample.

use std::{
    io,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

use tranche_api::units::Bytes;
use tranche_shim::format;

use super::decisions::Share;
use crate::{
    claims::ledger::PreparedClaim,
    enforce::{
        shim::{Header, ShareFiles, Shim},
        watchdog::{DeviceReading, TenantProcess},
    },
};

/// One claim's shares of the GPU, or those of several claims that one container has. Nobody can tell
/// which of them an allocation is for.
pub struct PreparedShare<'a> {
    pub claims: Vec<&'a Arc<PreparedClaim>>,
    pub processes: &'a [TenantProcess],
    pub share: Share,
    /// The usage files, each with its header as it was before the slots were read.
    pub files: Vec<(ShareFiles, Header)>,
}

pub fn read<'a>(
    shim: &Shim,
    device: &str,
    claims: &'a [Arc<PreparedClaim>],
    reading: Option<&'a DeviceReading>,
) -> Vec<PreparedShare<'a>> {
    let has_share =
        |claim: &&Arc<PreparedClaim>| claim.on_device(device).any(|each| each.is_share());
    let mut others: Vec<_> = claims.iter().filter(has_share).collect();
    let mut tenants = Vec::new();
    for group in reading.iter().flat_map(|reading| &reading.groups) {
        let is_in_group =
            |claim: &mut &Arc<PreparedClaim>| group.claims.iter().any(|each| each.uid == claim.uid);
        let together: Vec<_> = others.extract_if(.., is_in_group).collect();
        if !together.is_empty() {
            tenants.push(PreparedShare::read(
                shim,
                device,
                together,
                &group.processes,
            ));
        }
    }
    tenants.extend(
        others
            .into_iter()
            .map(|claim| PreparedShare::read(shim, device, vec![claim], &[])),
    );
    tenants
}

impl<'a> PreparedShare<'a> {
    fn read(
        shim: &Shim,
        device: &str,
        claims: Vec<&'a Arc<PreparedClaim>>,
        processes: &'a [TenantProcess],
    ) -> Self {
        let prepared = || {
            claims
                .iter()
                .flat_map(|claim| claim.on_device(device))
                .filter(|each| each.is_share())
        };
        let request = prepared().map(|each| each.memory_request()).sum();
        let files: Vec<_> = claims
            .iter()
            .flat_map(|claim| shim.share_files(claim, device))
            .filter_map(|files| Some((files.clone(), files.header().ok()?)))
            .collect();
        let share = Share {
            request,
            limit: prepared().map(|each| each.memory_limit()).sum(),
            allowance: match files[..] {
                [(_, header)] if header.allowance > 0 => Bytes(header.allowance),
                _ => request,
            },
            can_wait: claims
                .iter()
                .any(|claim| shim.can_ask(&claim.uid) != Some(false))
                && !processes.iter().any(|tenant| tenant.process.draws),
            has_question: files.iter().any(|(_, header)| header.has_question()),
            sampled: processes.iter().map(|tenant| tenant.process.memory()).sum(),
            ..Share::default()
        };
        let mut tenant = Self {
            claims,
            processes,
            share,
            files,
        };
        tenant.read_slots();
        tenant
    }

    fn read_slots(&mut self) {
        let files = self.files.iter();
        let slots: Vec<_> = files
            .flat_map(|(files, _)| files.live_slots().unwrap_or_default())
            .map(|(_, slot)| slot)
            .collect();
        let sum_with = |more: fn(&format::Slot<u64>) -> u64| {
            slots
                .iter()
                .map(|slot| Bytes(slot.allocated) + Bytes(more(slot)))
                .sum()
        };
        self.share.allocated = sum_with(|slot| slot.contexts);
        self.share.counted =
            sum_with(|slot| format::overhead(slot.contexts, slot.generation, slot.measured));
        self.share.wanted = slots
            .iter()
            .filter(|slot| slot.wanted > 0)
            .map(|slot| Bytes(slot.wanted))
            .collect();
    }

    /// Returns false if the share has meanwhile used what it was about to lose. A shim charges first
    /// and then reads its allowance, so one side sees the other.
    pub fn lower_allowance(&mut self, allowance: Bytes) -> bool {
        if allowance >= self.share.allowance {
            return true;
        }
        let before = self.share.counted;
        // A file that cannot be written has gone with its claim.
        let _ = self.write_allowance(allowance);
        fence(Ordering::SeqCst);
        self.read_slots();
        self.share.counted <= allowance.max(before)
    }

    pub fn raise_allowance(&self, allowance: Bytes) {
        // The driver of 0.2.0 has also set allowances where a tenant has several shares.
        let has_stale_allowance =
            self.files.len() > 1 && self.files.iter().any(|(_, header)| header.allowance > 0);
        if allowance > self.share.allowance || has_stale_allowance {
            let _ = self.write_allowance(allowance);
        }
    }

    /// Only a tenant with one share can burst.
    fn write_allowance(&self, allowance: Bytes) -> io::Result<()> {
        let is_request = allowance == self.share.request || self.files.len() > 1;
        let stored = if is_request { 0 } else { allowance.0 };
        self.files
            .iter()
            .try_for_each(|(files, _)| files.set_allowance(stored))
    }
}
