//! The ways in which a share is held to its size. This module is internal, and its API may change.

pub mod shim;
