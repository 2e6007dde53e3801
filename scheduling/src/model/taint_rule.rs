//! This file reads a DeviceTaintRule, with which an administrator taints devices from outside their
//! slices. Its fields have the same names in every version of the API.

use serde::Deserialize;
use serde_json::Value;
use tranche_api::names::DRIVER;

use super::taint::Taint;

#[derive(Clone, Debug)]
pub struct TaintRule {
    pub taint: Taint,
    selector: DeviceSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DeviceSelector {
    driver: Option<String>,
    pool: Option<String>,
    device: Option<String>,
    // Only Kubernetes 1.34 has these two.
    device_class_name: Option<String>,
    selectors: Vec<Value>,
}

impl TaintRule {
    /// Returns `None` for a rule that cannot select a device of ours, or that has no effect.
    pub fn read(name: &str, spec: &Value) -> Option<Self> {
        let selector = DeviceSelector::deserialize(&spec["deviceSelector"]).ok()?;
        let field = |name: &str| spec["taint"][name].as_str().unwrap_or_default().to_owned();
        let taint = Taint {
            key: field("key"),
            value: field("value"),
            effect: field("effect"),
            rule: Some(name.into()),
        };
        let is_ours = selector
            .driver
            .as_ref()
            .is_none_or(|driver| driver == DRIVER);
        (is_ours && taint.effect != "None").then_some(Self { taint, selector })
    }

    /// Whether the rule's names allow this device. Its class and its expressions have to as well.
    pub fn names(&self, pool: &str, device: &str) -> bool {
        self.selector.pool.as_ref().is_none_or(|name| name == pool)
            && self
                .selector
                .device
                .as_ref()
                .is_none_or(|name| name == device)
    }

    pub fn class(&self) -> Option<&str> {
        self.selector.device_class_name.as_deref()
    }

    pub fn expressions(&self) -> impl Iterator<Item = &str> {
        let selectors = self.selector.selectors.iter();
        selectors.filter_map(|selector| selector["cel"]["expression"].as_str())
    }
}
