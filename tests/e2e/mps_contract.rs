//! One contract for our MPS client, run against the simulated control tool and against NVIDIA's
//! own.

use std::path::{Path, PathBuf};

use tranche_api::units::Bytes;
use tranche_driver::{
    mps::{Error, Launch, Protocol},
    root::{DriverRoot, Host},
};

use crate::prelude::*;

/// Commands in turn, each with its whole reply.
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

fn contract(tool: PathBuf) {
    let (dir, host) = (tempfile::tempdir().unwrap(), Host("/".into()));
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
        assert_eq!(
            control.ask(command, |text| Some(text.to_owned())).unwrap(),
            *reply,
            "{command}"
        );
    }
    [512, 1500, 14848]
        .into_iter()
        .for_each(|size| control.set_ceiling(Bytes::mib(size)).unwrap());
    assert_eq!(control.server().unwrap(), None);
    // The tool exits 0 on these, and the client has to notice all the same.
    assert!(matches!(
        control.set_ceiling(Bytes(0)),
        Err(Error::Reply { .. })
    ));
    assert!(matches!(
        control.terminate_client(7, 8),
        Err(Error::Reply { .. })
    ));
    assert!(
        daemon
            .start_server("")
            .err()
            .unwrap()
            .to_string()
            .contains("exited at once")
    );

    drop(daemon);
    assert_has(
        &control.ping().unwrap_err().to_string(),
        "Cannot find MPS control daemon process",
    );
    start(dir.path()).unwrap().control.ping().unwrap();
    assert!(start(&dir.path().join("x".repeat(87))).is_err());
}

#[test]
fn the_simulated_tool_keeps_it() {
    let root = SimRoot::serve(&["--gpus=t4", "--driver-version=550.163.01"]);
    contract(root.path().join("usr/bin/nvidia-cuda-mps-control"));
}

#[test]
fn nvidias_tool_keeps_it() {
    let real = tool("nvidia-cuda-mps-control");
    if was_fetched(&real) {
        contract(real);
    }
}
