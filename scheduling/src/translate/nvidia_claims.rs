//! This file rewrites a claim that was written for NVIDIA's DRA driver into one for Tranche.
//!
//! Such a claim holds its GPUs alone, and the containers that name it share them.

use std::sync::LazyLock;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use regex::Regex;
use serde_json::{Value, json};
use tranche_api::{
    config::{API_VERSION, KIND},
    names::{DRIVER, EXCLUSIVE_CLASS, MIG_CLASS, NVIDIA_DRIVER, SHARED_CLASS},
    text::clip,
};

use crate::model::json::{annotate, items, name_of, set};
use crate::model::{
    LIMITS_ANNOTATION,
    quota_usage::{CLAIM_ENTRY, CLASS_KEY_SUFFIX},
};

/// This is also the name of its class for GPUs.
pub const NVIDIA_MIG_CLASS: &str = "mig.nvidia.com";

/// What NVIDIA's driver publishes and Tranche does not.
const MISSING_NAMES: [&str; 8] = [
    "addressingMode",
    "gpuModuleID",
    "copyEngines",
    "decoders",
    "encoders",
    "jpegEngines",
    "ofaEngines",
    "memorySlice",
];

/// Matches a capacity of NVIDIA's driver in either of CEL's notations, and captures its name.
static CAPACITY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"device\s*\.\s*capacity\s*\[\s*['"]gpu\.nvidia\.com['"]\s*\]\s*(?:\.\s*(\w+)|\[\s*['"](\w+)['"]\s*\])"#;
    Regex::new(pattern).expect("the pattern is valid")
});

pub fn is_nvidia_class(name: &str) -> bool {
    name == NVIDIA_DRIVER || name == NVIDIA_MIG_CLASS
}

/// Rewrites a ResourceClaim, and records what quotas on NVIDIA's classes have to go on counting.
pub fn translate_claim(
    claim: &mut Value,
    consumable_capacity: bool,
) -> Result<Vec<String>, String> {
    let Some(devices) = claim.pointer_mut("/spec/devices") else {
        return Ok(Vec::new());
    };
    let mut counts = json!({});
    for class in [NVIDIA_DRIVER, NVIDIA_MIG_CLASS] {
        let requests = items(&devices["requests"]).iter();
        let count = requests
            .map(|request| most_devices(request, class))
            .fold(0, u64::saturating_add);
        if count > 0 {
            counts[format!("{class}{CLASS_KEY_SUFFIX}")] = count.to_string().into();
        }
    }
    let warnings = translate_devices(devices, consumable_capacity)?;
    annotate(
        claim,
        LIMITS_ANNOTATION,
        json!({CLAIM_ENTRY: counts}).to_string(),
    );
    Ok(warnings)
}

/// Kubernetes counts the largest alternative, and the mode `All` as the most that a claim can get.
fn most_devices(request: &Value, class: &str) -> u64 {
    let alternatives = items(&request["firstAvailable"])
        .iter()
        .chain([&request["exactly"]]);
    let count = |each: &Value| match each["allocationMode"].as_str() {
        Some("All") => 32,
        _ => each["count"].as_u64().unwrap_or(1),
    };
    alternatives
        .filter(|each| each["deviceClassName"] == class)
        .map(count)
        .max()
        .unwrap_or(0)
}

/// Gives a template the spec that its claims will have once they are translated.
pub fn translate_template(template: &mut ResourceClaimTemplate, consumable_capacity: bool) {
    let mut devices = json!(template.spec.spec.devices);
    if translate_devices(&mut devices, consumable_capacity).is_ok()
        && let Ok(translated) = serde_json::from_value(devices)
    {
        template.spec.spec.devices = translated;
    }
}

/// Rewrites the `devices` of a claim's spec. Returns warnings, or the message to refuse it with.
pub fn translate_devices(
    devices: &mut Value,
    consumable_capacity: bool,
) -> Result<Vec<String>, String> {
    let (theirs, mut configs): (Vec<Value>, Vec<Value>) = items(&devices["config"])
        .iter()
        .cloned()
        .partition(|entry| entry["opaque"]["driver"] == NVIDIA_DRIVER);
    let mut warnings = Vec::new();
    let mut is_translated = false;
    let has_one_request = items(&devices["requests"]).len() == 1;
    for (name, request) in sub_requests(devices) {
        if !is_nvidia_class(request["deviceClassName"].as_str().unwrap_or_default()) {
            continue;
        }
        is_translated = true;
        let about = |message| format!("request {name}: {message}");
        translate_selectors(request).map_err(about)?;
        let sharing = sharing_for(&theirs, &name);
        let can_use_mps = consumable_capacity && has_one_request;
        let (parameters, warning) = translate_request(request, sharing, can_use_mps);
        warnings.extend(warning.map(about));
        if let Some(parameters) = parameters {
            configs.push(
                json!({"requests": [name], "opaque": {"driver": DRIVER, "parameters": parameters}}),
            );
        }
    }
    if !is_translated {
        return Ok(Vec::new());
    }
    if !theirs.is_empty() {
        devices["config"] = configs.into();
    }
    let constraints = devices.get_mut("constraints").and_then(Value::as_array_mut);
    let fields = constraints
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
        .flatten();
    for (_, attribute) in fields.filter(|(field, _)| field.ends_with("Attribute")) {
        *attribute = translate_names(attribute.as_str().unwrap_or_default())?.into();
    }
    Ok(warnings)
}

