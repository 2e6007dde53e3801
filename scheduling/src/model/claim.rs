//! This file reads ResourceClaims, with their allocations, and ResourceClaimTemplates.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::{api::resource::v1 as api, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use tranche_api::{
    config::{self, Mode},
    names::{DRIVER, MANAGED_BY_LABEL, NO_ROOM_REASON},
    quantity::Quantity,
};

use super::{
    annotations::{FIELD_MANAGER, SIZES_ANNOTATION},
    capacity::{Amounts, CapacityName, ConsumedCapacity},
    claim_spec::ClaimSpec,
    claim_usage::ClaimUsage,
    key::ObjectKey,
    quota_usage::QuotaUsage,
    sizes::GpuSizes,
};

/// Kubernetes sets this on each claim that it makes from a template.
const POD_CLAIM_NAME_ANNOTATION: &str = "resource.kubernetes.io/pod-claim-name";

/// One of our devices in the allocation of a claim.
#[derive(Clone, Debug, PartialEq)]
pub struct AllocatedDevice {
    pub node: Arc<str>,
    pub device: Arc<str>,
    pub used: ConsumedCapacity,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub uid: Box<str>,
    /// What it requests.
    pub spec: Arc<ClaimSpec>,
    /// `None` until it is allocated. Devices with admin access are left out: they take nothing.
    pub allocation: Option<Box<[AllocatedDevice]>>,
    /// The node's message, if it refused to prepare the claim because the GPU has no room.
    pub refusal: Option<Box<str>>,
    /// Whether its node has prepared it, and has given it MPS on no device.
    pub does_without_mps: bool,
    /// For an unallocated claim that was generated for a fraction: the GPU sizes that it covers.
    pub sizes: Option<GpuSizes>,
    pub owner: Option<OwnerPod>,
    /// When it was created, if it is unallocated and was made from a template for some pod.
    pub generated_at: Option<Box<Timestamp>>,
    /// What it counts for in quotas on NVIDIA's classes, if it was translated from one of those.
    pub quota_usage: Option<Box<QuotaUsage>>,
    pub usage: Option<Box<ClaimUsage>>,
}

impl Claim {
    pub fn read(claim: &api::ResourceClaim) -> Self {
        let status = claim.status.as_ref();
        let allocation = status.and_then(|status| status.allocation.as_ref());
        let sizes = match allocation {
            Some(_) => None,
            None => read_sizes(&claim.metadata),
        };
        let devices = allocation.map(read_allocation);
        let names = devices.iter().flatten().map(|each| &*each.device);
        Self {
            usage: ClaimUsage::read(claim, names).map(Box::new),
            uid: claim.metadata.uid.as_deref().unwrap_or_default().into(),
            spec: Arc::new(ClaimSpec::read(&claim.spec)),
            allocation: devices,
            refusal: status.and_then(read_refusal),
            does_without_mps: status.is_some_and(does_without_mps),
            sizes,
            owner: OwnerPod::read(&claim.metadata),
            generated_at: generated_at(&claim.metadata)
                .filter(|_| allocation.is_none())
                .map(Box::new),
            quota_usage: QuotaUsage::of_claim(&claim.metadata).map(Box::new),
        }
    }

    pub fn is_allocated(&self) -> bool {
        self.allocation.is_some()
    }

    /// Empty if the claim is not allocated.
    pub fn allocated_devices(&self) -> &[AllocatedDevice] {
        self.allocation.as_deref().unwrap_or_default()
    }
}

fn read_allocation(allocation: &api::AllocationResult) -> Box<[AllocatedDevice]> {
    let Some(devices) = &allocation.devices else {
        return Box::default();
    };
    let configs = devices.config.as_deref().unwrap_or_default();
    let results = devices.results.iter().flatten();
    results
        .filter(|result| result.driver == DRIVER && result.admin_access != Some(true))
        .map(|result| AllocatedDevice {
            node: result.pool.as_str().into(),
            device: result.device.as_str().into(),
            used: read_consumed_capacity(result, configs),
        })
        .collect()
}

