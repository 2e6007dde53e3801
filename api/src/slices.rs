//! The ResourceSlices of one node, and the writes that bring the published ones in line.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::{
    cluster::Cluster,
    device::{Kind, PublishedDevice},
    names,
    text::stable_hash,
    units::{Bytes, Capacity},
};

/// The slices for `offers`, at generation 1. A node with no offer has none.
pub fn slices(node: &str, offers: &[PublishedDevice], cluster: Cluster) -> Vec<ResourceSlice> {
    let (listed, withdrawn): (Vec<_>, Vec<_>) = offers
        .iter()
        .partition(|offer| offer.fault.is_none() || cluster.device_taints);
    // Placeholders cannot be shared, so one that a careless class selects books nothing that other
    // requests are checked against.
    let memory = listed
        .iter()
        .map(|offer| offer.capacity.memory)
        .max()
        .unwrap_or_default();
    let placeholders = (0..cluster.placeholders(listed.len())).map(|n| PublishedDevice {
        name: format!("placeholder-{n}"),
        kind: Kind::Placeholder,
        capacity: Capacity {
            memory,
            sm_percent: 100,
            shares: 1,
        },
        ..PublishedDevice::default()
    });
    let devices: Vec<Device> = placeholders
        .chain(listed.into_iter().cloned())
        .map(|offer| offer.to_device(cluster))
        .collect();
    let mut chunks: Vec<&[Device]> = devices.chunks(cluster.devices_per_slice()).collect();
    if chunks.is_empty() && !withdrawn.is_empty() {
        chunks.push(&[]);
    }
    let describe = |offer: &&PublishedDevice| {
        format!(
            "{}={}",
            offer.name,
            offer.fault.as_deref().unwrap_or_default()
        )
    };
    let withdrawn = withdrawn.iter().map(describe).collect::<Vec<_>>().join(",");
    let slice = |(n, devices): (usize, &&[Device])| ResourceSlice {
        metadata: ObjectMeta {
            name: Some(slice_name(node, n)),
            annotations: (n == 0 && !withdrawn.is_empty())
                .then(|| BTreeMap::from([(names::WITHDRAWN_ANNOTATION.into(), withdrawn.clone())])),
            ..ObjectMeta::default()
        },
        spec: ResourceSliceSpec {
            driver: names::DRIVER.into(),
            node_name: Some(node.into()),
            pool: ResourcePool {
                name: node.into(),
                generation: 1,
                resource_slice_count: chunks.len() as i64,
            },
            devices: (!devices.is_empty()).then(|| devices.to_vec()),
            ..ResourceSliceSpec::default()
        },
    };
    chunks.iter().enumerate().map(slice).collect()
}

/// Fixed, so that two drivers that overlap in an upgrade cannot publish a device twice.
fn slice_name(node: &str, n: usize) -> String {
    if node.len() <= 200 {
        format!("{node}-{}-{n}", names::DRIVER)
    } else {
        format!("{:016x}-{}-{n}", stable_hash(node), names::DRIVER)
    }
}

/// A slice to create in a dry run, for [`Cluster::from_dry_run`].
pub fn probe(node: &str) -> Option<ResourceSlice> {
    let capacity = Capacity {
        memory: Bytes::gib(1),
        sm_percent: 100,
        shares: 1,
    };
    let offer = PublishedDevice {
        name: "probe".into(),
        capacity,
        fault: Some("probe".into()),
        ..PublishedDevice::default()
    };
    let mut slice = slices(node, &[offer], Cluster::CURRENT).pop()?;
    slice.metadata = ObjectMeta {
        generate_name: Some("tranche-probe-".into()),
        ..ObjectMeta::default()
    };
    Some(slice)
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Create(ResourceSlice),
    Replace(ResourceSlice),
    Delete(String),
}

pub fn plan(published: &[ResourceSlice], wanted: Vec<ResourceSlice>) -> Vec<Change> {
    let twin = |slice: &ResourceSlice| {
        published
            .iter()
            .find(|old| old.metadata.name == slice.metadata.name)
    };
    let generation = published
        .iter()
        .map(|slice| slice.spec.pool.generation)
        .max()
        .unwrap_or(0);
    let current = |slice| {
        twin(slice).is_some_and(|old| old.spec.pool.generation == generation && same(old, slice))
    };
    if published.len() == wanted.len() && wanted.iter().all(current) {
        return Vec::new();
    }
    let obsolete = published.iter().filter(|old| {
        wanted
            .iter()
            .all(|new| new.metadata.name != old.metadata.name)
    });
    let mut changes: Vec<_> = obsolete
        .filter_map(|old| old.metadata.name.clone())
        .map(Change::Delete)
        .collect();
    for mut slice in wanted {
        slice.spec.pool.generation = generation.saturating_add(1);
        slice.metadata.resource_version =
            twin(&slice).and_then(|old| old.metadata.resource_version.clone());
        changes.push(if twin(&slice).is_some() {
            Change::Replace(slice)
        } else {
            Change::Create(slice)
        });
    }
    changes
}

