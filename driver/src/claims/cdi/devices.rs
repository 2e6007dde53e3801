//! Names the CDI devices of a claim. The kubelet gives each container those of its requests.

use tranche_api::names::DRIVER;

use crate::claims::ledger::{PreparedClaim, PreparedDevice};

/// The request name of a sum. No real request can have it, so the kubelet gives a sum only to a
/// container that names the whole claim.
const WHOLE_CLAIM: &str = "@all";

#[derive(Clone, Debug, PartialEq)]
pub struct CdiDevice {
    /// It starts with the claim's UID. Runtimes cache specs, so no name may serve two claims.
    pub name: String,
    /// What a container gets through this CDI device.
    pub prepared: PreparedDevice,
    /// Whether it stands for all of the claim's shares of one GPU together.
    pub is_sum: bool,
}

impl CdiDevice {
    /// The fully qualified name, which is what the kubelet passes to the runtime.
    pub fn id(&self) -> String {
        format!("{DRIVER}/claim={}", self.name)
    }
}

/// Gives one CDI device for each prepared device. Where the claim has several shares of one GPU,
/// their sum comes last, so that its variables override theirs.
pub fn cdi_devices(claim: &PreparedClaim) -> Vec<CdiDevice> {
    let all = claim.devices.iter().cloned().chain(sums(claim));
    all.enumerate()
        .map(|(number, prepared)| CdiDevice {
            name: format!("{}-{number}", claim.uid),
            prepared,
            is_sum: number >= claim.devices.len(),
        })
        .collect()
}

fn sums(claim: &PreparedClaim) -> Vec<PreparedDevice> {
    let mut sums: Vec<PreparedDevice> = Vec::new();
    for first in claim.devices.iter().filter(|prepared| prepared.is_share()) {
        let shares: Vec<_> = claim
            .on_device(&first.device)
            .filter(|other| other.is_share())
            .collect();
        if shares.len() == 1 || sums.iter().any(|sum| sum.device == first.device) {
            continue;
        }
        let mut sum = PreparedDevice {
            request: WHOLE_CLAIM.into(),
            booked: shares.iter().map(|share| share.booked).sum(),
            ..first.clone()
        };
        // Zero means that the SMs are not capped, and then the sum is not capped either.
        if shares.iter().any(|share| share.booked.sm_percent == 0) {
            sum.booked.sm_percent = 0;
        }
        sums.push(sum);
    }
    sums
}

#[cfg(test)]
mod tests {
    use tranche_api::units::Bytes;

    use super::*;

    #[test]
    fn shares_of_one_gpu_add_up_for_a_container_that_has_them_all() {
        let mut claim = PreparedClaim::example("a");
        assert_eq!(cdi_devices(&claim).len(), 1);

        claim.devices.push(claim.devices[0].clone());
        let devices = cdi_devices(&claim);
        let are_sums: Vec<bool> = devices.iter().map(|device| device.is_sum).collect();
        assert_eq!(are_sums, [false, false, true]);
        assert_eq!(devices[2].prepared.booked.memory, Bytes::gib(6));
        assert_eq!(devices[2].prepared.booked.sm_percent, 50);
    }
}
