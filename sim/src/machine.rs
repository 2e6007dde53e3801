//! The state of one node's GPUs, and the rules that the real driver applies to it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use serde::Serialize;
use serde_json::{Value, json};
use tranche_api::{
    device::{VOLTA, Version, default_shares},
    units::Bytes,
};

use crate::{
    hardware::Gpu,
    wire::{
        Code, Fault, GpuView, MemoryInfo, Node, Process, Request, Role, ServerView, cuda_error,
        nvml_error,
    },
};

const EXCLUSIVE_PROCESS: u32 = 3;
const SERVER_CONTEXT: Bytes = Bytes::mib(28);
const LOAD_WINDOW: Duration = Duration::from_secs(2);

/// The process at the other end of a connection.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub connection: u64,
    pub pid: u32,
    pub uid: u32,
    pub name: String,
    /// The last component of its cgroup, which is the same in every hierarchy.
    pub cgroup: String,
    pub inner: Option<(String, u32)>,
}

struct Context {
    owner: Caller,
    gpu: usize,
    device: String,
    role: Role,
    used: Bytes,
    /// The part of the device's SMs that it may use.
    reach: f64,
    work: VecDeque<(Instant, u64)>,
    /// A sticky error. For a server, it means FAULT.
    error: Option<Code>,
}

impl Context {
    fn is_client_of(&self, pid: u32) -> bool {
        matches!(self.role, Role::Client { server, .. } if server == pid)
    }
}

#[derive(Default)]
pub struct Machine {
    pub driver: String,
    pub gpus: Vec<Gpu>,
    pub hanging: bool,
    /// How long NVML takes to answer a query of a GPU.
    pub query_time: Duration,
    pid_namespace: String,
    ignore_limits: bool,
    bypasses_shim: bool,
    unsupported: Vec<String>,
    lost: BTreeSet<usize>,
    compute_modes: BTreeMap<usize, u32>,
    cgroup_limits: BTreeMap<(usize, String), Bytes>,
    contexts: BTreeMap<u64, Context>,
    events: Vec<(usize, u64)>,
}

fn reply(value: impl Serialize) -> Result<Value, Code> {
    Ok(json!(value))
}

