//! This module finds the chart values that decide how pods are translated and placed.
//! It reads them from the command line of the installed controller.

use std::str::FromStr;

use anyhow::Result;
use clap::ValueEnum;
use kube::Client;
use tranche_scheduling::{
    autoscaling::{NodeGroup, NodeTypes},
    model::{GpuStrategy, Now, Strategy},
    queue::{Queue, Settings, Verdicts},
    state::ClusterState,
    translate::{MigStrategy, ResourceNaming, TimesliceClaims, TranslationOptions},
};

use crate::snapshot;

#[derive(Clone)]
pub struct ChartValues {
    pub translation: TranslationOptions,
    pub nvidia_claims: bool,
    pub queue: Settings,
    node_groups: Vec<NodeGroup>,
}

impl Default for ChartValues {
    fn default() -> Self {
        Self::from_command(&[])
    }
}

impl ChartValues {
    /// Returns the chart's defaults if no controller is found.
    pub async fn installed(client: &Client) -> Result<Self> {
        let deployment = snapshot::controller_deployment(client).await?;
        let pod_spec = deployment.and_then(|deployment| deployment.spec?.template.spec);
        let command = pod_spec.and_then(|mut spec| spec.containers.pop()?.command);
        Ok(Self::from_command(&command.unwrap_or_default()))
    }

    pub fn translation(&self, consumable_capacity: bool) -> TranslationOptions {
        TranslationOptions {
            consumable_capacity,
            ..self.translation
        }
    }

    /// What the controller decides about the pods that wait.
    pub fn verdicts(&self, state: &ClusterState) -> Verdicts {
        let has_autoscaler = self.queue.max_stand_ins > 0 || !self.node_groups.is_empty();
        let mut node_types = has_autoscaler.then(|| NodeTypes::new(self.node_groups.clone()));
        node_types.iter_mut().for_each(|types| types.observe(state));
        Queue::preview(state, node_types.as_ref(), self.queue, Now::read_clocks())
    }

    fn from_command(command: &[String]) -> Self {
        let has_flag = |flag| command.iter().any(|word| word == flag);
        let mig_strategy: String = flag_value(command, "--mig-strategy=").unwrap_or_default();
        let defaults = TranslationOptions::default();
        let translation = TranslationOptions {
            replicas: flag_value(command, "--replicas-per-gpu=").unwrap_or(defaults.replicas),
            max_devices: flag_value(command, "--max-devices=").unwrap_or(defaults.max_devices),
            fraction_sm_limit: flag_value(command, "--fraction-sm-limit=").unwrap_or(0),
            timeslice_claims: if has_flag("--forbid-timeslice-claims") {
                TimesliceClaims::Forbidden
            } else {
                TimesliceClaims::Allowed
            },
            naming: ResourceNaming {
                rename_by_default: has_flag("--rename-by-default"),
                mig_strategy: MigStrategy::from_str(&mig_strategy, false).unwrap_or_default(),
            },
            ..defaults
        };
        Self {
            translation,
            nvidia_claims: has_flag("--translate-nvidia-claims"),
            queue: Settings {
                default_strategy: flag_value(command, "--placement=").unwrap_or(Strategy::Pack),
                default_gpu_strategy: flag_value(command, "--gpu-placement=")
                    .unwrap_or(GpuStrategy::Auto),
                has_free_gpu_taint: command.is_empty() || has_flag("--taint-free-gpus"),
                may_preempt: command.is_empty() || has_flag("--preempt"),
                may_move: has_flag("--move-pods"),
                max_grace_seconds: flag_value(command, "--preemption-grace-seconds=")
                    .unwrap_or(Settings::default().max_grace_seconds),
                max_stand_ins: flag_value(command, "--max-stand-ins=").unwrap_or(0),
            },
            node_groups: command
                .iter()
                .filter_map(|word| word.strip_prefix("--node-group=")?.parse().ok())
                .collect(),
        }
    }
}

fn flag_value<T: FromStr>(command: &[String], prefix: &str) -> Option<T> {
    let value = command.iter().find_map(|word| word.strip_prefix(prefix))?;
    value.parse().ok()
}
