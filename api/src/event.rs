//! Events whose name follows from their content, so that a restart or a second replica cannot send
//! one twice.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};

#[doc(hidden)]
pub use crate::compat::{Notice, Subject};
use crate::text::{clip, stable_hash};

/// The object that an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InvolvedObject {
    api_version: &'static str,
    kind: &'static str,
    namespace: Option<String>,
    name: String,
    uid: String,
}

impl InvolvedObject {
    pub fn pod(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            api_version: "v1",
            kind: "Pod",
            namespace: Some(namespace.into()),
            name: name.into(),
            uid: uid.into(),
        }
    }

    pub fn claim(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            api_version: "resource.k8s.io/v1",
            kind: "ResourceClaim",
            ..Self::pod(namespace, name, uid)
        }
    }

    /// `kubectl describe node` looks for Events whose UID is the node's name.
    pub fn node(name: &str) -> Self {
        Self {
            kind: "Node",
            namespace: None,
            ..Self::pod("", name, name)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EventSpec {
    pub subject: InvolvedObject,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl EventSpec {
    pub fn warning(
        subject: InvolvedObject,
        reason: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            subject,
            warning: true,
            reason,
            message: message.into(),
        }
    }

    pub fn normal(
        subject: InvolvedObject,
        reason: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            warning: false,
            ..Self::warning(subject, reason, message)
        }
    }

    pub fn namespace(&self) -> &str {
        self.subject.namespace.as_deref().unwrap_or("default")
    }

    pub fn name(&self) -> String {
        let hash = stable_hash(&format!(
            "{}\n{}\n{}",
            self.subject.uid, self.reason, self.message
        ));
        format!("tranche.{hash:016x}")
    }

    pub fn to_event(&self, component: &str, now: Timestamp) -> Event {
        let InvolvedObject {
            api_version,
            kind,
            namespace,
            name,
            uid,
        } = self.subject.clone();
        Event {
            metadata: ObjectMeta {
                name: Some(self.name()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(api_version.into()),
                kind: Some(kind.into()),
                namespace,
                name: Some(name),
                uid: Some(uid),
                ..ObjectReference::default()
            },
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.into()),
            message: Some(clip(&self.message, 1024)),
            source: Some(EventSource {
                component: Some(component.into()),
                host: None,
            }),
            reporting_component: Some(component.into()),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Event::default()
        }
    }
}
