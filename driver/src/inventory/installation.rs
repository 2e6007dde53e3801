//! One installation of NVIDIA's driver, for as long as the monitor follows it. It opens NVML, takes
//! inventories, and notices when the installation is replaced.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{
    decision::{InventoryInputs, TenantsByUuid},
    devices::Inventory,
    mps_probe::{self, MpsProbe},
    mps_trials::TrialOutcomes,
    tracker::{GpuIndexes, Observation, Tracker},
    unavailable::{Mismatch, Unavailable},
};
use crate::{
    config::Config,
    host::{
        filesystem::Host,
        mps,
        nvml::{self, Library, Loaded},
        root::{self, DriverRoot, Location},
    },
};

/// What has become of an installation's files.
pub enum Files {
    Unchanged,
    /// A package upgrade has replaced them, but the old kernel module is still loaded. Only the
    /// NVML that is already in memory works with it.
    Outdated(Mismatch),
    Replaced,
}

pub struct Installation {
    node: String,
    host: Host,
    config: Arc<Config>,
    location: Location,
    nvml: Loaded,
}

/// Takes one look at this machine's GPUs, and changes nothing.
pub fn look_once(node: &str, host: Host, config: Arc<Config>) -> Inventory {
    let look = || {
        let installation = Installation::find(node, &host, &config, false)?;
        let released = GpuIndexes::new();
        let library = installation.open_except(&released)?;
        let observation = Observation {
            snapshot: Some(library.snapshot().map_err(Unavailable::Nvml)?),
            released: &released,
            cordoned: &BTreeSet::new(),
            is_outdated: false,
        };
        let mut probe = installation.probe_mps();
        probe.wait_for_first_outcome();
        Ok(installation.take_inventory(
            &installation.root(),
            &mut Tracker::default(),
            observation,
            &probe,
            &TrialOutcomes::default(),
            &TenantsByUuid::new(),
        ))
    };
    look().unwrap_or_else(|reason: Unavailable| reason.into())
}

impl Installation {
    /// A missing driver is a problem only if the node has an NVIDIA card, or `had_driver` before.
    pub fn find(
        node: &str,
        host: &Host,
        config: &Arc<Config>,
        had_driver: bool,
    ) -> Result<Self, Unavailable> {
        let Some(location) = root::locate(host, config) else {
            if had_driver || host.has_nvidia_card() {
                return Err(Unavailable::NoDriver {
                    searched: root::searched_roots(config),
                });
            }
            return Err(Unavailable::NoGpu);
        };
        let nvml = Loaded::load(&host.local(location.nvml())).map_err(Unavailable::Nvml)?;
        Ok(Self {
            node: node.into(),
            host: host.clone(),
            config: config.clone(),
            location,
            nvml,
        })
    }

    /// The root is read each time, because some of its files can be installed after NVML.
    pub fn root(&self) -> DriverRoot {
        DriverRoot::read(&self.host, &self.config, &self.location)
    }

    pub fn files(&self) -> Files {
        let present = root::locate(&self.host, &self.config);
        if present.as_ref() == Some(&self.location) {
            return Files::Unchanged;
        }
        let files = present.as_ref().and_then(Location::version);
        let module = self.root().module_version(&self.host);
        let is_ours_loaded = module.is_some() && module.as_deref() == self.location.version();
        if is_ours_loaded && files != module.as_deref() {
            return Files::Outdated(Mismatch {
                files: files.map(Into::into),
                module,
            });
        }
        Files::Replaced
    }

    pub fn open_except(&self, released: &GpuIndexes) -> Result<Library, Unavailable> {
        let result = if released.is_empty() {
            self.nvml.open()
        } else {
            self.nvml.open_except(released)
        };
        result.map_err(|error| match error {
            nvml::Error::LibRmVersionMismatch => Unavailable::Outdated(Mismatch {
                files: self.location.version().map(Into::into),
                module: self.root().module_version(&self.host),
            }),
            error => Unavailable::Nvml(error),
        })
    }

    pub fn probe_mps(&self) -> MpsProbe {
        let host = self.host.clone();
        let config = self.config.clone();
        let location = self.location.clone();
        MpsProbe::start(mps_probe::BACKOFF, move || {
            mps::check_multi_user(&host, &DriverRoot::read(&host, &config, &location))
        })
    }

    pub fn take_inventory(
        &self,
        root: &DriverRoot,
        tracker: &mut Tracker,
        observation: Observation,
        probe: &MpsProbe,
        mps_trials: &TrialOutcomes,
        tenants: &TenantsByUuid,
    ) -> Inventory {
        let inputs = InventoryInputs {
            node: &self.node,
            config: &self.config,
            root,
            has_cgroup_v2: root.has_cgroup_v2(&self.host),
            no_mps: probe.error().map(ToString::to_string),
            mps_trials,
            tenants,
            mig_minors: &root.mig_minors(&self.host),
            pcie_root: &|bus_id| self.host.pcie_root(bus_id),
            numa_node: &|bus_id| root.numa_node(&self.host, bus_id),
        };
        tracker.observe(observation, &inputs, Instant::now())
    }
}
