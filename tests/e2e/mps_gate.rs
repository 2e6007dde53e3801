//! These tests put the gate and our control client in front of NVIDIA's own control daemon, and
//! call them with NVIDIA's own `libcuda`. Only the server is a stand-in.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::Duration,
};

use tranche_driver::host::{
    filesystem::Host,
    mps::{Daemon, Launch, Protocol, gate::Gate, packets::Socket, reply},
    root::DriverRoot,
};

use crate::prelude::*;

/// What `cuInit` returns when the server has hung up on it.
const MPS_CONNECTION_FAILED: &str = "805\n";

struct RealDaemon {
    stand_in: Child,
    daemon: Daemon,
    server_pid: u32,
    dir: tempfile::TempDir,
}

impl RealDaemon {
    /// Returns `None` if NVIDIA's files could not be fetched.
    fn start() -> Option<Self> {
        let control = tool("nvidia-cuda-mps-control");
        if !was_fetched(&control) || !was_fetched(&tools().join("nvidia/complete")) {
            return None;
        }
        let dir = tempfile::tempdir().unwrap();
        let server = dir.path().join("nvidia-cuda-mps-server");
        let script = "#!/bin/sh\nexec /bin/sleep infinity\n";
        // A file that this process had open for writing could be busy in another test's child.
        CommandOutput::of(Command::new("tee").arg(&server), script).ok();
        for path in [dir.path(), &server] {
            fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
        }
        let launch = Launch {
            host: &Host("/".into()),
            root: &DriverRoot {
                mps_control: Some(control),
                mps_server: Some(server),
                ..DriverRoot::default()
            },
            dir: dir.path(),
            uuid: "",
            shm: None,
            verbose: false,
        };
        let daemon = launch.start(Protocol::V2, &[]).unwrap();
        // This daemon has a server for each user, and the gate's clients are nobody.
        let control = &daemon.control;
        control
            .ask("start_server -uid 65534", reply::nothing)
            .unwrap();
        let children = format!("/proc/{0}/task/{0}/children", daemon.pid());
        let server_pid: u32 = wait_for("the server's process", || {
            let listed = fs::read_to_string(&children).unwrap();
            listed.trim().parse().map_err(|_| listed)
        });
        let stand_in = Command::new(tool("python3"))
            .arg(checkout().join("tests/e2e/stand-ins/mps_server.py"))
            .arg(server_pid.to_string())
            .env("CUDA_MPS_PIPE_DIRECTORY", &control.pipe)
            .env("CUDA_MPS_LOG_DIRECTORY", dir.path().join("log"))
            .spawn()
            .unwrap();
        wait_eq("the servers", [server_pid], || {
            control.ask("get_server_list", reply::pids).unwrap()
        });
        Some(Self {
            stand_in,
            daemon,
            server_pid,
            dir,
        })
    }

    fn gate(&self, name: &str) -> (Gate, PathBuf) {
        let dir = self.dir.path().join(name);
        (Gate::open(&dir, &self.daemon.control.pipe).unwrap(), dir)
    }

    fn clients_of_server(&self) -> usize {
        let log = fs::read_to_string(self.dir.path().join("log/clients"));
        log.unwrap_or_default().lines().count()
    }
}

impl Drop for RealDaemon {
    fn drop(&mut self) {
        let _ = self.stand_in.kill();
        let _ = self.stand_in.wait();
    }
}

/// Returns what `cuInit` says.
fn initialize_cuda(libcuda: &Path, pipe: &Path) -> String {
    let mut command = crate::shim::with_private_dev(tool("python3"));
    command
        .args([
            "-c",
            "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cuInit(0))",
        ])
        .arg(libcuda)
        .env("CUDA_MPS_PIPE_DIRECTORY", pipe);
    CommandOutput::of(&mut command, "").ok()
}

#[test]
fn nvidias_library_passes_the_gate_while_another_share_keeps_silent() {
    let Some(real) = RealDaemon::start() else {
        return;
    };
    let (_silent_gate, silent_pipe) = real.gate("silent");
    let silent = Socket::connect(&silent_pipe.join("control"), Duration::from_secs(60)).unwrap();
    silent.receive(Duration::from_secs(60)).unwrap();

    let (_gate, pipe) = real.gate("share");
    for (before, libcuda) in crate::shim::real_libcudas().iter().enumerate() {
        assert_eq!(initialize_cuda(libcuda, &pipe), MPS_CONNECTION_FAILED);
        wait_eq("clients of the server", before + 1, || {
            real.clients_of_server()
        });
    }
    real.daemon.control.ping().unwrap();
}

#[test]
fn nvidias_tool_commands_the_daemon_on_its_own_socket_and_not_through_the_gate() {
    let Some(real) = RealDaemon::start() else {
        return;
    };
    let control = &real.daemon.control;
    let (_gate, pipe) = real.gate("share");
    assert!(control.obeys_through(&control.pipe).unwrap());
    assert!(!control.obeys_through(&pipe).unwrap());

    let mut tool = control.command();
    CommandOutput::of(tool.env("CUDA_MPS_PIPE_DIRECTORY", &pipe), "quit\n");
    let servers = control.ask("get_server_list", reply::pids).unwrap();
    assert_eq!(servers, [real.server_pid]);
}

#[test]
fn nvidias_daemon_answers_each_of_many_commands_that_we_send_at_once() {
    let Some(real) = RealDaemon::start() else {
        return;
    };
    let ask_often = || {
        let control = real.daemon.control.clone();
        for _ in 0..20 {
            let server = control.server_info().unwrap();
            assert_eq!(server.map(|server| server.pid), Some(real.server_pid));
        }
    };
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(ask_often);
        }
    });
}