/// Equal but for what the server fills in or respells.
fn same(published: &ResourceSlice, wanted: &ResourceSlice) -> bool {
    let essence = |slice: &ResourceSlice| {
        let mut spec = slice.spec.clone();
        spec.pool.generation = 0;
        for device in spec.devices.iter_mut().flatten() {
            device
                .taints
                .iter_mut()
                .flatten()
                .for_each(|taint| taint.time_added = None);
            for capacity in device.capacity.iter_mut().flat_map(BTreeMap::values_mut) {
                let policy = capacity.request_policy.iter_mut().flat_map(|policy| {
                    let range = policy
                        .valid_range
                        .iter_mut()
                        .flat_map(|range| range.max.iter_mut());
                    policy.default.iter_mut().chain(range)
                });
                for quantity in policy.chain([&mut capacity.value]) {
                    quantity.0 = quantity
                        .0
                        .parse()
                        .map_or_else(|_| quantity.0.clone(), Bytes::to_quantity);
                }
            }
        }
        let annotations = slice.metadata.annotations.as_ref();
        (
            spec,
            annotations.and_then(|all| all.get(names::WITHDRAWN_ANNOTATION).cloned()),
        )
    };
    essence(published) == essence(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cards;

    const OLD: Cluster = Cluster {
        minor: 34,
        ..Cluster::CURRENT
    };

    fn t4s(count: u32) -> Vec<PublishedDevice> {
        (0..count)
            .map(|index| cards::find("t4").unwrap().offer("n", index))
            .collect()
    }

    fn devices(slice: &ResourceSlice) -> &[Device] {
        slice.spec.devices.as_deref().unwrap_or_default()
    }

    #[test]
    fn on_134_placeholders_come_first_with_the_same_attributes() {
        let slices = slices("n", &t4s(1), OLD);
        let [first, .., last] = devices(&slices[0]) else {
            panic!()
        };
        assert_eq!(
            (devices(&slices[0]).len(), first.name.as_str()),
            (9, "placeholder-0")
        );
        assert!(
            first
                .attributes
                .as_ref()
                .unwrap()
                .keys()
                .eq(last.attributes.as_ref().unwrap().keys())
        );
    }

    #[test]
    fn later_versions_split_large_nodes_and_have_no_placeholder() {
        let slices = slices("n", &t4s(70), Cluster::CURRENT);
        assert_eq!(
            slices
                .iter()
                .map(|slice| devices(slice).len())
                .collect::<Vec<_>>(),
            [64, 6]
        );
        assert_eq!(slices[1].spec.pool.resource_slice_count, 2);
    }

    #[test]
    fn without_the_gate_nothing_is_sent_that_the_api_would_strip() {
        let slices = slices(
            "n",
            &t4s(1),
            Cluster {
                consumable_capacity: false,
                ..OLD
            },
        );
        let [gpu] = devices(&slices[0]) else { panic!() };
        assert_eq!(gpu.allow_multiple_allocations, None);
        assert!(
            gpu.capacity
                .as_ref()
                .unwrap()
                .values()
                .all(|capacity| capacity.request_policy.is_none())
        );
    }

    #[test]
    fn a_faulty_gpu_is_tainted_or_else_withdrawn() {
        let offers = [PublishedDevice {
            fault: Some("xid-79".into()),
            ..t4s(1).remove(0)
        }];
        assert!(
            devices(&slices("n", &offers, Cluster::CURRENT)[0])[0]
                .taints
                .is_some()
        );
        let slice = slices(
            "n",
            &offers,
            Cluster {
                device_taints: false,
                ..OLD
            },
        )
        .remove(0);
        assert_eq!(devices(&slice), []);
        assert!(
            slice.metadata.annotations.unwrap()[names::WITHDRAWN_ANNOTATION].ends_with("=xid-79")
        );
    }

    #[test]
    fn a_settled_node_writes_nothing_and_a_change_raises_the_generation() {
        let mut published = slices("n", &t4s(2), OLD);
        published[0].spec.pool.generation = 7;
        assert_eq!(plan(&published, slices("n", &t4s(2), OLD)), []);
        let changes = plan(&published, slices("n", &t4s(3), OLD));
        assert!(
            matches!(&changes[..], [Change::Replace(slice)] if slice.spec.pool.generation == 8)
        );
        assert!(matches!(
            plan(&published, Vec::new())[..],
            [Change::Delete(_)]
        ));
        assert!(matches!(plan(&[], published)[..], [Change::Create(_)]));
    }
}
