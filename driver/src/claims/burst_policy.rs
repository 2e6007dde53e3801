//! Decides how much of the limits that a claim asks for its shares get. This module does no I/O.

use k8s_openapi::api::resource::v1::ResourceClaim;
use tranche_api::{
    config::{self, Settings},
    units::Bytes,
};

use super::{
    allocation::allocated_devices,
    ledger::{Burst, PreparedClaim, PreparedDevice},
};
use crate::{
    config::{Bursts, Config, Scalar, WatchdogMode},
    inventory::Inventory,
};

#[derive(Clone, Copy)]
pub struct BurstPolicy {
    caps: Bursts,
    watchdog: WatchdogMode,
}

impl BurstPolicy {
    pub fn new(config: &Config) -> Self {
        Self {
            caps: config.bursts,
            watchdog: config.watchdog.mode,
        }
    }

    pub(super) fn apply(
        self,
        prepared: &mut PreparedClaim,
        claim: &ResourceClaim,
        inventory: &Inventory,
    ) {
        let configs = allocated_devices(claim).and_then(|devices| devices.config.as_deref());
        let devices: Vec<String> = prepared
            .devices
            .iter()
            .map(|each| each.device.clone())
            .collect();
        for share in prepared.devices.iter_mut().filter(|each| each.is_share()) {
            let settings =
                config::settings(configs.unwrap_or_default(), &share.request).unwrap_or_default();
            let gpu_memory = inventory
                .device(&share.device)
                .map(|gpu| gpu.published.capacity.memory);
            share.burst = self.burst(share, settings, gpu_memory.unwrap_or_default());
            let is_alone = devices
                .iter()
                .filter(|device| **device == share.device)
                .count()
                == 1;
            if !is_alone && (share.burst.memory.is_some() || share.burst.sm_percent.is_some()) {
                share.burst = Burst {
                    notes: vec!["the limits are the requests, because the claim has several shares of this GPU".into()],
                    ..Burst::default()
                };
            }
        }
    }

    fn burst(self, share: &PreparedDevice, settings: Settings, gpu_memory: Bytes) -> Burst {
        let mut burst = Burst::default();
        if let Some(asked) = settings.memory_limit {
            let request = share.memory_request().floor_mib();
            let asked = asked.ceil_mib().min(gpu_memory.floor_mib().max(request));
            let limit = within(
                asked,
                request,
                self.caps.max_memory_ratio,
                ["memory", "maxMemoryRatio"],
                &mut burst.notes,
            );
            burst.memory = (limit > request).then_some(Bytes::mib(limit));
        }
        if let Some(asked) = settings.sm_limit {
            let request = share.booked.sm_percent;
            let limit = within(
                asked,
                request,
                self.caps.max_sm_ratio,
                ["SM", "maxSmRatio"],
                &mut burst.notes,
            );
            burst.sm_percent = (limit > request).then_some(limit);
        }
        if self.watchdog != WatchdogMode::Enforce {
            burst.forbid_memory("the watchdog may not end processes on this node");
        }
        burst
    }
}

/// A share that books no SMs could use them all, so its limit needs no cap.
fn within(
    asked: u64,
    request: u64,
    Scalar(ratio): Scalar<f64>,
    [resource, setting]: [&str; 2],
    notes: &mut Vec<String>,
) -> u64 {
    let cap = (request as f64 * ratio) as u64;
    if asked < request {
        notes.push(format!(
            "the {resource} limit is the request, because it was written below that"
        ));
        request
    } else if cap > 0 && asked > cap {
        notes.push(format!(
            "the {resource} limit is lowered, because driver.config.bursts.{setting} is {ratio}"
        ));
        cap
    } else {
        asked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_held_between_the_request_and_the_caps_with_a_reason() {
        // The share has 3Gi and 25% of the SMs.
        let share = &PreparedClaim::example("a").devices[0];
        for (config, asked, expected, note) in [
            ("", (12, 100), (Some(12), Some(100)), ""),
            ("", (99, 25), (Some(14), None), ""),
            ("", (2, 20), (None, None), "written below"),
            (
                "bursts: {maxMemoryRatio: 2, maxSmRatio: 1.2}",
                (12, 100),
                (Some(6), Some(30)),
                "maxSmRatio is 1.2",
            ),
            (
                "bursts: {maxMemoryRatio: 1}",
                (12, 100),
                (None, Some(100)),
                "maxMemoryRatio is 1",
            ),
            (
                "watchdog: {mode: warn}",
                (12, 100),
                (None, Some(100)),
                "the watchdog may not",
            ),
        ] {
            let settings = Settings {
                memory_limit: Some(Bytes::gib(asked.0)),
                sm_limit: Some(asked.1),
                ..Settings::default()
            };
            let policy = BurstPolicy::new(&Config::parse(config.as_bytes()).unwrap());
            let burst = policy.burst(share, settings, Bytes::gib(14));
            assert_eq!(
                (burst.memory, burst.sm_percent),
                (expected.0.map(Bytes::gib), expected.1),
                "{config}"
            );
            let notes = burst.notes.concat();
            assert!(
                notes.contains(note) && notes.is_empty() == note.is_empty(),
                "{notes}"
            );
        }
    }
}
