//! This file writes the opaque parameters of a claim or a class as compact JSON with sorted keys.
//!
//! The API server compares them byte by byte, and encodes them in that form whenever a claim's status
//! is applied. With any other spelling, it takes the driver's status for a change of the allocation.

use json_patch::{Patch, PatchOperation};
use serde_json::{Value, json};
use tranche_scheduling::model::json::{annotate, items};

/// An update of a claim with this mark is sorted too, because its spec must not change.
const MARK: &str = "tranche.dev/sorted-parameters";

/// A diff would be empty, since the values are equal.
pub fn sorting_patch(object: &Value) -> serde_json::Result<Patch> {
    let is_claim = object["kind"] == "ResourceClaim";
    let list = if is_claim {
        "/spec/devices/config"
    } else {
        "/spec/config"
    };
    let mut marked = object.clone();
    if is_claim {
        annotate(&mut marked, MARK, "true".into());
    }
    let mut patch = json_patch::diff(object, &marked);
    for (index, entry) in items(object.pointer(list).unwrap_or(&Value::Null))
        .iter()
        .enumerate()
    {
        if let Some(value) = entry.pointer("/opaque/parameters") {
            let path = format!("{list}/{index}/opaque/parameters");
            let operation = json!({"op": "replace", "path": path, "value": value});
            patch
                .0
                .push(serde_json::from_value::<PatchOperation>(operation)?);
        }
    }
    Ok(patch)
}
