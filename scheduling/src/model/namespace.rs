//! This file reads a Namespace.

use k8s_openapi::api::core::v1 as core;
use tranche_api::workload;

use super::idle_after::IdleAfter;

#[derive(Clone, Debug)]
pub struct Namespace {
    pub idle_after: Option<Result<IdleAfter, String>>,
    pub labels: Vec<(String, String)>,
}

impl Namespace {
    pub fn read(namespace: &core::Namespace) -> Self {
        Self {
            idle_after: IdleAfter::read(&namespace.metadata),
            labels: workload::labels(&namespace.metadata),
        }
    }
}
