//! The two steps around `helm uninstall`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod, resource::v1 as api};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
};
use tranche_api::{
    names::{DRIVER, MANAGED_BY_LABEL},
    text::{clip, plural},
};

use super::{NAME, placing, settled};
use crate::{
    place::GATE,
    world::{Claim, Key},
};

/// A pod whose claim cannot be unprepared never ends.
pub async fn check_unused() -> Result<()> {
    let claims = Api::<api::ResourceClaim>::all(Client::try_default().await?)
        .list(&ListParams::default())
        .await?;
    let holds = |claim: &&api::ResourceClaim| {
        Claim::read(claim)
            .bookings
            .is_some_and(|bookings| !bookings.is_empty())
    };
    let holding: Vec<String> = claims
        .iter()
        .filter(holds)
        .map(|claim| Key::of(claim).to_string())
        .collect();
    ensure!(
        holding.is_empty(),
        "GPUs are still held by {} ({}), whose pods could not end without the driver; delete \
         those pods first, or pass --no-hooks",
        plural(holding.len(), "claim"),
        clip(&holding.join(", "), 300)
    );
    Ok(())
}

pub async fn clean_up() -> Result<()> {
    let (client, all, delete) = (
        Client::try_default().await?,
        ListParams::default(),
        DeleteParams::default(),
    );
    // A driver or a controller that is still ending would put things back.
    let (own, started) = (
        Api::<Pod>::default_namespaced(client.clone()),
        Instant::now(),
    );
    while !own
        .list(&all.clone().labels("app.kubernetes.io/name=tranche"))
        .await?
        .items
        .is_empty()
        && started.elapsed().as_secs() < 90
    {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let mut done = true;
    let slices = Api::<api::ResourceSlice>::all(client.clone());
    for slice in slices
        .list(&all.clone().fields(&format!("spec.driver={DRIVER}")))
        .await?
    {
        done &= settled(
            "deleting a slice",
            slices.delete(&slice.name_any(), &delete).await,
        );
    }
    for template in Api::<api::ResourceClaimTemplate>::all(client.clone())
        .list(&all.clone().labels(&format!("{MANAGED_BY_LABEL}=tranche")))
        .await?
    {
        let key = Key::of(&template);
        done &= settled(
            "deleting a template",
            Api::<api::ResourceClaimTemplate>::namespaced(client.clone(), key.namespace())
                .delete(key.name(), &delete)
                .await,
        );
    }
    for pod in Api::<Pod>::all(client.clone())
        .list(&all.fields("spec.nodeName="))
        .await?
    {
        if pod
            .spec
            .iter()
            .filter_map(|spec| spec.scheduling_gates.as_ref())
            .flatten()
            .any(|gate| gate.name == GATE)
        {
            done &= placing::release(&client, &Key::of(&pod), None).await;
        }
    }
    done &= settled(
        "deleting the lease",
        Api::<Lease>::default_namespaced(client)
            .delete(NAME, &delete)
            .await,
    );
    ensure!(
        done,
        "some objects could not be removed; see the lines above"
    );
    Ok(())
}
