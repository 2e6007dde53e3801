//! The names, units and device model that the driver, the controller and the kubectl plugin share.
//! Nothing in this crate does I/O.

pub mod advertised;
pub mod cluster;
pub mod config;
pub mod device;
pub mod event;
pub mod kept_room;
pub mod names;
pub mod products;
pub mod quantity;
pub mod refusals;
pub mod service;
pub mod sizing;
pub mod slices;
pub mod status;
pub mod text;
pub mod topology;
pub mod units;
pub mod usage;
pub mod workload;
