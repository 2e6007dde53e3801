//! This file speeds up long loops over objects whose parts lie all over the heap.
//!
//! Such a loop waits for one cache miss after the other. If a short loop first reads a little of the
//! next items, the processor waits for all of those at once. `hack/bench controller` measures it.

use std::hint::black_box;

use super::{key::ObjectKey, pod::Pod};

const BATCH: usize = 32;

/// The same items. `touch` is called for each batch of them before its first is returned.
pub(crate) fn read_ahead<I: Iterator + Clone>(
    items: I,
    touch: impl Fn(I::Item),
) -> impl Iterator<Item = I::Item> {
    let mut ahead = items.clone();
    items.enumerate().map(move |(position, item)| {
        if position % BATCH == 0 {
            ahead.by_ref().take(BATCH).for_each(&touch);
        }
        item
    })
}

#[inline]
pub(crate) fn touch_text(text: &str) {
    let bytes = text.as_bytes();
    black_box((bytes.first().copied(), bytes.last().copied()));
}

/// Reads what each verdict depends on.
#[inline]
pub(crate) fn touch_waiting_pod(key: &ObjectKey, pod: &Pod) {
    touch_text(key.as_str());
    black_box((
        pod.uid.len(),
        pod.priority,
        pod.claims.len(),
        pod.resources.pods,
    ));
    black_box(pod.waiting.as_ref().map(|waiting| waiting.gated));
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn each_item_is_touched_once_and_before_it_is_returned() {
        let touched = RefCell::new(Vec::new());
        let items = read_ahead(0..2 * BATCH + 1, |item| touched.borrow_mut().push(item));
        let checked = items.inspect(|item| assert!(touched.borrow().contains(item)));
        assert!(checked.eq(0..2 * BATCH + 1));
        assert!(touched.take().into_iter().eq(0..2 * BATCH + 1));
    }
}
