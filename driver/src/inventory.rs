//! Decides what a node offers, from what NVML says and the configuration. No I/O.

use std::collections::BTreeMap;

use serde::Serialize;
use tranche_api::{
    cards,
    device::{
        Kind, MPS_HEADROOM, PublishedDevice, Sharing, VOLTA, Version, default_shares, device_name,
    },
    status::Problem,
    units::{Bytes, Capacity, MIN_SHARE},
};

use crate::{
    config::{Config, SharingChoice},
    root::DriverRoot,
};

/// A physical GPU. What NVML cannot tell is empty or zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub brand: String,
    pub compute_capability: Version,
    pub cores: u32,
    pub minor: Option<u32>,
    pub bus_id: String,
    pub total_memory: Bytes,
    pub usable_memory: Option<Bytes>,
    /// `Some` in MIG mode, even with no instance.
    pub instances: Option<Vec<Instance>>,
    pub compute_processes: usize,
    pub awaits_reset: bool,
    pub cgroup_limits: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub uuid: String,
    pub profile: String,
    pub memory: Bytes,
    pub sm_count: u32,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    pub driver_version: Version,
    pub cuda_version: Version,
    pub cards: Vec<Card>,
    /// Index and error of each GPU that did not answer.
    pub unreadable: Vec<(u32, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub offer: PublishedDevice,
    /// Its own device nodes, relative to `/dev`.
    pub nodes: Vec<String>,
    /// What CUDA reports as the total.
    pub total_memory: Bytes,
    pub sharing_reason: String,
    /// Why a container gets no hard limit, if it gets none.
    pub no_cgroup_limit: Option<String>,
}