/// Each request's `exactly`, or each entry of its `firstAvailable`, with its full name.
fn sub_requests(devices: &mut Value) -> Vec<(String, &mut Value)> {
    let requests = devices.get_mut("requests").and_then(Value::as_array_mut);
    let mut found = Vec::new();
    for request in requests.into_iter().flatten() {
        let name = name_of(request).to_owned();
        for (field, value) in request.as_object_mut().into_iter().flatten() {
            match (field.as_str(), value) {
                ("exactly", exactly) => found.push((name.clone(), exactly)),
                ("firstAvailable", Value::Array(entries)) => {
                    found.extend(
                        entries
                            .iter_mut()
                            .map(|entry| (format!("{name}/{}", name_of(entry)), entry)),
                    );
                }
                _ => {}
            }
        }
    }
    found
}

/// The `sharing` of the last config that applies to a request.
fn sharing_for<'a>(configs: &'a [Value], request: &str) -> &'a Value {
    let parent = request.split('/').next().unwrap_or(request);
    let last = configs.iter().rfind(|entry| {
        let names = items(&entry["requests"]);
        names.is_empty() || names.iter().any(|name| name == request || name == parent)
    });
    last.map_or(
        &Value::Null,
        |entry| &entry["opaque"]["parameters"]["sharing"],
    )
}

/// Sets the class. Returns the request's `GpuConfig` if it needs one, and what it loses.
fn translate_request(
    request: &mut Value,
    sharing: &Value,
    can_use_mps: bool,
) -> (Option<Value>, Option<String>) {
    let is_mig = request["deviceClassName"] == NVIDIA_MIG_CLASS;
    let is_one_gpu = !is_mig
        && request["allocationMode"] != "All"
        && request["count"].as_u64().unwrap_or(1) == 1
        && request["adminAccess"] != true;
    let wants_mps = sharing["strategy"] == "MPS";
    let gets_mps = wants_mps && is_one_gpu && can_use_mps;
    let class = if is_mig {
        MIG_CLASS
    } else if gets_mps || request["capacity"]["requests"].is_object() {
        SHARED_CLASS
    } else {
        EXCLUSIVE_CLASS
    };
    request["deviceClassName"] = class.into();
    if gets_mps {
        return translate_mps(request, &sharing["mpsConfig"]);
    }
    let warning = match sharing["timeSlicingConfig"]["interval"].as_str() {
        _ if wants_mps => Some(
            "its containers are time-sliced and its mpsConfig is ignored, because Tranche uses MPS \
             only for a claim of one GPU, with the gate DRAConsumableCapacity on"
                .into(),
        ),
        None | Some("Default") => None,
        Some(_) => Some("timeSlicingConfig.interval is ignored, and the GPU keeps its own".into()),
    };
    (None, warning)
}

/// A share that names no memory has all of the GPU. NVIDIA's limits are for each process.
fn translate_mps(request: &mut Value, config: &Value) -> (Option<Value>, Option<String>) {
    if let Some(percent @ 1..=100) = config["defaultActiveThreadPercentage"].as_u64() {
        if !request["capacity"].is_object() {
            request["capacity"] = json!({});
        }
        set(
            &mut request["capacity"]["requests"],
            "smPercent",
            percent.to_string().into(),
        );
    }
    let per_device = &config["defaultPerDevicePinnedMemoryLimit"];
    let limit = per_device
        .get("0")
        .or(config.get("defaultPinnedDeviceMemoryLimit"));
    let parameters = limit.map(|limit| {
        let limit = limit.as_str().map_or_else(|| limit.to_string(), Into::into);
        json!({"apiVersion": API_VERSION, "kind": KIND, "processMemoryLimit": limit})
    });
    let mut devices = per_device
        .as_object()
        .into_iter()
        .flat_map(|limits| limits.keys());
    let warning = devices.find(|device| *device != "0").map(|device| {
        format!(
            "the memory limit for device {} is ignored; write defaultPinnedDeviceMemoryLimit",
            clip(device, 50)
        )
    });
    (parameters, warning)
}

