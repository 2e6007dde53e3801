//! Lists the memory, SMs and compute capability of real GPU models. The simulator builds its GPUs
//! from these figures, and plans use them for nodes that do not exist yet.

use crate::{
    device::{
        Kind, MPS_HEADROOM, PublishedDevice, Sharing, VOLTA, Version, default_shares, device_name,
    },
    text::stable_hash,
    units::{Bytes, Capacity},
};

/// One model of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuProduct {
    /// The short name that users write, such as `t4`.
    pub model: &'static str,
    pub product_name: &'static str,
    pub brand: &'static str,
    pub total: Bytes,
    /// The memory that NVIDIA's driver keeps for itself. It varies by a few hundred MiB with the
    /// driver's version, and is an estimate where no figure is known.
    pub reserved: Bytes,
    pub sm_count: u32,
    pub compute_capability: Version,
}

pub const PRODUCTS: [GpuProduct; 13] = [
    GpuProduct {
        model: "m4000",
        product_name: "Quadro M4000",
        brand: "Quadro",
        total: Bytes::mib(8192),
        reserved: Bytes::mib(72),
        sm_count: 13,
        compute_capability: Version(5, 2, 0),
    },
    GpuProduct {
        model: "t4",
        product_name: "Tesla T4",
        brand: "Nvidia",
        total: Bytes::mib(15360),
        reserved: Bytes::mib(448),
        sm_count: 40,
        compute_capability: Version(7, 5, 0),
    },
    GpuProduct {
        model: "v100",
        product_name: "Tesla V100-SXM2-16GB",
        brand: "Tesla",
        total: Bytes::mib(16384),
        reserved: Bytes::mib(230),
        sm_count: 80,
        compute_capability: Version(7, 0, 0),
    },
    GpuProduct {
        model: "a10g",
        product_name: "NVIDIA A10G",
        brand: "Nvidia",
        total: Bytes::mib(23028),
        reserved: Bytes::mib(512),
        sm_count: 80,
        compute_capability: Version(8, 6, 0),
    },
    GpuProduct {
        model: "l4",
        product_name: "NVIDIA L4",
        brand: "Nvidia",
        total: Bytes::mib(23034),
        reserved: Bytes::mib(510),
        sm_count: 58,
        compute_capability: Version(8, 9, 0),
    },
    GpuProduct {
        model: "l40s",
        product_name: "NVIDIA L40S",
        brand: "Nvidia",
        total: Bytes::mib(46068),
        reserved: Bytes::mib(609),
        sm_count: 142,
        compute_capability: Version(8, 9, 0),
    },
    GpuProduct {
        model: "a6000",
        product_name: "NVIDIA RTX A6000",
        brand: "NvidiaRTX",
        total: Bytes::mib(49140),
        reserved: Bytes::mib(570),
        sm_count: 84,
        compute_capability: Version(8, 6, 0),
    },
    GpuProduct {
        model: "rtx4090",
        product_name: "NVIDIA GeForce RTX 4090",
        brand: "GeForce",
        total: Bytes::mib(24564),
        reserved: Bytes::mib(350),
        sm_count: 128,
        compute_capability: Version(8, 9, 0),
    },
    GpuProduct {
        model: "a100",
        product_name: "NVIDIA A100-SXM4-40GB",
        brand: "Nvidia",
        total: Bytes::mib(40960),
        reserved: Bytes::mib(518),
        sm_count: 108,
        compute_capability: Version(8, 0, 0),
    },
    GpuProduct {
        model: "h100",
        product_name: "NVIDIA H100 80GB HBM3",
        brand: "Nvidia",
        total: Bytes::mib(81559),
        reserved: Bytes::mib(480),
        sm_count: 132,
        compute_capability: Version(9, 0, 0),
    },
    GpuProduct {
        model: "h200",
        product_name: "NVIDIA H200",
        brand: "Nvidia",
        total: Bytes::mib(143_771),
        reserved: Bytes::mib(616),
        sm_count: 132,
        compute_capability: Version(9, 0, 0),
    },
    GpuProduct {
        model: "b200",
        product_name: "NVIDIA B200",
        brand: "Nvidia",
        total: Bytes::mib(183_359),
        reserved: Bytes::mib(728),
        sm_count: 148,
        compute_capability: Version(10, 0, 0),
    },
    GpuProduct {
        model: "gb10",
        product_name: "NVIDIA GB10",
        brand: "NvidiaRTX",
        total: Bytes::mib(124_518),
        reserved: Bytes::mib(0),
        sm_count: 48,
        compute_capability: Version(12, 1, 0),
    },
];

/// The version of NVIDIA's driver that a simulated node has by default.
pub const DEFAULT_DRIVER: &str = "580.65.06";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModelError {
    #[error("unknown GPU model {0:?}; the models are {models}", models = model_names())]
    Unknown(String),
    #[error("{0:?} needs a count from 1 to 32, as in t4:8")]
    Count(String),
}

fn model_names() -> String {
    PRODUCTS.map(|card| card.model).join(", ")
}

/// Finds a model by its short name, in any case.
pub fn find(model: &str) -> Result<GpuProduct, ModelError> {
    let known = PRODUCTS
        .iter()
        .find(|card| card.model.eq_ignore_ascii_case(model.trim()));
    known
        .copied()
        .ok_or_else(|| ModelError::Unknown(model.into()))
}

/// One card for each GPU in a list such as `t4:2,h100`.
pub fn parse_list(list: &str) -> Result<Vec<GpuProduct>, ModelError> {
    let mut cards = Vec::new();
    for item in list.split(',') {
        let (model, count) = item.split_once(':').unwrap_or((item, "1"));
        let card = find(model)?;
        let Ok(count @ 1..=32) = count.trim().parse::<usize>() else {
            return Err(ModelError::Count(item.into()));
        };
        cards.extend(std::iter::repeat_n(card, count));
    }
    Ok(cards)
}

/// Makes a UUID, without the prefix `GPU-` or `MIG-`. The same `seed` always gives the same one.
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

/// NVIDIA's name for the architecture, or an empty string for an unknown one.
pub fn architecture(compute_capability: Version) -> &'static str {
    match (compute_capability.major(), compute_capability.minor()) {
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

/// NVML reports a whole GPU's CUDA cores but not its SMs, so the SMs are worked out with this.
pub fn cores_per_sm(compute_capability: Version) -> u32 {
    match (compute_capability.major(), compute_capability.minor()) {
        (3, _) => 192,
        (6 | 8, 0) | (7, _) => 64,
        _ => 128,
    }
}

impl GpuProduct {
    /// The device that a node with default settings would publish for this card.
    pub fn to_published_device(&self, node: &str, index: u32) -> PublishedDevice {
        let seed = format!("{node}/{index}/{}", self.product_name);
        let uuid = format!("GPU-{}", made_up_uuid(&seed));
        let uses_mps = self.compute_capability >= VOLTA;
        let headroom = if uses_mps { MPS_HEADROOM } else { Bytes(0) };
        let memory = self.total - self.reserved - headroom;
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
            sharing: if uses_mps {
                Sharing::Mps
            } else {
                Sharing::Timeslice
            },
            simulated: true,
            total_memory: self.total,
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
        let cards = parse_list("T4:2, h100").unwrap();
        let models: Vec<&str> = cards.iter().map(|card| card.model).collect();
        assert_eq!(models, ["t4", "t4", "h100"]);
        assert_eq!(parse_list("t4:0"), Err(ModelError::Count("t4:0".into())));
        let error = parse_list("k80").unwrap_err();
        assert!(error.to_string().contains("m4000, t4"));
    }
}
