//! What the driver reads from and runs on its node.

pub mod tenant;
