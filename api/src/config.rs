//! Reads `GpuConfig`, the opaque parameters that a DeviceClass or a ResourceClaim passes to the
//! driver, and works out which settings apply to a request.

use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::{
    names::DRIVER,
    units::{Bytes, MIN_SHARE},
};

pub const API_VERSION: &str = "tranche.dev/v1alpha1";
pub const KIND: &str = "GpuConfig";

/// Whether a request gets a share of a device or the whole device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Shared,
    Exclusive,
}

/// The priority of a share's work under MPS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    #[default]
    Normal,
    Low,
}

/// Whether a share uses MPS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClaimSharing {
    /// The share does what the GPU's `sharing` attribute says.
    #[default]
    Auto,
    /// The share runs without MPS, even on a GPU whose other tenants use it.
    Timeslice,
}

/// Whether a share's containers get the shim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "serde_json::Value")]
pub enum ClaimShim {
    /// They get it if the node uses it.
    #[default]
    Auto,
    Off,
}

impl TryFrom<serde_json::Value> for ClaimShim {
    type Error = String;

    /// kubectl reads YAML 1.1, in which a bare `off` is `false`.
    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        match value.to_string().trim_matches('"') {
            "auto" => Ok(Self::Auto),
            "off" | "false" => Ok(Self::Off),
            _ => Err(format!("shim can be auto or off, not {value}")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GpuConfig {
    api_version: String,
    kind: String,
    pub mode: Option<Mode>,
    pub priority: Option<Priority>,
    pub sharing: Option<ClaimSharing>,
    pub shim: Option<ClaimShim>,
    #[serde(default, deserialize_with = "memory_size")]
    pub process_memory_limit: Option<Bytes>,
    #[serde(default, deserialize_with = "memory_size")]
    pub memory_limit: Option<Bytes>,
    #[serde(default, deserialize_with = "sm_limit")]
    pub sm_limit: Option<u64>,
}

/// It can be written with quotes, as `smPercent` is.
fn sm_limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    match value.to_string().trim_matches('"').parse() {
        Ok(percent @ 1..=100) => Ok(Some(percent)),
        _ => Err(D::Error::custom(format!(
            "smLimit is {value}, and has to be a whole number from 1 to 100"
        ))),
    }
}

fn memory_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Bytes>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.parse() {
        Ok(size) if size >= MIN_SHARE => Ok(Some(size)),
        _ => Err(D::Error::custom(format!(
            "memoryLimit and processMemoryLimit have to be sizes of {MIN_SHARE} or more, not {text:?}"
        ))),
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "config for {DRIVER}: {0}; write {{apiVersion: {API_VERSION}, kind: {KIND}, priority: normal \
     or low}}, and sharing: timeslice or shim: off if you need them"
)]
pub struct ConfigError(String);

impl GpuConfig {
    pub fn parse(parameters: &serde_json::Value) -> Result<Self, ConfigError> {
        let error = |text: String| ConfigError(crate::text::clip(&text, 200));
        let config = Self::deserialize(parameters).map_err(|cause| error(cause.to_string()))?;
        if config.api_version != API_VERSION || config.kind != KIND {
            return Err(error(format!(
                "unknown kind {:?} in {:?}",
                config.kind, config.api_version
            )));
        }
        Ok(config)
    }
}

/// The settings that apply to one request of an allocated claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    pub priority: Option<Priority>,
    pub sharing: ClaimSharing,
    pub shim: ClaimShim,
    /// The most that MPS lets one process of the share allocate.
    pub process_memory_limit: Option<Bytes>,
    /// How much the share may use while it is idle.
    pub memory_limit: Option<Bytes>,
    pub sm_limit: Option<u64>,
}

impl Settings {
    /// As with CPU, a share that has booked nothing yields to those that have.
    pub fn priority_of(&self, booked_sm_percent: u64) -> Priority {
        self.priority.unwrap_or(match booked_sm_percent {
            0 => Priority::Low,
            _ => Priority::Normal,
        })
    }
}

