//! This file provides the RuntimeClasses of NVIDIA's device plugin where they are missing. The API
//! server refuses a pod that names a missing class before any webhook sees it.

use futures::StreamExt;
use k8s_openapi::{api::node::v1::RuntimeClass, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use tranche_api::names::MANAGED_BY_LABEL;
use tranche_scheduling::translate::NVIDIA_RUNTIME_CLASSES;

use crate::context::{as_controller, retry_until_ok};
use crate::election::Leading;

/// `handler` is `None` if Tranche does not replace the device plugin.
pub async fn run(client: Client, handler: Option<String>, mut leading: Leading) {
    loop {
        leading
            .while_leading(follow_classes(&client, handler.as_deref()))
            .await;
    }
}

async fn follow_classes(client: &Client, handler: Option<&str>) {
    let classes = Api::<RuntimeClass>::all(client.clone());
    let mut events = watcher::watcher(classes, watcher::Config::default())
        .default_backoff()
        .boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitDone | Event::Delete(_)) => {
                retry_until_ok("providing the RuntimeClasses", || provide(client, handler)).await;
            }
            Ok(_) => {}
            Err(error) => tracing::warn!("watching runtimeclasses: {error}"),
        }
    }
}

/// Creates the missing classes with `handler`, and deletes those of ours that have another.
pub async fn provide(client: &Client, handler: Option<&str>) -> kube::Result<()> {
    let classes = Api::<RuntimeClass>::all(client.clone());
    let existing = classes.list(&ListParams::default()).await?;
    for name in NVIDIA_RUNTIME_CLASSES {
        if let Some(class) = existing.iter().find(|class| class.name_any() == name) {
            let is_ours = class
                .labels()
                .get(MANAGED_BY_LABEL)
                .is_some_and(|owner| owner == "tranche");
            if !is_ours || Some(class.handler.as_str()) == handler {
                continue;
            }
            classes.delete(name, &DeleteParams::default()).await?;
        }
        if let Some(handler) = handler {
            let class = RuntimeClass {
                metadata: ObjectMeta {
                    name: Some(name.into()),
                    labels: Some([(MANAGED_BY_LABEL.into(), "tranche".into())].into()),
                    ..ObjectMeta::default()
                },
                handler: handler.into(),
                ..RuntimeClass::default()
            };
            classes.create(&as_controller(), &class).await?;
        }
    }
    Ok(())
}
