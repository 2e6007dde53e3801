//! This file creates and deletes generated templates, and the claims that are made from them.

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::resource::v1::{ResourceClaim, ResourceClaimTemplate},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde_json::from_value;
use tranche_scheduling::{
    model::{ObjectKey, OwnerPod},
    translate::templates::TemplateAction,
};

use crate::context::{CONCURRENT_WRITES, as_controller, log_failure};

/// Keeps a long queue from holding up repairs.
const MAX_CLAIMS_PER_PASS: usize = 100;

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
            TemplateAction::CreateClaim {
                key,
                template,
                owner,
            } => {
                log_failure(
                    "replacing a claim",
                    create_claim(client, &key, &template, &owner).await,
                );
            }
            TemplateAction::DeleteClaim { key, uid } => {
                let result = delete_if_unallocated(client, &key, uid).await;
                log_failure("deleting an outdated claim", result);
            }
        }
    }
}

/// The pods stay, and get new claims when their turn comes.
pub async fn take_back(client: &Client, claims: &[(ObjectKey, Box<str>)]) {
    let delete = |(key, uid): (ObjectKey, Box<str>)| async move {
        log_failure(
            "taking a claim back",
            delete_if_unallocated(client, &key, uid.into()).await,
        );
    };
    let claims = claims[..claims.len().min(MAX_CLAIMS_PER_PASS)].to_vec();
    stream::iter(claims)
        .for_each_concurrent(CONCURRENT_WRITES, delete)
        .await;
}

async fn create_claim(
    client: &Client,
    key: &ObjectKey,
    template: &ObjectKey,
    owner: &OwnerPod,
) -> kube::Result<ResourceClaim> {
    let template = templates(client, template).get(template.name()).await?.spec;
    let mut claim = ResourceClaim {
        metadata: template.metadata.unwrap_or_default(),
        spec: template.spec,
        status: None,
    };
    claim.metadata.name = Some(key.name().into());
    claim.metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: owner.name.to_string(),
        uid: owner.uid.to_string(),
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    claims(client, key)
        .create(&PostParams::default(), &claim)
        .await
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
