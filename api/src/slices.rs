//! Builds the ResourceSlices of one node from its devices, and plans the writes that make the
//! published slices match them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::resource::v1::{Device, DeviceCapacity, ResourcePool, ResourceSlice, ResourceSliceSpec},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};

use crate::{
    cluster::Cluster,
    device::{Kind, PublishedDevice},
    names,
    service::OutOfService,
    text::stable_hash,
    units::{Bytes, Capacity},
};

/// The slices that publish `devices`, at generation 1. A node with no device has no slice.
///
/// A device that is out of service is withdrawn if the cluster has no device taints, or if it has
/// no capacity to publish. It is then left out, and named in an annotation of the first slice.
pub fn slices(node: &str, devices: &[PublishedDevice], cluster: Cluster) -> Vec<ResourceSlice> {
    let is_listed = |device: &&PublishedDevice| {
        OutOfService::of(device).is_none() || (cluster.device_taints && device.capacity.shares > 0)
    };
    let (listed, withdrawn): (Vec<_>, Vec<_>) = devices.iter().partition(is_listed);
    let entries: Vec<Device> = placeholders(&listed, cluster)
        .iter()
        .chain(listed.iter().copied())
        .map(|device| device.to_device(cluster))
        .collect();
    let mut chunks: Vec<&[Device]> = entries.chunks(cluster.devices_per_slice()).collect();
    if chunks.is_empty() && !withdrawn.is_empty() {
        // An empty slice carries the annotation.
        chunks.push(&[]);
    }
    let mut slices = Vec::new();
    for (index, chunk) in chunks.iter().enumerate() {
        slices.push(build_slice(node, index, chunks.len(), chunk));
    }
    if let Some(first) = slices.first_mut() {
        first.metadata.annotations = withdrawn_annotation(&withdrawn);
    }
    slices
}

/// Placeholders cannot be shared. So if a careless class selects one, its claim consumes no
/// capacity that other requests are checked against.
fn placeholders(listed: &[&PublishedDevice], cluster: Cluster) -> Vec<PublishedDevice> {
    let largest_memory = listed.iter().map(|device| device.capacity.memory).max();
    let placeholder = |index| PublishedDevice {
        name: format!("placeholder-{index}"),
        kind: Kind::Placeholder,
        capacity: Capacity {
            memory: largest_memory.unwrap_or_default(),
            sm_percent: 100,
            shares: 1,
        },
        ..PublishedDevice::default()
    };
    let count = cluster.placeholders(listed.len());
    (0..count).map(placeholder).collect()
}

fn withdrawn_annotation(withdrawn: &[&PublishedDevice]) -> Option<BTreeMap<String, String>> {
    if withdrawn.is_empty() {
        return None;
    }
    let mut entries = Vec::new();
    for device in withdrawn {
        let reasons = OutOfService::of(device).unwrap_or_default();
        entries.push(format!("{}={reasons}", device.name));
    }
    let key = names::WITHDRAWN_ANNOTATION.to_owned();
    Some(BTreeMap::from([(key, entries.join(","))]))
}

fn build_slice(node: &str, index: usize, slice_count: usize, devices: &[Device]) -> ResourceSlice {
    ResourceSlice {
        metadata: ObjectMeta {
            name: Some(slice_name(node, index)),
            ..ObjectMeta::default()
        },
        spec: ResourceSliceSpec {
            driver: names::DRIVER.into(),
            node_name: Some(node.into()),
            pool: ResourcePool {
                name: node.into(),
                generation: 1,
                resource_slice_count: slice_count as i64,
            },
            devices: (!devices.is_empty()).then(|| devices.to_vec()),
            ..ResourceSliceSpec::default()
        },
    }
}

/// The name is fixed, so that two drivers that overlap in an upgrade cannot publish a device twice.
fn slice_name(node: &str, index: usize) -> String {
    if node.len() <= 200 {
        format!("{node}-{}-{index}", names::DRIVER)
    } else {
        format!("{:016x}-{}-{index}", stable_hash(node), names::DRIVER)
    }
}

