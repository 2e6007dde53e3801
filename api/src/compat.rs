//! Keeps the names that three types had in the first release, so that older programs still compile.
//! The modules `device` and `event` export them.

pub type Offer = crate::device::PublishedDevice;
pub type Notice = crate::event::EventSpec;
pub type Subject = crate::event::InvolvedObject;
