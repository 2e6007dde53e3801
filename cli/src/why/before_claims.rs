//! This file finds the reasons for which a pod's claims do not even come into play.

use k8s_openapi::api::core::v1 as core;
use tranche_scheduling::model::{resource_names::is_device_plugin_resource, untranslated_resource};

use super::report::Cause;
use crate::snapshot::Snapshot;

/// A pod that still has a GPU line which nothing else serves. `replicas` is `translate.replicas`.
pub fn untranslated(snapshot: &Snapshot, pod: &core::Pod, replicas: u32) -> Option<Cause> {
    let spec = pod.spec.as_ref().filter(|spec| spec.node_name.is_none())?;
    let name = untranslated_resource(spec)?;
    if snapshot.others_serve(&name) {
        return None;
    }
    let message =
        format!("its limit {name} was not translated into a claim, and no device plugin serves it");
    let remedy = if replicas == 0 && is_device_plugin_resource(&name) {
        "set the chart value translate.replicas to 1 or more, then recreate the pod"
    } else {
        "recreate the pod; if that does not help, check the chart value translate.enabled and the \
         namespace's label tranche.dev/translate"
    };
    Some(Cause::new("GpuNotTranslated", message).with_remedy(remedy))
}
