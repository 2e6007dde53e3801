//! These tests run the same commands through our MPS client against the simulated control tool and
//! against NVIDIA's own. That keeps the simulator true to the real tool.

use std::path::{Path, PathBuf};

use tranche_api::units::Bytes;
use tranche_driver::host::{
    filesystem::Host,
    mps::{Error, Launch, Protocol},
    root::DriverRoot,
};

use crate::prelude::*;

/// The commands are sent in this order. Each is listed with its whole reply.
const TRANSCRIPT: &[(&str, &str)] = &[
    ("get_server_list", ""),
    ("get_default_active_thread_percentage", "100.0\n"),
    ("set_default_active_thread_percentage 25", "25.0\n"),
    ("set_default_active_thread_percentage 150", "25.0\n"),
    ("get_default_device_pinned_mem_limit 0", ""),
    ("set_default_device_pinned_mem_limit 0 512M", ""),
    ("get_default_device_pinned_mem_limit 0", "512M\n"),
    ("set_default_device_pinned_mem_limit 0 2047M", ""),
    ("get_default_device_pinned_mem_limit 0", "1G\n"),
    ("set_default_device_pinned_mem_limit 0 1.5G", ""),
    ("get_default_device_pinned_mem_limit 0", "1M\n"),
    (
        "set_default_client_priority 2",
        "Invalid priority value - must be 0 or 1!\n",
    ),
    ("get_server_status 7", "Server 7 not found\n"),
    ("get_client_list 7", "Server 7 not found\n"),
    (
        "terminate_client 7 8",
        "Server 7 not found\nServer 7 not found!\n1\n",
    ),
    (
        "start_server",
        "A user id (UID) is required to start a new server\n",
    ),
    ("help", "Unknown command \"help\"\n"),
];

fn assert_keeps_contract(tool: PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let host = Host("/".into());
    let root = DriverRoot {
        mps_control: Some(tool),
        ..DriverRoot::default()
    };
    let start = |dir: &Path| {
        Launch {
            host: &host,
            root: &root,
            dir,
            uuid: "",
            shm: None,
            verbose: false,
        }
        .start(Protocol::V2, &[])
    };
    let daemon = start(dir.path()).unwrap();
    let control = daemon.control.clone();
    for (command, reply) in TRANSCRIPT {
        let answer = control.ask(command, |text| Some(text.to_owned())).unwrap();
        assert_eq!(answer, *reply, "{command}");
    }
    for size in [512, 1500, 14848] {
        control.set_ceiling(Bytes::mib(size)).unwrap();
    }
    assert_eq!(control.server_info().unwrap(), None);
    // The tool exits with 0 after these errors, so the client has to read its reply.
    let zero_limit = control.set_ceiling(Bytes(0));
    assert!(matches!(zero_limit, Err(Error::Reply { .. })));
    let unknown_server = control.terminate_client(7, 8);
    assert!(matches!(unknown_server, Err(Error::Reply { .. })));
    let no_server = daemon.start_server("").err().unwrap();
    assert_has(&no_server.to_string(), "exited at once");

    drop(daemon);
    assert_has(
        &control.ping().unwrap_err().to_string(),
        "Cannot find MPS control daemon process",
    );
    start(dir.path()).unwrap().control.ping().unwrap();
    // The path of a Unix socket in this directory would be too long.
    assert!(start(&dir.path().join("x".repeat(87))).is_err());
}

#[test]
fn the_simulated_tool_keeps_the_contract() {
    let root = SimRoot::serve(&["--gpus=t4", "--driver-version=550.163.01"]);
    assert_keeps_contract(root.path().join("usr/bin/nvidia-cuda-mps-control"));
}

#[test]
fn nvidias_tool_keeps_the_contract() {
    let real = tool("nvidia-cuda-mps-control");
    if was_fetched(&real) {
        assert_keeps_contract(real);
    }
}
