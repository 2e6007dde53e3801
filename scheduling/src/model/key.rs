//! This file defines the keys under which objects and cached results are stored.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use tranche_api::kept_room::PodReference;

/// `namespace/name`, or `/name` for an object that has no namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey(Arc<str>);

impl ObjectKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, "/", name].concat().into())
    }

    pub fn of(object: &impl kube_core::Resource) -> Self {
        let metadata = object.meta();
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        let name = metadata.name.as_deref().unwrap_or_default();
        Self::new(namespace, name)
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub fn namespace(&self) -> &str {
        self.0
            .split_once('/')
            .map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }

    /// The key of another object in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }
}

impl From<&PodReference> for ObjectKey {
    fn from(pod: &PodReference) -> Self {
        Self::new(&pod.namespace, &pod.name)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The entries of one namespace. They are adjacent in the map, so no others are visited.
pub fn in_namespace<'a, T>(
    map: &'a BTreeMap<ObjectKey, T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a ObjectKey, &'a T)> {
    // With both bounds, no key in between has to be read. The character after `/` is `0`.
    let end = ObjectKey([namespace, "0"].concat().into());
    map.range(ObjectKey::new(namespace, "")..end)
}

/// A hash for use as a cache key. It can differ between builds, so it must never be stored.
pub fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
