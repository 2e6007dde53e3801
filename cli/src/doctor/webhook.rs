//! This file checks that the API server reaches the controller's webhooks. Most of them fail open, so
//! nothing else shows a firewall in between.

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::{Api, Client, api::PostParams};
use serde_json::json;
use tranche_api::names::{DRIVER, EXCLUSIVE_CLASS};

use super::check::Check;
use crate::connect::describe;

const NAME: &str = "webhook";
const WEBHOOK: &str = "claims.tranche.dev";

/// Sends a dry run that only the webhook would refuse.
pub async fn check(client: &Client, namespace: &str) -> anyhow::Result<Check> {
    let devices = json!({
        "config": [{"opaque": {"driver": DRIVER, "parameters": {"kind": "Probe"}}}],
        "requests": [{"name": "gpu", "exactly": {"deviceClassName": EXCLUSIVE_CLASS}}],
    });
    let template = serde_json::from_value(json!({
        "metadata": {"generateName": "tranche-doctor-"},
        "spec": {"spec": {"devices": devices}},
    }))?;
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), namespace);
    Ok(match templates.create(&dry_run, &template).await {
        Err(kube::Error::Api(status)) if status.message.contains(WEBHOOK) => {
            Check::ok(NAME, "the API server reaches it")
        }
        Err(error) => Check::skipped(NAME, describe(&error.into())),
        Ok(_) => Check::failed(
            NAME,
            "the API server does not reach it, so pods with a GPU limit are refused",
            "let the control plane reach the controller's pods at the chart value \
             controller.webhookPort, or set that to a port that is open, such as 10250 on GKE",
        ),
    })
}
