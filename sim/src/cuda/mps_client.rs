//! Makes a CUDA process a client of the MPS server, if there is one, and works out the limits that
//! apply to it.

use std::{env, io};

use tranche_api::units::Bytes;

use crate::{
    mps::{
        limits::{parse_memory, parse_percent},
        packets::Socket,
        protocol::{Admission, CUDA_CLIENT, NEW_CUDA_CLIENT, introduce, pipe_directory},
    },
    visible::{CudaDevice, position},
    wire::{
        Code, Node, Role,
        cuda_error::{MAP_FAILED, MPS_CONNECTION_FAILED, NO_DEVICE},
    },
};

/// Joins the MPS server if there is one. A client keeps only the server's device in `devices`.
pub fn choose_role(node: &Node, devices: &mut Vec<CudaDevice>) -> Result<Role, Code> {
    let connect = || Socket::connect(&pipe_directory().join("control"));
    // A first connection only looks for the greeting. Without one the process silently runs without
    // MPS, and so without limits.
    if connect().and_then(|daemon| daemon.receive()).is_err() {
        return Ok(Role::Plain);
    }
    let kind = if node.has_new_mps_handshake {
        NEW_CUDA_CLIENT
    } else {
        CUDA_CLIENT
    };
    let admission = connect()
        .and_then(|daemon| join(&daemon, kind))
        .unwrap_or(Err(MPS_CONNECTION_FAILED))?;
    if admission.shared_file.is_some_and(|file| !file.exists()) {
        return Err(MAP_FAILED);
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

fn join(daemon: &Socket, kind: u32) -> io::Result<Result<Admission, Code>> {
    introduce(daemon, kind)?;
    let server = daemon.receive()?.socket.ok_or(io::ErrorKind::InvalidData)?;
    let admission = server.receive_json()?;
    daemon.send(&[0; 4], &[])?;
    Ok(admission)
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
