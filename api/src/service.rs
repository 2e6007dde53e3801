//! Says why a device is out of service, in the form in which the driver publishes it and the
//! controller and the kubectl plugin read it.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::api::core::v1::Node;

use crate::{device::PublishedDevice, names::CORDON_ANNOTATION_PREFIX};

/// The fault of a GPU that no longer answers.
pub const LOST: &str = "lost";
/// The fault of a GPU that has reported falling off the bus, after which it is lost too.
pub const FALLEN_OFF_THE_BUS: &str = "xid-79";
const CORDONED: &str = "cordoned";

/// A device can be both unhealthy and cordoned. As text, that is such as `xid-79+cordoned`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutOfService<'a> {
    pub fault: Option<&'a str>,
    pub cordoned: bool,
}

impl<'a> OutOfService<'a> {
    /// Returns `None` for a device that is in service.
    pub fn new(fault: Option<&'a str>, cordoned: bool) -> Option<Self> {
        (fault.is_some() || cordoned).then_some(Self { fault, cordoned })
    }

    pub fn of(device: &'a PublishedDevice) -> Option<Self> {
        Self::new(device.fault.as_deref(), device.cordoned)
    }

    fn parse(text: &'a str) -> Self {
        Self {
            fault: text.split('+').find(|part| *part != CORDONED),
            cordoned: text.split('+').any(|part| part == CORDONED),
        }
    }

    pub fn is_lost(self) -> bool {
        matches!(self.fault, Some(LOST | FALLEN_OFF_THE_BUS))
    }
}

impl fmt::Display for OutOfService<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<&str> = self
            .fault
            .into_iter()
            .chain(self.cordoned.then_some(CORDONED))
            .collect();
        f.write_str(&parts.join("+"))
    }
}

/// Reads the annotation of withdrawn devices, and gives each device's name with its reasons.
pub fn parse_withdrawn(annotation: &str) -> impl Iterator<Item = (&str, OutOfService<'_>)> {
    let entries = annotation
        .split(',')
        .filter_map(|entry| entry.split_once('='));
    entries.map(|(name, reasons)| (name, OutOfService::parse(reasons)))
}

/// Lists the names of the devices that a Node's annotations cordon.
pub fn cordoned_devices(node: &Node) -> BTreeSet<String> {
    let keys = node.metadata.annotations.iter().flat_map(|all| all.keys());
    keys.filter_map(|key| key.strip_prefix(CORDON_ANNOTATION_PREFIX))
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_combination_reads_back_as_it_was_written() {
        for (text, fault, cordoned) in [
            ("xid-79", Some("xid-79"), false),
            ("cordoned", None, true),
            ("lost+cordoned", Some("lost"), true),
        ] {
            let reasons = OutOfService { fault, cordoned };
            assert_eq!(reasons.to_string(), text);
            let annotation = format!("gpu-1={text}");
            assert_eq!(
                parse_withdrawn(&annotation).collect::<Vec<_>>(),
                [("gpu-1", reasons)]
            );
        }
    }
}
