//! This file reads a device of a ResourceSlice. It separates what all GPUs of a model have in
//! common from what identifies one of them, so that most work is done once for each model.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{device::UNKNOWN_PREFIX, names, quantity::Quantity, service::OutOfService};

use super::{
    capacity::{Amounts, CapacityName, ConsumedCapacity, RequestPolicy, parse_quantity},
    key::fingerprint,
    taint::Taint,
};

/// The attributes that differ between GPUs of one model.
pub const IDENTITY_ATTRIBUTES: [&str; 8] = [
    "uuid",
    "index",
    "parentUUID",
    "pcieRoot",
    "pciBusID",
    "nvlinkGroup",
    "pcieSwitch",
    "numaNode",
];

/// GPUs that match in one of these are near each other, and nearest in the first.
const NEARNESS_ATTRIBUTES: [&str; 4] = [
    names::NVLINK_GROUP,
    names::PCIE_SWITCH,
    names::PCIE_ROOT,
    names::NUMA_NODE,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Bool(bool),
    Text(Box<str>),
    Version(Box<str>),
}

impl Attribute {
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Text(text) if text.starts_with(UNKNOWN_PREFIX))
    }

    fn read(value: &api::DeviceAttribute) -> Option<Self> {
        if let Some(number) = value.int {
            return Some(Self::Int(number));
        }
        if let Some(flag) = value.bool {
            return Some(Self::Bool(flag));
        }
        if let Some(text) = value.string.as_deref() {
            return Some(Self::Text(text.into()));
        }
        Some(Self::Version(value.version.as_deref()?.into()))
    }
}

/// What all GPUs of one model and configuration have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GpuModel {
    /// A hash of the other fields.
    pub id: u64,
    pub attributes: BTreeMap<String, Attribute>,
    /// A hash of its `productName`.
    pub product: u64,
    /// The device's `allowMultipleAllocations`.
    pub shareable: bool,
    pub total: Amounts,
    /// `None` for a capacity that the device lacks.
    pub policies: [Option<RequestPolicy>; 3],
}

impl GpuModel {
    fn read(device: &api::Device, attributes: BTreeMap<String, Attribute>) -> Self {
        let capacity = |name: CapacityName| device.capacity.as_ref()?.get(name.as_str());
        let total = Amounts::from_fn(|name| {
            capacity(name).map_or(Quantity::ZERO, |capacity| parse_quantity(&capacity.value))
        });
        let mut model = Self {
            id: 0,
            product: fingerprint(attributes.get("productName")),
            attributes,
            shareable: device.allow_multiple_allocations == Some(true),
            total,
            policies: CapacityName::ALL.map(|name| capacity(name).map(RequestPolicy::read)),
        };
        model.id = fingerprint(&model);
        model
    }

    /// The value of a string attribute, or an empty string if there is none.
    pub fn text(&self, name: &str) -> &str {
        match self.attributes.get(name) {
            Some(Attribute::Text(text)) => text,
            _ => "",
        }
    }

    /// Whether this is a physical GPU, rather than a MIG instance or a placeholder.
    pub fn is_physical_gpu(&self) -> bool {
        self.text("type") == "gpu"
    }

    pub fn policy(&self, name: CapacityName) -> Option<&RequestPolicy> {
        self.policies[name as usize].as_ref()
    }

    /// What a request consumes, or `None` if it would not fit even on an empty device.
    pub fn consume(&self, requested: &[Option<Quantity>; 3]) -> Option<Amounts> {
        let mut consumed = Amounts::default();
        for (name, &amount) in CapacityName::ALL.into_iter().zip(requested) {
            match self.policy(name) {
                Some(policy) => consumed[name] = policy.consume(amount, self.total[name])?,
                None if amount.is_some() => return None,
                None => {}
            }
        }
        consumed.fits_in(self.total).then_some(consumed)
    }

    /// The part of this model's capacity `name` that `amounts` makes up, from 0 to 1.
    #[inline]
    pub fn fraction(&self, amounts: Amounts, name: CapacityName) -> f32 {
        amounts[name].part_of(self.total[name]) as f32
    }
}

