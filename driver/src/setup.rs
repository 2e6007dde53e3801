//! Puts on the node what a ledger entry needs, and takes it away again. Every step can be repeated.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tranche_api::{device::Sharing, text::stable_hash};

use crate::{
    cdi::{self, COMMON_NODES, Part, Supply},
    config::Config,
    enforce::shim::{self, Shim},
    failpoint, files, hook,
    inventory::{Device, Inventory},
    keeper::protocol::{self, Holder, Request, Running, Timesliced},
    ledger::{Access, Entry, Ledger},
    mps::{Namespace, Protocol},
    nvml,
    paths::{ClaimUid, Paths},
    root::{DriverRoot, Host},
};

/// Within the kubelet's 45 s.
const START_TIMEOUT: Duration = Duration::from_secs(35);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// All methods block, and expect the caller to hold the claim's lock.
pub struct Setup {
    pub paths: Paths,
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub shim: Shim,
    hook_command: OnceLock<Result<Vec<String>, String>>,
}

fn namespace(part: &Part) -> Namespace {
    let percent = part.grant.booked.sm_percent;
    Namespace {
        name: format!("s{:016x}", stable_hash(&part.name)),
        memory: part.grant.memory_limit(),
        sm_percent: if percent == 0 { 100 } else { percent },
        priority: part.grant.priority,
    }
}

impl Setup {
    pub fn new(paths: Paths, config: Arc<Config>) -> Self {
        Self {
            ledger: Ledger::new(&paths.plugin_dir(), &paths.run_dir),
            shim: Shim::new(paths.clone(), config.shim),
            paths,
            config,
            hook_command: OnceLock::new(),
        }
    }

    /// By GPU UUID: how its tenants share it. Holders count too, in case the ledger is lost.
    pub fn in_use(&self) -> BTreeMap<String, Sharing> {
        let mut in_use = self
            .ledger
            .lock()
            .map(|ledger| ledger.book().sharing())
            .unwrap_or_default();
        let holders: BTreeMap<_, _> = Holder::list(&self.paths)
            .unwrap_or_default()
            .into_iter()
            .collect();
        in_use.extend(holders.iter().filter_map(|(device, claim)| {
            Some((Holder::read(&self.paths, device, claim)?.uuid, Sharing::Mps))
        }));
        in_use
    }

    /// The command that sets hard limits on `device`, or why there is none.
    pub fn limit_hook(&self, device: &Device) -> Result<&[String], String> {
        device.no_cgroup_limit.clone().map_or(Ok(()), Err)?;
        let install = || {
            hook::install(&self.paths)
                .map_err(|error| format!("the hook cannot be installed: {error:#}"))
        };
        self.hook_command
            .get_or_init(install)
            .as_deref()
            .map_err(Clone::clone)
    }

    pub fn establish(&self, entry: &Entry, inventory: &Inventory) -> Result<()> {
        let why = || {
            inventory
                .problems
                .first()
                .map_or("no NVIDIA driver was found".into(), |problem| {
                    problem.message.clone()
                })
        };
        let root = inventory.root.as_ref().with_context(why)?;
        let host = Host(self.paths.host_root.clone());
        let present = |node: &str| host.local(&root.dev.join(node)).exists();
        let parts = cdi::parts(entry);
        let (mut daemons, mut supplies, mut gpus) = (BTreeMap::new(), Vec::new(), Vec::new());
        for part in &parts {
            let grant = &part.grant;
            let device = inventory.device(&grant.device).with_context(|| {
                format!("this node offers no device {} at present", grant.device)
            })?;
            if let Some(node) = COMMON_NODES[..2]
                .iter()
                .copied()
                .chain(device.nodes.iter().map(String::as_str))
                .find(|node| !present(node))
            {
                let path = root.dev.join(node);
                return Err(anyhow!(
                    "the node has no {}; run nvidia-modprobe -u -c=0 and nvidia-smi on it",
                    path.display()
                ));
            }
            let mut supply = Supply {
                nodes: device.nodes.clone(),
                total_memory: device.total_memory,
                sm_count: device.offer.sm_count,
                ..Supply::default()
            };
            if grant.access == Access::Mps {
                if !daemons.contains_key(&grant.device) {
                    daemons.insert(
                        grant.device.clone(),
                        self.hold(entry, &parts, device, root)?,
                    );
                }
                let (pipe, shm) = daemons[&grant.device].mounts(&self.paths, &namespace(part).name);
                ensure!(
                    pipe.join("control").exists(),
                    "MPS on {} has no pipe for this share; see this node's tranche-mps pod",
                    grant.device
                );
                supply.mps = Some((pipe, shm));
            } else if grant.opted_out_of_mps {
                self.allow_plain_processes(&entry.uid, device, root)?;
            } else if grant.access != Access::Admin
                && self.paths.daemons_dir().join(&grant.device).exists()
            {
                let still = self.sync(&grant.device, None, STOP_TIMEOUT)?;
                ensure!(
                    still.is_none(),
                    "MPS still runs on {}; the next attempt will find it stopped",
                    grant.device
                );
            }
            if grant.access.sharing().is_some() && !part.is_sum {
                let arguments =
                    hook::arguments(&root.nvml, &grant.uuid, grant.memory_limit(), &part.name);
                supply.limit_hook = self
                    .limit_hook(device)
                    .ok()
                    .map(|command| [command, &arguments].concat());
            }
            supplies.push((part.clone(), supply));
            gpus.push(device);
        }
        self.add_shim(entry, root, &gpus, &mut supplies)?;
        failpoint::pass(&self.paths, "prepare-after-mps");
        let common: Vec<String> = COMMON_NODES
            .into_iter()
            .filter(|node| present(node))
            .map(Into::into)
            .collect();
        files::write(
            &self.paths.cdi_file(&entry.uid),
            &serde_json::to_vec(&cdi::spec(root, &common, &supplies))?,
        )?;
        failpoint::pass(&self.paths, "prepare-after-cdi");
        Ok(())
    }