fn translate_selectors(request: &mut Value) -> Result<(), String> {
    let selectors = request.get_mut("selectors").and_then(Value::as_array_mut);
    for selector in selectors.into_iter().flatten() {
        if let Some(Value::String(expression)) = selector.pointer_mut("/cel/expression") {
            *expression = translate_expression(expression)?;
        }
    }
    Ok(())
}

fn translate_expression(expression: &str) -> Result<String, String> {
    let attributes = format!("device.attributes[\"{DRIVER}\"]");
    let expression = CAPACITY.replace_all(expression, |found: &regex::Captures| {
        match found.get(1).or(found.get(2)).map(|name| name.as_str()) {
            // NVIDIA's figure is the card's size, of which our capacity is only the usable part.
            Some("memory") => format!("quantity({attributes}.totalMemory)"),
            Some("multiprocessors") => format!("quantity(string({attributes}.smCount))"),
            _ => found[0].to_owned(),
        }
    });
    let expression = expression
        .replace("Ada Lovelace", "Ada")
        .replace("ada lovelace", "ada");
    translate_names(&expression)
}

fn translate_names(text: &str) -> Result<String, String> {
    match MISSING_NAMES.iter().find(|name| text.contains(*name)) {
        Some(name) => Err(format!(
            "Tranche does not publish {name}; select by another attribute, such as productName or \
             profile"
        )),
        None => Ok(text.replace(NVIDIA_DRIVER, DRIVER)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        allocator::{Against, Allocator, Fit},
        state::fixtures::*,
    };

    fn devices(request: Value, sharing: Value) -> Value {
        let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
        json!({
            "requests": [{"name": "gpu", "exactly": request}],
            "config": [{"opaque": {"driver": NVIDIA_DRIVER, "parameters": parameters}}],
        })
    }

    #[test]
    fn selectors_choose_the_gpus_that_they_chose_under_nvidias_driver() {
        let state = cluster(&["t4", "l4", "a100"]);
        for (expression, expected) in [
            (
                "device.attributes['gpu.nvidia.com'].productName.lowerAscii().matches('^.*t4.*$')",
                "n0",
            ),
            (
                "device.attributes[\"gpu.nvidia.com\"].architecture == 'Ada Lovelace'",
                "n1",
            ),
            (
                "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0",
                "n2",
            ),
            (
                "device.capacity['gpu.nvidia.com']['multiprocessors'].isLessThan(quantity('41'))",
                "n0",
            ),
            ("device.driver == 'gpu.nvidia.com'", "n0n1n2"),
        ] {
            let request = json!({"deviceClassName": NVIDIA_DRIVER, "selectors": [{"cel": {"expression": expression}}]});
            let mut devices = devices(request, json!({"strategy": "TimeSlicing"}));
            assert_eq!(translate_devices(&mut devices, true), Ok(Vec::new()));
            let spec = claim_spec(devices);
            let allocator = Allocator::new(&state, vec![&spec]).unwrap();
            let nodes = state.nodes().iter();
            let fitting =
                nodes.filter(|node| matches!(allocator.fit(node, Against::Allocated), Fit::Yes(_)));
            assert_eq!(
                fitting.map(|node| &*node.name).collect::<String>(),
                expected,
                "{expression}"
            );
        }
    }

    #[test]
    fn mps_keeps_its_limits_on_one_gpu_and_says_that_it_loses_them_on_two() {
        let config =
            json!({"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "4Gi"});
        let mps = json!({"strategy": "MPS", "mpsConfig": config});
        let mut one = devices(json!({"deviceClassName": NVIDIA_DRIVER}), mps.clone());
        assert_eq!(translate_devices(&mut one, true), Ok(Vec::new()));
        assert_eq!(
            one["requests"],
            share(json!({"smPercent": "50"}))["requests"]
        );
        assert_eq!(
            one["config"][0]["opaque"]["parameters"]["processMemoryLimit"],
            "4Gi"
        );

        let mut two = devices(json!({"deviceClassName": NVIDIA_DRIVER, "count": 2}), mps);
        assert!(translate_devices(&mut two, true).unwrap()[0].contains("mpsConfig is ignored"));
        assert_eq!(two["requests"], whole_gpus(2)["requests"]);
    }

    #[test]
    fn a_missing_attribute_is_refused_and_another_drivers_claim_is_left_alone() {
        let selectors = json!([{"cel": {"expression": "device.attributes['gpu.nvidia.com'].addressingMode == 'HMM'"}}]);
        let mut ours = devices(
            json!({"deviceClassName": NVIDIA_DRIVER, "selectors": selectors}),
            json!({}),
        );
        assert!(
            translate_devices(&mut ours, true)
                .unwrap_err()
                .contains("addressingMode")
        );

        let other = devices(
            json!({"deviceClassName": "vfio.gpu.nvidia.com", "selectors": selectors}),
            json!({}),
        );
        let mut translated = other.clone();
        translate_devices(&mut translated, true).unwrap();
        assert_eq!(translated, other);
    }
}
