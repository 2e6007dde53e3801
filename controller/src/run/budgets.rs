//! Makes budget checks atomic across replicas: each admitted claim is first reserved in one
//! ConfigMap, with a compare-and-swap, as Kubernetes' own quota admission does with a
//! ResourceQuota's status.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{ConfigMap, ResourceQuota},
    resource::v1::ResourceClaim,
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::json;
use tranche_api::units::Bytes;

use super::Controller;
use crate::{
    admit,
    budget::{self, RESERVATION_SECONDS, Reservation},
    world::Demand,
};

const CONFIG_MAP: &str = "tranche-budgets";
/// Far within the webhook's timeout, after which the API server would admit the claim unchecked.
const TIMEOUT: Duration = Duration::from_secs(4);

pub async fn admit(
    controller: &Controller,
    namespace: &str,
    claim: &ResourceClaim,
    dry_run: bool,
) -> Result<(), String> {
    // A claim that the other webhook refuses must not hold a reservation.
    if !admit::check_claim(&controller.world.read(), &claim.spec)
        .errors
        .is_empty()
    {
        return Ok(());
    }
    if !is_known(controller, namespace) && !has_budget(controller, namespace).await {
        return Ok(());
    }
    let outcome =
        tokio::time::timeout(TIMEOUT, reserve(controller, namespace, claim, dry_run)).await;
    outcome.unwrap_or_else(|_| {
        Err("the namespace's GPU budget could not be checked in time; try again".into())
    })
}

fn is_known(controller: &Controller, namespace: &str) -> bool {
    budget::limit(&controller.world.read(), namespace).is_some()
}

/// A quota that came in the same file as the claim may not be in the cache yet.
async fn has_budget(controller: &Controller, namespace: &str) -> bool {
    let api = Api::<ResourceQuota>::namespaced(controller.client.clone(), namespace);
    let Ok(Ok(quotas)) = tokio::time::timeout(TIMEOUT, api.list(&ListParams::default())).await
    else {
        return false;
    };
    quotas.iter().any(|quota| budget::of(quota).is_some())
}

async fn reserve(
    controller: &Controller,
    namespace: &str,
    claim: &ResourceClaim,
    dry_run: bool,
) -> Result<(), String> {
    let (api, demand) = (
        Api::<ConfigMap>::default_namespaced(controller.client.clone()),
        Demand::read(&claim.spec),
    );
    let failed =
        |error: kube::Error| format!("the namespace's GPU budget could not be checked: {error}");
    let uid = claim.uid().unwrap_or_default();
    while !is_known(controller, namespace) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    // Most of a burst is refused here, without waiting for its turn.
    budget::check(&controller.world.read(), namespace, &demand, Bytes(0))
        .map_err(|exceeded| exceeded.to_string())?;
    let _turn = controller.budget_turn.lock().await;
    loop {
        let (mut map, now) = (
            api.get(CONFIG_MAP).await.map_err(failed)?,
            Timestamp::now().as_second(),
        );
        let stored = map
            .data
            .iter()
            .flatten()
            .filter_map(|(uid, text)| Some((uid.clone(), serde_json::from_str(text).ok()?)));
        let mut reservations: BTreeMap<String, Reservation> = stored.collect();
        reservations.retain(|other, held| held.expires > now && *other != uid);
        let checked = {
            let world = controller.world.read();
            budget::check(
                &world,
                namespace,
                &demand,
                budget::reserved(&world, namespace, &reservations),
            )
        };
        let Some(bytes) = checked
            .map_err(|exceeded| exceeded.to_string())?
            .filter(|_| !dry_run)
        else {
            return Ok(());
        };
        reservations.insert(
            uid.clone(),
            Reservation {
                namespace: namespace.into(),
                name: claim.name_any(),
                bytes,
                expires: now + RESERVATION_SECONDS,
            },
        );
        map.data = Some(
            reservations
                .into_iter()
                .map(|(uid, held)| (uid, json!(held).to_string()))
                .collect(),
        );
        match api.replace(CONFIG_MAP, &PostParams::default(), &map).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            result => return result.map(drop).map_err(failed),
        }
    }
}