    /// `gpus` has the device of each of `supplies`.
    fn add_shim(
        &self,
        entry: &Entry,
        root: &DriverRoot,
        gpus: &[&Device],
        supplies: &mut [(Part, Supply)],
    ) -> Result<()> {
        let mut shares: Vec<_> = supplies
            .iter_mut()
            .zip(gpus)
            .filter(|((part, _), _)| part.grant.access.sharing().is_some())
            .collect();
        let inputs: Vec<_> = shares
            .iter()
            .map(|((part, supply), gpu)| shim::Share {
                part,
                gpu: &gpu.offer,
                supply,
            })
            .collect();
        let edits = self.shim.prepare(entry, root, &inputs)?;
        for (((_, supply), gpu), edits) in shares.iter_mut().zip(edits) {
            supply.cgroup_limit_expected = edits.context.is_none()
                && self.limit_hook(gpu).is_ok()
                && !hook::has_failed_on(&self.paths, &gpu.offer.uuid);
            supply.shim = edits;
        }
        Ok(())
    }

    /// Gets an MPS GPU into the default compute mode, for a claim that does without MPS.
    fn allow_plain_processes(
        &self,
        claim: &ClaimUid,
        device: &Device,
        root: &DriverRoot,
    ) -> Result<()> {
        let name = &device.offer.name;
        // The file comes first, so that a daemon that starts after the next line finds it.
        files::write(&Timesliced::path(&self.paths, name, claim), b"")?;
        if !self.paths.daemons_dir().join(name).exists() {
            return Ok(());
        }
        // A keeper of the first release knows nothing of these files, and stays for as long as its
        // node has shares.
        if self
            .sync(name, None, START_TIMEOUT)?
            .is_some_and(|running| !running.default_mode)
        {
            let nvml = nvml::Library::open(&Host(self.paths.host_root.clone()).local(&root.nvml))?;
            nvml.set_compute_mode(&device.offer.uuid, nvml::DEFAULT_MODE)
                .context("setting the compute mode")?;
        }
        Ok(())
    }

    fn hold(
        &self,
        entry: &Entry,
        parts: &[Part],
        device: &Device,
        root: &DriverRoot,
    ) -> Result<Running> {
        let name = &device.offer.name;
        let holder = Holder {
            uuid: device.offer.uuid.clone(),
            root: root.clone(),
            ceiling: device.offer.capacity.memory,
            protocol: if self.config.mps_protocol.0 == 3 {
                Protocol::V3
            } else {
                Protocol::V2
            },
            namespaces: parts
                .iter()
                .filter(|part| part.grant.device == *name && part.grant.access == Access::Mps)
                .map(namespace)
                .collect(),
        };
        files::write(
            &Holder::path(&self.paths, name, &entry.uid),
            &serde_json::to_vec(&holder)?,
        )?;
        failpoint::pass(&self.paths, "prepare-after-holder");
        self.sync(name, Some(entry.uid.clone()), START_TIMEOUT)?
            .with_context(|| format!("MPS on {name} did not start"))
    }

    fn sync(
        &self,
        device: &str,
        added: Option<ClaimUid>,
        timeout: Duration,
    ) -> Result<Option<Running>> {
        protocol::call(
            &self.paths,
            &Request::Sync {
                device: device.into(),
                added,
            },
            timeout,
        )
        .map_err(|error| anyhow!(error))
    }

    /// Needs neither NVML nor the keeper nor the API. The entry goes last, so the room stays booked
    /// until it is free.
    pub fn remove(&self, uid: &ClaimUid) -> Result<()> {
        files::remove(&self.paths.cdi_file(uid))?;
        failpoint::pass(&self.paths, "unprepare-after-cdi");
        for (device, _) in Holder::list(&self.paths)?
            .iter()
            .filter(|(_, claim)| claim == uid)
        {
            files::remove(&Holder::path(&self.paths, device, uid))?;
            failpoint::pass(&self.paths, "unprepare-after-holder");
            if let Err(error) = self.sync(device, None, STOP_TIMEOUT) {
                tracing::warn!(%uid, "{error:#}; the keeper will catch up by itself");
            }
        }
        // The keeper sees within seconds that it can take the GPU out of the default compute mode.
        for (device, _) in Timesliced::list(&self.paths)?
            .iter()
            .filter(|(_, claim)| claim == uid)
        {
            files::remove(&Timesliced::path(&self.paths, device, uid))?;
        }
        self.shim.unprepare(uid)?;
        hook::list(&self.paths)
            .iter()
            .filter(|(claim, _)| claim == uid)
            .try_for_each(|(_, path)| files::remove(path))?;
        failpoint::pass(&self.paths, "unprepare-after-mps");
        self.ledger.lock()?.remove(uid)?;
        failpoint::pass(&self.paths, "unprepare-after-ledger");
        Ok(())
    }
}
