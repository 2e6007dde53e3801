//! Holds the state of one node's GPUs, and applies the rules of NVIDIA's driver to each request. It
//! does no I/O.

mod checkpoints;
mod faults;
mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::Serialize;
use serde_json::{Value, json};
use tranche_api::{
    device::{VOLTA, Version, default_shares},
    units::Bytes,
};

use self::work::WorkQueue;
use crate::{
    hardware::Gpu,
    wire::{
        Code, Condition, Engine, GpuView, MemoryInfo, Node, Process, Request, Role, ServerView,
        cuda_error, nvml_error,
    },
};

/// `NVML_COMPUTEMODE_EXCLUSIVE_PROCESS`.
const EXCLUSIVE_PROCESS: u32 = 3;
/// The GPU memory that an MPS server takes for itself.
const SERVER_CONTEXT: Bytes = Bytes::mib(28);
const ROOT_CGROUP: &str = "/sys/fs/cgroup";
const FIRST_BRANCH_WITH_CGROUP_LIMITS: u32 = 615;

/// The process at the other end of a connection.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub connection: u64,
    pub pid: u32,
    pub uid: u32,
    pub name: String,
    /// The last component of its cgroup, which is the same in every hierarchy.
    pub cgroup: String,
    pub pid_in_own_namespace: Option<(String, u32)>,
}

/// One process's use of one device. It lasts as long as its connection.
struct Context {
    owner: Caller,
    gpu: usize,
    /// The UUID of the GPU or the MIG instance.
    device: String,
    role: Role,
    used: Bytes,
    /// The part of the device's SMs that it may use.
    sm_fraction: f64,
    work: WorkQueue,
    /// What a checkpoint has moved to the host.
    parked: Bytes,
    /// Every later call fails with this error. An MPS server that has one is in the FAULT state.
    error: Option<Code>,
}

impl Context {
    fn is_server(&self, pid: u32) -> bool {
        self.role == Role::Server && self.owner.pid == pid
    }

    fn is_client_of(&self, pid: u32) -> bool {
        matches!(self.role, Role::Client { server, .. } if server == pid)
    }

    fn to_process(&self, now: Instant) -> Process {
        Process {
            pid: self.owner.pid,
            name: self.owner.name.clone(),
            device: self.device.clone(),
            role: self.role,
            used: self.used,
            sm_percent: (self.work.load(Engine::Sms, now) * self.sm_fraction * 100.0) as u32,
            encoder_percent: (self.work.load(Engine::VideoEncoder, now) * 100.0) as u32,
            inner: self.owner.pid_in_own_namespace.clone(),
        }
    }
}

/// A whole GPU or a MIG instance.
struct Device {
    /// The position in the node of the GPU that it is on.
    gpu: usize,
    usable_memory: Bytes,
    sm_count: u32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CgroupOnGpu {
    gpu: usize,
    cgroup: String,
}

impl CgroupOnGpu {
    fn new(gpu: usize, cgroup: &str) -> Self {
        Self {
            gpu,
            cgroup: cgroup.to_owned(),
        }
    }
}

struct XidEvent {
    gpu: usize,
    xid: u64,
}

/// A node's GPUs, the processes that use them, and the faults that have been injected.
#[derive(Default)]
pub struct Machine {
    /// The version of the loaded kernel module.
    pub driver: String,
    /// The version of the installed files, which the next reboot loads.
    installed: String,
    pub gpus: Vec<Gpu>,
    pub hanging: bool,
    /// How long NVML takes to answer a query of a GPU.
    pub query_time: Duration,
    pid_namespace: String,
    ignore_limits: bool,
    bypasses_shim: bool,
    has_new_mps_handshake: bool,
    unsupported: Vec<String>,
    /// The GPUs that have fallen off the bus.
    lost: BTreeSet<usize>,
    conditions: BTreeMap<usize, Condition>,
    skew: Bytes,
    /// For each connection that has NVML open, the GPUs that it has attached.
    nvml_users: BTreeMap<u64, BTreeSet<usize>>,
    compute_modes: BTreeMap<usize, u32>,
    cgroup_limits: BTreeMap<CgroupOnGpu, Bytes>,
    /// The key is the ID of the connection.
    contexts: BTreeMap<u64, Context>,
    events: Vec<XidEvent>,
}

fn reply(value: impl Serialize) -> Result<Value, Code> {
    Ok(json!(value))
}

impl Machine {
    pub fn new(driver: String, gpus: Vec<Gpu>, pid_namespace: String) -> Self {
        Self {
            installed: driver.clone(),
            driver,
            gpus,
            pid_namespace,
            ..Self::default()
        }
    }

