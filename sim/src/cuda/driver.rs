//! The state of the simulated `libcuda.so.1` in one process: its devices, contexts and streams, and
//! its connections to the daemon.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tranche_api::units::Bytes;

use super::{
    mps_client::choose_role,
    records::{Block, Handle, Memory, Ordinal},
};
use crate::{
    hardware::context_size,
    version,
    visible::{CudaDevice, cuda_devices},
    wire::{
        Code, Connection, Engine, Node, Request, Role, Root,
        cuda_error::{
            INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, NOT_READY,
            SYSTEM_DRIVER_MISMATCH, UNKNOWN,
        },
    },
};

pub struct Driver {
    root: Root,
    role: Role,
    pub devices: Vec<CudaDevice>,
    /// The daemon charges memory to a connection, so the process has one for each device that it
    /// uses.
    open_devices: BTreeMap<Ordinal, OpenDevice>,
    contexts: BTreeMap<Handle, Context>,
    /// The context of each stream.
    pub streams: BTreeMap<Handle, Handle>,
    pub memory: Memory,
    last_handle: Handle,
    /// When the work that has been submitted ends. All streams share one queue.
    pub busy_until: Instant,
}

/// How often a process that is locked for a checkpoint tries its call again.
const LOCKED_POLL_INTERVAL: Duration = Duration::from_millis(10);

struct OpenDevice {
    connection: Connection,
    sm_count: u32,
    /// The memory that the daemon has granted on this connection.
    held: Bytes,
}