/// A slice to create in a dry run, for [`Cluster::from_dry_run`].
pub fn probe(node: &str) -> Option<ResourceSlice> {
    let capacity = Capacity {
        memory: Bytes::gib(1),
        sm_percent: 100,
        shares: 1,
    };
    let device = PublishedDevice {
        name: "probe".into(),
        capacity,
        fault: Some("probe".into()),
        ..PublishedDevice::default()
    };
    let mut slice = slices(node, &[device], Cluster::CURRENT).pop()?;
    slice.metadata = ObjectMeta {
        generate_name: Some("tranche-probe-".into()),
        ..ObjectMeta::default()
    };
    Some(slice)
}

/// One write to the API server.
#[derive(Debug, PartialEq)]
pub enum Change {
    Create(ResourceSlice),
    Replace(ResourceSlice),
    Delete(String),
}

/// The writes that turn `published` into `wanted`. If anything differs, every slice is written
/// with the next generation, because the scheduler uses only a pool's newest generation.
pub fn plan(published: &[ResourceSlice], wanted: Vec<ResourceSlice>) -> Vec<Change> {
    let generations = published.iter().map(|slice| slice.spec.pool.generation);
    let generation = generations.max().unwrap_or(0);
    let is_published = |slice: &ResourceSlice| match with_same_name(published, slice) {
        Some(old) => old.spec.pool.generation == generation && has_same_content(old, slice),
        None => false,
    };
    if published.len() == wanted.len() && wanted.iter().all(is_published) {
        return Vec::new();
    }
    let mut changes = Vec::new();
    for old in published {
        if with_same_name(&wanted, old).is_none()
            && let Some(name) = &old.metadata.name
        {
            changes.push(Change::Delete(name.clone()));
        }
    }
    for mut slice in wanted {
        let old = with_same_name(published, &slice);
        slice.spec.pool.generation = generation.saturating_add(1);
        slice.metadata.resource_version = old.and_then(|old| old.metadata.resource_version.clone());
        changes.push(match old {
            Some(_) => Change::Replace(slice),
            None => Change::Create(slice),
        });
    }
    changes
}

fn with_same_name<'a>(
    slices: &'a [ResourceSlice],
    other: &ResourceSlice,
) -> Option<&'a ResourceSlice> {
    slices
        .iter()
        .find(|slice| slice.metadata.name == other.metadata.name)
}

fn has_same_content(published: &ResourceSlice, wanted: &ResourceSlice) -> bool {
    normalized_spec(published) == normalized_spec(wanted)
        && withdrawn_devices(published) == withdrawn_devices(wanted)
}

fn withdrawn_devices(slice: &ResourceSlice) -> Option<&String> {
    let annotations = slice.metadata.annotations.as_ref()?;
    annotations.get(names::WITHDRAWN_ANNOTATION)
}

/// The spec without its generation, and without the changes that others make. The API server adds a
/// time to each taint, and writes quantities in its own notation. The controller orders the devices.
fn normalized_spec(slice: &ResourceSlice) -> ResourceSliceSpec {
    let mut spec = slice.spec.clone();
    spec.pool.generation = 0;
    if let Some(devices) = &mut spec.devices {
        // Placeholders work only at the start.
        let is_placeholder = |device: &&Device| device.name.starts_with(Kind::Placeholder.as_str());
        let placeholders = devices.iter().take_while(is_placeholder).count();
        devices[placeholders..].sort_by(|left, right| left.name.cmp(&right.name));
    }
    for device in spec.devices.iter_mut().flatten() {
        for taint in device.taints.iter_mut().flatten() {
            taint.time_added = None;
        }
        for (_, capacity) in device.capacity.iter_mut().flatten() {
            normalize_capacity(capacity);
        }
    }
    spec
}

fn normalize_capacity(capacity: &mut DeviceCapacity) {
    normalize_quantity(&mut capacity.value);
    let Some(policy) = &mut capacity.request_policy else {
        return;
    };
    if let Some(default) = &mut policy.default {
        normalize_quantity(default);
    }
    if let Some(range) = &mut policy.valid_range
        && let Some(max) = &mut range.max
    {
        normalize_quantity(max);
    }
}