    pub fn handle(
        &mut self,
        caller: &Caller,
        request: Request,
        now: Instant,
    ) -> Result<Value, Code> {
        match request {
            Request::Node => reply(Node {
                driver: self.driver.clone(),
                gpus: self.gpus.clone(),
                events: self.events.len(),
                pid_namespace: self.pid_namespace.clone(),
                bypasses_shim: self.bypasses_shim,
                has_new_mps_handshake: self.has_new_mps_handshake,
            }),
            Request::Gpu(gpu) => reply(self.view(gpu, now)?),
            Request::Event(number) => {
                let event = self.events.get(number);
                reply(event.map(|event| (event.gpu, event.xid)))
            }
            Request::OpenNvml => {
                self.nvml_users.entry(caller.connection).or_default();
                reply(())
            }
            Request::Attach(gpu) => {
                self.nvml_users
                    .entry(caller.connection)
                    .or_default()
                    .insert(gpu);
                reply(())
            }
            Request::ComputeModes => {
                let modes: Vec<_> = (0..self.gpus.len())
                    .map(|gpu| self.compute_mode(gpu))
                    .collect();
                reply(modes)
            }
            // Only the files change, and the daemon writes those.
            Request::LoadUvm => reply(()),
            Request::Open { device, role } => reply(self.open(caller, device, role)?),
            Request::Allocate(size) => reply(self.allocate(caller.connection, size)?),
            Request::Free(size) => {
                let context = self.context(caller.connection)?;
                context.used = context.used - size;
                reply(())
            }
            Request::MemoryInfo => reply(self.memory_info(caller.connection)?),
            Request::TotalMemory { device } => reply(self.total_memory(&device, &caller.cgroup)?),
            Request::Synchronize => {
                self.context(caller.connection)?;
                reply(())
            }
            Request::Checkpoint { pid, step } => reply(self.checkpoint(pid, step)?),
            Request::Work { engine, duration } => {
                self.context(caller.connection)?
                    .work
                    .push(engine, duration, now);
                reply(())
            }
            Request::Server(pid) => reply(self.server_view(pid)?),
            Request::TerminateClient { server, client } => {
                reply(self.terminate_client(server, client)?)
            }
            // Only root may make the remaining requests.
            _ if caller.uid != 0 => Err(nvml_error::NO_PERMISSION),
            Request::SetComputeMode { gpu, mode } => {
                self.gpu_on_bus(gpu)?;
                self.compute_modes.insert(gpu, mode);
                reply(())
            }
            Request::CgroupLimit { gpu, cgroup, hard } => {
                reply(self.cgroup_limit(gpu, &cgroup, hard)?)
            }
            Request::Inject(fault) => reply(self.inject(fault)?),
        }
    }

    /// Ends the context of a process whose connection has closed.
    pub fn close(&mut self, connection: u64) {
        self.nvml_users.remove(&connection);
        let Some(closed) = self.contexts.remove(&connection) else {
            return;
        };
        match closed.role {
            Role::Server => {
                let is_its_client = |context: &Context| context.is_client_of(closed.owner.pid);
                self.set_error(is_its_client, Some(cuda_error::MPS_RPC_FAILURE));
            }
            // A server leaves FAULT only when its last client has gone.
            Role::Client { server, .. } if self.clients(server).next().is_none() => {
                self.set_error(|context| context.is_server(server), None);
            }
            _ => {}
        }
    }

    fn set_error(&mut self, is_affected: impl Fn(&Context) -> bool, error: Option<Code>) {
        for context in self.contexts.values_mut() {
            if is_affected(context) {
                context.error = error;
            }
        }
    }

    fn gpu_on_bus(&self, gpu: usize) -> Result<&Gpu, Code> {
        let found = self.gpus.get(gpu).ok_or(nvml_error::INVALID_ARGUMENT)?;
        if self.lost.contains(&gpu) {
            return Err(nvml_error::GPU_IS_LOST);
        }
        Ok(found)
    }

    fn server(&self, pid: u32) -> Option<&Context> {
        self.contexts
            .values()
            .find(|context| context.is_server(pid))
    }

