//! Reads and checks the driver's settings. They are the chart's `driver.config` values, as a YAML
//! file, and the chart's `values.yaml` describes each.

use std::{fmt::Display, ops::RangeInclusive, path::PathBuf, str::FromStr};

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de::Error};
use tranche_api::{device::PublishedDevice, text, units::Bytes};

const SHARES_RANGE: RangeInclusive<u64> = 1..=1000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Config {
    /// Where on the host to look for NVIDIA's driver. If empty, the usual places are searched.
    pub driver_roots: Vec<PathBuf>,
    /// This is searched last. The chart puts the simulator's root here.
    pub fallback_root: Option<PathBuf>,
    pub library_dir: Option<PathBuf>,
    pub binary_dir: Option<PathBuf>,
    pub device_root: Option<PathBuf>,
    pub sharing: SharingChoice,
    pub mps_protocol: Scalar<u8>,
    /// Whether MPS is used even where it cannot keep tenants apart.
    pub trusted_tenants: Scalar<bool>,
    pub cgroup_limits: Scalar<bool>,
    pub shim: ShimChoice,
    /// Whether a claim may do without MPS on a GPU that has it.
    pub allow_timeslice_claims: Scalar<bool>,
    /// The chart puts `translate.replicas` here. A GPU has room for at least so many tenants.
    pub replicas: Scalar<u64>,
    pub bursts: Bursts,
    pub watchdog: Watchdog,
    pub health: Health,
    pub gpus: Vec<Rule>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            driver_roots: Vec::new(),
            fallback_root: None,
            library_dir: None,
            binary_dir: None,
            device_root: None,
            sharing: SharingChoice::Auto,
            mps_protocol: Scalar(2),
            trusted_tenants: Scalar(false),
            cgroup_limits: Scalar(true),
            shim: ShimChoice::Auto,
            allow_timeslice_claims: Scalar(true),
            replicas: Scalar(0),
            bursts: Bursts::default(),
            watchdog: Watchdog::default(),
            health: Health::default(),
            gpus: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SharingChoice {
    Auto,
    Mps,
    Timeslice,
}

/// YAML 1.1, which Helm reads, turns a bare `on` and `off` into `true` and `false`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ShimChoice {
    /// The shim is used once a trial on this node has passed.
    Auto,
    #[serde(alias = "true")]
    On,
    #[serde(alias = "false")]
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WatchdogMode {
    Enforce,
    Warn,
    /// YAML 1.1, which Helm reads, turns a bare `off` into `false`.
    #[serde(alias = "false")]
    Off,
}

/// How many times its request a share may use. 0 sets no cap.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Bursts {
    pub max_memory_ratio: Scalar<f64>,
    pub max_sm_ratio: Scalar<f64>,
}

impl Default for Bursts {
    fn default() -> Self {
        Self {
            max_memory_ratio: Scalar(0.0),
            max_sm_ratio: Scalar(0.0),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Watchdog {
    pub mode: WatchdogMode,
    pub grace_seconds: Scalar<u32>,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self {
            mode: WatchdogMode::Enforce,
            grace_seconds: Scalar(2),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Health {
    pub application_xids: Vec<Scalar<u64>>,
    pub fault_xids: Vec<Scalar<u64>>,
    pub recover_seconds: Scalar<u32>,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            application_xids: Vec::new(),
            fault_xids: Vec::new(),
            recover_seconds: Scalar(60),
        }
    }
}

/// Settings for the GPUs that `node`, `gpu` and `productName` all match. Later rules win, field by
/// field.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Rule {
    pub node: Option<String>,
    /// An index, a UUID or a device name.
    pub gpu: Option<Scalar<String>>,
    pub product_name: Option<String>,
    pub exclude: Option<Scalar<bool>>,
    pub sharing: Option<SharingChoice>,
    pub memory: Option<Scalar<Bytes>>,
    pub reserved_memory: Option<Scalar<Bytes>>,
    pub shares: Option<Scalar<u64>>,
}

/// A scalar that means the same with and without quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar<T>(pub T);

impl<T: Copy> Scalar<T> {
    pub(crate) fn get(self) -> T {
        self.0
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            scalar @ (serde_json::Value::Number(_) | serde_json::Value::Bool(_)) => {
                scalar.to_string()
            }
            _ => return Err(D::Error::custom("expected a single value")),
        };
        text.trim()
            .parse()
            .map(Scalar)
            .map_err(|error| D::Error::custom(format!("{text:?}: {error}")))
    }
}

impl Config {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let text = text::decode(file).map_err(|error| anyhow!(error))?;
        // A file with nothing but comments is YAML's null.
        let config: Option<Self> = serde_saphyr::from_str(&text)?;
        let config = config.unwrap_or_default();
        let protocol = config.mps_protocol.get();
        ensure!(
            matches!(protocol, 2 | 3),
            "mpsProtocol is {protocol}; it can be 2 or 3"
        );
        for Scalar(ratio) in [config.bursts.max_memory_ratio, config.bursts.max_sm_ratio] {
            ensure!(
                ratio == 0.0 || ratio >= 1.0,
                "bursts has a ratio of {ratio}; write 1 or more, or 0 for no cap"
            );
        }
        for (index, rule) in config.gpus.iter().enumerate() {
            rule.check(index)?;
        }
        Ok(config)
    }

