//! This file defines a node as a pass expects it to be.

use std::{borrow::Borrow, ops::Deref};

use super::node::Node;

/// Few nodes of a large cluster change in one pass. Unlike a `Cow`, this takes no room for a copy
/// until there is one.
#[derive(Clone)]
pub struct ExpectedNode<'a> {
    original: &'a Node,
    copy: Option<Box<Node>>,
}

impl<'a> ExpectedNode<'a> {
    pub fn unchanged(original: &'a Node) -> Self {
        Self {
            original,
            copy: None,
        }
    }

    pub(crate) fn change(&mut self) -> &mut Node {
        self.copy
            .get_or_insert_with(|| Box::new(self.original.with_nominations()))
    }
}

impl Deref for ExpectedNode<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.copy.as_deref().unwrap_or(self.original)
    }
}

impl Borrow<Node> for ExpectedNode<'_> {
    fn borrow(&self) -> &Node {
        self
    }
}
