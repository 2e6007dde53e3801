//! This file defines how `plan` reports a pod that would move.

use serde::Serialize;
use tranche_api::{kept_room, text::gpus_of_node};

#[derive(Serialize)]
pub struct Move {
    pub namespace: String,
    pub pod: String,
    /// The node.
    pub to: String,
    pub gpus: Vec<String>,
}

impl From<&kept_room::Move> for Move {
    fn from(planned: &kept_room::Move) -> Self {
        Self {
            namespace: planned.pod.namespace.clone(),
            pod: planned.pod.name.clone(),
            to: planned.node.clone(),
            gpus: planned.gpus.clone(),
        }
    }
}

impl Move {
    pub fn name(&self) -> String {
        format!("{}/{}", self.namespace, self.pod)
    }

    pub fn destination(&self) -> String {
        match self.gpus.is_empty() {
            true => self.to.clone(),
            false => gpus_of_node(&self.to, &self.gpus),
        }
    }
}
