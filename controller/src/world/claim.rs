//! Claims, templates and classes, cut down to what is evaluated.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{api::resource::v1 as api, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use tranche_api::{
    config::{ClaimSharing, ClaimShim, GpuConfig, Mode},
    names::{self, CAPACITIES, DRIVER},
    quantity::Quantity,
};

use super::{Amounts, Toleration, Use, quantity};
use crate::translate::{SIZES_ANNOTATION, Sizes};

/// What a claim asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub requests: Vec<Request>,
    pub constraints: Vec<Constraint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub name: String,
    /// One, unless the request has `firstAvailable`.
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Alternative {
    /// `request`, or `request/subrequest`.
    pub name: String,
    pub class: String,
    pub selectors: Vec<String>,
    /// `None` for mode All.
    pub count: Option<usize>,
    pub capacity: [Option<Quantity>; 3],
    /// Capacity names that no device of ours has.
    pub unknown_capacities: Vec<String>,
    pub admin: bool,
    pub tolerations: Vec<Toleration>,
    /// What the claim's own `GpuConfig` says for it.
    pub sharing: Option<ClaimSharing>,
    pub shim: Option<ClaimShim>,
}

impl Alternative {
    /// Whether a list of request names means this one. An empty list means all.
    fn is_among(&self, requests: &[String]) -> bool {
        let parent = self.name.split('/').next();
        requests.is_empty()
            || requests
                .iter()
                .any(|name| *name == self.name || Some(name.as_str()) == parent)
    }

