//! The Rust paths and names of the first release, for programs that were written against it. The
//! driver's own code uses none of them.
//!
//! Most are plain re-exports, which cannot warn that they are deprecated. A function whose
//! signature has changed has a wrapper here.
#![allow(deprecated)]

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use tranche_api::{
    device::{PublishedDevice, Sharing},
    event::InvolvedObject,
};

use crate::{
    claims::ledger::{Ledger, Locked, PreparedClaim, PreparedClaims},
    enforce::{
        mps::protocol::MpsServerStatus,
        watchdog::{Pod, Pods},
    },
    host::{
        mps::{Control, Error, reply::ServerState},
        paths::Paths,
    },
    inventory::{Device, Inventory},
};

pub use crate::{config::Scalar as Text, host::tenant};

pub mod cdi {
    use std::path::PathBuf;

    use tranche_api::units::Bytes;

    pub use crate::{
        claims::cdi::{CdiDevice as Part, Spec, cdi_devices as parts},
        enforce::mps::client::PIPE_DIR,
        host::device_nodes::COMMON_NODES,
    };
    use crate::{
        claims::cdi::{CompatLibraries, DeviceSetup, build_spec},
        enforce::mps::client::ClientDirs,
        host::root::DriverRoot,
        inventory::Device,
    };

    #[derive(Clone, Debug, Default)]
    pub struct Supply {
        pub nodes: Vec<String>,
        pub total_memory: Bytes,
        pub mps: Option<(PathBuf, PathBuf)>,
        pub limit_hook: Option<Vec<String>>,
    }

    #[deprecated]
    pub fn spec(root: &DriverRoot, common_nodes: &[String], parts: &[(Part, Supply)]) -> Spec {
        let to_gpu = |(_, supply): &(Part, Supply)| Device {
            nodes: supply.nodes.clone(),
            total_memory: supply.total_memory,
            ..Device::default()
        };
        let gpus: Vec<Device> = parts.iter().map(to_gpu).collect();
        let mut devices = Vec::new();
        for ((part, supply), gpu) in parts.iter().zip(&gpus) {
            let mut device = DeviceSetup::new(part.clone(), gpu);
            if let Some((pipe, shm)) = supply.mps.clone() {
                ClientDirs { pipe, shm }.add_to(&mut device.edits, &part.grant);
            }
            if let Some(command) = supply.limit_hook.clone() {
                device.edits.add_hook("createRuntime", command);
            }
            devices.push(device);
        }
        let common_nodes: Vec<&str> = common_nodes.iter().map(String::as_str).collect();
        build_spec(root, &common_nodes, CompatLibraries::Covered, devices)
    }
}

pub mod grant {
    pub use crate::claims::allocation::{
        InvalidAllocation as Refusal, is_current, results, to_prepared_claim as entry,
    };
}

pub mod hook {
    use std::{collections::BTreeMap, path::PathBuf};

    pub use crate::enforce::cgroup::{
        hook::{Options, arguments, run},
        install::install,
        records::Record,
    };
    use crate::{
        enforce::cgroup::records::RecordFile,
        host::paths::{ClaimUid, Paths},
    };

    #[deprecated]
    pub fn list(paths: &Paths) -> Vec<(ClaimUid, PathBuf)> {
        let files = RecordFile::list(paths).unwrap_or_default();
        files
            .into_iter()
            .map(|file| (file.claim, file.path))
            .collect()
    }

    #[deprecated]
    pub fn outcomes(paths: &Paths) -> BTreeMap<ClaimUid, Result<(), String>> {
        let mut outcomes = BTreeMap::new();
        for file in RecordFile::list(paths).unwrap_or_default() {
            let Some(record) = file.read() else { continue };
            let outcome = outcomes.entry(file.claim).or_insert(Ok(()));
            if let Some(error) = record.error {
                *outcome = Err(error);
            }
        }
        outcomes
    }
}

/// `crate::inventory` exports these again.
pub mod inventory {
    use std::collections::BTreeMap;

    use tranche_api::device::Sharing;

    pub use crate::host::gpu::{
        MigInstance as Instance, NvmlSnapshot as Survey, PhysicalGpu as Card,
    };
    use crate::{
        config::Config,
        host::root::DriverRoot,
        inventory::{Inventory, InventoryInputs, decide_inventory},
    };