impl Device {
    /// The UUID of the physical GPU.
    pub fn card(&self) -> &str {
        if self.offer.kind == Kind::Mig {
            &self.offer.parent_uuid
        } else {
            &self.offer.uuid
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Inventory {
    pub root: Option<DriverRoot>,
    pub devices: Vec<Device>,
    pub problems: Vec<Problem>,
}

pub fn problem(reason: &str, message: String) -> Problem {
    Problem {
        reason: reason.into(),
        message,
    }
}

impl Inventory {
    pub fn empty(problems: Vec<Problem>) -> Self {
        Self {
            problems,
            ..Self::default()
        }
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.offer.name == name)
    }

    pub fn offers(&self) -> Vec<PublishedDevice> {
        self.devices
            .iter()
            .map(|device| device.offer.clone())
            .collect()
    }
}

/// What the decision needs besides NVML.
pub struct Circumstances<'a> {
    pub node: &'a str,
    pub config: &'a Config,
    pub root: &'a DriverRoot,
    /// Whether the control tool takes multi-user mode, or why not.
    pub mps: &'a Result<(), String>,
    /// By UUID: GPUs that had a foreign compute process when first seen.
    pub busy_at_start: &'a BTreeMap<String, bool>,
    /// By UUID: how the prepared shares of a GPU share it. That holds until the last has gone.
    pub in_use: &'a BTreeMap<String, Sharing>,
    pub mig_minors: &'a str,
    pub pcie_root: &'a dyn Fn(&str) -> Option<String>,
}

pub fn decide(survey: &Survey, with: &Circumstances) -> Inventory {
    let mut inventory = Inventory {
        root: Some(with.root.clone()),
        ..Inventory::default()
    };
    for (index, error) in &survey.unreadable {
        inventory.problems.push(problem(
            "GpuUnreadable",
            format!("GPU {index} does not answer ({error}); see the kernel log for an XID"),
        ));
    }
    for card in &survey.cards {
        for result in devices(survey, card, with) {
            match result {
                Ok(device) if inventory.device(&device.offer.name).is_none() => {
                    inventory.devices.push(device)
                }
                Ok(twin) => {
                    let message = format!(
                        "{} is not offered: another device's UUID starts the same",
                        twin.offer.uuid
                    );
                    inventory.problems.push(problem("GpuNotOffered", message));
                }
                Err(why) => {
                    let message =
                        format!("GPU {} ({}) is not offered: {why}", card.index, card.name);
                    inventory.problems.push(problem("GpuNotOffered", message));
                }
            }
        }
    }
    inventory
}

fn devices(survey: &Survey, card: &Card, with: &Circumstances) -> Vec<Result<Device, String>> {
    let offer = PublishedDevice {
        name: device_name(Kind::Gpu, &card.uuid),
        uuid: card.uuid.clone(),
        index: card.index,
        product_name: card.name.clone(),
        brand: card.brand.clone(),
        architecture: cards::architecture(card.compute_capability).into(),
        compute_capability: card.compute_capability,
        driver_version: survey.driver_version,
        cuda_driver_version: survey.cuda_version,
        sm_count: card.cores / cards::cores_per_sm(card.compute_capability),
        pcie_root: (with.pcie_root)(&card.bus_id).unwrap_or_default(),
        pci_bus_id: card.bus_id.clone(),
        simulated: with.root.simulated,
        ..PublishedDevice::default()
    };
    if with
        .config
        .rule_for(with.node, &offer)
        .exclude
        .is_some_and(|exclude| exclude.0)
    {
        return Vec::new();
    }
    // With one GPU there is only one node that it can be. With more, a guess could hand out a
    // neighbour's.
    let only = survey.cards.len() + survey.unreadable.len() == 1;
    let Some(minor) = card.minor.or(only.then_some(0)) else {
        return vec![Err("NVML does not say which device node is its own".into())];
    };
    match &card.instances {
        None => vec![whole(offer, card, minor, with)],
        Some(none) if none.is_empty() => {
            vec![Err("it is in MIG mode and has no instance; create some, \
                      or turn MIG off"
                .into())]
        }
        Some(instances) => instances
            .iter()
            .map(|instance| part(&offer, instance, minor, with.mig_minors))
            .collect(),
    }
}

fn whole(
    offer: PublishedDevice,
    card: &Card,
    minor: u32,
    with: &Circumstances,
) -> Result<Device, String> {
    let rule = with.config.rule_for(with.node, &offer);
    let configured = rule.memory.map(|memory| {
        card.usable_memory
            .map_or(memory.0, |usable| usable.min(memory.0))
    });
    let usable = configured.or(card.usable_memory).ok_or_else(|| {
        format!(
            "NVML does not report its memory; give a size in driver.config.gpus, as in \
             {{productName: {}, memory: 100Gi}}",
            card.name
        )
    })?;
    let (sharing, sharing_reason) =
        sharing(rule.sharing.unwrap_or(with.config.sharing), card, with);
    let set_aside = rule.reserved_memory.map_or(Bytes(0), |memory| memory.0);
    let headroom = if sharing == Sharing::Mps {
        MPS_HEADROOM
    } else {
        Bytes(0)
    };
    let memory = Bytes::mib((usable - set_aside - headroom).floor_mib());
    if memory < MIN_SHARE {
        return Err(format!(
            "only {memory} of its {usable} is left after reservedMemory"
        ));
    }
    let shares = rule
        .shares
        .map_or(default_shares(card.compute_capability), |shares| shares.0);
    let no_cgroup_limit = match (with.config.cgroup_limits.0, card.cgroup_limits) {
        (false, _) => Some("cgroupLimits is off".into()),
        (_, false) => Some(format!(
            "NVIDIA driver {} has no cgroup memory limit here; that needs 615 and cgroup v2",
            offer.driver_version
        )),
        _ => None,
    };
    let offer = PublishedDevice {
        sharing,
        capacity: Capacity {
            memory,
            sm_percent: 100,
            shares,
        },
        ..offer
    };
    Ok(Device {
        offer,
        nodes: vec![format!("nvidia{minor}")],
        total_memory: card.total_memory.max(usable),
        sharing_reason,
        no_cgroup_limit,
    })
}

fn sharing(choice: SharingChoice, card: &Card, with: &Circumstances) -> (Sharing, String) {
    let Version(major, minor, _) = card.compute_capability;
    let busy = with.busy_at_start.get(&card.uuid) == Some(&true);
    let (wanted, reason) = match (choice, with.mps) {
        (SharingChoice::Timeslice, _) => (Sharing::Timeslice, "configured".into()),
        _ if card.compute_capability < VOLTA => (
            Sharing::Timeslice,
            format!("MPS limits need compute capability 7.0, and this GPU has {major}.{minor}"),
        ),
        (_, Err(why)) => (Sharing::Timeslice, why.clone()),
        (SharingChoice::Auto, _) if busy => (
            Sharing::Timeslice,
            "a host process was computing on it at start".into(),
        ),
        (SharingChoice::Auto, _) => (Sharing::Mps, "the GPU and the driver support MPS".into()),
        (SharingChoice::Mps, _) => (Sharing::Mps, "configured".into()),
    };
    match with.in_use.get(&card.uuid) {
        Some(&held) if held != wanted && held != Sharing::None => (
            held,
            format!(
                "changes to {} when its last share has gone",
                wanted.as_str()
            ),
        ),
        _ => (wanted, reason),
    }
}

fn part(
    parent: &PublishedDevice,
    instance: &Instance,
    minor: u32,
    mig_minors: &str,
) -> Result<Device, String> {
    let gpu_instance = format!("gpu{minor}/gi{}", instance.gpu_instance);
    let node = |key: String| {
        let found = mig_minors
            .lines()
            .find_map(|line| line.strip_prefix(&key)?.trim().parse::<u32>().ok());
        found
            .map(|cap| format!("nvidia-caps/nvidia-cap{cap}"))
            .ok_or(format!("mig-minors has no line for {key}"))
    };
    let nodes = vec![
        format!("nvidia{minor}"),
        node(format!("{gpu_instance}/access"))?,
        node(format!(
            "{gpu_instance}/ci{}/access",
            instance.compute_instance
        ))?,
    ];
    let offer = PublishedDevice {
        name: device_name(Kind::Mig, &instance.uuid),
        kind: Kind::Mig,
        uuid: instance.uuid.clone(),
        parent_uuid: parent.uuid.clone(),
        profile: instance.profile.clone(),
        sm_count: instance.sm_count,
        capacity: Capacity {
            memory: instance.memory,
            sm_percent: 100,
            shares: 1,
        },
        ..parent.clone()
    };
    Ok(Device {
        offer,
        nodes,
        total_memory: instance.memory,
        sharing_reason: "a MIG instance has one tenant".into(),
        no_cgroup_limit: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn t4() -> Card {
        Card {
            uuid: "GPU-1f3a9c20-0".into(),
            compute_capability: Version(7, 5, 0),
            minor: Some(2),
            usable_memory: Some(Bytes::mib(14912)),
            ..Card::default()
        }
    }

    #[derive(Default)]
    struct Case {
        config: &'static str,
        no_multi_user: bool,
        busy: bool,
        in_use: Option<Sharing>,
    }

    fn run(card: Card, case: Case) -> Inventory {
        let with = Circumstances {
            node: "n",
            config: &Config::parse(case.config.as_bytes()).unwrap(),
            root: &DriverRoot::default(),
            mps: &if case.no_multi_user {
                Err("old".into())
            } else {
                Ok(())
            },
            busy_at_start: &BTreeMap::from([(card.uuid.clone(), case.busy)]),
            in_use: &case
                .in_use
                .iter()
                .map(|sharing| (card.uuid.clone(), *sharing))
                .collect(),
            mig_minors: "gpu2/gi1/access 12\ngpu2/gi1/ci0/access 13\ngpu2/gi11/access 99\n",
            pcie_root: &|_| None,
        };
        decide(
            &Survey {
                cards: vec![card],
                ..Survey::default()
            },
            &with,
        )
    }

    #[test]
    fn auto_takes_mps_only_where_it_works() {
        let sharing = |card, case| run(card, case).devices[0].offer.sharing;
        assert_eq!(sharing(t4(), Case::default()), Sharing::Mps);
        assert_eq!(
            sharing(
                Card {
                    compute_capability: VOLTA,
                    ..t4()
                },
                Case::default()
            ),
            Sharing::Mps
        );
        assert_eq!(
            sharing(
                Card {
                    compute_capability: Version(6, 1, 0),
                    ..t4()
                },
                Case {
                    config: "sharing: mps",
                    ..Case::default()
                }
            ),
            Sharing::Timeslice
        );
        assert_eq!(
            sharing(
                t4(),
                Case {
                    no_multi_user: true,
                    ..Case::default()
                }
            ),
            Sharing::Timeslice
        );
        assert_eq!(
            sharing(
                t4(),
                Case {
                    busy: true,
                    ..Case::default()
                }
            ),
            Sharing::Timeslice
        );
        assert_eq!(
            sharing(
                t4(),
                Case {
                    config: "sharing: timeslice",
                    in_use: Some(Sharing::Mps),
                    ..Case::default()
                }
            ),
            Sharing::Mps
        );
    }

    #[test]
    fn memory_is_what_tenants_can_really_have() {
        let memory = |card, config| {
            run(
                card,
                Case {
                    config,
                    ..Case::default()
                },
            )
            .devices
            .first()
            .map(|d| d.offer.capacity.memory.floor_mib())
        };
        assert_eq!(memory(t4(), ""), Some(14848));
        assert_eq!(memory(t4(), "gpus: [{reservedMemory: 2Gi}]"), Some(12800));
        assert_eq!(memory(t4(), "gpus: [{memory: 100Gi}]"), Some(14848));
        assert_eq!(memory(t4(), "gpus: [{reservedMemory: 20Gi}]"), None);
        assert_eq!(
            memory(t4(), "gpus: [{gpu: gpu-1f3a9c20, exclude: true}]"),
            None
        );
        assert_eq!(
            memory(
                Card {
                    usable_memory: None,
                    ..t4()
                },
                "gpus: [{memory: 100Gi}]"
            ),
            Some(102_336)
        );
        assert!(
            run(
                Card {
                    usable_memory: None,
                    ..t4()
                },
                Case::default()
            )
            .problems[0]
                .message
                .contains("memory: 100Gi")
        );
    }

    #[test]
    fn a_mig_parent_is_never_offered() {
        assert_eq!(
            run(
                Card {
                    instances: Some(Vec::new()),
                    ..t4()
                },
                Case::default()
            )
            .devices,
            []
        );
        let instance = Instance {
            uuid: "MIG-00000001".into(),
            gpu_instance: 1,
            ..Instance::default()
        };
        let [device] = &run(
            Card {
                instances: Some(vec![instance]),
                ..t4()
            },
            Case::default(),
        )
        .devices[..] else {
            panic!()
        };
        assert_eq!(
            device.nodes,
            [
                "nvidia2",
                "nvidia-caps/nvidia-cap12",
                "nvidia-caps/nvidia-cap13"
            ]
        );
    }
}