    fn clients(&self, server: u32) -> impl Iterator<Item = &Context> {
        self.contexts
            .values()
            .filter(move |context| context.is_client_of(server))
    }

    fn server_view(&self, pid: u32) -> Result<ServerView, Code> {
        let server = self.server(pid).ok_or(nvml_error::NOT_FOUND)?;
        Ok(ServerView {
            faulted: server.error.is_some(),
            clients: self.clients(pid).map(|client| client.owner.pid).collect(),
        })
    }

    fn terminate_client(&mut self, server: u32, client: u32) -> Result<(), Code> {
        let context = self
            .contexts
            .values_mut()
            .find(|context| context.is_client_of(server) && context.owner.pid == client)
            .ok_or(cuda_error::INVALID_VALUE)?;
        context.error = Some(cuda_error::MPS_CLIENT_TERMINATED);
        context.work = WorkQueue::default();
        Ok(())
    }

    fn memory_used(&self, is_counted: impl Fn(&Context) -> bool) -> Bytes {
        let counted = self.contexts.values().filter(|context| is_counted(context));
        counted.map(|context| context.used).sum()
    }

    fn memory_used_in_cgroup(&self, gpu: usize, cgroup: &str) -> Bytes {
        self.memory_used(|context| context.gpu == gpu && context.owner.cgroup == cgroup)
    }

    /// The context of a connection, or the error that the context has.
    fn context(&mut self, connection: u64) -> Result<&mut Context, Code> {
        let context = self
            .contexts
            .get_mut(&connection)
            .ok_or(cuda_error::INVALID_CONTEXT)?;
        match context.error {
            Some(error) => Err(error),
            None => Ok(context),
        }
    }

    fn compute_mode(&self, gpu: usize) -> u32 {
        self.compute_modes.get(&gpu).copied().unwrap_or(0)
    }

    fn view(&self, gpu: usize, now: Instant) -> Result<GpuView, Code> {
        let contexts = self.contexts.values().filter(|context| context.gpu == gpu);
        Ok(GpuView {
            gpu: self.gpu_on_bus(gpu)?.clone(),
            compute_mode: self.compute_mode(gpu),
            condition: self.conditions.get(&gpu).copied().unwrap_or_default(),
            skew: self.skew,
            unsupported: self.unsupported.clone(),
            processes: contexts.map(|context| context.to_process(now)).collect(),
        })
    }

    fn find_device(&self, uuid: &str) -> Result<Device, Code> {
        for (position, gpu) in self.gpus.iter().enumerate() {
            if self.lost.contains(&position) {
                continue;
            }
            if let Some(instance) = gpu.instances.iter().find(|instance| instance.uuid == uuid) {
                return Ok(Device {
                    gpu: position,
                    usable_memory: instance.memory,
                    sm_count: instance.sm_count,
                });
            }
            if gpu.uuid == uuid {
                return Ok(Device {
                    gpu: position,
                    usable_memory: gpu.total - gpu.reserved,
                    sm_count: gpu.sm_count,
                });
            }
        }
        Err(cuda_error::NO_DEVICE)
    }

    /// Gives the caller a context on a device, and returns the number of SMs that it may use.
    fn open(&mut self, caller: &Caller, uuid: String, role: Role) -> Result<u32, Code> {
        let device = self.find_device(&uuid)?;
        let sm_count = match role {
            Role::Client {
                server,
                thread_percent,
                ..
            } => self.admit_client(&device, server, thread_percent)?,
            Role::Plain | Role::Server if self.is_held_exclusively(device.gpu) => {
                return Err(cuda_error::DEVICE_UNAVAILABLE);
            }
            _ => device.sm_count,
        };
        let context = Context {
            owner: caller.clone(),
            gpu: device.gpu,
            device: uuid,
            role,
            used: Bytes(0),
            sm_fraction: f64::from(sm_count) / f64::from(device.sm_count),
            work: WorkQueue::default(),
            parked: Bytes(0),
            error: None,
        };
        self.contexts.insert(caller.connection, context);
        let overhead = if role == Role::Server {
            SERVER_CONTEXT
        } else {
            Bytes(0)
        };
        if let Err(error) = self.allocate(caller.connection, overhead) {
            self.contexts.remove(&caller.connection);
            return Err(error);
        }
        Ok(sm_count)
    }

