//! What `libcuda.so.1` knows of its process: the devices, the contexts on them, and the streams.

use std::{cell::RefCell, collections::BTreeMap, env, path::Path};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tranche_api::units::Bytes;

use super::memory::Memory;
use crate::{
    hardware::context_size,
    mps::{self, Admission, Message},
    visible::{CudaDevice, cuda_devices, position},
    wire::{Code, Connection, Node, Request, Role, Root, cuda_error::*},
};

pub type Ordinal = i32;
/// A context, a stream, a pool or another object.
pub type Handle = u64;

pub struct Driver {
    root: Root,
    role: Role,
    pub devices: Vec<CudaDevice>,
    /// The daemon charges memory to a connection, so the process has one for each device that it
    /// uses.
    attached: BTreeMap<Ordinal, Attachment>,
    contexts: BTreeMap<Handle, Context>,
    /// The context of each stream.
    pub streams: BTreeMap<Handle, Handle>,
    pub memory: Memory,
    last_handle: Handle,
}

struct Attachment {
    connection: Connection,
    sm_count: u32,
    held: Bytes,
}

struct Context {
    device: Ordinal,
    size: Bytes,
    /// How often a primary context has been retained. 0 for another one.
    retains: u32,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// The last one is the thread's current context.
    pub static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn initialise() -> Result<(), Code> {
    let mut driver = DRIVER.lock();
    if driver.is_none() {
        *driver = Some(Driver::new()?);
    }
    Ok(())
}

pub fn with<T>(action: impl FnOnce(&mut Driver) -> Result<T, Code>) -> Result<T, Code> {
    action(DRIVER.lock().as_mut().ok_or(NOT_INITIALIZED)?)
}

pub fn current_context() -> Handle {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

/// Joins the MPS server if there is one, and keeps only its device.
fn choose_role(devices: &mut Vec<CudaDevice>) -> Result<Role, Code> {
    // Without a daemon the process silently runs without MPS, and so without limits.
    let Ok(mut control) = Connection::to(&mps::pipe_directory().join("control")) else {
        return Ok(Role::Plain);
    };
    let admission: Admission = control.call(&Message::Client, MPS_CONNECTION_FAILED)?;
    if admission
        .shared_file
        .is_some_and(|name| !Path::new("/dev/shm").join(name).exists())
    {
        return Err(MPS_CONNECTION_FAILED);
    }
    devices.retain(|device| device.uuid == admission.device);
    if devices.is_empty() {
        return Err(NO_DEVICE);
    }
    let own_percent = env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        .ok()
        .and_then(|text| mps::parse_percent(&text));
    let thread_percent = own_percent
        .unwrap_or(100.0)
        .min(admission.limits.thread_percent);
    let variable = env::var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").unwrap_or_default();
    let memory = memory_limit(&variable, devices, admission.limits.memory);
    Ok(Role::Client {
        server: admission.server,
        memory,
        thread_percent,
    })
}

/// The lower of the server's limit and the variable's. An entry for an unseen device removes both.
fn memory_limit(variable: &str, devices: &[CudaDevice], server: Option<Bytes>) -> Option<Bytes> {
    let mut limit = server;
    for (device, size) in variable
        .split(',')
        .filter_map(|entry| entry.split_once('='))
    {
        position(devices, device)?;
        limit = limit.into_iter().chain(mps::parse_memory(size)).min();
    }
    limit
}

impl Driver {
    fn new() -> Result<Self, Code> {
        let root = Root::own()
            .filter(|root| root.has_node("nvidiactl"))
            .ok_or(NO_DEVICE)?;
        let node: Node = root.call(&Request::Node).map_err(|_| NO_DEVICE)?;
        let mut devices = cuda_devices(&root, &node.gpus);
        if devices.is_empty() {
            return Err(NO_DEVICE);
        }
        if !root.has_node("nvidia-uvm") {
            return Err(UNKNOWN);
        }
        Ok(Self {
            root,
            role: choose_role(&mut devices)?,
            devices,
            attached: BTreeMap::new(),
            contexts: BTreeMap::new(),
            streams: BTreeMap::new(),
            memory: Memory::default(),
            // Small numbers stand for the default streams.
            last_handle: 0x1000,
        })
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 0x10;
        self.last_handle
    }

    pub fn device(&self, ordinal: Ordinal) -> Result<&CudaDevice, Code> {
        usize::try_from(ordinal)
            .ok()
            .and_then(|at| self.devices.get(at))
            .ok_or(INVALID_DEVICE)
    }

    pub fn total_memory(&self, ordinal: Ordinal) -> Result<Bytes, Code> {
        self.root
            .call(&Request::TotalMemory {
                device: self.device(ordinal)?.uuid.clone(),
            })
            .map_err(|_| UNKNOWN)
    }

    /// Under MPS, a process that has a context sees only the SMs that it may use.
    pub fn sm_count(&self, ordinal: Ordinal) -> Result<u32, Code> {
        let all = self.device(ordinal)?.sm_count;
        Ok(self
            .attached
            .get(&ordinal)
            .map_or(all, |attachment| attachment.sm_count))
    }

    fn attach(&mut self, ordinal: Ordinal) -> Result<&mut Attachment, Code> {
        if !self.attached.contains_key(&ordinal) {
            let open = Request::Open {
                device: self.device(ordinal)?.uuid.clone(),
                role: self.role,
            };
            let mut connection = self.root.connect().map_err(|_| UNKNOWN)?;
            let sm_count = connection.call(&open, UNKNOWN)?;
            self.attached.insert(
                ordinal,
                Attachment {
                    connection,
                    sm_count,
                    held: Bytes(0),
                },
            );
        }
        self.attached.get_mut(&ordinal).ok_or(UNKNOWN)
    }

    /// Takes memory of the device.
    pub fn take(&mut self, ordinal: Ordinal, size: Bytes) -> Result<(), Code> {
        let attachment = self.attach(ordinal)?;
        let result = attachment
            .connection
            .call(&Request::Allocate(size), UNKNOWN);
        if result.is_ok() {
            attachment.held = attachment.held + size;
        }
        self.detach_if_unused(ordinal);
        result
    }

    pub fn give_back(&mut self, ordinal: Ordinal, size: Bytes) {
        if let Some(attachment) = self.attached.get_mut(&ordinal) {
            attachment.held = attachment.held - size;
            // A context that has failed loses its memory when the process ends.
            let _ = attachment
                .connection
                .call::<()>(&Request::Free(size), UNKNOWN);
        }
        self.detach_if_unused(ordinal);
    }

    fn detach_if_unused(&mut self, ordinal: Ordinal) {
        self.attached
            .retain(|device, attachment| *device != ordinal || attachment.held > Bytes(0));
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

    pub fn context_of(&self, stream: Handle) -> Handle {
        self.streams
            .get(&stream)
            .copied()
            .unwrap_or_else(current_context)
    }

    pub fn call_in_context<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Code> {
        self.attach(self.current_device()?)?
            .connection
            .call(request, UNKNOWN)
    }

    pub fn create_context(&mut self, device: Ordinal) -> Result<Handle, Code> {
        let size = context_size(
            self.device(device)?.compute_capability,
            self.attach(device)?.sm_count,
        );
        self.take(device, size)?;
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
        self.give_back(context.device, context.size);
        Ok(())
    }

    pub fn primary_context(&self, device: Ordinal) -> Option<Handle> {
        let mut contexts = self.contexts.iter();
        contexts
            .find(|(_, context)| context.device == device && context.retains > 0)
            .map(|(handle, _)| *handle)
    }

    pub fn retain_primary(&mut self, device: Ordinal) -> Result<Handle, Code> {
        let handle = self
            .primary_context(device)
            .map_or_else(|| self.create_context(device), Ok)?;
        self.contexts
            .entry(handle)
            .and_modify(|context| context.retains += 1);
        Ok(handle)
    }

    pub fn release_primary(&mut self, device: Ordinal) -> Result<(), Code> {
        let handle = self.primary_context(device).ok_or(INVALID_CONTEXT)?;
        self.contexts
            .entry(handle)
            .and_modify(|context| context.retains -= 1);
        if self.primary_context(device).is_none() {
            self.destroy_context(handle)
        } else {
            Ok(())
        }
    }

    pub fn reset_primary(&mut self, device: Ordinal) -> Result<(), Code> {
        self.primary_context(device)
            .map_or(Ok(()), |handle| self.destroy_context(handle))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_lowers_the_limit_and_a_bad_entry_removes_it() {
        let devices = [CudaDevice {
            uuid: "GPU-a".into(),
            ..CudaDevice::default()
        }];
        let limit = |variable| memory_limit(variable, &devices, Some(Bytes::gib(2)));
        assert_eq!(
            [limit(""), limit("0=1G"), limit("GPU-a=8G")],
            [2, 1, 2].map(|gib| Some(Bytes::gib(gib)))
        );
        assert_eq!(limit("0=1G,1=1G"), None);
    }
}