fn normalize_quantity(Quantity(text): &mut Quantity) {
    if let Ok(amount) = text.parse::<Bytes>() {
        *text = amount.to_quantity();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::products;

    const V1_34: Cluster = Cluster {
        minor: 34,
        ..Cluster::CURRENT
    };

    fn t4s(count: u32) -> Vec<PublishedDevice> {
        (0..count)
            .map(|index| {
                products::find("t4")
                    .unwrap()
                    .to_published_device("n", index)
            })
            .collect()
    }

    fn devices(slice: &ResourceSlice) -> &[Device] {
        slice.spec.devices.as_deref().unwrap_or_default()
    }

    #[test]
    fn on_134_placeholders_come_first_with_the_same_attributes() {
        let slices = slices("n", &t4s(1), V1_34);
        let [first, .., last] = devices(&slices[0]) else {
            panic!()
        };
        assert_eq!(devices(&slices[0]).len(), 9);
        assert_eq!(first.name, "placeholder-0");
        let placeholder_attributes = first.attributes.as_ref().unwrap();
        let gpu_attributes = last.attributes.as_ref().unwrap();
        assert!(placeholder_attributes.keys().eq(gpu_attributes.keys()));
    }

    #[test]
    fn later_versions_split_large_nodes_and_have_no_placeholder() {
        let slices = slices("n", &t4s(70), Cluster::CURRENT);
        let sizes: Vec<usize> = slices.iter().map(|slice| devices(slice).len()).collect();
        assert_eq!(sizes, [64, 6]);
        assert_eq!(slices[1].spec.pool.resource_slice_count, 2);
    }

    #[test]
    fn without_the_gate_nothing_is_sent_that_the_api_would_strip() {
        let without_gate = Cluster {
            consumable_capacity: false,
            ..V1_34
        };
        let slices = slices("n", &t4s(1), without_gate);
        let [gpu] = devices(&slices[0]) else { panic!() };
        assert_eq!(gpu.allow_multiple_allocations, None);
        for capacity in gpu.capacity.as_ref().unwrap().values() {
            assert_eq!(capacity.request_policy, None);
        }
    }

    #[test]
    fn a_faulty_gpu_is_tainted_or_else_withdrawn() {
        let faulty = [PublishedDevice {
            fault: Some("xid-79".into()),
            ..t4s(1).remove(0)
        }];
        let slice = slices("n", &faulty, Cluster::CURRENT).remove(0);
        assert!(devices(&slice)[0].taints.is_some());

        let without_taints = Cluster {
            device_taints: false,
            ..V1_34
        };
        let slice = slices("n", &faulty, without_taints).remove(0);
        assert_eq!(devices(&slice), []);
        let annotations = slice.metadata.annotations.unwrap();
        assert!(annotations[names::WITHDRAWN_ANNOTATION].ends_with("=xid-79"));
    }

    #[test]
    fn an_unchanged_node_writes_nothing_and_a_change_raises_the_generation() {
        let mut published = slices("n", &t4s(2), V1_34);
        published[0].spec.pool.generation = 7;
        assert_eq!(plan(&published, slices("n", &t4s(2), V1_34)), []);
        let changes = plan(&published, slices("n", &t4s(3), V1_34));
        assert!(
            matches!(&changes[..], [Change::Replace(slice)] if slice.spec.pool.generation == 8)
        );
        assert!(matches!(
            plan(&published, Vec::new())[..],
            [Change::Delete(_)]
        ));
        assert!(matches!(plan(&[], published)[..], [Change::Create(_)]));
    }

    #[test]
    fn another_order_of_the_gpus_is_left_alone_unless_one_is_ahead_of_a_placeholder() {
        let card = crate::products::find("t4").unwrap();
        let devices = [0, 1].map(|index| card.to_published_device("n", index));
        let wanted = slices("n", &devices, Cluster::OLDEST);
        for (first, is_left_alone) in [(8, true), (0, false)] {
            let mut published = wanted.clone();
            published[0].spec.devices.as_mut().unwrap().swap(first, 9);
            assert_eq!(plan(&published, wanted.clone()).is_empty(), is_left_alone);
        }
    }
}