    /// Checks that an MPS server can take another client, and returns the client's number of SMs.
    fn admit_client(
        &self,
        device: &Device,
        server_pid: u32,
        thread_percent: f64,
    ) -> Result<u32, Code> {
        let compute_capability = self.gpus[device.gpu].compute_capability;
        let server = self
            .server(server_pid)
            .ok_or(cuda_error::MPS_CONNECTION_FAILED)?;
        if server.error.is_some() {
            return Err(cuda_error::MPS_SERVER_NOT_READY);
        }
        if self.clients(server_pid).count() as u64 >= default_shares(compute_capability) {
            return Err(cuda_error::MPS_MAX_CLIENTS_REACHED);
        }
        let is_limited =
            compute_capability >= VOLTA && !self.ignore_limits && thread_percent < 100.0;
        if !is_limited {
            return Ok(device.sm_count);
        }
        // MPS gives out SMs in pairs, and at least one pair.
        let pairs = (f64::from(device.sm_count) * thread_percent / 200.0) as u32;
        Ok(2 * pairs.max(1))
    }

    /// Whether the GPU's compute mode allows only one process, and it has one.
    fn is_held_exclusively(&self, gpu: usize) -> bool {
        let is_exclusive = self.compute_modes.get(&gpu) == Some(&EXCLUSIVE_PROCESS);
        let mut contexts = self.contexts.values();
        is_exclusive
            && contexts.any(|context| {
                context.gpu == gpu && matches!(context.role, Role::Plain | Role::Server)
            })
    }

    /// CUDA reports the device's memory as the total, unless a cgroup limit is lower.
    fn total_memory(&self, uuid: &str, cgroup: &str) -> Result<Bytes, Code> {
        let device = self.find_device(uuid)?;
        match self
            .cgroup_limits
            .get(&CgroupOnGpu::new(device.gpu, cgroup))
        {
            Some(&limit) if !self.ignore_limits => Ok(device.usable_memory.min(limit)),
            _ => Ok(device.usable_memory),
        }
    }

    /// The free memory is the least of what the device, an MPS limit and a cgroup limit leave.
    fn memory_info(&mut self, connection: u64) -> Result<MemoryInfo, Code> {
        self.context(connection)?;
        let context = &self.contexts[&connection];
        let device = self.find_device(&context.device)?;
        let used_on_device = self.memory_used(|other| other.device == context.device);
        let mut free = device.usable_memory - used_on_device;
        if !self.ignore_limits {
            let limits = [
                self.free_under_mps_limit(context),
                self.free_under_cgroup_limit(context),
            ];
            free = limits.into_iter().flatten().fold(free, Bytes::min);
        }
        let total = self.total_memory(&context.device, &context.owner.cgroup)?;
        Ok(MemoryInfo { free, total })
    }

    fn free_under_mps_limit(&self, context: &Context) -> Option<Bytes> {
        let Role::Client { memory: limit, .. } = context.role else {
            return None;
        };
        if self.gpus[context.gpu].compute_capability < VOLTA {
            return None;
        }
        Some(limit? - context.used)
    }

    fn free_under_cgroup_limit(&self, context: &Context) -> Option<Bytes> {
        let cgroup = &context.owner.cgroup;
        let limit = self
            .cgroup_limits
            .get(&CgroupOnGpu::new(context.gpu, cgroup))?;
        Some(*limit - self.memory_used_in_cgroup(context.gpu, cgroup))
    }

    fn allocate(&mut self, connection: u64, size: Bytes) -> Result<(), Code> {
        if size > self.memory_info(connection)?.free {
            return Err(cuda_error::OUT_OF_MEMORY);
        }
        let context = self.context(connection)?;
        context.used = context.used + size;
        Ok(())
    }

