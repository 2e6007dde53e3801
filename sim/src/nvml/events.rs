//! NVML's event sets, through which a caller waits for XID errors.

use std::{
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper_sys::bindings as sys;

use super::{
    handles::{Handle, call_daemon, gpu_handle, gpu_position, query, query_node},
    output::write_out,
};
use crate::{
    ffi::exports,
    wire::{
        Code, Request,
        nvml_error::{INVALID_ARGUMENT, TIMEOUT},
    },
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

struct EventSet {
    /// The number of the first of the node's events that this set has not read.
    next: usize,
    /// The positions of the GPUs that have been registered.
    gpus: Vec<usize>,
}

impl EventSet {
    /// The next event of a registered GPU, if one has happened.
    fn poll(&mut self) -> Result<Option<sys::nvmlEventData_t>, Code> {
        while let Some((gpu, xid)) =
            call_daemon::<Option<(usize, u64)>>(&Request::Event(self.next))?
        {
            self.next += 1;
            if self.gpus.contains(&gpu) {
                return Ok(Some(sys::nvmlEventData_t {
                    device: std::ptr::without_provenance_mut(gpu_handle(gpu)),
                    eventType: sys::nvmlEventTypeXidCriticalError.into(),
                    eventData: xid,
                    gpuInstanceId: u32::MAX,
                    computeInstanceId: u32::MAX,
                }));
            }
        }
        Ok(None)
    }
}

exports!(
    fn nvmlEventSetCreate(out: *mut Box<EventSet>) -> Result<(), Code> {
        let set = EventSet {
            next: query_node()?.events,
            gpus: Vec::new(),
        };
        write_out(out, Box::new(set))
    }

    // The box takes the set back from the caller, and frees it on return.
    fn nvmlEventSetFree(set: Option<Box<EventSet>>) -> Result<(), Code> {
        set.ok_or(INVALID_ARGUMENT)?;
        Ok(())
    }

    fn nvmlDeviceRegisterEvents(
        handle: Handle,
        _types: u64,
        set: Option<&mut EventSet>,
    ) -> Result<(), Code> {
        query(handle, "events")?;
        let set = set.ok_or(INVALID_ARGUMENT)?;
        set.gpus.push(gpu_position(handle));
        Ok(())
    }

    fn nvmlEventSetWait_v2(
        set: Option<&mut EventSet>,
        out: *mut sys::nvmlEventData_t,
        timeout_ms: u32,
    ) -> Result<(), Code> {
        let set = set.ok_or(INVALID_ARGUMENT)?;
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        loop {
            if let Some(event) = set.poll()? {
                return write_out(out, event);
            }
            let remaining = deadline
                .checked_duration_since(Instant::now())
                .ok_or(TIMEOUT)?;
            thread::sleep(remaining.min(POLL_INTERVAL));
        }
    }
);