impl Machine {
    pub fn new(driver: String, gpus: Vec<Gpu>, pid_namespace: String) -> Self {
        Self {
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
            }),
            Request::Gpu(gpu) => reply(self.view(gpu, now)?),
            Request::Event(number) => reply(self.events.get(number)),
            Request::Open { device, role } => reply(self.open(caller, device, role)?),
            Request::Allocate(size) => reply(self.allocate(caller.connection, size)?),
            Request::Free(size) => {
                let context = self.context(caller.connection)?;
                context.used = context.used - size;
                reply(())
            }
            Request::MemoryInfo => reply(self.memory_info(caller.connection)?),
            Request::TotalMemory { device } => reply(self.total_memory(&device, &caller.cgroup)?),
            Request::Synchronize => reply(self.context(caller.connection).map(drop)?),
            Request::Work { millis } => {
                let work = &mut self.context(caller.connection)?.work;
                work.retain(|(at, _)| now - *at < LOAD_WINDOW);
                work.push_back((now, millis.min(2000)));
                reply(())
            }
            Request::Server(pid) => {
                let faulted = self
                    .server(pid)
                    .ok_or(nvml_error::NOT_FOUND)?
                    .error
                    .is_some();
                reply(ServerView {
                    faulted,
                    clients: self.clients(pid).map(|client| client.owner.pid).collect(),
                })
            }
            Request::TerminateClient { server, client } => {
                let found = self
                    .contexts
                    .values_mut()
                    .find(|c| c.is_client_of(server) && c.owner.pid == client);
                let context = found.ok_or(cuda_error::INVALID_VALUE)?;
                context.error = Some(cuda_error::MPS_CLIENT_TERMINATED);
                context.work.clear();
                reply(())
            }
            _ if caller.uid != 0 => Err(nvml_error::NO_PERMISSION),
            Request::SetComputeMode { gpu, mode } => {
                self.present(gpu)?;
                reply(self.compute_modes.insert(gpu, mode).map(drop))
            }
            Request::CgroupLimit { gpu, cgroup, hard } => {
                reply(self.cgroup_limit(gpu, &cgroup, hard)?)
            }
            Request::Inject(fault) => reply(self.inject(fault)?),
        }
    }

    /// The process behind `connection` has gone.
    pub fn close(&mut self, connection: u64) {
        let Some(closed) = self.contexts.remove(&connection) else {
            return;
        };
        match closed.role {
            Role::Server => {
                let clients = self
                    .contexts
                    .values_mut()
                    .filter(|context| context.is_client_of(closed.owner.pid));
                clients.for_each(|client| client.error = Some(cuda_error::MPS_RPC_FAILURE));
            }
            // A server leaves FAULT only when its last client has gone.
            Role::Client { server, .. } if self.clients(server).next().is_none() => {
                let servers = self
                    .contexts
                    .values_mut()
                    .filter(|c| c.role == Role::Server && c.owner.pid == server);
                servers.for_each(|server| server.error = None);
            }
            _ => {}
        }
    }

    fn present(&self, gpu: usize) -> Result<&Gpu, Code> {
        let found = self.gpus.get(gpu).ok_or(nvml_error::INVALID_ARGUMENT)?;
        if self.lost.contains(&gpu) {
            Err(nvml_error::GPU_IS_LOST)
        } else {
            Ok(found)
        }
    }

    fn server(&self, pid: u32) -> Option<&Context> {
        self.contexts
            .values()
            .find(|context| context.role == Role::Server && context.owner.pid == pid)
    }

    fn clients(&self, server: u32) -> impl Iterator<Item = &Context> {
        self.contexts
            .values()
            .filter(move |context| context.is_client_of(server))
    }

    fn used(&self, by: impl Fn(&Context) -> bool) -> Bytes {
        self.contexts
            .values()
            .filter(|context| by(context))
            .map(|context| context.used)
            .sum()
    }

    fn context(&mut self, connection: u64) -> Result<&mut Context, Code> {
        let context = self
            .contexts
            .get_mut(&connection)
            .ok_or(cuda_error::INVALID_CONTEXT)?;
        context.error.map_or(Ok(context), Err)
    }

    fn view(&self, gpu: usize, now: Instant) -> Result<GpuView, Code> {
        let process = |context: &Context| {
            let busy: u64 = context
                .work
                .iter()
                .filter(|(at, _)| now - *at < LOAD_WINDOW)
                .map(|(_, ms)| ms)
                .sum();
            Process {
                pid: context.owner.pid,
                name: context.owner.name.clone(),
                device: context.device.clone(),
                role: context.role,
                used: context.used,
                sm_percent: ((busy as f64 / LOAD_WINDOW.as_millis() as f64).min(1.0)
                    * context.reach
                    * 100.0) as u32,
                inner: context.owner.inner.clone(),
            }
        };
        Ok(GpuView {
            gpu: self.present(gpu)?.clone(),
            compute_mode: self.compute_modes.get(&gpu).copied().unwrap_or(0),
            unsupported: self.unsupported.clone(),
            processes: self
                .contexts
                .values()
                .filter(|context| context.gpu == gpu)
                .map(process)
                .collect(),
        })
    }

    /// The GPU, usable memory and SM count behind a GPU's or an instance's UUID.
    fn locate(&self, device: &str) -> Result<(usize, Bytes, u32), Code> {
        let found = self.gpus.iter().enumerate().find_map(|(at, gpu)| {
            let instance = gpu
                .instances
                .iter()
                .find(|instance| instance.uuid == device);
            let whole =
                (gpu.uuid == device).then_some((at, gpu.total - gpu.reserved, gpu.sm_count));
            instance
                .map(|instance| (at, instance.memory, instance.sm_count))
                .or(whole)
        });
        found
            .filter(|(gpu, ..)| !self.lost.contains(gpu))
            .ok_or(cuda_error::NO_DEVICE)
    }

    fn open(&mut self, caller: &Caller, device: String, role: Role) -> Result<u32, Code> {
        let (gpu, _, all) = self.locate(&device)?;
        let compute_capability = self.gpus[gpu].compute_capability;
        let mut sms = all;
        if let Role::Client {
            server,
            thread_percent,
            ..
        } = role
        {
            if self
                .server(server)
                .ok_or(cuda_error::MPS_CONNECTION_FAILED)?
                .error
                .is_some()
            {
                return Err(cuda_error::MPS_SERVER_NOT_READY);
            }
            if self.clients(server).count() as u64 >= default_shares(compute_capability) {
                return Err(cuda_error::MPS_MAX_CLIENTS_REACHED);
            }
            if compute_capability >= VOLTA && !self.ignore_limits && thread_percent < 100.0 {
                sms = (2 * (f64::from(all) * thread_percent / 200.0) as u32).max(2);
            }
        } else if self.compute_modes.get(&gpu) == Some(&EXCLUSIVE_PROCESS)
            && self
                .contexts
                .values()
                .any(|other| other.gpu == gpu && !matches!(other.role, Role::Client { .. }))
        {
            return Err(cuda_error::DEVICE_UNAVAILABLE);
        }
        let (owner, reach) = (caller.clone(), f64::from(sms) / f64::from(all));
        let context = Context {
            owner,
            gpu,
            device,
            role,
            used: Bytes(0),
            reach,
            work: VecDeque::new(),
            error: None,
        };
        self.contexts.insert(caller.connection, context);
        let overhead = if role == Role::Server {
            SERVER_CONTEXT
        } else {
            Bytes(0)
        };
        self.allocate(caller.connection, overhead)
            .map(|()| sms)
            .inspect_err(|_| {
                self.contexts.remove(&caller.connection);
            })
    }

    /// The total is the card's, except under a cgroup limit.
    fn total_memory(&self, device: &str, cgroup: &str) -> Result<Bytes, Code> {
        let (gpu, usable, _) = self.locate(device)?;
        let limit = self
            .cgroup_limits
            .get(&(gpu, cgroup.to_owned()))
            .filter(|_| !self.ignore_limits);
        Ok(limit.map_or(usable, |limit| usable.min(*limit)))
    }

    /// Free is the least that the card, an MPS limit and a cgroup limit leave.
    fn memory_info(&mut self, connection: u64) -> Result<MemoryInfo, Code> {
        self.context(connection)?;
        let context = &self.contexts[&connection];
        let cgroup = &context.owner.cgroup;
        let (gpu, usable, _) = self.locate(&context.device)?;
        let on_card = usable - self.used(|other| other.device == context.device);
        let under_mps = match context.role {
            Role::Client {
                memory: Some(limit),
                ..
            } if self.gpus[gpu].compute_capability >= VOLTA => Some(limit - context.used),
            _ => None,
        };
        let in_cgroup = self.cgroup_limits.get(&(gpu, cgroup.clone())).map(|limit| {
            *limit - self.used(|other| other.gpu == gpu && other.owner.cgroup == *cgroup)
        });
        let limits = [under_mps, in_cgroup]
            .into_iter()
            .flatten()
            .filter(|_| !self.ignore_limits);
        Ok(MemoryInfo {
            free: limits.fold(on_card, Bytes::min),
            total: self.total_memory(&context.device, cgroup)?,
        })
    }

    fn allocate(&mut self, connection: u64, size: Bytes) -> Result<(), Code> {
        if size > self.memory_info(connection)?.free {
            return Err(cuda_error::OUT_OF_MEMORY);
        }
        let context = self.context(connection)?;
        context.used = context.used + size;
        Ok(())
    }

    fn cgroup_limit(
        &mut self,
        gpu: usize,
        path: &str,
        hard: Option<Bytes>,
    ) -> Result<(Bytes, Bytes), Code> {
        if Version::lenient(&self.driver).0 < 615 {
            return Err(nvml_error::FUNCTION_NOT_FOUND);
        }
        if !self.present(gpu)?.instances.is_empty()
            || self.unsupported.iter().any(|field| field == "cgroup")
        {
            return Err(nvml_error::NOT_SUPPORTED);
        }
        let key = (gpu, path.rsplit('/').next().unwrap_or_default().to_owned());
        self.cgroup_limits
            .extend(hard.map(|hard| (key.clone(), hard)));
        let used = self.used(|context| context.gpu == gpu && context.owner.cgroup == key.1);
        Ok((
            self.cgroup_limits
                .get(&key)
                .copied()
                .unwrap_or(Bytes(u64::MAX)),
            used,
        ))
    }

    fn inject(&mut self, fault: Fault) -> Result<(), Code> {
        if matches!(fault, Fault::Xid { gpu, .. } | Fault::Recover { gpu } | Fault::MpsFault { gpu } if gpu >= self.gpus.len())
        {
            return Err(nvml_error::INVALID_ARGUMENT);
        }
        match fault {
            Fault::Xid { gpu, xid } => {
                self.events.push((gpu, xid));
                if xid == 79 {
                    self.lost.insert(gpu);
                    let contexts = self
                        .contexts
                        .values_mut()
                        .filter(|c| c.gpu == gpu && c.role != Role::Server);
                    contexts.for_each(|context| context.error = Some(cuda_error::UNKNOWN));
                }
            }
            Fault::Recover { gpu } => drop(self.lost.remove(&gpu)),
            Fault::MpsFault { gpu } => {
                let servers = self
                    .contexts
                    .values_mut()
                    .filter(|c| c.gpu == gpu && c.role == Role::Server);
                servers.for_each(|server| server.error = Some(cuda_error::UNKNOWN));
            }
            Fault::Hang => self.hanging = true,
            Fault::Slow { millis } => self.query_time = Duration::from_millis(millis),
            Fault::IgnoreLimits => self.ignore_limits = true,
            Fault::BypassShim => self.bypasses_shim = true,
            Fault::Unsupported { field } => self.unsupported.push(field),
            Fault::Clear => {
                self.query_time = Duration::ZERO;
                (
                    self.hanging,
                    self.ignore_limits,
                    self.bypasses_shim,
                    self.unsupported,
                ) = Default::default()
            }
            Fault::Driver { version } => self.driver = version,
            Fault::Uninstall => {}
            Fault::Reboot => {
                let mut gpus = std::mem::take(&mut self.gpus);
                gpus.iter_mut()
                    .for_each(|gpu| gpu.minor = (gpu.minor + 1) % 64);
                *self = Self {
                    events: std::mem::take(&mut self.events),
                    ..Self::new(self.driver.clone(), gpus, self.pid_namespace.clone())
                };
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(
            [open(&mut a100, 2, QUARTER), open(&mut a100, 3, QUARTER)],
            [Ok(26), Ok(26)]
        );
        assert_eq!(
            a100.allocate(2, Bytes::mib(3073)),
            Err(cuda_error::OUT_OF_MEMORY)
        );
        assert_eq!(
            [
                a100.allocate(2, Bytes::gib(2)),
                a100.allocate(3, Bytes::gib(2))
            ],
            [Ok(()), Ok(())]
        );
    }

    #[test]
    fn free_follows_an_mps_limit_and_the_total_follows_only_a_cgroup_limit() {
        let mut t4 = machine("t4");
        let seen = |t4: &mut Machine, pid| {
            let MemoryInfo { free, total } = t4.memory_info(pid).unwrap();
            [free, total].map(Bytes::floor_mib)
        };
        open(&mut t4, 1, Role::Server).unwrap();
        open(&mut t4, 2, QUARTER).unwrap();
        open(&mut t4, 3, Role::Plain).unwrap();
        t4.allocate(2, Bytes::gib(1)).unwrap();
        assert_eq!(seen(&mut t4, 2), [2048, 14912]);
        assert_eq!(seen(&mut t4, 3), [14912 - 28 - 1024, 14912]);
        t4.cgroup_limits.insert((0, String::new()), Bytes::gib(4));
        assert_eq!(seen(&mut t4, 3), [4096 - 28 - 1024, 4096]);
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
