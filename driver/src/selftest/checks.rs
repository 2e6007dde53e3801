//! What the self-test tries. Each check returns what it saw, or fails with why.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tranche_api::{device::PublishedDevice, units::Bytes};

use super::{report::CannotRun, target::Target};
use crate::{
    enforce::shim::trial::Route,
    host::tenant::Tenant,
    mps::{Daemon, Launch, Protocol},
    nvml::{self, Library},
    root::{DriverRoot, Host},
};

const SMALL: Bytes = Bytes::gib(1);
const LARGE: Bytes = Bytes::gib(2);
const NOBODY: u32 = 65534;
/// The inode that Linux gives the host's PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Bench<'a> {
    pub host: &'a Host,
    pub root: &'a DriverRoot,
    pub nvml: &'a Library,
    pub gpu: &'a PublishedDevice,
    pub dir: &'a Path,
}

pub struct Mps {
    daemon: Daemon,
    server: u32,
    pub multi_user: bool,
}

fn yes_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.into()
}

impl Mps {
    pub fn route(&self, gpu_uuid: &str) -> Route {
        let environment = vec![(
            "CUDA_MPS_PIPE_DIRECTORY",
            self.daemon.control.pipe.display().to_string(),
        )];
        Route {
            gpu_uuid: gpu_uuid.into(),
            environment,
            shm: None,
        }
    }
}

impl<'a> Bench<'a> {
    /// `dir` is for temporary files.
    pub fn new(target: &'a Target, dir: &'a Path) -> Self {
        Self {
            host: &target.host,
            root: &target.root,
            nvml: &target.nvml,
            gpu: &target.device.offer,
            dir,
        }
    }

    fn libcuda(&self) -> Result<PathBuf> {
        Ok(self.host.local(
            self.root
                .library("libcuda.so.1")
                .context("the driver root has no libcuda.so.1")?,
        ))
    }

    /// A daemon of its own in `name`, whose clients get `LARGE` at most.
    pub fn mps(&self, name: &str) -> Result<Mps> {
        let dir = self.dir.join(name);
        fs::create_dir_all(&dir)
            .and_then(|()| fs::set_permissions(self.dir, fs::Permissions::from_mode(0o755)))?;
        let launch = Launch {
            host: self.host,
            root: self.root,
            dir: &dir,
            uuid: &self.gpu.uuid,
            shm: None,
            verbose: false,
        };
        let (daemon, multi_user) = match launch.multi_user(Protocol::V2) {
            Ok(daemon) => (daemon, true),
            Err(_) => (launch.start(Protocol::V2, &[])?, false),
        };
        daemon.control.set_ceiling(LARGE)?;
        if !nix::unistd::geteuid().is_root() {
            // Only root may ask for root's server. A first client starts the user's own.
            let environment = [(
                "CUDA_MPS_PIPE_DIRECTORY",
                daemon.control.pipe.display().to_string(),
            )];
            drop(Tenant::start(&self.libcuda()?, &environment, None)?);
            let (server, _) = daemon.control.server()?.context("no MPS server started")?;
            return Ok(Mps {
                server,
                daemon,
                multi_user,
            });
        }
        Ok(Mps {
            server: daemon.start_server(&self.gpu.uuid)?,
            daemon,
            multi_user,
        })
    }

