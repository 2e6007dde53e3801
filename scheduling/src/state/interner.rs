//! This file keeps one copy of each value, so that a Deployment's thousand pods take the memory of one.

use std::{collections::HashSet, hash::Hash, sync::Arc};

pub(super) struct Interner<T: ?Sized>(HashSet<Arc<T>>);

impl<T: ?Sized + Eq + Hash> Interner<T> {
    pub fn new() -> Self {
        Self(HashSet::new())
    }

    /// Replaces `value` with the shared copy.
    pub fn share(&mut self, value: &mut Arc<T>) {
        if let Some(known) = self.0.get(value) {
            *value = known.clone();
            return;
        }
        // Unused values are dropped only when the set is full, which spreads the cost thinly.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|each| Arc::strong_count(each) > 1);
            self.0.reserve(self.0.len());
        }
        self.0.insert(value.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_in_use_stays_shared_and_unused_ones_are_dropped() {
        let mut texts = Interner::<str>::new();
        let [mut first, mut second] = ["kept", "kept"].map(Arc::from);
        texts.share(&mut first);
        for number in 0..1000 {
            texts.share(&mut number.to_string().into());
        }
        texts.share(&mut second);
        assert!(Arc::ptr_eq(&first, &second));
        assert!(texts.0.len() < 20, "{}", texts.0.len());
    }
}
