//! This file builds the request with which the controller and the kubectl plugin evict a pod.

use kube_core::{
    params::{DeleteParams, PostParams, Preconditions},
    subresource::EvictParams,
};

use super::key::ObjectKey;

#[derive(Clone, Copy)]
pub struct Eviction<'a> {
    pub pod: &'a ObjectKey,
    /// It spares a StatefulSet's replacement, which has the same name.
    pub uid: &'a str,
    /// With this, a pod that has changed since is spared.
    pub resource_version: Option<&'a str>,
    /// Replaces the pod's own grace period.
    pub grace_seconds: Option<u32>,
    pub dry_run: bool,
}

impl<'a> Eviction<'a> {
    pub fn new(pod: &'a ObjectKey, uid: &'a str) -> Self {
        Self {
            pod,
            uid,
            resource_version: None,
            grace_seconds: None,
            dry_run: false,
        }
    }

    pub fn params(self) -> EvictParams {
        let mut options = DeleteParams::default().preconditions(Preconditions {
            uid: Some(self.uid.into()),
            resource_version: self.resource_version.map(Into::into),
        });
        options.grace_period_seconds = self.grace_seconds;
        options.dry_run = self.dry_run;
        EvictParams {
            delete_options: Some(options),
            // Webhooks learn of a dry run only from this.
            post_options: PostParams {
                dry_run: self.dry_run,
                ..PostParams::default()
            },
        }
    }
}