    fn client(&self, mps: &Mps, limit: &str, percent: u32, uid: Option<u32>) -> Result<Tenant> {
        let environment = [
            (
                "CUDA_MPS_PIPE_DIRECTORY",
                mps.daemon.control.pipe.display().to_string(),
            ),
            ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limit.into()),
            ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percent.to_string()),
        ];
        Tenant::start(&self.libcuda()?, &environment, uid)
    }

    fn share(&self, mps: &Mps, memory: Bytes, percent: u32) -> Result<Tenant> {
        self.client(mps, &format!("0={}M", memory.floor_mib()), percent, None)
    }

    fn plain(&self) -> Result<Tenant> {
        let nowhere = self.dir.join("none").display().to_string();
        Tenant::start(
            &self.libcuda()?,
            &[
                ("CUDA_VISIBLE_DEVICES", self.gpu.uuid.clone()),
                ("CUDA_MPS_PIPE_DIRECTORY", nowhere),
            ],
            None,
        )
    }

    fn seen(&self, tenant: &Tenant) -> Result<nvml::Process> {
        let found = self
            .nvml
            .sample(&self.gpu.uuid)?
            .processes
            .into_iter()
            .find(|process| process.pid == tenant.pid());
        if found.is_none() && fs::metadata("/proc/self/ns/pid")?.ino() != HOST_PID_NAMESPACE {
            bail!(CannotRun(
                "NVML lists the host's PIDs; run this in the host's PID namespace".into()
            ));
        }
        found.context("NVML does not list the process")
    }

    pub fn cuda(&self) -> Result<String> {
        let mut tenant = self.plain()?;
        ensure!(
            tenant.allocates(Bytes::mib(256))?,
            "256Mi cannot be allocated"
        );
        ensure!(
            [0, tenant.sm_count].contains(&self.gpu.sm_count),
            "CUDA counts {} SMs, and discovery {}",
            tenant.sm_count,
            self.gpu.sm_count
        );
        Ok(format!(
            "allocated and wrote 256Mi; {} SMs",
            tenant.sm_count
        ))
    }

    pub fn accounting(&self) -> Result<String> {
        let mut tenant = self.plain()?;
        tenant.allocates(Bytes::mib(256))?;
        let used = self
            .seen(&tenant)?
            .used
            .memory_bytes
            .context("NVML gives no memory for the process, so the watchdog is blind")?;
        ensure!(
            used >= Bytes::mib(256),
            "NVML shows {used} for a process that holds 256Mi"
        );
        Ok(format!("NVML shows {used} for 256Mi and a context"))
    }

    pub fn mps_in_use(&self, mps: &Mps) -> Result<String> {
        let tenant = self.share(mps, SMALL, 100)?;
        let clients = mps.daemon.control.ask(
            &format!("get_client_list {}", mps.server),
            crate::mps::reply::pids,
        )?;
        ensure!(
            clients.contains(&tenant.pid()),
            "the process runs outside MPS"
        );
        ensure!(
            self.seen(&tenant)?.mps_client,
            "NVML does not list the process as an MPS client"
        );
        Ok(format!("the process is a client of server {}", mps.server))
    }

    pub fn memory_limit(&self, mps: &Mps) -> Result<String> {
        let mut tenant = self.share(mps, SMALL, 100)?;
        ensure!(
            tenant.allocates(Bytes::mib(256))?,
            "256Mi does not fit a limit of {SMALL}"
        );
        ensure!(
            !tenant.allocates(SMALL)?,
            "{SMALL} more was allocated under a limit of {SMALL}"
        );
        Ok(format!(
            "under {SMALL}, 256Mi fits and {SMALL} more does not"
        ))
    }

    pub fn sm_cap(&self, mps: &Mps) -> Result<String> {
        let (all, quarter) = (
            self.share(mps, SMALL, 100)?.sm_count,
            self.share(mps, SMALL, 25)?.sm_count,
        );
        ensure!(
            quarter <= (all / 4).max(2),
            "a 25% client sees {quarter} of {all} SMs"
        );
        Ok(format!("a 25% client sees {quarter} of {all} SMs"))
    }

    pub fn unequal_tenants(&self, mps: &Mps) -> Result<String> {
        let (mut small, mut large, size) = (
            self.share(mps, SMALL, 25)?,
            self.share(mps, LARGE, 50)?,
            Bytes::mib(1152),
        );
        ensure!(
            large.allocates(size)?,
            "{size} does not fit the {LARGE} tenant"
        );
        ensure!(!small.allocates(size)?, "{size} fits the {SMALL} tenant");
        ensure!(
            small.sm_count < large.sm_count,
            "both see {} SMs",
            small.sm_count
        );
        Ok(format!(
            "side by side, {size} fits {LARGE} and not {SMALL}; {} and {} SMs",
            large.sm_count, small.sm_count
        ))
    }

    pub fn second_uid(&self, mps: &Mps) -> Result<String> {
        let _first = self.share(mps, SMALL, 50)?;
        let mut other = self.client(mps, "0=1024M", 50, Some(NOBODY))?;
        ensure!(
            other.allocates(Bytes::mib(256))? && !other.allocates(SMALL)?,
            "UID {NOBODY} is not held to its limit"
        );
        Ok(format!("UID {NOBODY} runs beside root, within its limit"))
    }

    pub fn terminate_client(&self, mps: &Mps) -> Result<String> {
        let (mut victim, mut neighbour) =
            (self.share(mps, SMALL, 50)?, self.share(mps, SMALL, 50)?);
        mps.daemon
            .control
            .terminate_client(mps.server, victim.pid())?;
        let error = victim
            .allocates(Bytes::mib(1))
            .err()
            .context("the terminated client still works")?;
        ensure!(
            neighbour.allocates(Bytes::mib(1))?,
            "its neighbour cannot allocate"
        );
        Ok(format!("the neighbour runs on; for the client, {error}"))
    }

    pub fn bad_entry_lifts_ceiling(&self, mps: &Mps) -> Result<String> {
        self.client(mps, "0=1024M,7=1024M", 100, None)?
            .allocates(LARGE + Bytes::mib(128))
            .map(yes_no)
    }

    pub fn managed_memory_counts(&self, mps: &Mps) -> Result<String> {
        self.share(mps, SMALL, 100)?
            .allocates_managed(SMALL + Bytes::mib(128))
            .map(|fits| yes_no(!fits))
    }

    pub fn smallest_limit(&self, mps: &Mps) -> Result<String> {
        let works = |limit: &Bytes| {
            self.share(mps, *limit, 25)
                .and_then(|mut tenant| tenant.allocates(Bytes::mib(2)))
                .unwrap_or(false)
        };
        [128, 256, 512, 1024]
            .map(Bytes::mib)
            .into_iter()
            .find(works)
            .map(|limit| limit.to_string())
            .context("more than 1Gi")
    }

    pub fn per_server_replies(&self, mps: &Mps) -> Result<String> {
        let ask = |line: String| {
            mps.daemon
                .control
                .ask(&line, |reply| Some(format!("{line}: {:?}", reply.trim())))
        };
        Ok([
            ask(format!("get_active_thread_percentage {}", mps.server))?,
            ask("ps".into())?,
        ]
        .join("; "))
    }

    pub fn second_daemon_enforces(&self, mps: &Mps) -> Result<String> {
        let (_first, second) = (self.share(mps, SMALL, 100)?, self.mps("second")?);
        let held = !self
            .client(&second, "", 100, None)?
            .allocates(LARGE + Bytes::mib(128))?;
        Ok(yes_no(held))
    }

    /// Changes the compute mode, and puts it back.
    pub fn idle_server_keeps_others_out(&self) -> Result<String> {
        let former = self.nvml.compute_mode(&self.gpu.uuid)?;
        self.nvml
            .set_compute_mode(&self.gpu.uuid, nvml::EXCLUSIVE_PROCESS)?;
        let answer = self
            .mps("exclusive")
            .map(|_mps| yes_no(self.plain().is_err()));
        self.nvml.set_compute_mode(&self.gpu.uuid, former)?;
        answer
    }

    pub fn clients_survive_the_daemon(&self, mps: Mps) -> Result<String> {
        let mut tenant = self.share(&mps, SMALL, 100)?;
        kill(Pid::from_raw(mps.daemon.pid() as i32), Signal::SIGKILL)?;
        std::thread::sleep(std::time::Duration::from_millis(500));
        let answer = yes_no(tenant.allocates(Bytes::mib(1)).unwrap_or(false));
        drop((tenant, mps));
        Ok(answer)
    }
}
