//! Keeps the names that three types had in the first release, so that Rust code written against it
//! still compiles. The modules `device` and `event` export them.

pub type Offer = crate::device::PublishedDevice;
pub type Notice = crate::event::EventSpec;
pub type Subject = crate::event::InvolvedObject;