    /// Merges all rules that match one GPU.
    pub fn rule_for(&self, node: &str, gpu: &PublishedDevice) -> Rule {
        let matching = self.gpus.iter().filter(|rule| rule.matches(node, gpu));
        matching.fold(Rule::default(), |earlier, rule| Rule {
            exclude: rule.exclude.or(earlier.exclude),
            sharing: rule.sharing.or(earlier.sharing),
            memory: rule.memory.or(earlier.memory),
            reserved_memory: rule.reserved_memory.or(earlier.reserved_memory),
            shares: rule.shares.or(earlier.shares),
            ..earlier
        })
    }
}

impl Rule {
    pub(crate) fn is_excluded(&self) -> bool {
        self.exclude == Some(Scalar(true))
    }

    /// Names the rule at position `index` as its author wrote it.
    pub(crate) fn describe(&self, index: usize) -> String {
        let gpu = self.gpu.as_ref().map(|Scalar(gpu)| gpu);
        let fields = [
            ("node", self.node.as_ref()),
            ("gpu", gpu),
            ("productName", self.product_name.as_ref()),
        ];
        let given: Vec<String> = fields
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}: {}", (*value)?)))
            .collect();
        if given.is_empty() {
            return format!("driver.config.gpus[{index}]");
        }
        format!("driver.config.gpus[{index}] ({})", given.join(", "))
    }

    pub(crate) fn matches(&self, node: &str, gpu: &PublishedDevice) -> bool {
        let names = [&gpu.index.to_string(), &gpu.uuid, &gpu.name];
        let is_this_gpu =
            |Scalar(id): &Scalar<String>| names.iter().any(|name| name.eq_ignore_ascii_case(id));
        self.node.as_ref().is_none_or(|name| name == node)
            && self.gpu.as_ref().is_none_or(is_this_gpu)
            && self
                .product_name
                .as_ref()
                .is_none_or(|name| *name == gpu.product_name)
    }

    /// `index` is the rule's position in the list, for the error message.
    fn check(&self, index: usize) -> Result<()> {
        for (field, size) in [
            ("memory", self.memory),
            ("reservedMemory", self.reserved_memory),
        ] {
            let Some(Scalar(Bytes(size))) = size else {
                continue;
            };
            // So small a size is a number of MiB that lacks its unit.
            ensure!(
                size == 0 || Bytes(size) >= Bytes::mib(1),
                "gpus[{index}].{field} is {size} bytes; write {size}Mi"
            );
        }
        if let Some(Scalar(shares)) = self.shares {
            ensure!(
                SHARES_RANGE.contains(&shares),
                "gpus[{index}].shares is {shares}; it can be 1 to 1000"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "shim: off\nmpsProtocol: 3\nwatchdog:\n  mode: off\n  graceSeconds: \
                         5\ngpus:\n- gpu: 0\n  shares: 4\n  exclude: true\n";

    #[test]
    fn files_as_people_save_them_mean_the_same() {
        let clean = Config::parse(CLEAN.as_bytes()).unwrap();
        assert_eq!(
            (clean.watchdog.mode, clean.gpus[0].shares),
            (WatchdogMode::Off, Some(Scalar(4)))
        );
        let quoted = ["3", "5", "0", "4", "true", "off"]
            .iter()
            .fold(CLEAN.to_owned(), |text, v| {
                text.replace(&format!(": {v}\n"), &format!(": \"{v}\"\n"))
            });
        let commented = format!("# mine\n---\n{}", CLEAN.replace('\n', " # why\n"));
        for variant in [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}{CLEAN}"),
            commented,
            quoted,
            CLEAN.replace("off", "false"),
        ] {
            assert_eq!(
                Config::parse(variant.as_bytes()).unwrap(),
                clean,
                "{variant}"
            );
        }
        assert_eq!(Config::parse(b"# nothing\n").unwrap(), Config::default());
    }

    #[test]
    fn mistakes_name_the_field() {
        for (text, hint) in [
            ("sharng: mps", "sharng"),
            ("gpus: [{memory: 2100}]", "write 2100Mi"),
            ("mpsProtocol: 4", "2 or 3"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }

    #[test]
    fn later_rules_win_field_by_field() {
        let text = "gpus: [{shares: 4, sharing: mps}, {node: a, gpu: 1, shares: 8}, {node: b, \
                    exclude: true}]";
        let rule = Config::parse(text.as_bytes()).unwrap().rule_for(
            "a",
            &PublishedDevice {
                index: 1,
                ..PublishedDevice::default()
            },
        );
        assert_eq!(
            (rule.shares, rule.sharing, rule.exclude),
            (Some(Scalar(8)), Some(SharingChoice::Mps), None)
        );
    }
}