    fn configured(mut self, entries: &[api::DeviceClaimConfiguration]) -> Self {
        for entry in entries {
            let opaque = entry
                .opaque
                .as_ref()
                .filter(|opaque| opaque.driver == DRIVER);
            if let Some(config) =
                opaque.and_then(|opaque| GpuConfig::parse(&opaque.parameters.0).ok())
                && self.is_among(entry.requests.as_deref().unwrap_or_default())
            {
                self.sharing = config.sharing.or(self.sharing);
                self.shim = config.shim.or(self.shim);
            }
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Constraint {
    requests: Vec<String>,
    pub attribute: String,
    pub distinct: bool,
}

impl Constraint {
    pub fn covers(&self, alternative: &Alternative) -> bool {
        alternative.is_among(&self.requests)
    }
}

fn expressions(selectors: &Option<Vec<api::DeviceSelector>>) -> Vec<String> {
    selectors
        .iter()
        .flatten()
        .filter_map(|selector| Some(selector.cel.as_ref()?.expression.clone()))
        .collect()
}

fn alternative(name: String, request: &api::DeviceSubRequest, admin: bool) -> Alternative {
    let empty = BTreeMap::new();
    let capacity = request
        .capacity
        .as_ref()
        .and_then(|capacity| capacity.requests.as_ref())
        .unwrap_or(&empty);
    Alternative {
        name,
        class: request.device_class_name.clone(),
        selectors: expressions(&request.selectors),
        count: (request.allocation_mode.as_deref() != Some("All")).then(|| {
            usize::try_from(request.count.unwrap_or(1))
                .unwrap_or(1)
                .max(1)
        }),
        capacity: CAPACITIES.map(|name| capacity.get(name).map(quantity)),
        unknown_capacities: capacity
            .keys()
            .filter(|name| !CAPACITIES.contains(&name.as_str()))
            .cloned()
            .collect(),
        admin,
        tolerations: request
            .tolerations
            .iter()
            .flatten()
            .map(|t| Toleration::new(&t.key, &t.operator, &t.value, &t.effect))
            .collect(),
        sharing: None,
        shim: None,
    }
}

/// Each alternative of a request, in one type.
pub fn sub_requests(request: &api::DeviceRequest) -> Vec<(String, api::DeviceSubRequest)> {
    let exact = request.exactly.iter().cloned().map(|exact| {
        let api::ExactDeviceRequest {
            allocation_mode,
            capacity,
            count,
            device_class_name,
            selectors,
            tolerations,
            ..
        } = exact;
        let name = String::new();
        (
            request.name.clone(),
            api::DeviceSubRequest {
                allocation_mode,
                capacity,
                count,
                device_class_name,
                name,
                selectors,
                tolerations,
            },
        )
    });
    exact
        .chain(
            request
                .first_available
                .iter()
                .flatten()
                .map(|sub| (format!("{}/{}", request.name, sub.name), sub.clone())),
        )
        .collect()
}

impl Demand {
    pub fn read(spec: &api::ResourceClaimSpec) -> Self {
        let Some(devices) = &spec.devices else {
            return Self::default();
        };
        let configs = devices.config.as_deref().unwrap_or_default();
        let request = |request: &api::DeviceRequest| {
            let admin = request
                .exactly
                .as_ref()
                .is_some_and(|exact| exact.admin_access == Some(true));
            let alternatives = sub_requests(request)
                .into_iter()
                .map(|(name, sub)| alternative(name, &sub, admin).configured(configs))
                .collect();
            Request {
                name: request.name.clone(),
                alternatives,
            }
        };
        let constraint = |c: &api::DeviceConstraint| {
            let attribute = c.match_attribute.clone().or(c.distinct_attribute.clone())?;
            Some(Constraint {
                requests: c.requests.clone().unwrap_or_default(),
                attribute,
                distinct: c.match_attribute.is_none(),
            })
        };
        Self {
            requests: devices.requests.iter().flatten().map(request).collect(),
            constraints: devices
                .constraints
                .iter()
                .flatten()
                .filter_map(constraint)
                .collect(),
        }
    }

    pub fn alternatives(&self) -> impl Iterator<Item = &Alternative> {
        self.requests
            .iter()
            .flat_map(|request| &request.alternatives)
    }
}

/// One of our devices in an allocation.
#[derive(Clone, Debug, PartialEq)]
pub struct Booking {
    pub node: Box<str>,
    pub device: Box<str>,
    pub used: Use,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub uid: Box<str>,
    pub demand: Arc<Demand>,
    /// `None` until it is allocated. Admin access books nothing.
    pub bookings: Option<Box<[Booking]>>,
    /// Why the node refused it as a surplus share.
    pub refusal: Option<Box<str>>,
    /// For a generated fraction: the GPU sizes that it was written for.
    pub sizes: Option<Sizes>,
}

fn sizes(metadata: &ObjectMeta) -> Option<Sizes> {
    metadata
        .annotations
        .as_ref()?
        .get(SIZES_ANNOTATION)
        .map(|text| Sizes::parse(text))
}

impl Claim {
    pub fn read(claim: &api::ResourceClaim) -> Self {
        let status = claim.status.as_ref();
        let booking = |result: &api::DeviceRequestAllocationResult| {
            let amounts = result
                .consumed_capacity
                .as_ref()
                .filter(|_| result.share_id.is_some())
                .map(Amounts::read);
            let used = Use {
                amounts: amounts.unwrap_or_default(),
                whole: result.share_id.is_none().into(),
            };
            Booking {
                node: result.pool.as_str().into(),
                device: result.device.as_str().into(),
                used,
            }
        };
        let bookings = status
            .and_then(|status| status.allocation.as_ref())
            .map(|allocation| {
                let results = allocation
                    .devices
                    .iter()
                    .filter_map(|devices| devices.results.as_ref())
                    .flatten();
                results
                    .filter(|result| result.driver == DRIVER && result.admin_access != Some(true))
                    .map(booking)
                    .collect()
            });
        let devices = status
            .and_then(|status| status.devices.as_ref())
            .into_iter()
            .flatten()
            .filter(|device| device.driver == DRIVER);
        let refusal = devices
            .flat_map(|device| device.conditions.iter().flatten())
            .find(|c| c.reason == names::NO_ROOM_REASON);
        Self {
            uid: claim.metadata.uid.as_deref().unwrap_or_default().into(),
            demand: Arc::new(Demand::read(&claim.spec)),
            sizes: sizes(&claim.metadata).filter(|_| bookings.is_none()),
            refusal: refusal.map(|condition| condition.message.as_str().into()),
            bookings,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Template {
    pub uid: String,
    pub demand: Arc<Demand>,
    pub generated: bool,
    pub sizes: Option<Sizes>,
}

impl Template {
    pub fn read(template: &api::ResourceClaimTemplate) -> Self {
        let manager = template
            .metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get(names::MANAGED_BY_LABEL));
        Self {
            uid: template.metadata.uid.clone().unwrap_or_default(),
            demand: Arc::new(Demand::read(&template.spec.spec)),
            generated: manager.is_some_and(|manager| manager == "tranche"),
            sizes: template.spec.metadata.as_ref().and_then(sizes),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Class {
    pub selectors: Vec<String>,
    /// Whether it is written for this driver's devices.
    pub ours: bool,
    pub mode: Mode,
    pub sharing: ClaimSharing,
}

impl Class {
    pub fn read(class: &api::DeviceClass) -> Self {
        let configs = class
            .spec
            .config
            .iter()
            .flatten()
            .filter_map(|config| config.opaque.as_ref());
        let configs: Vec<_> = configs.filter(|opaque| opaque.driver == DRIVER).collect();
        let parsed = || {
            configs
                .iter()
                .filter_map(|opaque| GpuConfig::parse(&opaque.parameters.0).ok())
        };
        let selectors = expressions(&class.spec.selectors);
        Self {
            ours: !configs.is_empty() || selectors.iter().any(|selector| selector.contains(DRIVER)),
            mode: parsed()
                .filter_map(|config| config.mode)
                .next_back()
                .unwrap_or_default(),
            sharing: parsed()
                .filter_map(|config| config.sharing)
                .next_back()
                .unwrap_or_default(),
            selectors,
        }
    }

    /// One of the chart's classes.
    pub fn builtin(name: &str) -> Option<Self> {
        let (kind, mode) = match name {
            names::SHARED_CLASS => ("gpu", Mode::Shared),
            names::EXCLUSIVE_CLASS => ("gpu", Mode::Exclusive),
            names::MIG_CLASS => ("mig", Mode::Exclusive),
            _ => return None,
        };
        let selector = format!(
            "device.driver == \"{DRIVER}\" && device.attributes[\"{DRIVER}\"].type == \"{kind}\""
        );
        Some(Self {
            selectors: vec![selector],
            ours: true,
            mode,
            sharing: ClaimSharing::Auto,
        })
    }
}
