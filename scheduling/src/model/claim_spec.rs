//! This file owns the model of a claim's requests and constraints, and reads it from a
//! ResourceClaim or a ResourceClaimTemplate.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{
    cluster::Cluster,
    config::{ClaimSharing, ClaimShim, GpuConfig},
    names::{CAPACITIES, DRIVER, EXCLUSIVE_CLASS, bare},
    quantity::Quantity,
    units::Bytes,
};

use super::{
    capacity::{CapacityName, parse_quantity},
    taint::Toleration,
};

/// The attribute in which the GPUs of a generated claim have to match.
pub const SAME_MODEL: &str = "gpu.tranche.dev/productName";

/// The `spec` of a claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClaimSpec {
    pub requests: Vec<Request>,
    pub constraints: Vec<Constraint>,
}

impl ClaimSpec {
    pub fn read(spec: &api::ResourceClaimSpec) -> Self {
        let Some(devices) = &spec.devices else {
            return Self::default();
        };
        let configs = devices.config.as_deref().unwrap_or_default();
        let requests = devices.requests.iter().flatten();
        let constraints = devices.constraints.iter().flatten();
        let spec = Self {
            requests: requests
                .map(|request| Request::read(request, configs))
                .collect(),
            constraints: constraints.filter_map(Constraint::read).collect(),
        };
        spec.as_one_request().unwrap_or(spec)
    }

    /// A generated claim for many whole GPUs has a request for each. They fit on exactly the nodes
    /// on which one request with a `count` does, and that one is easier to explain and to score.
    fn as_one_request(&self) -> Option<Self> {
        if self.requests.len() < 2
            || self
                .constraints
                .iter()
                .any(|each| !each.requests.is_empty())
        {
            return None;
        }
        let mut merged: Option<SubRequest> = None;
        for (min_index, request) in self.requests.iter().rev().enumerate() {
            let [only] = &request.sub_requests[..] else {
                return None;
            };
            let (last, selectors) = only.selectors.split_last()?;
            let plain = SubRequest {
                name: "gpu".into(),
                selectors: selectors.to_vec(),
                count: Some(self.requests.len()),
                ..only.clone()
            };
            let is_generated = *last == min_index_selector(min_index)
                && only.class == EXCLUSIVE_CLASS
                && only.count == Some(1);
            if !is_generated || *merged.get_or_insert_with(|| plain.clone()) != plain {
                return None;
            }
        }
        let request = Request {
            name: "gpu".into(),
            sub_requests: vec![merged?],
        };
        Some(Self {
            requests: vec![request],
            constraints: self.constraints.clone(),
        })
    }

    /// Whether it could get several GPUs that are not of one model.
    pub fn may_mix_models(&self) -> bool {
        let is_several =
            self.requests.len() > 1 || self.sub_requests().any(|each| each.count != Some(1));
        is_several
            && !self
                .constraints
                .iter()
                .any(|each| each.attribute == SAME_MODEL)
    }

    /// The subrequests of all requests.
    pub fn sub_requests(&self) -> impl Iterator<Item = &SubRequest> {
        self.requests
            .iter()
            .flat_map(|request| &request.sub_requests)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub name: String,
    /// The entries of `firstAvailable`, or a single one for `exactly`.
    pub sub_requests: Vec<SubRequest>,
}

impl Request {
    fn read(request: &api::DeviceRequest, configs: &[api::DeviceClaimConfiguration]) -> Self {
        let admin_access = request
            .exactly
            .as_ref()
            .and_then(|exact| exact.admin_access);
        let mut sub_requests = Vec::new();
        for (name, api_sub_request) in api_sub_requests(request) {
            let mut sub_request = SubRequest::read(name, &api_sub_request);
            sub_request.admin = admin_access == Some(true);
            sub_request.apply_configs(configs);
            sub_requests.push(sub_request);
        }
        Self {
            name: request.name.clone(),
            sub_requests,
        }
    }
}

/// One way to satisfy a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SubRequest {
    /// `<request>` for `exactly`, or `<request>/<subrequest>` for an entry of `firstAvailable`.
    pub name: String,
    pub class: String,
    pub selectors: Vec<String>,
    /// `None` for `allocationMode: All`.
    pub count: Option<usize>,
    /// The requested amount of each capacity, indexed by [`CapacityName`].
    pub capacity: [Option<Quantity>; 3],
    /// The names of requested capacities that are not spelt as Tranche publishes them.
    pub other_capacities: Vec<String>,
    /// Whether it has `adminAccess`.
    pub admin: bool,
    pub tolerations: Vec<Toleration>,
    /// These four are what the claim's `GpuConfig` says, without regard to that of the class.
    pub sharing: Option<ClaimSharing>,
    pub shim: Option<ClaimShim>,
    pub memory_limit: Option<Bytes>,
    pub sm_limit: Option<u64>,
}

impl SubRequest {
    /// The capacities that it names, and that the scheduler finds on no GPU.
    pub fn unknown_capacities(&self, cluster: Cluster) -> impl Iterator<Item = &String> {
        self.other_capacities.iter().filter(move |name| {
            !(cluster.accepts_qualified_capacities() && CAPACITIES.contains(&bare(name)))
        })
    }