/// Merges the entries that apply to `request`. Later entries win, and the API lists a claim's
/// entries after those of its classes. Only a class can set `mode`, because that is the
/// administrator's choice.
pub fn settings(
    entries: &[DeviceAllocationConfiguration],
    request: &str,
) -> Result<Settings, ConfigError> {
    let mut settings = Settings::default();
    for entry in entries {
        let Some(opaque) = &entry.opaque else {
            continue;
        };
        if opaque.driver != DRIVER || !applies_to(entry, request) {
            continue;
        }
        let config = GpuConfig::parse(&opaque.parameters.0)?;
        if entry.source == "FromClass" {
            settings.mode = config.mode.unwrap_or(settings.mode);
        }
        settings.priority = config.priority.or(settings.priority);
        settings.sharing = config.sharing.unwrap_or(settings.sharing);
        settings.shim = config.shim.unwrap_or(settings.shim);
        settings.memory_limit = config.memory_limit.or(settings.memory_limit);
        settings.sm_limit = config.sm_limit.or(settings.sm_limit);
        settings.process_memory_limit = config
            .process_memory_limit
            .or(settings.process_memory_limit);
    }
    Ok(settings)
}

/// An entry that names no request applies to all. One that names `a` also applies to the subrequest
/// `a/big`.
fn applies_to(entry: &DeviceAllocationConfiguration, request: &str) -> bool {
    let parent = request.split('/').next().unwrap_or(request);
    let names = entry.requests.as_deref().unwrap_or_default();
    names.is_empty() || names.iter().any(|name| name == request || name == parent)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn entry(
        source: &str,
        requests: &[&str],
        field: &str,
        value: &str,
    ) -> DeviceAllocationConfiguration {
        let parameters: Value = json!({"apiVersion": API_VERSION, "kind": KIND, field: value});
        let opaque = json!({"driver": DRIVER, "parameters": parameters});
        serde_json::from_value(json!({"source": source, "requests": requests, "opaque": opaque}))
            .unwrap()
    }

    #[test]
    fn a_share_that_books_no_sms_yields_unless_it_says_otherwise() {
        let unsaid = Settings::default();
        assert_eq!(unsaid.priority_of(0), Priority::Low);
        assert_eq!(unsaid.priority_of(1), Priority::Normal);
        let said = settings(&[entry("FromClaim", &[], "priority", "normal")], "a");
        assert_eq!(said.unwrap().priority_of(0), Priority::Normal);
    }

    #[test]
    fn a_claim_sets_its_priority_but_not_its_mode() {
        let entries = [
            entry("FromClaim", &[], "mode", "exclusive"),
            entry("FromClaim", &["a"], "priority", "low"),
        ];
        assert_eq!(
            settings(&entries, "a/big"),
            Ok(Settings {
                priority: Some(Priority::Low),
                ..Settings::default()
            })
        );
        assert_eq!(settings(&entries, "b"), Ok(Settings::default()));
        let from_class = [entry("FromClass", &["a"], "mode", "exclusive")];
        assert_eq!(settings(&from_class, "a").unwrap().mode, Mode::Exclusive);
    }

    #[test]
    fn the_shim_is_off_however_yaml_has_read_the_word() {
        let shim = |value: Value| {
            GpuConfig::parse(&json!({"apiVersion": API_VERSION, "kind": KIND, "shim": value}))
                .map(|config| config.shim)
        };
        assert_eq!(shim(json!("off")), Ok(Some(ClaimShim::Off)));
        assert_eq!(shim(json!(false)), Ok(Some(ClaimShim::Off)));
        let error = shim(json!("never")).unwrap_err();
        assert!(error.to_string().contains("auto or off"));
    }

    #[test]
    fn an_unknown_field_is_named() {
        let error = settings(&[entry("FromClaim", &[], "prio", "low")], "a").unwrap_err();
        assert!(
            error.to_string().contains("unknown field `prio`"),
            "{error}"
        );
    }
}