    pub struct Circumstances<'a> {
        pub node: &'a str,
        pub config: &'a Config,
        pub root: &'a DriverRoot,
        pub mps: &'a Result<(), String>,
        pub busy_at_start: &'a BTreeMap<String, bool>,
        pub in_use: &'a BTreeMap<String, Sharing>,
        pub mig_minors: &'a str,
        pub pcie_root: &'a dyn Fn(&str) -> Option<String>,
    }

    #[deprecated]
    pub fn decide(survey: &Survey, with: &Circumstances) -> Inventory {
        let inputs = InventoryInputs {
            node: with.node,
            config: with.config,
            root: with.root,
            has_cgroup_v2: true,
            no_mps: with.mps.clone().err(),
            tenants: &super::to_tenants(with.in_use.clone()),
            mig_minors: with.mig_minors,
            pcie_root: with.pcie_root,
        };
        let busy = with.busy_at_start.iter().filter(|(_, is_busy)| **is_busy);
        decide_inventory(
            survey,
            &inputs,
            &busy.map(|(uuid, _)| uuid.clone()).collect(),
        )
    }
}

fn to_tenants(in_use: BTreeMap<String, Sharing>) -> crate::inventory::TenantsByUuid {
    in_use
        .into_iter()
        .map(|(uuid, sharing)| (uuid, sharing.into()))
        .collect()
}

pub mod keeper {
    pub use crate::enforce::mps::keeper::run;

    pub mod protocol {
        use std::time::Duration;

        use serde::de::DeserializeOwned;

        pub use crate::enforce::mps::protocol::{
            MpsRequest as Holder, MpsRestart as Incident, MpsServerStatus as Running, Request,
            receive, send,
        };
        use crate::{enforce::mps::protocol::call_keeper, host::paths::Paths};

        #[deprecated]
        pub fn call<T: DeserializeOwned>(
            paths: &Paths,
            request: &Request,
            timeout: Duration,
        ) -> Result<T, String> {
            call_keeper(paths, request, timeout).map_err(|error| error.to_string())
        }
    }
}

pub mod kubelet {
    pub use crate::serve::kubelet::{Sockets, dra_socket, proto::dra};
}

pub mod ledger {
    pub use crate::claims::ledger::{
        Access, Ledger, Locked, NoRoom, PreparedClaim as Entry, PreparedClaims as Book,
        PreparedDevice as Grant,
    };
}

pub mod monitor {
    use std::{collections::BTreeMap, sync::Arc};

    use tranche_api::device::Sharing;

    pub use crate::inventory::InventoryReceiver;
    use crate::{
        config::Config,
        host::filesystem::Host,
        inventory::{Inventory, look_once},
    };

    #[deprecated]
    pub struct Monitor(Box<dyn FnMut() -> Inventory + Send>);

    impl Monitor {
        pub fn new(
            node: &str,
            host: Host,
            config: Arc<Config>,
            in_use: impl Fn() -> BTreeMap<String, Sharing> + Send + 'static,
        ) -> Self {
            let node = node.to_owned();
            Self(Box::new(move || {
                look_once(
                    &node,
                    host.clone(),
                    config.clone(),
                    &super::to_tenants(in_use()),
                )
            }))
        }

        pub fn discover(&mut self) -> Inventory {
            (self.0)()
        }
    }
}

pub mod mps {
    pub use crate::host::{
        child::wait,
        mps::{Control, Daemon, Error, Launch, Namespace, Protocol, SERVER, reply},
    };
    use crate::host::{filesystem::Host, mps::check_multi_user, root::DriverRoot};

    #[deprecated]
    pub fn probe(host: &Host, root: &DriverRoot) -> Result<(), String> {
        check_multi_user(host, root).map_err(|error| error.to_string())
    }
}

pub mod paths {
    pub use crate::host::paths::{ClaimUid, Paths};
}

pub mod plugin {
    pub use crate::serve::plugin::{Options, run};
}

pub mod publish {
    pub use crate::inventory::publish::{keep_published, probe, sync};
}

pub mod report {
    use serde_json::Value;

    pub use crate::{
        claims::{api::write_status, status::refusal},
        events::send as event,
    };
    use crate::{
        claims::{
            enforcer::EnforcementStatus,
            ledger::{PreparedClaim, PreparedDevice},
            status,
        },
        config::WatchdogMode,
        enforce::{mps, mps::protocol::MpsServerStatus, watchdog},
    };

