//! The keeper's process. It answers the driver on a socket, checks each GPU every two seconds, and
//! stops the daemons when it is told to end.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::net::{UnixListener, UnixStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tranche_api::units::Bytes;

use super::gpu::Gpu;
use crate::{
    enforce::mps::protocol::{self, MpsRequest, MpsServerStatus, Request, TimesliceRequest},
    host::{
        files,
        paths::{ClaimUid, Paths},
        process,
    },
};

/// MPS does not report its failures, so the keeper polls it.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

const MAX_IDLE_THREADS: usize = 4;

struct Requests {
    listener: UnixListener,
    idle_threads: AtomicUsize,
}

struct Keeper {
    paths: Paths,
    shm_size: Bytes,
    /// Each GPU has a lock of its own, so that a slow one holds up no other.
    gpus: Mutex<BTreeMap<String, Arc<Mutex<Gpu>>>>,
    /// A copy of each server's status, which can be read while a GPU is locked.
    servers: Mutex<BTreeMap<String, MpsServerStatus>>,
}

/// Unlike `thread::spawn`, this does not panic when the node is out of threads for a moment.
fn spawn_or_log(work: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().spawn(work) {
        tracing::warn!("cannot start a thread: {error}");
    }
}

impl Keeper {
    fn gpu(&self, device: &str) -> Result<Arc<Mutex<Gpu>>> {
        // The name is used in file paths, so it must have no `/` or `.`.
        let is_safe = device
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(
            is_safe && device.starts_with("gpu-"),
            "{device:?} is no GPU"
        );
        let load = || Arc::new(Mutex::new(Gpu::load(&self.paths, device, self.shm_size)));
        Ok(self
            .gpus
            .lock()
            .entry(device.into())
            .or_insert_with(load)
            .clone())
    }

    /// Brings a GPU's MPS server and compute mode in line with what its claims need. `added` is a
    /// claim whose holder file is new.
    fn sync(&self, device: &str, gpu: &mut Gpu, added: Option<ClaimUid>) -> Result<()> {
        let result = gpu.sync(added).with_context(|| format!("MPS on {device}"));
        match gpu.status() {
            Some(status) => self.servers.lock().insert(device.into(), status),
            None => self.servers.lock().remove(device),
        };
        result
    }

    fn answer(&self, request: Request) -> Result<Value> {
        match request {
            Request::Sync { device, added } => {
                let gpu = self.gpu(&device)?;
                let mut gpu = gpu.lock();
                self.sync(&device, &mut gpu, added)?;
                Ok(json!(gpu.status()))
            }
            Request::Status => Ok(self
                .servers
                .lock()
                .values()
                .map(|status| json!(status))
                .collect()),
            Request::TerminateClient { device, pid } => {
                let server = self.gpu(&device)?.lock().server_handle();
                server
                    .context("no MPS server runs")?
                    .terminate_client(pid)?;
                Ok(Value::Null)
            }
        }
    }

    fn serve_connection(&self, stream: &UnixStream) {
        let answer = protocol::receive(stream)
            .map_err(Into::into)
            .and_then(|request| self.answer(request));
        // This fails only if the driver has stopped waiting.
        let _ = protocol::send(stream, &answer.map_err(|error| format!("{error:#}")));
    }

    /// A thread serves the request that it has accepted, and sees to it that another one accepts
    /// meanwhile. So a slow request holds up no other, and a prepare waits for no thread to start.
    fn serve(self: Arc<Self>, requests: Arc<Requests>) {
        loop {
            requests.idle_threads.fetch_add(1, Ordering::SeqCst);
            let accepted = requests.listener.accept();
            if requests.idle_threads.fetch_sub(1, Ordering::SeqCst) == 1 && accepted.is_ok() {
                let (keeper, requests) = (self.clone(), requests.clone());
                spawn_or_log(move || keeper.serve(requests));
            }
            if let Ok((stream, _)) = accepted {
                self.serve_connection(&stream);
            }
            if requests.idle_threads.load(Ordering::SeqCst) >= MAX_IDLE_THREADS {
                return;
            }
        }
    }

    /// Lists the GPUs that have a directory under `daemons_dir`, or for which a claim needs MPS or
    /// the default compute mode.
    fn devices_in_use(&self) -> Result<BTreeSet<String>> {
        let mut devices = BTreeSet::from_iter(files::names(&self.paths.daemons_dir())?);
        for requests in [
            MpsRequest::list(&self.paths)?,
            TimesliceRequest::list(&self.paths)?,
        ] {
            devices.extend(requests.into_iter().map(|(device, _)| device));
        }
        Ok(devices)
    }

    fn check(&self, device: &str) -> Result<()> {
        let gpu = self.gpu(device)?;
        // A GPU that is locked is being worked on, and is checked the next time.
        let Some(mut gpu) = gpu.try_lock() else {
            return Ok(());
        };
        gpu.check_server();
        self.sync(device, &mut gpu, None)
    }

    fn keep_checking(self: Arc<Self>) {
        loop {
            let devices = self.devices_in_use().unwrap_or_else(|error| {
                tracing::warn!("{error:#}");
                BTreeSet::new()
            });
            for device in devices {
                let keeper = self.clone();
                spawn_or_log(move || {
                    if let Err(error) = keeper.check(&device) {
                        tracing::warn!("{error:#}");
                    }
                });
            }
            thread::sleep(CHECK_INTERVAL);
        }
    }

    /// Shuts MPS down on every GPU. The locks stay held, so that nothing starts a daemon again
    /// before the process ends.
    fn shut_down(&self) {
        let gpus = MutexGuard::leak(self.gpus.lock());
        thread::scope(|scope| {
            for gpu in gpus.values() {
                scope.spawn(|| {
                    if let Err(error) = MutexGuard::leak(gpu.lock()).shut_down() {
                        tracing::warn!("{error:#}");
                    }
                });
            }
        });
    }
}

/// Runs until SIGTERM or SIGINT. `shm_size` is the size of each MPS server's `/dev/shm`.
pub fn run(paths: Paths, shm_size: Bytes) -> Result<()> {
    ensure!(
        shm_size >= Bytes::mib(1),
        "--shm-size is {shm_size} bytes; give a unit, as in 8Gi"
    );
    paths.create_run_dirs()?;
    process::raise_open_file_limit()?;
    // A new keeper waits here until the one before it has ended.
    let keeper_lock = std::fs::File::from(fs_err::File::open(paths.daemons_dir())?);
    keeper_lock.lock()?;
    let stop_signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop_signals.thread_block()?;

    let socket = paths.keeper_socket();
    files::remove(&socket)?;
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("listening on {}", socket.display()))?;
    let keeper = Arc::new(Keeper {
        paths,
        shm_size,
        gpus: Mutex::default(),
        servers: Mutex::default(),
    });
    let serving = keeper.clone();
    let requests = Arc::new(Requests {
        listener,
        idle_threads: AtomicUsize::new(0),
    });
    thread::spawn(move || serving.serve(requests));
    let checking = keeper.clone();
    thread::spawn(move || checking.keep_checking());

    stop_signals.wait()?;
    files::remove(&socket)?;
    keeper.shut_down();
    Ok(())
}