    fn read(name: String, request: &api::DeviceSubRequest) -> Self {
        let no_capacity = BTreeMap::new();
        let capacity = request
            .capacity
            .as_ref()
            .and_then(|capacity| capacity.requests.as_ref());
        let capacity = capacity.unwrap_or(&no_capacity);
        let is_unknown = |name: &&String| !CAPACITIES.contains(&name.as_str());
        Self {
            name,
            class: request.device_class_name.clone(),
            selectors: cel_expressions(&request.selectors),
            count: read_count(request),
            capacity: CAPACITIES.map(|name| {
                let qualified = || capacity.get(&format!("{DRIVER}/{name}"));
                capacity.get(name).or_else(qualified).map(parse_quantity)
            }),
            other_capacities: capacity.keys().filter(is_unknown).cloned().collect(),
            admin: false,
            tolerations: request
                .tolerations
                .iter()
                .flatten()
                .map(read_toleration)
                .collect(),
            sharing: None,
            shim: None,
            memory_limit: None,
            sm_limit: None,
        }
    }

    /// Later entries win. An invalid entry is skipped, because admission reports it.
    fn apply_configs(&mut self, entries: &[api::DeviceClaimConfiguration]) {
        for entry in entries {
            let Some(opaque) = &entry.opaque else {
                continue;
            };
            let requests = entry.requests.as_deref().unwrap_or_default();
            if opaque.driver == DRIVER
                && is_named_by(&self.name, requests)
                && let Ok(config) = GpuConfig::parse(&opaque.parameters.0)
            {
                self.sharing = config.sharing.or(self.sharing);
                self.shim = config.shim.or(self.shim);
                self.memory_limit = config.memory_limit.or(self.memory_limit);
                self.sm_limit = config.sm_limit.or(self.sm_limit);
            }
        }
    }

    pub fn requested(&self, name: CapacityName) -> Option<Quantity> {
        self.capacity[name as usize]
    }

    pub fn requested_memory(&self) -> Option<Bytes> {
        self.requested(CapacityName::Memory).map(Bytes::from)
    }

    /// Whether it requests any capacity that Tranche publishes.
    pub fn requests_capacity(&self) -> bool {
        self.capacity.iter().any(Option::is_some)
    }
}

/// A `matchAttribute` or `distinctAttribute` constraint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Constraint {
    requests: Vec<String>,
    pub attribute: String,
    pub distinct: bool,
}

impl Constraint {
    fn read(constraint: &api::DeviceConstraint) -> Option<Self> {
        let matching = constraint.match_attribute.as_ref();
        let attribute = matching.or(constraint.distinct_attribute.as_ref())?;
        Some(Self {
            requests: constraint.requests.clone().unwrap_or_default(),
            attribute: attribute.clone(),
            distinct: matching.is_none(),
        })
    }

    pub fn covers(&self, sub_request: &str) -> bool {
        is_named_by(sub_request, &self.requests)
    }
}

/// Whether a list of request names includes a subrequest. An empty list includes all.
fn is_named_by(sub_request: &str, requests: &[String]) -> bool {
    let parent = sub_request.split('/').next().unwrap_or_default();
    requests.is_empty()
        || requests
            .iter()
            .any(|name| name == sub_request || name == parent)
}

/// Converts a request's `exactly`, or each entry of its `firstAvailable`, to one API type, and
/// gives each with its full name.
pub fn api_sub_requests(request: &api::DeviceRequest) -> Vec<(String, api::DeviceSubRequest)> {
    let mut all = Vec::new();
    if let Some(exact) = request.exactly.clone() {
        let sub_request = api::DeviceSubRequest {
            allocation_mode: exact.allocation_mode,
            capacity: exact.capacity,
            count: exact.count,
            device_class_name: exact.device_class_name,
            name: String::new(),
            selectors: exact.selectors,
            tolerations: exact.tolerations,
        };
        all.push((request.name.clone(), sub_request));
    }
    for sub_request in request.first_available.iter().flatten() {
        let name = format!("{}/{}", request.name, sub_request.name);
        all.push((name, sub_request.clone()));
    }
    all
}

pub fn min_index_selector(min_index: usize) -> String {
    format!("device.attributes[\"{DRIVER}\"].index >= {min_index}")
}

pub(super) fn cel_expressions(selectors: &Option<Vec<api::DeviceSelector>>) -> Vec<String> {
    let selectors = selectors.iter().flatten();
    selectors
        .filter_map(|selector| Some(selector.cel.as_ref()?.expression.clone()))
        .collect()
}

fn read_count(request: &api::DeviceSubRequest) -> Option<usize> {
    if request.allocation_mode.as_deref() == Some("All") {
        return None;
    }
    let count = usize::try_from(request.count.unwrap_or(1)).unwrap_or(1);
    Some(count.max(1))
}

fn read_toleration(toleration: &api::DeviceToleration) -> Toleration {
    Toleration::new(
        &toleration.key,
        &toleration.operator,
        &toleration.value,
        &toleration.effect,
    )
}
