//! This file creates and deletes generated templates, and the claims that are made from them.

use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::{
    Api, Client,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde_json::from_value;
use tranche_scheduling::{model::ObjectKey, translate::templates::TemplateAction};

use crate::context::{as_controller, log_failure};

/// A write that fails is only logged, because the next pass asks for it again.
pub async fn carry_out(client: &Client, actions: Vec<TemplateAction>) {
    for action in actions {
        match action {
            TemplateAction::DeleteTemplate { key, uid } => {
                let params = only_if(uid, None);
                let result = templates(client, &key).delete(key.name(), &params).await;
                log_failure("deleting a template", result);
            }
            TemplateAction::CreateTemplate { key, object } => {
                if let Ok(template) = from_value(object) {
                    let result = templates(client, &key)
                        .create(&as_controller(), &template)
                        .await;
                    log_failure("creating a template", result);
                }
            }
            TemplateAction::CreateClaim { key, object } => {
                if let Ok(claim) = from_value(object) {
                    let result = claims(client, &key)
                        .create(&PostParams::default(), &claim)
                        .await;
                    log_failure("replacing a claim", result);
                }
            }
            TemplateAction::DeleteClaim { key, uid } => {
                let result = delete_if_unallocated(client, &key, uid).await;
                log_failure("deleting an outdated claim", result);
            }
        }
    }
}

async fn delete_if_unallocated(client: &Client, key: &ObjectKey, uid: String) -> kube::Result<()> {
    let claims = claims(client, key);
    let claim = claims.get(key.name()).await?;
    if claim
        .status
        .is_none_or(|status| status.allocation.is_none())
    {
        // The version no longer matches if the scheduler allocates the claim in between.
        let params = only_if(uid, claim.metadata.resource_version);
        claims.delete(key.name(), &params).await?;
    }
    Ok(())
}

fn only_if(uid: String, resource_version: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: Some(uid),
        resource_version,
    })
}

fn templates(client: &Client, key: &ObjectKey) -> Api<ResourceClaimTemplate> {
    Api::namespaced(client.clone(), key.namespace())
}

fn claims(client: &Client, key: &ObjectKey) -> Api<ResourceClaim> {
    Api::namespaced(client.clone(), key.namespace())
}