fn read_consumed_capacity(
    result: &api::DeviceRequestAllocationResult,
    configs: &[api::DeviceAllocationConfiguration],
) -> ConsumedCapacity {
    if result.share_id.is_none() {
        return ConsumedCapacity::whole_device();
    }
    let consumed = result.consumed_capacity.as_ref();
    let mut amounts = consumed.map(Amounts::read).unwrap_or_default();
    let settings = config::settings(configs, &result.request).unwrap_or_default();
    if settings.mode != Mode::Exclusive {
        return ConsumedCapacity::share(amounts)
            .with_limits(settings.memory_limit, settings.sm_limit);
    }
    // To the scheduler, an exclusive claim is a share with all the memory that the GPU had then.
    // The node gives it the whole GPU, even if the published memory has grown since.
    amounts[CapacityName::Shares] = Quantity::ZERO;
    ConsumedCapacity {
        amounts,
        ..ConsumedCapacity::whole_device()
    }
}

fn read_refusal(status: &api::ResourceClaimStatus) -> Option<Box<str>> {
    let devices = status.devices.iter().flatten();
    let condition = devices
        .filter(|device| device.driver == DRIVER)
        .flat_map(|device| device.conditions.iter().flatten())
        .find(|condition| condition.reason == NO_ROOM_REASON)?;
    Some(condition.message.as_str().into())
}

fn does_without_mps(status: &api::ResourceClaimStatus) -> bool {
    let devices = status.devices.iter().flatten();
    let mut ours = devices.filter(|device| device.driver == DRIVER).peekable();
    ours.peek().is_some()
        && ours.all(|device| {
            device
                .data
                .as_ref()
                .is_some_and(|data| data.0["access"] != "mps")
        })
}

/// A backup tool restores a generated claim with its annotation, but without its owner.
fn generated_at(metadata: &ObjectMeta) -> Option<Timestamp> {
    let mut keys = metadata.annotations.iter().flat_map(|all| all.keys());
    let has_owner = metadata.owner_references.iter().flatten().next().is_some();
    let is_generated = match OwnerPod::read(metadata) {
        Some(_) => true,
        None => !has_owner && keys.any(|key| key == POD_CLAIM_NAME_ANNOTATION),
    };
    let created = metadata.creation_timestamp.as_ref().map(|time| time.0);
    is_generated.then(|| created.unwrap_or_default())
}

fn read_sizes(metadata: &ObjectMeta) -> Option<GpuSizes> {
    let text = metadata.annotations.as_ref()?.get(SIZES_ANNOTATION)?;
    Some(GpuSizes::parse(text))
}

/// The pod for which a claim was made from a template.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct OwnerPod {
    pub name: Box<str>,
    pub uid: Box<str>,
}

impl OwnerPod {
    pub fn new(key: &ObjectKey, uid: &str) -> Self {
        Self {
            name: key.name().into(),
            uid: uid.into(),
        }
    }

    pub fn read(claim: &ObjectMeta) -> Option<Self> {
        let mut owners = claim.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.kind == "Pod" && owner.controller == Some(true))?;
        Some(Self {
            name: owner.name.as_str().into(),
            uid: owner.uid.as_str().into(),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Template {
    pub uid: String,
    /// What its claims request.
    pub spec: Arc<ClaimSpec>,
    /// Whether the controller made it for a translated pod.
    pub generated: bool,
    /// For a template that was generated for a fraction: the GPU sizes that it covers.
    pub sizes: Option<GpuSizes>,
}

impl Template {
    pub fn read(template: &api::ResourceClaimTemplate) -> Self {
        Self {
            uid: template.metadata.uid.clone().unwrap_or_default(),
            spec: Arc::new(ClaimSpec::read(&template.spec.spec)),
            generated: is_generated(&template.metadata),
            sizes: template.spec.metadata.as_ref().and_then(read_sizes),
        }
    }
}

/// The label is not enough, because users copy generated templates to start their own.
fn is_generated(template: &ObjectMeta) -> bool {
    let labels = template.labels.as_ref();
    let has_label = labels
        .and_then(|all| all.get(MANAGED_BY_LABEL))
        .is_some_and(|name| name == "tranche");
    let name = template.name.as_deref().unwrap_or_default();
    let has_generated_name = name.rsplit_once('-').is_some_and(|(start, hash)| {
        start.starts_with("tranche-") && hash.len() == 10 && u64::from_str_radix(hash, 16).is_ok()
    });
    let entries = template.managed_fields.iter().flatten();
    let mut spec_writers = entries.filter(|entry| {
        let fields = entry.fields_v1.as_ref();
        fields.is_some_and(|fields| fields.0.get("f:spec").is_some())
    });
    // The first release gave no name, for which the API server records `unknown`.
    let is_ours = |manager: Option<&str>| matches!(manager, None | Some(FIELD_MANAGER | "unknown"));
    has_label && has_generated_name && spec_writers.all(|entry| is_ours(entry.manager.as_deref()))
}