    #[derive(Clone, Debug, PartialEq)]
    pub struct Means {
        pub watchdog: WatchdogMode,
        pub mps: Option<MpsServerStatus>,
        pub cgroup: Option<Result<(), String>>,
    }

    #[deprecated]
    pub fn prepared(
        entry: &PreparedClaim,
        node: &str,
        means: impl Fn(&PreparedDevice) -> Means,
    ) -> Value {
        status::prepared(entry, node, |share| {
            let means = means(share);
            let cgroup = match means.cgroup {
                Some(Ok(())) => EnforcementStatus::holding_memory("cgroup"),
                Some(Err(reason)) => EnforcementStatus::inactive(reason),
                None => EnforcementStatus::default(),
            };
            vec![
                cgroup,
                mps::server_status(share, means.mps),
                watchdog::enforcement_status(means.watchdog),
            ]
        })
    }
}

pub mod root {
    pub use crate::host::{
        filesystem::Host,
        root::{DriverRoot, Library, Location, MPS_CONTROL, locate, searched_roots, triplet},
    };
}

pub mod watchdog {
    pub use crate::enforce::watchdog::{DeviceReading, Pod, Pods, Readings};

    pub mod cgroup {
        use crate::host::process;
        pub use crate::host::process::cgroup_path as own_path;

        #[deprecated]
        pub fn container_ids(file: &str) -> impl Iterator<Item = &str> {
            process::container_ids(own_path(file).unwrap_or_default())
        }

        /// The start time is the 20th field after the command, which ends at the last bracket.
        #[deprecated]
        pub fn start_time(stat: &str) -> Option<u64> {
            stat.rsplit_once(')')?
                .1
                .split_whitespace()
                .nth(19)?
                .parse()
                .ok()
        }
    }
}

#[doc(hidden)]
impl Control {
    #[deprecated]
    pub fn server(&self) -> Result<Option<(u32, ServerState)>, Error> {
        Ok(self.server_info()?.map(|server| (server.pid, server.state)))
    }
}

#[doc(hidden)]
impl Device {
    #[deprecated]
    pub fn card(&self) -> &str {
        self.gpu_uuid()
    }
}

#[doc(hidden)]
impl Inventory {
    #[deprecated]
    pub fn offers(&self) -> Vec<PublishedDevice> {
        self.published().cloned().collect()
    }
}

#[doc(hidden)]
impl Ledger {
    #[deprecated]
    pub fn entries(&self) -> Vec<Arc<PreparedClaim>> {
        let claims = self
            .lock()
            .map(|ledger| ledger.claims().entries().cloned().collect());
        claims.unwrap_or_default()
    }
}

#[doc(hidden)]
impl Locked<'_> {
    #[deprecated]
    pub fn book(&self) -> &PreparedClaims {
        self.claims()
    }
}

#[doc(hidden)]
impl MpsServerStatus {
    #[deprecated]
    pub fn mounts(&self, paths: &Paths, namespace: &str) -> (PathBuf, PathBuf) {
        let dirs = self.client_dirs(paths, namespace);
        (dirs.pipe, dirs.shm)
    }
}

#[doc(hidden)]
impl Pod {
    #[deprecated]
    pub fn subject(&self) -> InvolvedObject {
        self.involved_object()
    }
}

#[doc(hidden)]
impl Pods {
    #[deprecated]
    pub fn all(&self) -> Vec<Arc<Pod>> {
        self.listed().unwrap_or_default()
    }

    #[deprecated]
    pub fn users_of(&self, entry: &PreparedClaim) -> Vec<Arc<Pod>> {
        self.all()
            .into_iter()
            .filter(|pod| pod.uses(entry))
            .collect()
    }
}

#[doc(hidden)]
impl PreparedClaim {
    #[deprecated]
    pub fn decode(file: &[u8]) -> Result<Self, String> {
        Self::parse(file).map_err(|error| error.to_string())
    }
}

#[doc(hidden)]
impl PreparedClaims {
    #[deprecated]
    pub fn sharing(&self) -> BTreeMap<String, Sharing> {
        let devices = self.entries().flat_map(|claim| claim.booking());
        devices
            .map(|device| {
                (
                    device.uuid.clone(),
                    device.gpu_sharing().unwrap_or(Sharing::None),
                )
            })
            .collect()
    }
}
