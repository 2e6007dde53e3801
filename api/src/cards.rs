//! Real cards' figures, for the simulator and for planning with nodes that do not exist yet.

use crate::{
    device::{
        Kind, MPS_HEADROOM, PublishedDevice, Sharing, VOLTA, Version, default_shares, device_name,
    },
    text::stable_hash,
    units::{Bytes, Capacity},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub model: &'static str,
    pub product_name: &'static str,
    pub brand: &'static str,
    pub total: Bytes,
    /// Varies by a few hundred MiB with the driver version. Where no figure is known, it is an
    /// estimate.
    pub reserved: Bytes,
    pub sm_count: u32,
    pub compute_capability: Version,
}

const fn card(
    names: [&'static str; 3],
    total: u64,
    reserved: u64,
    sm_count: u32,
    cc: (u32, u32),
) -> Card {
    let [model, product_name, brand] = names;
    let (total, reserved) = (Bytes::mib(total), Bytes::mib(reserved));
    Card {
        model,
        product_name,
        brand,
        total,
        reserved,
        sm_count,
        compute_capability: Version(cc.0, cc.1, 0),
    }
}

pub const CARDS: [Card; 13] = [
    card(["m4000", "Quadro M4000", "Quadro"], 8192, 72, 13, (5, 2)),
    card(["t4", "Tesla T4", "Nvidia"], 15360, 448, 40, (7, 5)),
    card(
        ["v100", "Tesla V100-SXM2-16GB", "Tesla"],
        16384,
        230,
        80,
        (7, 0),
    ),
    card(["a10g", "NVIDIA A10G", "Nvidia"], 23028, 512, 80, (8, 6)),
    card(["l4", "NVIDIA L4", "Nvidia"], 23034, 510, 58, (8, 9)),
    card(["l40s", "NVIDIA L40S", "Nvidia"], 46068, 609, 142, (8, 9)),
    card(
        ["a6000", "NVIDIA RTX A6000", "NvidiaRTX"],
        49140,
        570,
        84,
        (8, 6),
    ),
    card(
        ["rtx4090", "NVIDIA GeForce RTX 4090", "GeForce"],
        24564,
        350,
        128,
        (8, 9),
    ),
    card(
        ["a100", "NVIDIA A100-SXM4-40GB", "Nvidia"],
        40960,
        518,
        108,
        (8, 0),
    ),
    card(
        ["h100", "NVIDIA H100 80GB HBM3", "Nvidia"],
        81559,
        480,
        132,
        (9, 0),
    ),
    card(["h200", "NVIDIA H200", "Nvidia"], 143_771, 616, 132, (9, 0)),
    card(
        ["b200", "NVIDIA B200", "Nvidia"],
        183_359,
        728,
        148,
        (10, 0),
    ),
    card(
        ["gb10", "NVIDIA GB10", "NvidiaRTX"],
        124_518,
        0,
        48,
        (12, 1),
    ),
];

pub const DEFAULT_DRIVER: &str = "580.65.06";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModelError {
    #[error("unknown GPU model {0:?}; the models are {models}", models = CARDS.map(|card| card.model).join(", "))]
    Unknown(String),
    #[error("{0:?} needs a count from 1 to 32, as in t4:8")]
    Count(String),
}

pub fn find(model: &str) -> Result<Card, ModelError> {
    let known = CARDS
        .iter()
        .find(|card| card.model.eq_ignore_ascii_case(model.trim()));
    known
        .copied()
        .ok_or_else(|| ModelError::Unknown(model.into()))
}

/// One card for each GPU in a list such as `t4:2,h100`.
pub fn parse_list(list: &str) -> Result<Vec<Card>, ModelError> {
    let mut cards = Vec::new();
    for item in list.split(',') {
        let (model, count) = item.split_once(':').unwrap_or((item, "1"));
        let count = count
            .trim()
            .parse()
            .ok()
            .filter(|count| (1..=32).contains(count));
        cards.extend(std::iter::repeat_n(
            find(model)?,
            count.ok_or_else(|| ModelError::Count(item.into()))?,
        ));
    }
    Ok(cards)
}

/// A UUID without its `GPU-` or `MIG-` that is the same for the same `seed`.
pub fn made_up_uuid(seed: &str) -> String {
    let hex = format!(
        "{:016x}{:016x}",
        stable_hash(seed),
        stable_hash(&format!("{seed}+"))
    );
    [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}

pub fn architecture(compute_capability: Version) -> &'static str {
    match (compute_capability.0, compute_capability.1) {
        (3, _) => "Kepler",
        (5, _) => "Maxwell",
        (6, _) => "Pascal",
        (7, ..5) => "Volta",
        (7, _) => "Turing",
        (8, 9) => "Ada",
        (8, _) => "Ampere",
        (9, _) => "Hopper",
        (10..=12, _) => "Blackwell",
        _ => "",
    }
}

/// NVML reports a whole GPU's cores but not its SMs.
pub fn cores_per_sm(compute_capability: Version) -> u32 {
    match (compute_capability.0, compute_capability.1) {
        (3, _) => 192,
        (6 | 8, 0) | (7, _) => 64,
        _ => 128,
    }
}

impl Card {
    /// What a node with default settings would offer for this card.
    pub fn offer(&self, node: &str, index: u32) -> PublishedDevice {
        let uuid = format!(
            "GPU-{}",
            made_up_uuid(&format!("{node}/{index}/{}", self.product_name))
        );
        let mps = self.compute_capability >= VOLTA;
        let memory = self.total - self.reserved - if mps { MPS_HEADROOM } else { Bytes(0) };
        PublishedDevice {
            name: device_name(Kind::Gpu, &uuid),
            uuid,
            index,
            product_name: self.product_name.into(),
            brand: self.brand.into(),
            architecture: architecture(self.compute_capability).into(),
            compute_capability: self.compute_capability,
            driver_version: Version::lenient(DEFAULT_DRIVER),
            cuda_driver_version: Version(13, 0, 0),
            sm_count: self.sm_count,
            sharing: if mps {
                Sharing::Mps
            } else {
                Sharing::Timeslice
            },
            simulated: true,
            capacity: Capacity {
                memory,
                sm_percent: 100,
                shares: default_shares(self.compute_capability),
            },
            ..PublishedDevice::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_and_mistakes_are_named() {
        assert_eq!(
            parse_list("T4:2, h100")
                .unwrap()
                .iter()
                .map(|card| card.model)
                .collect::<Vec<_>>(),
            ["t4", "t4", "h100"]
        );
        assert_eq!(parse_list("t4:0"), Err(ModelError::Count("t4:0".into())));
        assert!(
            parse_list("k80")
                .unwrap_err()
                .to_string()
                .contains("m4000, t4")
        );
    }
}
