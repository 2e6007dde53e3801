//! Keeps a connection to the daemon for as long as this process has NVML open. It stands for the
//! open device nodes that keep a GPU from being reset, and the kernel module from being unloaded.

use parking_lot::Mutex;

use crate::{
    version,
    wire::{
        Code, Connection, Node, Request, Root,
        nvml_error::{DRIVER_NOT_LOADED, LIB_RM_VERSION_MISMATCH},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Attach {
    AllGpus,
    /// A GPU is attached only when the program asks for its handle.
    OnDemand,
}

struct Session {
    connection: Connection,
    /// NVML closes only when it has been shut down as often as it was started.
    starts: u32,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

pub fn open(attach: Attach) -> Result<(), Code> {
    let root = Root::own().filter(|root| root.has_device_node("nvidiactl"));
    let root = root.ok_or(DRIVER_NOT_LOADED)?;
    let node: Node = root.call(&Request::Node)?;
    if !version::matches_kernel_module(&node) {
        return Err(LIB_RM_VERSION_MISMATCH);
    }
    let mut session = SESSION.lock();
    let session = match &mut *session {
        Some(session) => session,
        None => {
            let mut connection = root.connect().map_err(|_| DRIVER_NOT_LOADED)?;
            connection.call::<()>(&Request::OpenNvml, DRIVER_NOT_LOADED)?;
            session.insert(Session {
                connection,
                starts: 0,
            })
        }
    };
    session.starts += 1;
    for (position, gpu) in node.gpus.iter().enumerate() {
        if attach == Attach::AllGpus && root.sees(gpu) {
            session.attach(position);
        }
    }
    Ok(())
}

pub fn attach(gpu: usize) {
    if let Some(session) = &mut *SESSION.lock() {
        session.attach(gpu);
    }
}

pub fn close() {
    SESSION.lock().take_if(|session| {
        session.starts -= 1;
        session.starts == 0
    });
}

impl Session {
    /// If the daemon has gone, the query that follows reports it.
    fn attach(&mut self, gpu: usize) {
        let _ = self
            .connection
            .call::<()>(&Request::Attach(gpu), DRIVER_NOT_LOADED);
    }
}