struct Context {
    device: Ordinal,
    size: Bytes,
    /// How often a primary context has been retained. It is 0 for any other context.
    retains: u32,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// The last entry is the thread's current context.
    pub static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn initialise() -> Result<(), Code> {
    let mut driver = DRIVER.lock();
    if driver.is_none() {
        *driver = Some(Driver::new()?);
    }
    Ok(())
}

/// Runs `action` on the state of the process. This fails until `cuInit` has been called.
pub fn with_driver<T>(action: impl FnOnce(&mut Driver) -> Result<T, Code>) -> Result<T, Code> {
    action(DRIVER.lock().as_mut().ok_or(NOT_INITIALIZED)?)
}

/// Other threads can go on making calls meanwhile.
pub fn wait_for_work() -> Result<(), Code> {
    let end = with_driver(|driver| Ok(driver.busy_until))?;
    thread::sleep(end.saturating_duration_since(Instant::now()));
    Ok(())
}

/// Returns 0 if the thread has no current context.
pub fn current_context() -> Handle {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

impl Driver {
    fn new() -> Result<Self, Code> {
        let root = Root::own()
            .filter(|root| root.has_device_node("nvidiactl"))
            .ok_or(NO_DEVICE)?;
        let node: Node = root.call(&Request::Node).map_err(|_| NO_DEVICE)?;
        if !version::matches_kernel_module(&node) {
            return Err(SYSTEM_DRIVER_MISMATCH);
        }
        let mut devices = cuda_devices(&root, &node.gpus);
        if devices.is_empty() {
            return Err(NO_DEVICE);
        }
        if !root.has_device_node("nvidia-uvm") {
            return Err(UNKNOWN);
        }
        Ok(Self {
            root,
            role: choose_role(&node, &mut devices)?,
            devices,
            open_devices: BTreeMap::new(),
            contexts: BTreeMap::new(),
            streams: BTreeMap::new(),
            memory: Memory::default(),
            // Small numbers stand for the default streams.
            last_handle: 0x1000,
            busy_until: Instant::now(),
        })
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 0x10;
        self.last_handle
    }

    pub fn device(&self, ordinal: Ordinal) -> Result<&CudaDevice, Code> {
        let index = usize::try_from(ordinal).map_err(|_| INVALID_DEVICE)?;
        self.devices.get(index).ok_or(INVALID_DEVICE)
    }

    pub fn total_memory(&self, ordinal: Ordinal) -> Result<Bytes, Code> {
        let device = self.device(ordinal)?.uuid.clone();
        let request = Request::TotalMemory { device };
        self.root.call(&request).map_err(|_| UNKNOWN)
    }

    /// Under MPS, a process that has a context sees only the SMs that it may use.
    pub fn sm_count(&self, ordinal: Ordinal) -> Result<u32, Code> {
        match self.open_devices.get(&ordinal) {
            Some(open_device) => Ok(open_device.sm_count),
            None => Ok(self.device(ordinal)?.sm_count),
        }
    }

    /// Connects to the daemon for this device, unless the process has done so already.
    fn open(&mut self, ordinal: Ordinal) -> Result<&mut OpenDevice, Code> {
        if !self.open_devices.contains_key(&ordinal) {
            let request = Request::Open {
                device: self.device(ordinal)?.uuid.clone(),
                role: self.role,
            };
            let mut connection = self.root.connect().map_err(|_| UNKNOWN)?;
            let sm_count = connection.call(&request, UNKNOWN)?;
            self.open_devices.insert(
                ordinal,
                OpenDevice {
                    connection,
                    sm_count,
                    held: Bytes(0),
                },
            );
        }
        self.open_devices.get_mut(&ordinal).ok_or(UNKNOWN)
    }

    /// Asks the daemon for memory on a device.
    pub fn acquire_memory(&mut self, ordinal: Ordinal, size: Bytes) -> Result<(), Code> {
        let open_device = self.open(ordinal)?;
        let result = open_device
            .connection
            .call(&Request::Allocate(size), UNKNOWN);
        if result.is_ok() {
            open_device.held = open_device.held + size;
        }
        self.close_if_unused(ordinal);
        result
    }

    pub fn release_memory(&mut self, ordinal: Ordinal, size: Bytes) {
        if let Some(open_device) = self.open_devices.get_mut(&ordinal) {
            open_device.held = open_device.held - size;
            // This fails if the context has an error. Its memory is then freed with the process.
            let _ = open_device
                .connection
                .call::<()>(&Request::Free(size), UNKNOWN);
        }
        self.close_if_unused(ordinal);
    }

    fn close_if_unused(&mut self, ordinal: Ordinal) {
        let open_device = self.open_devices.get(&ordinal);
        if open_device.is_some_and(|device| device.held == Bytes(0)) {
            self.open_devices.remove(&ordinal);
        }
    }

    pub fn device_of(&self, context: Handle) -> Result<Ordinal, Code> {
        self.contexts
            .get(&context)
            .map(|context| context.device)
            .ok_or(INVALID_CONTEXT)
    }

    pub fn current_device(&self) -> Result<Ordinal, Code> {
        self.device_of(current_context())
    }

    /// A default stream belongs to the thread's current context.
    pub fn context_of(&self, stream: Handle) -> Handle {
        self.streams
            .get(&stream)
            .copied()
            .unwrap_or_else(current_context)
    }

    /// Sends a request on the connection of the current context's device.
    pub fn call_in_context<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Code> {
        let ordinal = self.current_device()?;
        loop {
            match self.open(ordinal)?.connection.call(request, UNKNOWN) {
                Err(NOT_READY) => thread::sleep(LOCKED_POLL_INTERVAL),
                result => return result,
            }
        }
    }

    /// Sends a request that is about no context.
    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Code> {
        self.root.call(request)
    }

    pub fn submit(&mut self, engine: Engine, duration: Duration) -> Result<(), Code> {
        self.call_in_context::<()>(&Request::Work { engine, duration })?;
        self.busy_until = self.busy_until.max(Instant::now()) + duration;
        Ok(())
    }

    pub fn create_context(&mut self, device: Ordinal) -> Result<Handle, Code> {
        let compute_capability = self.device(device)?.compute_capability;
        let sm_count = self.open(device)?.sm_count;
        let size = context_size(compute_capability, sm_count);
        self.acquire_memory(device, size)?;
        let handle = self.new_handle();
        self.contexts.insert(
            handle,
            Context {
                device,
                size,
                retains: 0,
            },
        );
        Ok(handle)
    }

    pub fn destroy_context(&mut self, handle: Handle) -> Result<(), Code> {
        let context = self.contexts.remove(&handle).ok_or(INVALID_CONTEXT)?;
        self.free_blocks_of(handle);
        self.release_memory(context.device, context.size);
        Ok(())
    }

    fn free_blocks_of(&mut self, ended: Handle) {
        let is_own =
            |block: &Block| matches!(block, Block::OfContext { context, .. } if *context == ended);
        let blocks = &mut self.memory.blocks;
        let freed: Vec<_> = blocks.extract_if(.., |_, block| is_own(block)).collect();
        for (_, block) in freed {
            if let Block::OfContext { device, size, .. } = block {
                self.release_memory(device, size);
            }
        }
    }

    fn context(&mut self, handle: Handle) -> Result<&mut Context, Code> {
        self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)
    }

    pub fn primary_context(&self, device: Ordinal) -> Option<Handle> {
        let mut contexts = self.contexts.iter();
        contexts
            .find(|(_, context)| context.device == device && context.retains > 0)
            .map(|(handle, _)| *handle)
    }

    pub fn retain_primary(&mut self, device: Ordinal) -> Result<Handle, Code> {
        let handle = match self.primary_context(device) {
            Some(handle) => handle,
            None => self.create_context(device)?,
        };
        self.context(handle)?.retains += 1;
        Ok(handle)
    }

    pub fn release_primary(&mut self, device: Ordinal) -> Result<(), Code> {
        let handle = self.primary_context(device).ok_or(INVALID_CONTEXT)?;
        let context = self.context(handle)?;
        context.retains -= 1;
        if context.retains == 0 {
            self.destroy_context(handle)?;
        }
        Ok(())
    }

    pub fn reset_primary(&mut self, device: Ordinal) -> Result<(), Code> {
        match self.primary_context(device) {
            Some(handle) => self.destroy_context(handle),
            None => Ok(()),
        }
    }
}
