//! This module reads the Events of the type Warning in the user's namespace.

use anyhow::Result;
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::ListParams};

use crate::snapshot;

pub struct Warnings(Vec<Event>);

impl Warnings {
    /// It has none if the user may not read Events.
    pub async fn in_namespace(client: &Client) -> Result<Self> {
        let events = Api::default_namespaced(client.clone());
        let listing = snapshot::list(events, ListParams::default().fields("type=Warning")).await?;
        Ok(Self(listing.items))
    }

    pub fn about(&self, uid: &str) -> impl Iterator<Item = &Event> {
        self.0
            .iter()
            .filter(move |event| event.involved_object.uid.as_deref() == Some(uid))
    }

    /// Returns the message.
    pub fn latest(&self, uid: &str, reason: &str) -> Option<&str> {
        let events = self
            .about(uid)
            .filter(|event| event.reason.as_deref() == Some(reason));
        events
            .max_by_key(|event| &event.last_timestamp)?
            .message
            .as_deref()
    }
}