    /// Sets a cgroup's limit if `hard` is given. Returns its limit and the memory that it uses.
    fn cgroup_limit(
        &mut self,
        gpu: usize,
        path: &str,
        hard: Option<Bytes>,
    ) -> Result<(Bytes, Bytes), Code> {
        if Version::lenient(&self.driver).major() < FIRST_BRANCH_WITH_CGROUP_LIMITS {
            return Err(nvml_error::FUNCTION_NOT_FOUND);
        }
        let has_mig = !self.gpu_on_bus(gpu)?.instances.is_empty();
        if has_mig || self.unsupported.iter().any(|field| field == "cgroup") {
            return Err(nvml_error::NOT_SUPPORTED);
        }
        // The root cgroup cannot have a limit, and a cgroup that has none does not answer.
        if path == ROOT_CGROUP {
            return Err(nvml_error::NOT_SUPPORTED);
        }
        let cgroup = path.rsplit('/').next().unwrap_or_default();
        let key = || CgroupOnGpu::new(gpu, cgroup);
        if let Some(hard) = hard {
            self.cgroup_limits.insert(key(), hard);
        }
        let limit = *self
            .cgroup_limits
            .get(&key())
            .ok_or(nvml_error::NOT_SUPPORTED)?;
        Ok((limit, self.memory_used_in_cgroup(gpu, cgroup)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Fault;

    fn machine(model: &str) -> Machine {
        Machine::new(
            "580.65.06".into(),
            crate::hardware::parse("n", model).unwrap(),
            String::new(),
        )
    }

    fn open(machine: &mut Machine, pid: u32, role: Role) -> Result<u32, Code> {
        let caller = Caller {
            connection: pid.into(),
            pid,
            ..Caller::default()
        };
        machine.open(&caller, machine.gpus[0].uuid.clone(), role)
    }

    const QUARTER: Role = Role::Client {
        server: 1,
        memory: Some(Bytes::gib(3)),
        thread_percent: 25.0,
    };

    #[test]
    fn limits_are_per_process() {
        let mut a100 = machine("a100");
        open(&mut a100, 1, Role::Server).unwrap();
        assert_eq!(open(&mut a100, 2, QUARTER), Ok(26));
        assert_eq!(open(&mut a100, 3, QUARTER), Ok(26));
        assert_eq!(
            a100.allocate(2, Bytes::mib(3073)),
            Err(cuda_error::OUT_OF_MEMORY)
        );
        assert_eq!(a100.allocate(2, Bytes::gib(2)), Ok(()));
        assert_eq!(a100.allocate(3, Bytes::gib(2)), Ok(()));
    }

    #[test]
    fn free_follows_an_mps_limit_and_the_total_follows_only_a_cgroup_limit() {
        let mut t4 = machine("t4");
        let free_and_total = |t4: &mut Machine, pid| {
            let MemoryInfo { free, total } = t4.memory_info(pid).unwrap();
            [free, total].map(Bytes::floor_mib)
        };
        open(&mut t4, 1, Role::Server).unwrap();
        open(&mut t4, 2, QUARTER).unwrap();
        open(&mut t4, 3, Role::Plain).unwrap();
        t4.allocate(2, Bytes::gib(1)).unwrap();
        assert_eq!(free_and_total(&mut t4, 2), [2048, 14912]);
        assert_eq!(free_and_total(&mut t4, 3), [14912 - 28 - 1024, 14912]);
        t4.cgroup_limits
            .insert(CgroupOnGpu::new(0, ""), Bytes::gib(4));
        assert_eq!(free_and_total(&mut t4, 3), [4096 - 28 - 1024, 4096]);
    }

    #[test]
    fn no_limit_works_before_volta() {
        let mut m4000 = machine("m4000");
        open(&mut m4000, 1, Role::Server).unwrap();
        assert_eq!(open(&mut m4000, 2, QUARTER), Ok(13));
        assert_eq!(m4000.allocate(2, Bytes::gib(6)), Ok(()));
    }

    #[test]
    fn in_exclusive_mode_whoever_comes_first_locks_the_other_out() {
        for (first, second) in [(Role::Server, Role::Plain), (Role::Plain, Role::Server)] {
            let mut t4 = machine("t4");
            t4.compute_modes.insert(0, EXCLUSIVE_PROCESS);
            open(&mut t4, 1, first).unwrap();
            assert_eq!(
                open(&mut t4, 2, second),
                Err(cuda_error::DEVICE_UNAVAILABLE)
            );
        }
    }

    #[test]
    fn a_faulted_server_refuses_clients_until_the_last_has_left() {
        let mut t4 = machine("t4");
        open(&mut t4, 1, Role::Server).unwrap();
        open(&mut t4, 2, QUARTER).unwrap();
        t4.inject(Fault::MpsFault { gpu: 0 }).unwrap();
        assert_eq!(
            open(&mut t4, 3, QUARTER),
            Err(cuda_error::MPS_SERVER_NOT_READY)
        );
        t4.close(2);
        assert_eq!(open(&mut t4, 3, QUARTER), Ok(10));
    }
}
