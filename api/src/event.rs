//! Builds Kubernetes Events. An Event's name follows from its content, so neither a restart nor a
//! second replica can send the same one twice.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};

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

    pub fn quota(namespace: &str, name: &str) -> Self {
        Self {
            kind: "ResourceQuota",
            ..Self::pod(namespace, name, "")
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

    fn to_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.into()),
            kind: Some(self.kind.into()),
            namespace: self.namespace.clone(),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        }
    }
}

/// What an Event says, apart from its source and its time.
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

    /// An Event about a node goes to the namespace `default`.
    pub fn namespace(&self) -> &str {
        self.subject.namespace.as_deref().unwrap_or("default")
    }

    pub fn name(&self) -> String {
        let content = format!("{}\n{}\n{}", self.subject.uid, self.reason, self.message);
        let hash = stable_hash(&content);
        format!("tranche.{hash:016x}")
    }

    /// The name for an Event that is updated in place, so that an object has one for each reason.
    pub fn name_by_reason(&self) -> String {
        let InvolvedObject {
            kind, name, uid, ..
        } = &self.subject;
        let hash = stable_hash(&format!("{kind}\n{name}\n{uid}\n{}", self.reason));
        format!("tranche.{hash:016x}")
    }

    pub fn to_event(&self, component: &str, now: Timestamp) -> Event {
        let event_type = if self.warning { "Warning" } else { "Normal" };
        Event {
            metadata: ObjectMeta {
                name: Some(self.name()),
                ..ObjectMeta::default()
            },
            involved_object: self.subject.to_reference(),
            type_: Some(event_type.into()),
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
