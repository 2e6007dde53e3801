//! The names that three types had in the first release. Their own modules export them again.

pub type Offer = crate::device::PublishedDevice;
pub type Notice = crate::event::EventSpec;
pub type Subject = crate::event::InvolvedObject;
