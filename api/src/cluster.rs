//! Every difference between Kubernetes versions and feature gates.

use k8s_openapi::{
    api::resource::v1::{
        CapacityRequirements, DeviceClaim, DeviceRequest, ExactDeviceRequest, ResourceClaim,
        ResourceSlice,
    },
    apimachinery::pkg::api::resource::Quantity,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    /// 34 for Kubernetes 1.34.
    pub minor: u32,
    pub consumable_capacity: bool,
    pub device_taints: bool,
}

/// The first version that serves `resource.k8s.io/v1`.
pub const OLDEST_MINOR: u32 = 34;

impl Cluster {
    /// The first version on which nothing needs a gate.
    pub const CURRENT: Self = Self {
        minor: 36,
        consumable_capacity: true,
        device_taints: true,
    };

    /// What is written for it means the same on every later version.
    pub const OLDEST: Self = Self {
        minor: OLDEST_MINOR,
        ..Self::CURRENT
    };

    /// Reads the gates off a slice with a shared, tainted device after a dry run: the API strips
    /// what is off.
    pub fn from_dry_run(minor: u32, stored: &ResourceSlice) -> Self {
        let device = stored.spec.devices.iter().flatten().next();
        Self {
            minor,
            consumable_capacity: device
                .is_some_and(|device| device.allow_multiple_allocations == Some(true)),
            device_taints: device
                .is_some_and(|device| device.taints.iter().flatten().next().is_some()),
        }
    }

    /// The 1.34 allocator checks the n-th device of a request against the n-th device of the slice
    /// instead of the candidate, so a slice has to start with devices that never fill.
    pub fn placeholders(self, devices: usize) -> usize {
        if self.minor == 34 && self.consumable_capacity && devices > 0 {
            devices.clamp(8, 32)
        } else {
            0
        }
    }

    /// From 1.35 a slice with a tainted device holds half as many.
    pub fn devices_per_slice(self) -> usize {
        if self.minor == 34 { 128 } else { 64 }
    }

    /// Whether one request with a `count` can get the same shared device twice.
    pub fn repeats_devices(self) -> bool {
        self.minor < 36
    }

    /// Whether the scheduler tries every order of a request's devices before it gives up on a node.
    pub fn tries_every_order(self) -> bool {
        self.minor < 36
    }

    /// Whether `allocationMode: All` passes over a shared device that has no room. Later, it fails.
    pub fn mode_all_skips_full_devices(self) -> bool {
        self.minor < 37
    }

    /// Whether a request may write `gpu.tranche.dev/memory` for `memory`.
    pub fn accepts_qualified_capacities(self) -> bool {
        self.minor >= 38
    }
}

/// A claim to create in a dry run, to learn whether the gate `DRAConsumableCapacity` is on. Pass
/// the API server's answer to [`kept_capacity`].
pub fn capacity_probe_claim() -> ResourceClaim {
    let capacity = CapacityRequirements {
        requests: Some([("probe".into(), Quantity("1".into()))].into()),
    };
    let request = DeviceRequest {
        name: "probe".into(),
        exactly: Some(ExactDeviceRequest {
            device_class_name: "probe.invalid".into(),
            capacity: Some(capacity),
            ..ExactDeviceRequest::default()
        }),
        ..DeviceRequest::default()
    };
    let mut claim = ResourceClaim::default();
    claim.metadata.generate_name = Some("probe-".into());
    claim.spec.devices = Some(DeviceClaim {
        requests: Some(vec![request]),
        ..DeviceClaim::default()
    });
    claim
}

/// Whether a claim still has its `capacity`. With the gate off, the API server silently strips it.
pub fn kept_capacity(stored: &ResourceClaim) -> bool {
    let devices = stored.spec.devices.iter();
    devices
        .flat_map(|devices| devices.requests.iter().flatten())
        .filter_map(|request| request.exactly.as_ref()?.capacity.as_ref())
        .any(|capacity| capacity.requests.is_some())
}

/// Managed clusters report minor versions such as `34+`. An unreadable one counts as the oldest,
/// whose layout works everywhere.
pub fn parse_minor(minor: &str) -> u32 {
    minor
        .trim_end_matches(|c: char| !c.is_ascii_digit())
        .parse()
        .unwrap_or(OLDEST_MINOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_134_with_the_gate_gets_placeholders() {
        let old = Cluster {
            minor: 34,
            ..Cluster::CURRENT
        };
        assert_eq!(
            [0, 1, 8, 14, 56].map(|devices| old.placeholders(devices)),
            [0, 8, 8, 14, 32]
        );
        assert_eq!(
            Cluster {
                consumable_capacity: false,
                ..old
            }
            .placeholders(4),
            0
        );
        assert_eq!(Cluster { minor: 35, ..old }.placeholders(4), 0);
        assert_eq!(Cluster::CURRENT.placeholders(4), 0);
    }

    #[test]
    fn the_probe_claim_shows_whether_its_capacity_was_stripped() {
        let mut claim = capacity_probe_claim();
        assert!(kept_capacity(&claim));

        let devices = claim.spec.devices.as_mut().unwrap();
        let request = &mut devices.requests.as_mut().unwrap()[0];
        request.exactly.as_mut().unwrap().capacity = None;
        assert!(!kept_capacity(&claim));
    }

    #[test]
    fn managed_versions_parse() {
        assert_eq!(["36", "35+", ""].map(parse_minor), [36, 35, 34]);
    }
}
