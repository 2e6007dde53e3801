//! This file tells how a pod's node is chosen.

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use tranche_scheduling::{
    model::{NodeConstraints, PLACEMENT_ANNOTATION, Preferences, Strategy},
    queue::Settings,
    state::ClusterState,
};

pub const IS_A_GUESS: &str =
    "the scheduler chooses its nodes alone, so those and their GPUs are a guess";

/// `Off` if the scheduler chooses alone. A pod without claims counts as packed.
pub fn strategy_of(state: &ClusterState, pod: &core::Pod, settings: Settings) -> Strategy {
    let Some(spec) = pod
        .spec
        .as_ref()
        .filter(|spec| spec.resource_claims.is_some())
    else {
        return Strategy::Pack;
    };
    if spec
        .scheduler_name
        .as_deref()
        .is_some_and(|name| name != "default-scheduler")
        || state.preferences_matter(&Preferences::read(spec), &NodeConstraints::read(spec))
    {
        return Strategy::Off;
    }
    let own = pod
        .annotations()
        .get(PLACEMENT_ANNOTATION)
        .and_then(|text| text.parse().ok());
    own.unwrap_or(settings.default_strategy)
}
