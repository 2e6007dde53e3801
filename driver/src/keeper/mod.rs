//! The keeper owns the MPS daemons, in a pod of its own, so that replacing the driver does not
//! touch them.

mod gpu;
pub mod protocol;

use std::{
    collections::BTreeMap,
    os::unix::net::{UnixListener, UnixStream},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tranche_api::units::Bytes;

use self::{
    gpu::Gpu,
    protocol::{Holder, Request, Running},
};
use crate::{
    files,
    paths::{ClaimUid, Paths},
};

const CHECK_EVERY: Duration = Duration::from_secs(2);

struct Keeper {
    paths: Paths,
    shm_size: Bytes,
    gpus: Mutex<BTreeMap<String, Arc<Mutex<Gpu>>>>,
    /// Kept apart, so that a GPU that is slow to start does not hold up the answer.
    status: Mutex<BTreeMap<String, Running>>,
}

impl Keeper {
    fn gpu(&self, device: &str) -> Result<Arc<Mutex<Gpu>>> {
        ensure!(
            device.starts_with("gpu-")
                && device
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || c == '-'),
            "{device:?} is no GPU"
        );
        let new = || {
            Arc::new(Mutex::new(Gpu::new(
                &self.paths,
                device,
                &self.shm_size.0.to_string(),
            )))
        };
        Ok(self
            .gpus
            .lock()
            .entry(device.into())
            .or_insert_with(new)
            .clone())
    }

    fn sync(
        &self,
        device: &str,
        gpu: &mut Gpu,
        added: Option<ClaimUid>,
    ) -> Result<Option<Running>> {
        let result = gpu.sync(added).with_context(|| format!("MPS on {device}"));
        match gpu.running() {
            Some(running) => self.status.lock().insert(device.into(), running),
            None => self.status.lock().remove(device),
        };
        result
    }

    fn answer(&self, stream: &UnixStream) -> Result<Value> {
        Ok(match protocol::receive(stream)? {
            Request::Sync { device, added } => {
                json!(self.sync(&device, &mut self.gpu(&device)?.lock(), added)?)
            }
            Request::Status => json!(self.status.lock().values().collect::<Vec<_>>()),
            Request::TerminateClient { device, pid } => {
                let (control, server) = self
                    .gpu(&device)?
                    .lock()
                    .client()
                    .context("no MPS server runs")?;
                json!(control.terminate_client(server, pid)?)
            }
        })
    }

    fn supervise(self: &Arc<Self>) -> Result<()> {
        let mut devices = files::names(&self.paths.daemons_dir())?;
        devices.extend(
            Holder::list(&self.paths)?
                .into_iter()
                .map(|(device, _)| device),
        );
        devices.sort();
        devices.dedup();
        for device in devices {
            let (keeper, Ok(gpu)) = (self.clone(), self.gpu(&device)) else {
                continue;
            };
            thread::spawn(move || {
                let Some(mut gpu) = gpu.try_lock() else {
                    return;
                };
                gpu.check();
                if let Err(error) = keeper.sync(&device, &mut gpu, None) {
                    tracing::warn!("{error:#}");
                }
            });
        }
        Ok(())
    }
}

pub fn run(paths: Paths, shm_size: Bytes) -> Result<()> {
    ensure!(
        shm_size >= Bytes::mib(1),
        "--shm-size is {shm_size} bytes; give a unit, as in 8Gi"
    );
    paths.create_run_dirs()?;
    let only_one = std::fs::File::open(paths.daemons_dir())?;
    only_one.lock()?;
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;
    let socket = paths.keeper_socket();
    files::remove(&socket)?;
    let listener = files::at(&socket, UnixListener::bind(&socket))?;
    let keeper = Arc::new(Keeper {
        paths,
        shm_size,
        gpus: Mutex::default(),
        status: Mutex::default(),
    });

    let serving = keeper.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let keeper = serving.clone();
            thread::spawn(move || {
                protocol::send(
                    &stream,
                    &keeper.answer(&stream).map_err(|error| format!("{error:#}")),
                )
            });
        }
    });
    let supervising = keeper.clone();
    thread::spawn(move || {
        loop {
            if let Err(error) = supervising.supervise() {
                tracing::warn!("{error:#}");
            }
            thread::sleep(CHECK_EVERY);
        }
    });

    stop.wait()?;
    files::remove(&socket)?;
    // The locks are never given back, so that nothing starts a daemon again before the process
    // ends.
    let gpus = keeper.gpus.lock();
    thread::scope(|scope| {
        for gpu in gpus.values() {
            scope.spawn(|| {
                parking_lot::MutexGuard::leak(gpu.lock())
                    .suspend()
                    .inspect_err(|error| tracing::warn!("{error:#}"))
            });
        }
    });
    std::mem::forget(gpus);
    Ok(())
}
