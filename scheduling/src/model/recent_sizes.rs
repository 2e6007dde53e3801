//! This file remembers which sizes pods have lately held on each model of GPU.
//!
//! The leader stores this in a ConfigMap, so that the next leader and `kubectl tranche` choose the
//! same GPUs.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, Serialize};

use super::{
    capacity::{CapacityName, ConsumedCapacity},
    device::GpuModel,
};

pub const RECENT_SIZES_CONFIG_MAP: &str = "tranche-recent-sizes";
const KEY: &str = "v1";
/// How long a peak counts.
const WINDOW: SignedDuration = SignedDuration::from_hours(1);
/// A peak that lasts is written again only so often.
const RENEWAL: SignedDuration = SignedDuration::from_mins(5);

/// By `productName`, and then by the size in percent of the memory, rounded down.
type BySize<T> = BTreeMap<String, BTreeMap<u8, T>>;

/// How many allocations of each size there are.
#[derive(Default)]
pub struct HeldSizes(BySize<u32>);

impl HeldSizes {
    pub fn add(&mut self, model: &GpuModel, used: ConsumedCapacity) {
        if !model.shareable {
            return;
        }
        let percent = match used.whole {
            0 => (100.0 * model.fraction(used.amounts, CapacityName::Memory)).min(100.0) as u8,
            _ => 100,
        };
        let product = model.text("productName");
        let sizes = match self.0.get_mut(product) {
            Some(sizes) => sizes,
            None => self.0.entry(product.into()).or_default(),
        };
        *sizes.entry(percent).or_default() += 1;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Peak {
    count: u32,
    until: Time,
}

/// The most allocations of each size that there were at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecentSizes(BySize<Peak>);

impl RecentSizes {
    /// What cannot be read is learned again.
    pub fn read(config_map: &ConfigMap) -> Self {
        let text = config_map.data.as_ref().and_then(|data| data.get(KEY));
        Self(
            text.and_then(|text| serde_json::from_str(text).ok())
                .unwrap_or_default(),
        )
    }

    pub fn to_data(&self) -> BTreeMap<String, String> {
        [(KEY.into(), serde_json::json!(self.0).to_string())].into()
    }

    pub fn observe(&mut self, held: &HeldSizes, now: Timestamp) {
        self.0.retain(|_, peaks| {
            peaks.retain(|_, peak| peak.until.0 > now);
            !peaks.is_empty()
        });
        let until = Time(now + WINDOW);
        for (product, sizes) in &held.0 {
            let peaks = self.0.entry(product.clone()).or_default();
            for (&percent, &count) in sizes {
                let is_new_peak = peaks.get(&percent).is_none_or(|peak| {
                    count > peak.count || (count == peak.count && peak.until.0 + RENEWAL < until.0)
                });
                if is_new_peak {
                    peaks.insert(
                        percent,
                        Peak {
                            count,
                            until: until.clone(),
                        },
                    );
                }
            }
        }
    }

    /// Each size as a part of the GPU's memory, with its count. The largest comes first.
    pub fn on(&self, model: &GpuModel) -> impl Iterator<Item = (f32, u32)> + Clone {
        let peaks = self.0.get(model.text("productName")).into_iter().flatten();
        peaks
            .rev()
            .map(|(percent, peak)| (f32::from(*percent) / 100.0, peak.count))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stored_record_opens_whole_and_keeps_its_keys() {
        let data =
            json!({"v1": r#"{"Tesla T4":{"100":{"count":2,"until":"2026-01-01T00:00:00Z"}}}"#});
        let stored = from_value(json!({"metadata": {}, "data": data})).unwrap();
        assert_eq!(json!(RecentSizes::read(&stored).to_data()), data);
    }
}
