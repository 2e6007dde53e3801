//! Decides which devices a node offers, and how each is shared, from what NVML says and from the
//! configuration. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use tranche_api::{
    device::{
        Kind, MPS_CLIENTS, MPS_HEADROOM, PublishedDevice, Sharing, VOLTA, default_shares,
        device_name,
    },
    products,
    status::RuleStatus,
    topology::Topology,
    units::{Bytes, Capacity, MIN_SHARE},
};

use super::{
    devices::{Device, Inventory, problem},
    mps_trials::{TrialOutcome, TrialOutcomes},
};
use crate::{
    config::{Config, Rule, Scalar, SharingChoice},
    host::{
        gpu::{MigInstance, NvmlSnapshot, PhysicalGpu},
        mps::Protocol,
        root::DriverRoot,
    },
};

/// What the claims that are prepared on a device rely on. It holds until the last has gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuTenants {
    pub sharing: Sharing,
    /// What was booked for an exclusive claim, if the device has one.
    pub exclusive_memory: Option<Bytes>,
}

impl From<Sharing> for GpuTenants {
    fn from(sharing: Sharing) -> Self {
        Self {
            sharing,
            exclusive_memory: None,
        }
    }
}

pub type TenantsByUuid = BTreeMap<String, GpuTenants>;

/// What the decision needs besides NVML's snapshot.
pub struct InventoryInputs<'a> {
    pub node: &'a str,
    pub config: &'a Config,
    pub root: &'a DriverRoot,
    pub has_cgroup_v2: bool,
    /// Why MPS cannot be used on this node, if it cannot.
    pub no_mps: Option<String>,
    pub mps_trials: &'a TrialOutcomes,
    pub tenants: &'a TenantsByUuid,
    /// The text of NVIDIA's `mig-minors` file.
    pub mig_minors: &'a str,
    /// These two take a bus ID.
    pub pcie_root: &'a dyn Fn(&str) -> Option<String>,
    pub numa_node: &'a dyn Fn(&str) -> Option<u32>,
}

/// `busy_gpus` has the UUIDs of the GPUs on which a host process has been computing since the
/// driver started.
pub fn decide_inventory(
    snapshot: &NvmlSnapshot,
    inputs: &InventoryInputs,
    busy_gpus: &BTreeSet<String>,
) -> Inventory {
    let mut inventory = Inventory {
        root: Some(inputs.root.clone()),
        ..Inventory::default()
    };
    for (index, error) in &snapshot.unreadable {
        let message =
            format!("GPU {index} does not answer ({error}); see the kernel log for an XID");
        inventory.problems.push(problem("GpuUnreadable", message));
    }
    let mut gpus = Vec::new();
    for gpu in &snapshot.gpus {
        let decision = GpuDecision {
            snapshot,
            inputs,
            gpu,
            is_busy: busy_gpus.contains(&gpu.uuid),
        };
        decision.add_to(&mut inventory);
        gpus.push(decision.attributes());
    }
    check_rules(inputs, &gpus, &mut inventory);
    inventory
}

/// Only a rule that names this node has to match here. Any other may be meant for other nodes.
fn check_rules(inputs: &InventoryInputs, gpus: &[PublishedDevice], inventory: &mut Inventory) {
    for (index, rule) in inputs.config.gpus.iter().enumerate() {
        let status = RuleStatus {
            rule: rule.describe(index),
            matches: gpus.iter().any(|gpu| rule.matches(inputs.node, gpu)),
        };
        if !status.matches && rule.node.as_deref() == Some(inputs.node) {
            let present: Vec<String> = gpus
                .iter()
                .map(|gpu| format!("{} ({})", gpu.index, gpu.product_name))
                .collect();
            let message = format!(
                "{} matches no GPU of this node, which has {}; correct the rule, or remove it",
                status.rule,
                present.join(", ")
            );
            inventory.notices.push(problem("GpuRuleUnused", message));
        }
        inventory.gpu_rules.push(status);
    }
}

