//! This module finds the device that an argument of the form `NODE/DEVICE` names.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tranche_api::service::cordoned_devices;
use tranche_scheduling::model::Attribute;

use crate::{drivers, snapshot};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub node: String,
    /// In an argument, this can also be a GPU's index or a UUID.
    pub device: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &str| {
            !part.is_empty()
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-')
        };
        match text.split_once('/') {
            Some((node, device)) if is_name(node) && is_name(device) => Ok(Self {
                node: node.into(),
                device: device.into(),
            }),
            _ => Err("write NODE/DEVICE, as kubectl tranche top shows it"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.device)
    }
}

/// For each device name of a node, the other words that select the device.
type Aliases = BTreeMap<String, Vec<String>>;

/// Returns the devices under their own names. It fails unless every argument names one, so that a
/// command does not stop halfway for a typing error.
pub async fn resolve(client: &Client, arguments: &[Target]) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for argument in arguments {
        let aliases = read_aliases(client, &argument.node).await?;
        targets.extend(select(argument, &aliases)?);
    }
    targets.sort();
    targets.dedup();
    Ok(targets)
}

/// The index or the UUID of a GPU in MIG mode selects all of its instances.
fn select(argument: &Target, aliases: &Aliases) -> Result<Vec<Target>> {
    let Target { node, device } = argument;
    let selected: Vec<Target> = aliases
        .iter()
        .filter(|(name, others)| {
            others
                .iter()
                .chain([*name])
                .any(|word| word.eq_ignore_ascii_case(device))
        })
        .map(|(name, _)| Target {
            node: node.clone(),
            device: name.clone(),
        })
        .collect();
    if aliases.is_empty() {
        bail!("{node} publishes no GPU at present; run kubectl tranche doctor");
    }
    if selected.is_empty() {
        let names: Vec<&str> = aliases.keys().map(String::as_str).collect();
        bail!("{node} has no device {device}; it has {}", names.join(", "));
    }
    Ok(selected)
}

async fn read_aliases(client: &Client, node: &str) -> Result<Aliases> {
    let object = Api::<Node>::all(client.clone()).get_opt(node).await?;
    let object = object.with_context(|| format!("there is no node {node}"))?;
    let published = snapshot::published_devices(client, node).await?;

    // A cordon can outlast its device, and must still be removable.
    let mut aliases: Aliases = cordoned_devices(&object)
        .into_iter()
        .map(|name| (name, Vec::new()))
        .collect();
    aliases.extend(
        published
            .withdrawn_devices()
            .map(|(name, _)| (name.to_owned(), Vec::new())),
    );
    for gpu in published.real_gpus() {
        let as_text = |name| match gpu.attribute(name)? {
            Attribute::Int(number) => Some(number.to_string()),
            Attribute::Text(text) => Some(text.to_string()),
            _ => None,
        };
        let words = ["index", "uuid", "parentUUID"]
            .into_iter()
            .filter_map(as_text);
        aliases.insert(gpu.name().into(), words.collect());
    }
    // Only the driver knows the index and the UUID of a device that is withdrawn.
    if aliases.values().any(Vec::is_empty)
        && let Ok(status) = drivers::status_of_node(client, node).await
    {
        for offer in status.devices.into_iter().map(|device| device.published) {
            aliases.insert(
                offer.name,
                vec![offer.index.to_string(), offer.uuid, offer.parent_uuid],
            );
        }
    }
    Ok(aliases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_selects_one_device_and_an_index_all_instances_of_a_gpu() {
        let aliases = [("gpu-a", "0"), ("mig-b", "1"), ("mig-c", "1")];
        let aliases = aliases
            .map(|(name, index)| (name.to_owned(), vec![index.to_owned()]))
            .into();
        let selected = |text: &str| -> Result<Vec<String>> {
            let targets = select(&text.parse().map_err(anyhow::Error::msg)?, &aliases)?;
            Ok(targets.into_iter().map(|target| target.device).collect())
        };
        assert_eq!(selected("n/GPU-A").unwrap(), ["gpu-a"]);
        assert_eq!(selected("n/1").unwrap(), ["mig-b", "mig-c"]);
        for text in ["n/2", "n", "n/", "/0", "n/0/1", "n,a=b/0"] {
            assert!(selected(text).is_err(), "{text}");
        }
    }
}