/// What a ResourceSlice says about one device beyond its model.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Changes with any attribute or capacity.
    pub id: u64,
    pub name: String,
    /// The values of the [`IDENTITY_ATTRIBUTES`].
    pub identity: Box<[(Arc<str>, Attribute)]>,
    pub index: i64,
    /// A hash of the value of each of the [`NEARNESS_ATTRIBUTES`] that it has.
    pub groups: [Option<u64>; 4],
    pub taints: Vec<Taint>,
}

/// A device as its slice lists it.
#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub model: Arc<GpuModel>,
    pub info: Arc<DeviceInfo>,
}

/// A published device, and what is allocated of it.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub model: Arc<GpuModel>,
    pub info: Arc<DeviceInfo>,
    pub tainted: bool,
    /// Whether it only pads the slice. See `Cluster::placeholders` for the reason.
    pub placeholder: bool,
    /// What the scheduler has allocated.
    pub allocated: ConsumedCapacity,
    /// What is allocated, and what nominated pods are expected to be allocated.
    pub expected: ConsumedCapacity,
}

impl Gpu {
    pub fn read(device: &api::Device) -> Self {
        let mut identity = Vec::new();
        let mut model_attributes = BTreeMap::new();
        for (name, value) in device.attributes.iter().flatten() {
            let Some(value) = Attribute::read(value) else {
                continue;
            };
            let name = names::bare(name).to_owned();
            if is_identity_attribute(&name) {
                identity.push((name, value));
            } else {
                model_attributes.insert(name, value);
            }
        }
        let model = GpuModel::read(device, model_attributes);
        let own = |wanted: &str| {
            identity
                .iter()
                .find(|(name, _)| name == wanted)
                .map(|(_, value)| value)
        };
        let info = DeviceInfo {
            index: match own("index") {
                Some(Attribute::Int(index)) => *index,
                _ => 0,
            },
            groups: NEARNESS_ATTRIBUTES.map(|name| {
                own(name)
                    .filter(|value| !value.is_unknown())
                    .map(fingerprint)
            }),
            id: fingerprint((model.id, &identity)),
            name: device.name.clone(),
            identity: identity
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
            taints: device.taints.iter().flatten().map(read_taint).collect(),
        };
        Device {
            model: Arc::new(model),
            info: Arc::new(info),
        }
        .into()
    }

    /// The device's name in its ResourceSlice.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        let own = self
            .info
            .identity
            .iter()
            .map(|(name, value)| (&**name, value));
        let of_model = self.model.attributes.iter();
        own.chain(of_model.map(|(name, value)| (name.as_str(), value)))
    }

    /// Looks an attribute up by its name, with or without the driver's domain.
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        let wanted = names::bare(name);
        let (_, value) = self.attributes().find(|(name, _)| *name == wanted)?;
        Some(value)
    }

    /// What is left once `used` is taken.
    #[inline]
    pub fn free(&self, used: ConsumedCapacity) -> Amounts {
        if used.whole > 0 {
            Amounts::default()
        } else {
            self.model.total - used.amounts
        }
    }

    /// Reads the taints that the driver sets. It returns `None` if the device has neither.
    pub fn out_of_service(&self) -> Option<OutOfService<'_>> {
        let taint = |key| self.info.taints.iter().find(|taint| taint.key == key);
        let fault = taint(names::UNHEALTHY_TAINT).map(|taint| taint.value.as_str());
        OutOfService::new(fault, taint(names::CORDONED_TAINT).is_some())
    }

    /// Whether the scheduler has allocated more than the device can serve.
    pub fn is_overbooked(&self) -> bool {
        self.allocated.exceeds(self.model.total)
    }
}

impl From<Device> for Gpu {
    fn from(Device { model, info }: Device) -> Self {
        Self {
            tainted: !info.taints.is_empty(),
            placeholder: model.text("type") == "placeholder",
            info,
            model,
            allocated: ConsumedCapacity::default(),
            expected: ConsumedCapacity::default(),
        }
    }
}

fn is_identity_attribute(name: &str) -> bool {
    let without_domain = name.rsplit('/').next().unwrap_or(name);
    IDENTITY_ATTRIBUTES.contains(&without_domain)
}

fn read_taint(taint: &api::DeviceTaint) -> Taint {
    Taint {
        key: taint.key.clone(),
        value: taint.value.clone().unwrap_or_default(),
        effect: taint.effect.clone(),
        rule: None,
    }
}
