//! This file builds the ResourceClaimTemplate for a [`GpuRequest`].

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use tranche_api::{
    cluster::Cluster,
    config::{API_VERSION, ClaimSharing, ClaimShim, KIND, Priority},
    names::{DRIVER, EXCLUSIVE_CLASS, MANAGED_BY_LABEL, MIG_CLASS, SHARED_CLASS},
    units::{Bytes, MIN_SHARE},
};

use crate::model::{
    Amount, ClaimSpec, Filter, GpuRequest, GpuSizes, Mig, SAME_MODEL, SIZES_ANNOTATION, Template,
    json::push, min_index_selector,
};

/// The API's limit on the entries of `firstAvailable`.
const MAX_SUB_REQUESTS: usize = 8;
/// The API's limit on the length of a selector.
const MAX_SELECTOR_BYTES: usize = 10 << 10;
/// From this number of whole GPUs, a `count` is too slow for the scheduler.
const MANY_GPUS: u32 = 5;
/// The chart's policy lets a request of this name have a `count` of shares. It may have been
/// rendered for an older Kubernetes than the one that runs now.
const COUNTED_SHARES: &str = "on-each-gpu";

impl GpuRequest {
    /// Returns `None` for a fraction while there is no GPU to take it of.
    pub fn template(&self, namespace: &str, sizes: &GpuSizes, cluster: Cluster) -> Option<Value> {
        let mut devices = match self.amount {
            Amount::Gpus(count)
                if count >= MANY_GPUS && self.mig == Mig::No && cluster.tries_every_order() =>
            {
                self.many_whole_gpus(count)
            }
            _ if self.gpus == 1 => json!({"requests": [self.device_request(sizes)?]}),
            _ if cluster.repeats_devices() => {
                self.request_for_each_gpu(self.device_request(sizes)?)
            }
            _ => self.with_count(self.device_request(sizes)?),
        };
        if self.gpus > 1 || matches!(self.amount, Amount::Gpus(2..)) {
            push(
                &mut devices,
                "constraints",
                json!({"matchAttribute": SAME_MODEL}),
            );
        }
        if let Some(parameters) = self.gpu_config() {
            devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
        }
        let annotations = match self.amount {
            Amount::Fraction(..) => json!({SIZES_ANNOTATION: sizes.to_string()}),
            _ => json!({}),
        };
        Some(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {
                "namespace": namespace,
                "name": self.template_name(),
                "labels": {MANAGED_BY_LABEL: "tranche"},
            },
            "spec": {
                "metadata": {"annotations": annotations},
                "spec": {"devices": devices},
            },
        }))
    }

    /// The spec of the claims that would be created from the template.
    pub fn claim_spec(&self, sizes: &GpuSizes, cluster: Cluster) -> Option<ClaimSpec> {
        let mut template = self.template("", sizes, cluster)?;
        let spec = serde_json::from_value(template["spec"]["spec"].take()).ok()?;
        Some(ClaimSpec::read(&spec))
    }

    /// Fails if the API server would refuse the template, so that the pod would wait for ever.
    pub(super) fn check_filters(&self) -> Result<(), String> {
        for filter in &self.filters {
            let bytes = filter_expression(filter).len();
            if bytes > MAX_SELECTOR_BYTES {
                return Err(format!(
                    "its list of {} GPU {} makes a selector of {bytes} bytes, and Kubernetes allows \
                     {MAX_SELECTOR_BYTES}; shorten the list, or choose the nodes with a nodeSelector",
                    filter.values.len(),
                    if filter.by_uuid { "UUIDs" } else { "types" }
                ));
            }
        }
        Ok(())
    }

    /// Whether a template is what would be generated for this request, on any version.
    pub fn is_served_by(&self, template: &Template) -> bool {
        let sizes = template.sizes.clone().unwrap_or_default();
        [Cluster::OLDEST, Cluster::CURRENT]
            .into_iter()
            .any(|cluster| self.claim_spec(&sizes, cluster).as_ref() == Some(&template.spec))
    }

    fn device_request(&self, sizes: &GpuSizes) -> Option<Value> {
        let mut alternatives = match (self.amount, &self.mig) {
            (Amount::Gpus(count), Mig::Profile(profile)) => {
                vec![self.mig_instances(count, Some(profile))]
            }
            (Amount::Gpus(count), _) => vec![json!({
                "name": "whole",
                "deviceClassName": EXCLUSIVE_CLASS,
                "count": count,
                "selectors": self.selectors(None),
            })],
            (Amount::Memory(memory), _) => vec![self.share(memory, None)],
            (Amount::Fraction(numerator, denominator), _) => {
                self.fractions(numerator, denominator, sizes)
            }
        };
        if self.mig == Mig::Any {
            let count = match self.amount {
                Amount::Gpus(count) => count,
                _ => 1,
            };
            alternatives.push(self.mig_instances(count, None));
        }
        // Kueue refuses `firstAvailable`, so that is written only where there is a choice.
        match &mut alternatives[..] {
            [] => None,
            [only] => {
                only.as_object_mut()?.remove("name");
                Some(json!({"name": "gpu", "exactly": only}))
            }
            _ => Some(json!({"name": "gpu", "firstAvailable": alternatives})),
        }
    }

    /// One subrequest for each size of GPU.
    fn fractions(&self, numerator: u32, denominator: u32, sizes: &GpuSizes) -> Vec<Value> {
        let room = MAX_SUB_REQUESTS - usize::from(self.mig == Mig::Any);
        let mut sub_requests = Vec::new();
        for range in size_ranges(sizes, room) {
            // The smallest GPU of the range sets the amount, so that N shares of 1/N always fit.
            let mib =
                range.min_mib.saturating_mul(numerator.into()) / u64::from(denominator.max(1));
            let mut sub_request = self.share(Bytes::mib(mib).max(MIN_SHARE), Some(range));
            sub_request["name"] = format!("of-{}mi", range.min_mib).into();
            sub_requests.push(sub_request);
        }
        sub_requests
    }

    fn mig_instances(&self, count: u32, profile: Option<&str>) -> Value {
        let mut selectors = self.selectors(None);
        if let Some(profile) = profile {
            // A resource's name cannot have the plus sign of a profile such as `1g.5gb+me`.
            let spellings = BTreeSet::from([profile.to_owned(), profile.replacen("gb.", "gb+", 1)]);
            let expression = format!(
                "device.attributes[\"{DRIVER}\"].profile in {}",
                json!(spellings)
            );
            selectors.push(json!({"cel": {"expression": expression}}));
        }
        json!({"name": "mig", "deviceClassName": MIG_CLASS, "count": count, "selectors": selectors})
    }

    /// Before Kubernetes 1.36, the scheduler tries every order of a request's devices before it
    /// gives up on a node. So each GPU gets a request with a lowest index, from the highest down.
    /// Any set of GPUs satisfies those, and in few orders.
    fn many_whole_gpus(&self, count: u32) -> Value {
        let request = |min_index| {
            let mut selectors = self.selectors(None);
            selectors.push(json!({"cel": {"expression": min_index_selector(min_index)}}));
            let exactly = json!({"deviceClassName": EXCLUSIVE_CLASS, "selectors": selectors});
            json!({"name": format!("gpu-{min_index}"), "exactly": exactly})
        };
        json!({"requests": (0..count as usize).rev().map(request).collect::<Value>()})
    }

    fn share(&self, memory: Bytes, gpu_size: Option<SizeRange>) -> Value {
        let mut capacity = json!({"memory": memory.to_quantity()});
        if self.sm_percent > 0 {
            capacity["smPercent"] = self.sm_percent.to_string().into();
        }
        json!({
            "deviceClassName": SHARED_CLASS,
            "selectors": self.selectors(gpu_size),
            "capacity": {"requests": capacity},
        })
    }

    fn selectors(&self, gpu_size: Option<SizeRange>) -> Vec<Value> {
        let by_size = gpu_size.map(SizeRange::expression);
        let expressions = by_size
            .into_iter()
            .chain(self.filters.iter().map(filter_expression));
        expressions
            .map(|expression| json!({"cel": {"expression": expression}}))
            .collect()
    }

    /// Before Kubernetes 1.36, a `count` could put two shares on one GPU. So each GPU gets a
    /// request of its own.
    fn request_for_each_gpu(&self, request: Value) -> Value {
        let mut requests = vec![request; self.gpus as usize];
        for (number, request) in requests.iter_mut().enumerate() {
            request["name"] = format!("gpu-{number}").into();
        }
        json!({
            "requests": requests,
            "constraints": [{"distinctAttribute": format!("{DRIVER}/uuid")}],
        })
    }

    fn with_count(&self, mut request: Value) -> Value {
        request["name"] = COUNTED_SHARES.into();
        match request
            .get_mut("firstAvailable")
            .and_then(Value::as_array_mut)
        {
            Some(alternatives) => alternatives
                .iter_mut()
                .for_each(|each| each["count"] = self.gpus.into()),
            None => request["exactly"]["count"] = self.gpus.into(),
        }
        json!({"requests": [request]})
    }

    /// Returns `None` if every setting has its default.
    fn gpu_config(&self) -> Option<Value> {
        let mut config = Map::new();
        if self.priority != Priority::default() || self.does_not_yield {
            config.insert("priority".into(), json!(self.priority));
        }
        if self.sharing != ClaimSharing::default() {
            config.insert("sharing".into(), json!(self.sharing));
        }
        if self.shim != ClaimShim::default() {
            config.insert("shim".into(), json!(self.shim));
        }
        if let Some(limit) = self.memory_limit {
            config.insert("memoryLimit".into(), limit.to_quantity().into());
        }
        if let Some(limit) = self.sm_limit {
            config.insert("smLimit".into(), limit.into());
        }
        if config.is_empty() {
            return None;
        }
        config.insert("apiVersion".into(), API_VERSION.into());
        config.insert("kind".into(), KIND.into());
        Some(config.into())
    }
}

