//! Makes a CUDA process a client of the MPS server, if there is one, and works out the limits that
//! apply to it.

use std::{env, path::Path};

use tranche_api::units::Bytes;

use crate::{
    mps::{
        limits::{parse_memory, parse_percent},
        protocol::{Admission, Message, pipe_directory},
    },
    visible::{CudaDevice, position},
    wire::{
        Code, Connection, Role,
        cuda_error::{MPS_CONNECTION_FAILED, NO_DEVICE},
    },
};

/// Joins the MPS server if there is one. A client keeps only the server's device in `devices`.
pub fn choose_role(devices: &mut Vec<CudaDevice>) -> Result<Role, Code> {
    // Without a daemon the process silently runs without MPS, and so without limits.
    let Ok(mut control) = Connection::to(&pipe_directory().join("control")) else {
        return Ok(Role::Plain);
    };
    let admission: Admission = control.call(&Message::Client, MPS_CONNECTION_FAILED)?;
    if let Some(name) = &admission.shared_file
        && !Path::new("/dev/shm").join(name).exists()
    {
        return Err(MPS_CONNECTION_FAILED);
    }
    devices.retain(|device| device.uuid == admission.device);
    if devices.is_empty() {
        return Err(NO_DEVICE);
    }
    let own_percent = env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        .ok()
        .and_then(|text| parse_percent(&text));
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

/// The lower of the server's limit and the one in `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT`. If the
/// variable names a device that the process cannot see, neither limit applies.
fn memory_limit(
    variable: &str,
    devices: &[CudaDevice],
    server_limit: Option<Bytes>,
) -> Option<Bytes> {
    let mut limits = Vec::from_iter(server_limit);
    for entry in variable.split(',') {
        let Some((device, size)) = entry.split_once('=') else {
            continue;
        };
        position(devices, device)?;
        limits.extend(parse_memory(size));
    }
    limits.into_iter().min()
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
        assert_eq!(limit(""), Some(Bytes::gib(2)));
        assert_eq!(limit("0=1G"), Some(Bytes::gib(1)));
        assert_eq!(limit("GPU-a=8G"), Some(Bytes::gib(2)));
        assert_eq!(limit("0=1G,1=1G"), None);
    }
}
