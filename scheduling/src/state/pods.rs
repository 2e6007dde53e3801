//! This file stores the pods. Those that wait are kept apart, because they are few among many, and
//! each pass goes through them several times.

use std::{collections::BTreeMap, iter, ops::Index};

use crate::model::{ObjectKey, Pod, in_namespace};

type Entry<'a> = (&'a ObjectKey, &'a Pod);

/// All iterators go in the order of the keys.
#[derive(Default)]
pub struct Pods {
    /// Those that have [`Pod::waiting`].
    waiting: BTreeMap<ObjectKey, Pod>,
    /// A map's nodes are about half empty, which costs less with boxes.
    others: BTreeMap<ObjectKey, Box<Pod>>,
}

impl Pods {
    pub fn get(&self, key: &ObjectKey) -> Option<&Pod> {
        Some(self.get_key_value(key)?.1)
    }

    pub fn get_key_value(&self, key: &ObjectKey) -> Option<Entry<'_>> {
        let other = || self.others.get_key_value(key).map(unboxed);
        self.waiting.get_key_value(key).or_else(other)
    }

    pub fn count(&self) -> usize {
        self.waiting.len() + self.others.len()
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        merged(self.waiting.iter(), self.others.iter().map(unboxed))
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = Entry<'a>> {
        let others = in_namespace(&self.others, namespace).map(unboxed);
        merged(in_namespace(&self.waiting, namespace), others)
    }

    pub(super) fn waiting(&self) -> &BTreeMap<ObjectKey, Pod> {
        &self.waiting
    }

    /// No pod may have this key yet.
    pub(super) fn insert(&mut self, key: ObjectKey, pod: Pod) {
        match pod.waiting {
            Some(_) => drop(self.waiting.insert(key, pod)),
            None => drop(self.others.insert(key, Box::new(pod))),
        }
    }

    pub(super) fn remove(&mut self, key: &ObjectKey) -> Option<(ObjectKey, Pod)> {
        let other = || self.others.remove_entry(key).map(|(key, pod)| (key, *pod));
        self.waiting.remove_entry(key).or_else(other)
    }

    /// The caller must not add or remove [`Pod::waiting`].
    pub(super) fn get_mut(&mut self, key: &ObjectKey) -> Option<&mut Pod> {
        self.waiting
            .get_mut(key)
            .or(self.others.get_mut(key).map(Box::as_mut))
    }

    #[cfg(test)]
    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Pod> {
        self.waiting
            .values_mut()
            .chain(self.others.values_mut().map(Box::as_mut))
    }
}

impl Index<&ObjectKey> for Pods {
    type Output = Pod;

    fn index(&self, key: &ObjectKey) -> &Pod {
        self.waiting.get(key).unwrap_or_else(|| &self.others[key])
    }
}

fn unboxed<'a>((key, pod): (&'a ObjectKey, &'a impl AsRef<Pod>)) -> Entry<'a> {
    (key, pod.as_ref())
}

fn merged<'a>(
    left: impl Iterator<Item = Entry<'a>>,
    right: impl Iterator<Item = Entry<'a>>,
) -> impl Iterator<Item = Entry<'a>> {
    let (mut left, mut right) = (left.peekable(), right.peekable());
    iter::from_fn(move || {
        let is_first = |(key, _): &Entry| right.peek().is_none_or(|(other, _)| key < other);
        left.next_if(is_first).or_else(|| right.next())
    })
}
