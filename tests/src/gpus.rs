//! These functions turn the GPUs that a test asks for into chart values, and into what a node with
//! these values publishes.

use serde_json::{Value, json};
use tranche_api::products;

use crate::{items, text};

/// The label that gives a node the GPUs of an entry of the chart's `simulator.pools`.
pub const POOL_LABEL: &str = "tranche.dev/simulated-pool";

/// Returns the chart values that give a pool these GPUs.
pub fn simulator_values(pool: &str, gpus: Value) -> Value {
    let gpus = match gpus {
        Value::String(list) => {
            let cards = products::parse_list(&list).unwrap();
            cards
                .iter()
                .map(|card| json!({"model": card.model}))
                .collect()
        }
        list => list,
    };
    json!({"simulator": {"pools": {pool: {"gpus": gpus}}}})
}

/// Returns the product names that a pool will publish with these chart values. It returns `None`
/// if a GPU has settings of its own, and then the test has to wait for what it expects.
pub fn expected_products(pool: &str, values: &Value) -> Option<Vec<Value>> {
    if !values["driver"]["config"]["gpus"].is_null() {
        return None;
    }
    let product = |gpu: &Value| {
        let has_only_a_model = gpu.as_object()?.len() == 1;
        // A GB10 reports no memory size, so it is published only if the values give it one.
        if !has_only_a_model || gpu["model"] == "gb10" {
            return None;
        }
        let card = products::find(text(&gpu["model"])).unwrap();
        Some(card.product_name.into())
    };
    let gpus = items(&values["simulator"]["pools"][pool]["gpus"]);
    gpus.iter().map(product).collect()
}