fn add_device(inventory: &mut Inventory, device: Device) {
    if inventory.device(&device.published.name).is_none() {
        inventory.devices.push(device);
        return;
    }
    let uuid = &device.published.uuid;
    let message = format!("{uuid} is not offered: another device's UUID starts the same");
    inventory.problems.push(problem("GpuNotOffered", message));
}

/// The decision about one physical GPU.
struct GpuDecision<'a> {
    snapshot: &'a NvmlSnapshot,
    inputs: &'a InventoryInputs<'a>,
    gpu: &'a PhysicalGpu,
    is_busy: bool,
}

impl GpuDecision<'_> {
    fn add_to(&self, inventory: &mut Inventory) {
        let rule = self
            .inputs
            .config
            .rule_for(self.inputs.node, &self.attributes());
        let mut is_fully_offered = !rule.is_excluded();
        if rule.is_excluded() {
            inventory.excluded_gpus += 1;
        } else {
            self.note_pending_sharing(&rule, inventory);
            for result in self.devices(&rule) {
                match result {
                    Ok(device) => add_device(inventory, device),
                    Err(reason) => {
                        is_fully_offered = false;
                        let PhysicalGpu { index, name, .. } = self.gpu;
                        let message = format!("GPU {index} ({name}) is not offered: {reason}");
                        inventory.problems.push(problem("GpuNotOffered", message));
                    }
                }
            }
        }
        if !is_fully_offered {
            self.add_devices_with_tenants(rule, inventory);
        }
    }

    fn note_pending_sharing(&self, rule: &Rule, inventory: &mut Inventory) {
        let (present, reason) = self.sharing(rule);
        if present != self.wanted_sharing(rule).0 {
            let name = device_name(Kind::Gpu, &self.gpu.uuid);
            let node = self.inputs.node;
            let message = format!(
                "the sharing of {name} {reason}; wait for that, or run kubectl tranche drain \
                 {node}/{name}"
            );
            inventory
                .notices
                .push(problem("SharingChangePending", message));
        }
    }

    /// Tenants stay watched even when a change of the configuration takes their GPU away.
    fn add_devices_with_tenants(&self, rule: Rule, inventory: &mut Inventory) {
        let rule = Rule {
            reserved_memory: None,
            ..rule
        };
        for device in self.devices(&rule).into_iter().flatten() {
            let has_tenants = self.inputs.tenants.contains_key(&device.published.uuid);
            if has_tenants && inventory.device(&device.published.name).is_none() {
                inventory.devices.push(device.unpublished());
            }
        }
    }

    /// Describes the GPU, without its capacity and its sharing.
    fn attributes(&self) -> PublishedDevice {
        let gpu = self.gpu;
        PublishedDevice {
            name: device_name(Kind::Gpu, &gpu.uuid),
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            product_name: gpu.name.clone(),
            brand: gpu.brand.clone(),
            architecture: products::architecture(gpu.compute_capability).into(),
            compute_capability: gpu.compute_capability,
            driver_version: self.snapshot.driver_version,
            cuda_driver_version: self.snapshot.cuda_version,
            sm_count: gpu.cores / products::cores_per_sm(gpu.compute_capability),
            pcie_root: (self.inputs.pcie_root)(&gpu.bus_id).unwrap_or_default(),
            pci_bus_id: gpu.bus_id.clone(),
            topology: Topology {
                // MIG instances cannot use NVLink.
                nvlink_group: gpu.nvlink_group.clone().filter(|_| gpu.instances.is_none()),
                pcie_switch: gpu.pcie_switch.clone(),
                numa_node: (self.inputs.numa_node)(&gpu.bus_id),
            },
            simulated: self.inputs.root.simulated,
            ..PublishedDevice::default()
        }
    }

    /// Returns the GPU itself or its MIG instances. An error is the reason why one is not offered.
    fn devices(&self, rule: &Rule) -> Vec<Result<Device, String>> {
        // A node's only GPU has the first device node. With more, a guess could hand out another's.
        let is_only_gpu = self.snapshot.gpus.len() + self.snapshot.unreadable.len() == 1;
        let Some(minor) = self.gpu.minor.or(is_only_gpu.then_some(0)) else {
            return vec![Err("NVML does not say which device node is its own".into())];
        };
        match self.gpu.instances.as_deref() {
            None => vec![self.whole_gpu(rule, minor)],
            Some([]) => {
                let reason = "it is in MIG mode and has no instance; create some, or turn MIG off";
                vec![Err(reason.into())]
            }
            Some(instances) => instances
                .iter()
                .map(|instance| self.mig_device(instance, minor))
                .collect(),
        }
    }

    fn tenants(&self) -> Option<&GpuTenants> {
        self.inputs.tenants.get(&self.gpu.uuid)
    }

    fn trial(&self) -> Option<&TrialOutcome> {
        self.inputs
            .mps_trials
            .get(&self.attributes(), Protocol::of(self.inputs.config))
    }

    fn whole_gpu(&self, rule: &Rule, minor: u32) -> Result<Device, String> {
        let usable = self.usable_memory(rule)?;
        let (sharing, mut sharing_reason) = self.sharing(rule);
        let awaits_mps_trial =
            self.wanted_sharing(rule).0 == Sharing::Mps && self.trial().is_none();
        if awaits_mps_trial {
            sharing_reason += "; the trial of MPS has yet to run";
        }
        let reserved_memory = rule.reserved_memory.map_or(Bytes(0), Scalar::get);
        let mut memory = usable - reserved_memory;
        if sharing == Sharing::Mps {
            memory = memory - MPS_HEADROOM;
        }
        memory = Bytes::mib(memory.floor_mib());
        if memory < MIN_SHARE {
            return Err(format!(
                "only {memory} of its {usable} is left after reservedMemory"
            ));
        }
        // The scheduler keeps shares off an exclusive claim's GPU only because no memory is left.
        // So the GPU must not grow while that claim is there.
        if let Some(booked) = self.tenants().and_then(|tenants| tenants.exclusive_memory) {
            memory = memory.min(booked);
        }
        let usual_shares = default_shares(self.gpu.compute_capability);
        let shares = rule.shares.map_or(
            usual_shares.max(self.inputs.config.replicas.get()),
            Scalar::get,
        );
        let total_memory = self.gpu.total_memory.max(usable);
        Ok(Device {
            published: PublishedDevice {
                sharing,
                capacity: Capacity {
                    memory,
                    sm_percent: 100,
                    shares,
                },
                total_memory,
                ..self.attributes()
            },
            nodes: vec![format!("nvidia{minor}")],
            total_memory,
            sharing_reason,
            no_cgroup_limit: self.no_cgroup_limit(),
            reserved_memory,
            is_released: false,
            awaits_mps_trial,
        })
    }

    fn usable_memory(&self, rule: &Rule) -> Result<Bytes, String> {
        let configured = rule.memory.map(Scalar::get);
        match (configured, self.gpu.usable_memory) {
            (Some(configured), Some(reported)) => Ok(configured.min(reported)),
            (Some(memory), None) | (None, Some(memory)) => Ok(memory),
            (None, None) => Err(format!(
                "NVML does not report its memory; give a size in driver.config.gpus, as in \
                 {{productName: {}, memory: 100Gi}}",
                self.gpu.name
            )),
        }
    }

    fn no_cgroup_limit(&self) -> Option<String> {
        if !self.inputs.config.cgroup_limits.get() {
            return Some("cgroupLimits is off".into());
        }
        if !self.gpu.cgroup_limits {
            let version = self.snapshot.driver_version;
            return Some(format!(
                "NVIDIA driver {version} has no cgroup memory limit; that needs 615 and cgroup v2"
            ));
        }
        (!self.inputs.has_cgroup_v2)
            .then(|| "the cgroup memory limit needs cgroup v2, and this node has v1".into())
    }

    /// Returns how the GPU is shared, and the reason.
    fn sharing(&self, rule: &Rule) -> (Sharing, String) {
        let (wanted, reason) = self.wanted_sharing(rule);
        let present = self
            .tenants()
            .map_or(Sharing::None, |tenants| tenants.sharing);
        if present == Sharing::None || present == wanted {
            return (wanted, reason);
        }
        let reason = format!(
            "changes to {} when its last share has gone",
            wanted.as_str()
        );
        (present, reason)
    }

    fn wanted_sharing(&self, rule: &Rule) -> (Sharing, String) {
        let choice = rule.sharing.unwrap_or(self.inputs.config.sharing);
        let capability = self.gpu.compute_capability;
        if choice == SharingChoice::Timeslice {
            return (Sharing::Timeslice, "configured".into());
        }
        if capability < VOLTA {
            let reason = format!(
                "MPS limits need compute capability 7.0, and this GPU has {}.{}",
                capability.major(),
                capability.minor()
            );
            return (Sharing::Timeslice, reason);
        }
        if let Some(reason) = &self.inputs.no_mps {
            return (Sharing::Timeslice, reason.clone());
        }
        if let Some(obstacle) = self.trial().and_then(TrialOutcome::obstacle)
            && !self.inputs.config.trusted_tenants.get()
        {
            return (Sharing::Timeslice, obstacle);
        }
        if choice == SharingChoice::Mps {
            return (Sharing::Mps, "configured".into());
        }
        let replicas = self.inputs.config.replicas.get();
        if replicas > MPS_CLIENTS && rule.shares.is_none() {
            let reason =
                format!("translate.replicas is {replicas}, and MPS serves {MPS_CLIENTS} clients");
            return (Sharing::Timeslice, reason);
        }
        if self.is_busy {
            let reason = "a host process was computing on it at start";
            return (Sharing::Timeslice, reason.into());
        }
        (Sharing::Mps, "the GPU and the driver support MPS".into())
    }

    fn mig_device(&self, instance: &MigInstance, minor: u32) -> Result<Device, String> {
        let gpu_instance = format!("gpu{minor}/gi{}", instance.gpu_instance);
        let compute_instance = format!("{gpu_instance}/ci{}", instance.compute_instance);
        Ok(Device {
            published: PublishedDevice {
                name: device_name(Kind::Mig, &instance.uuid),
                kind: Kind::Mig,
                uuid: instance.uuid.clone(),
                parent_uuid: self.gpu.uuid.clone(),
                profile: instance.profile.clone(),
                sm_count: instance.sm_count,
                total_memory: instance.memory,
                capacity: Capacity {
                    memory: instance.memory,
                    sm_percent: 100,
                    shares: 1,
                },
                ..self.attributes()
            },
            nodes: vec![
                format!("nvidia{minor}"),
                self.capability_node(&gpu_instance)?,
                self.capability_node(&compute_instance)?,
            ],
            total_memory: instance.memory,
            sharing_reason: "a MIG instance has one tenant".into(),
            ..Device::default()
        })
    }

    /// Finds the device node that gives access to a GPU instance or a compute instance.
    fn capability_node(&self, instance: &str) -> Result<String, String> {
        let key = format!("{instance}/access");
        let minor: u32 = self
            .inputs
            .mig_minors
            .lines()
            .find_map(|line| line.strip_prefix(&key)?.trim().parse().ok())
            .ok_or_else(|| format!("mig-minors has no line for {key}"))?;
        Ok(format!("nvidia-caps/nvidia-cap{minor}"))
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::device::Version;

    use super::*;

    fn t4() -> PhysicalGpu {
        PhysicalGpu {
            uuid: "GPU-1f3a9c20-0".into(),
            compute_capability: Version(7, 5, 0),
            minor: Some(2),
            usable_memory: Some(Bytes::mib(14912)),
            ..PhysicalGpu::default()
        }
    }

    #[derive(Default)]
    struct Case {
        config: &'static str,
        no_mps: bool,
        trial: Option<TrialOutcome>,
        is_busy: bool,
        tenants: Option<GpuTenants>,
    }

    fn configured(config: &'static str) -> Case {
        Case {
            config,
            ..Case::default()
        }
    }

    fn decide(gpu: PhysicalGpu, case: Case) -> Inventory {
        let tenants = case.tenants.map(|tenants| (gpu.uuid.clone(), tenants));
        let mut mps_trials = TrialOutcomes::default();
        if let Some(outcome) = case.trial {
            mps_trials.insert(&PublishedDevice::default(), Default::default(), outcome);
        }
        let inputs = InventoryInputs {
            mps_trials: &mps_trials,
            node: "n",
            config: &Config::parse(case.config.as_bytes()).unwrap(),
            root: &DriverRoot::default(),
            has_cgroup_v2: true,
            no_mps: case.no_mps.then(|| "the driver is too old".into()),
            tenants: &tenants.into_iter().collect(),
            mig_minors: "gpu2/gi1/access 12\ngpu2/gi1/ci0/access 13\ngpu2/gi11/access 99\n",
            pcie_root: &|_| None,
            numa_node: &|_| None,
        };
        let busy_gpus = case.is_busy.then(|| gpu.uuid.clone()).into_iter().collect();
        let snapshot = NvmlSnapshot {
            gpus: vec![gpu],
            ..NvmlSnapshot::default()
        };
        decide_inventory(&snapshot, &inputs, &busy_gpus)
    }

    fn published_mib(gpu: PhysicalGpu, case: Case) -> Option<u64> {
        let inventory = decide(gpu, case);
        let device = inventory.published().next()?;
        Some(device.capacity.memory.floor_mib())
    }

    #[test]
    fn auto_takes_mps_only_where_it_works() {
        let with_capability = |compute_capability| PhysicalGpu {
            compute_capability,
            ..t4()
        };
        let pascal = with_capability(Version(6, 1, 0));
        let with_mps_tenants = Case {
            tenants: Some(Sharing::Mps.into()),
            ..configured("sharing: timeslice")
        };
        for (gpu, case, expected) in [
            (t4(), Case::default(), Sharing::Mps),
            (with_capability(VOLTA), Case::default(), Sharing::Mps),
            (pascal, configured("sharing: mps"), Sharing::Timeslice),
            (
                t4(),
                Case {
                    no_mps: true,
                    ..Case::default()
                },
                Sharing::Timeslice,
            ),
            (
                t4(),
                Case {
                    is_busy: true,
                    ..Case::default()
                },
                Sharing::Timeslice,
            ),
            (t4(), with_mps_tenants, Sharing::Mps),
        ] {
            let device = &decide(gpu, case).devices[0];
            assert_eq!(
                device.published.sharing, expected,
                "{}",
                device.sharing_reason
            );
        }
    }

    #[test]
    fn after_a_failed_trial_only_trusted_tenants_get_mps() {
        let failed = || {
            Some(TrialOutcome {
                shm_failure: Some("error 205".into()),
                gate_failure: None,
            })
        };
        for (config, trial, sharing, reason) in [
            ("", None, Sharing::Mps, "has yet to run"),
            (
                "",
                Some(TrialOutcome::default()),
                Sharing::Mps,
                "support MPS",
            ),
            ("", failed(), Sharing::Timeslice, "share one /dev/shm"),
            (
                "sharing: mps",
                failed(),
                Sharing::Timeslice,
                "trustedTenants",
            ),
            (
                "trustedTenants: true",
                failed(),
                Sharing::Mps,
                "support MPS",
            ),
        ] {
            let awaits_trial = trial.is_none();
            let device = &decide(
                t4(),
                Case {
                    trial,
                    ..configured(config)
                },
            )
            .devices[0];
            assert_eq!(
                (device.published.sharing, device.awaits_mps_trial),
                (sharing, awaits_trial)
            );
            assert!(
                device.sharing_reason.contains(reason),
                "{}",
                device.sharing_reason
            );
        }
    }

    #[test]
    fn memory_is_what_tenants_can_really_have() {
        for (config, expected) in [
            ("", Some(14848)),
            ("gpus: [{reservedMemory: 2Gi}]", Some(12800)),
            ("gpus: [{memory: 100Gi}]", Some(14848)),
            ("gpus: [{reservedMemory: 20Gi}]", None),
            ("gpus: [{gpu: gpu-1f3a9c20, exclude: true}]", None),
        ] {
            assert_eq!(
                published_mib(t4(), configured(config)),
                expected,
                "{config}"
            );
        }
    }

    #[test]
    fn a_gpu_that_reports_no_memory_needs_a_configured_size() {
        let gpu = || PhysicalGpu {
            usable_memory: None,
            ..t4()
        };
        assert_eq!(
            published_mib(gpu(), configured("gpus: [{memory: 100Gi}]")),
            Some(102_336)
        );
        let problem = &decide(gpu(), Case::default()).problems[0];
        assert!(problem.message.contains("memory: 100Gi"));
    }

    #[test]
    fn a_gpu_does_not_grow_under_an_exclusive_claim() {
        let tenants = Some(GpuTenants {
            sharing: Sharing::None,
            exclusive_memory: Some(Bytes::mib(12800)),
        });
        for config in ["", "sharing: timeslice"] {
            assert_eq!(
                published_mib(
                    t4(),
                    Case {
                        tenants,
                        ..configured(config)
                    }
                ),
                Some(12800)
            );
        }
    }

    #[test]
    fn a_gpu_that_is_no_longer_offered_stays_listed_while_it_has_tenants() {
        for config in ["gpus: [{exclude: true}]", "gpus: [{reservedMemory: 20Gi}]"] {
            assert_eq!(decide(t4(), configured(config)).devices, []);
            let tenants = Some(Sharing::Mps.into());
            let inventory = decide(
                t4(),
                Case {
                    tenants,
                    ..configured(config)
                },
            );
            assert_eq!(inventory.devices.len(), 1, "{config}");
            assert_eq!(inventory.published().count(), 0, "{config}");
        }
    }

    #[test]
    fn a_gpu_in_mig_mode_offers_only_its_instances() {
        let with_instances = |instances| {
            let gpu = PhysicalGpu {
                instances: Some(instances),
                ..t4()
            };
            decide(gpu, Case::default()).devices
        };
        assert_eq!(with_instances(Vec::new()), []);

        let instance = MigInstance {
            uuid: "MIG-00000001".into(),
            gpu_instance: 1,
            ..MigInstance::default()
        };
        let devices = with_instances(vec![instance]);
        assert_eq!(devices.len(), 1);
        assert_eq!(
            devices[0].nodes,
            [
                "nvidia2",
                "nvidia-caps/nvidia-cap12",
                "nvidia-caps/nvidia-cap13"
            ]
        );
    }

    #[test]
    fn a_rule_for_this_node_that_matches_nothing_and_a_sharing_that_waits_are_noted() {
        let config = "gpus: [{sharing: timeslice}, {node: n, gpu: 3}, {node: other}]";
        let tenants = Some(Sharing::Mps.into());
        let inventory = decide(
            t4(),
            Case {
                tenants,
                ..configured(config)
            },
        );
        let matches: Vec<_> = inventory
            .gpu_rules
            .iter()
            .map(|rule| rule.matches)
            .collect();
        assert_eq!(matches, [true, false, false]);
        let reasons: Vec<_> = inventory
            .notices
            .iter()
            .map(|notice| &notice.reason)
            .collect();
        assert_eq!(reasons, ["SharingChangePending", "GpuRuleUnused"]);
    }
}