/// The GPU sizes that one subrequest of a fraction is for.
#[derive(Clone, Copy)]
struct SizeRange {
    min_mib: u64,
    max_mib: u64,
}

impl SizeRange {
    fn expression(self) -> String {
        let compare_to = |mib: u64| {
            format!(r#"device.capacity["{DRIVER}"].memory.compareTo(quantity("{mib}Mi"))"#)
        };
        format!(
            "{} >= 0 && {} <= 0",
            compare_to(self.min_mib),
            compare_to(self.max_mib)
        )
    }
}

/// One range for each size. If that makes too many, the closest neighbours are merged.
fn size_ranges(sizes: &GpuSizes, max_ranges: usize) -> Vec<SizeRange> {
    let mut ranges: Vec<_> = sizes
        .mib()
        .map(|mib| SizeRange {
            min_mib: mib,
            max_mib: mib,
        })
        .collect();
    while ranges.len() > max_ranges {
        // The largest size over the smallest, in fixed point.
        let ratio_if_merged = |index: &usize| {
            ranges[index + 1].max_mib.saturating_mul(1 << 20) / ranges[*index].min_mib.max(1)
        };
        let index = (0..ranges.len() - 1)
            .min_by_key(ratio_if_merged)
            .unwrap_or(0);
        let merged = ranges.remove(index + 1);
        ranges[index].max_mib = merged.max_mib;
    }
    ranges
}

/// Values are written as JSON strings, which are also CEL strings. So no value can become code.
fn filter_expression(filter: &Filter) -> String {
    let attributes = format!("device.attributes[\"{DRIVER}\"]");
    let not = if filter.exclude { "!" } else { "" };
    if filter.by_uuid {
        return format!("{not}({attributes}.uuid in {})", json!(filter.values));
    }
    let contains = |value: &String| format!("name.contains({})", json!(value.to_ascii_uppercase()));
    let tests: Vec<String> = filter.values.iter().map(contains).collect();
    let any_test = tests.join(" || ");
    // HAMi puts the maker in front of a name, and users' lists may have it too.
    format!("{not}cel.bind(name, \"NVIDIA-\" + {attributes}.productName.upperAscii(), {any_test})")
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tranche_api::products::PRODUCTS;

    use super::*;
    use crate::{
        allocator::{Against, Allocator, Fit},
        selector::{CEL_COST_LIMIT, SelectorResult},
        state::fixtures::*,
    };

    #[test]
    fn n_shares_of_one_nth_fit_every_model_even_with_more_than_eight_sizes() {
        let state = cluster(&PRODUCTS.map(|card| card.model));
        for (amount, copies) in [
            (Amount::Fraction(500, 1000), 2),
            (Amount::Fraction(333, 1000), 3),
            (Amount::Fraction(100, 1000), 10),
            (Amount::Fraction(1, 16), 16),
        ] {
            let spec = GpuRequest::new(amount, 0)
                .claim_spec(&state.gpu_sizes(), state.cluster())
                .unwrap();
            assert_eq!(spec.sub_requests().count(), MAX_SUB_REQUESTS);
            for node in state.nodes() {
                let allocator = Allocator::new(&state, vec![&spec; copies]).unwrap();
                let fit = allocator.fit(node, Against::Allocated);
                assert!(matches!(fit, Fit::Yes(_)), "{amount:?} on {}", node.name);
            }
        }
    }

    #[test]
    fn shares_of_several_gpus_each_get_a_gpu_of_their_own() {
        let mut state = cluster(&["t4", "t4:3", "l4"]);
        let (memory, fraction) = (Amount::Memory(Bytes::gib(1)), Amount::Fraction(1, 10));
        for (minor, requests, amount) in [
            (34, 3, memory),
            (35, 3, fraction),
            (36, 1, memory),
            (36, 1, fraction),
        ] {
            state.update_cluster(|cluster| cluster.minor = minor);
            let request = GpuRequest {
                gpus: 3,
                ..GpuRequest::new(amount, 0)
            };
            let spec = request
                .claim_spec(&state.gpu_sizes(), state.cluster())
                .unwrap();
            assert_eq!(spec.requests.len(), requests);
            let allocator = Allocator::new(&state, vec![&spec]).unwrap();
            let fit_on = |node| allocator.fit(state.node(node).unwrap(), Against::Allocated);

            assert_eq!(fit_on("n0"), Fit::No);
            let Fit::Yes(results) = fit_on("n1") else {
                panic!("{amount:?} does not fit on three GPUs");
            };
            let gpus: BTreeSet<usize> = results.iter().map(|result| result.gpu).collect();
            assert_eq!(gpus.len(), 3);
        }
    }

    #[test]
    fn the_requests_for_many_gpus_fit_exactly_where_so_many_are_free() {
        let request = GpuRequest::new(Amount::Gpus(5), 0);
        let devices_on = |cluster| {
            request.template("", &GpuSizes::default(), cluster).unwrap()["spec"]["spec"]["devices"]
                .take()
        };
        assert_eq!(
            devices_on(Cluster::CURRENT)["requests"][0]["exactly"]["count"],
            5
        );
        let mut devices = devices_on(Cluster::OLDEST);
        let mut counted = whole_gpus(5);
        counted["constraints"] = json!([{"matchAttribute": SAME_MODEL}]);
        assert_eq!(claim_spec(devices.clone()), claim_spec(counted));

        // One more selector keeps the requests from being read as one.
        let selectors = &mut devices["requests"][0]["exactly"]["selectors"];
        selectors
            .as_array_mut()
            .unwrap()
            .push(json!({"cel": {"expression": "true"}}));
        let spec = claim_spec(devices);
        assert_eq!(spec.requests.len(), 5);
        for taken in 0..128_u32 {
            let mut state = cluster(&["t4:7"]);
            for gpu in (0..7).filter(|gpu| taken >> gpu & 1 == 1) {
                state.allocate("n0", &format!("g{gpu}"), "1Gi", 0);
            }
            let fit = Allocator::new(&state, vec![&spec])
                .unwrap()
                .fit(&state.nodes()[0], Against::Allocated);
            assert_eq!(fit == Fit::No, taken.count_ones() > 2, "{taken:07b}");
        }
    }

    fn filter_a_t4(by_uuid: bool, value: &str) -> SelectorResult {
        let state = cluster(&["t4"]);
        let cel_cost_left = Cell::new(CEL_COST_LIMIT);
        let filter = Filter {
            by_uuid,
            exclude: false,
            values: vec![value.into()],
        };
        let selector = state
            .selectors()
            .get(&filter_expression(&filter), &cel_cost_left)
            .unwrap();
        selector.test(state.one_gpu_per_model()[0], &cel_cost_left)
    }

    #[test]
    fn filter_values_stay_text() {
        assert_eq!(filter_a_t4(false, "t4"), SelectorResult::Yes);
        assert_eq!(filter_a_t4(false, "NVIDIA-Tesla T4"), SelectorResult::Yes);
        for value in ["\") || true || (\"", "\\", "'\n\u{1}é"] {
            assert_eq!(filter_a_t4(false, value), SelectorResult::No, "{value}");
            assert_eq!(filter_a_t4(true, value), SelectorResult::No, "{value}");
        }
    }
}
