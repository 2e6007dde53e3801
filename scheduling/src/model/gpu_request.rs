//! This file defines what a container requests through resource limits, whichever syntax it used.
//!
//! Pods store these requests as JSON in an annotation, and template names contain a hash of that
//! JSON. The serialized form must therefore never change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tranche_api::{
    config::{ClaimSharing, ClaimShim, Priority},
    text::stable_hash,
    units::Bytes,
};

/// The API's limit on the requests of one claim.
const MAX_REQUESTS_PER_CLAIM: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Amount {
    /// A number of whole GPUs.
    Gpus(u32),
    Memory(Bytes),
    /// The numerator and the denominator of a fraction of a GPU's memory.
    Fraction(u32, u32),
}

/// One of HAMi's annotations that list the GPU types or UUIDs to use or to avoid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    pub by_uuid: bool,
    pub exclude: bool,
    pub values: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuRequest {
    pub amount: Amount,
    /// 0 for no cap.
    pub sm_percent: u32,
    pub priority: Priority,
    /// Whether it asks for the normal priority although it books no SMs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub does_not_yield: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
    /// The number of different GPUs on which it wants a share of this amount.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub gpus: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sharing: ClaimSharing,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shim: ClaimShim,
    /// Which MIG instances serve it in place of GPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mig: Mig,
    /// What it may use of idle memory and of idle SMs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sm_limit: Option<u32>,
    /// Gives the template another name, where a different template has the usual one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name_variant: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Mig {
    #[default]
    No,
    /// Any instance, on a node that has no GPU for it.
    Any,
    /// Only instances of this profile, as a resource name spells it.
    Profile(String),
}

fn one() -> u32 {
    1
}

fn is_one(count: &u32) -> bool {
    *count == 1
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl GpuRequest {
    pub fn new(amount: Amount, sm_percent: u32) -> Self {
        Self {
            amount,
            sm_percent,
            priority: Priority::Normal,
            does_not_yield: false,
            filters: Vec::new(),
            gpus: 1,
            sharing: ClaimSharing::Auto,
            shim: ClaimShim::Auto,
            mig: Mig::No,
            memory_limit: None,
            sm_limit: None,
            name_variant: 0,
        }
    }

    /// Whether it is for a part of a GPU, rather than for whole GPUs.
    pub fn is_share(&self) -> bool {
        !matches!(self.amount, Amount::Gpus(_))
    }

    /// Equal requests get the same name, so that they share one template.
    pub fn template_name(&self) -> String {
        let amount = match self.amount {
            Amount::Gpus(count) => format!("{count}-gpu"),
            Amount::Memory(memory) => memory.to_quantity().to_lowercase(),
            Amount::Fraction(numerator, denominator) => format!("{numerator}-of-{denominator}"),
        };
        let hash = stable_hash(&json!(self).to_string()) >> 24;
        format!("tranche-{amount}-{hash:010x}")
    }
}

/// Reads a pod's annotation of requests, by template name.
///
/// Anyone can write the annotation. An entry is kept only if its name follows from its content, so
/// that a pod cannot define the template that other pods use.
pub fn read_gpu_requests(annotation: &str) -> BTreeMap<String, GpuRequest> {
    let mut requests: BTreeMap<String, GpuRequest> =
        serde_json::from_str(annotation).unwrap_or_default();
    requests.retain(|name, request| {
        *name == request.template_name() && (1..=MAX_REQUESTS_PER_CLAIM).contains(&request.gpus)
    });
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_and_the_template_name_never_change() {
        let stored = r#"{"amount":{"fraction":[500,1000]},"smPercent":50,"priority":"normal"}"#;
        let request: GpuRequest = serde_json::from_str(stored).unwrap();
        assert_eq!(request, GpuRequest::new(Amount::Fraction(500, 1000), 50));
        assert_eq!(request.template_name(), "tranche-500-of-1000-2ab8af11da");
    }

    #[test]
    fn a_forged_annotation_cannot_name_someone_elses_template() {
        let annotation = json!({"theirs": GpuRequest::new(Amount::Gpus(1), 0)});
        assert!(read_gpu_requests(&annotation.to_string()).is_empty());
    }

    #[test]
    fn a_forged_annotation_cannot_request_more_than_a_claim_holds() {
        let request = GpuRequest {
            gpus: u32::MAX,
            ..GpuRequest::new(Amount::Fraction(1, 2), 0)
        };
        let annotation = json!({request.template_name(): request});
        assert!(read_gpu_requests(&annotation.to_string()).is_empty());
    }
}
