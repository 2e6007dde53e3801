//! This file changes the order of the devices in a ResourceSlice, and nothing else of it.

use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_scheduling::placement::Reorder;

use crate::context::{Write, log_failure};

pub async fn write(client: &Client, reorder: &Reorder) -> Write {
    let slices = Api::<ResourceSlice>::all(client.clone());
    let Ok(patch) = serde_json::from_value(operations(reorder)) else {
        return Write::Failed;
    };
    let result = slices
        .patch_metadata(
            &reorder.slice,
            &PatchParams::default(),
            &Patch::<()>::Json(patch),
        )
        .await;
    log_failure("ordering a node's GPUs", result)
}

/// Each move is tested first, because the driver may have published other devices since.
fn operations(reorder: &Reorder) -> Value {
    let path = |position: usize| format!("/spec/devices/{position}");
    let mut present: Vec<&String> = reorder.from.iter().collect();
    let mut operations = Vec::new();
    for (to, name) in reorder.to.iter().enumerate() {
        if let Some(from) = present
            .iter()
            .position(|each| *each == name)
            .filter(|from| *from > to)
        {
            operations.extend([
                json!({"op": "test", "path": path(to) + "/name", "value": present[to]}),
                json!({"op": "test", "path": path(from) + "/name", "value": name}),
                json!({"op": "move", "from": path(from), "path": path(to)}),
            ]);
            present[to..=from].rotate_right(1);
        }
    }
    operations.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patch_gives_the_wanted_order_and_fails_on_a_slice_that_has_changed() {
        let names = |letters: &str| letters.chars().map(String::from).collect::<Vec<_>>();
        let slice = |letters: &str| {
            let devices: Value = letters.chars().map(|name| json!({"name": name})).collect();
            json!({"spec": {"devices": devices}})
        };
        for to in ["pbac", "pcba", "pbca", "pacb"] {
            let reorder = Reorder {
                node: "n".into(),
                slice: "s".into(),
                from: names("pabc"),
                to: names(to),
            };
            let patch: json_patch::Patch = serde_json::from_value(operations(&reorder)).unwrap();
            let mut stored = slice("pabc");
            json_patch::patch(&mut stored, &patch).unwrap();
            assert_eq!(stored, slice(to));
            assert!(json_patch::patch(&mut slice("ppabc"), &patch).is_err());
        }
    }
}
