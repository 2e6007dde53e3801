//! Waits for the callers of all gates on one thread. A share then costs a thread only while it is
//! being called, and a prepare starts none.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::Mutex;

use super::packets::Socket;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

static WAITER: Mutex<Option<Arc<Waiter>>> = Mutex::new(None);

pub(super) trait Service: Send + Sync + 'static {
    fn listener(&self) -> &Socket;
    fn serve(&self, caller: &Socket);
}

/// Passes the service one caller at a time, until it is dropped or its listener is shut down.
pub(super) fn serve(service: &Arc<impl Service>) -> io::Result<()> {
    let mut slot = WAITER.lock();
    let waiter = match &*slot {
        Some(waiter) => waiter,
        None => slot.insert(Waiter::start()?),
    };
    let mut services = waiter.services.lock();
    services.by_id.retain(|_, each| each.strong_count() > 0);
    services.last_id += 1;
    let id = services.last_id;
    services.by_id.insert(id, Arc::downgrade(service) as _);
    Ok(waiter.epoll.add(service.listener(), next_caller(id))?)
}

/// A listener is not watched again until its caller has been served.
fn next_caller(id: u64) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, id)
}

struct Waiter {
    epoll: Epoll,
    services: Mutex<Services>,
}

#[derive(Default)]
struct Services {
    by_id: BTreeMap<u64, Weak<dyn Service>>,
    last_id: u64,
}

impl Waiter {
    fn start() -> io::Result<Arc<Self>> {
        let waiter = Arc::new(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            services: Mutex::default(),
        });
        let running = waiter.clone();
        thread::Builder::new().spawn(move || running.run())?;
        Ok(waiter)
    }

    fn run(self: Arc<Self>) {
        let mut events = [EpollEvent::empty()];
        loop {
            // It fails only if a signal interrupts it.
            if self.epoll.wait(&mut events, EpollTimeout::NONE) != Ok(1) {
                continue;
            }
            let id = events[0].data();
            let service = self.services.lock().by_id.get(&id).and_then(Weak::upgrade);
            let Some(service) = service else {
                continue;
            };
            let (waiter, called) = (self.clone(), service.clone());
            let started = thread::Builder::new().spawn(move || waiter.serve_one(id, &*called));
            if let Err(error) = started {
                self.try_again(id, &*service, &error);
            }
        }
    }

    fn serve_one(&self, id: u64, service: &dyn Service) {
        match service.listener().accept() {
            Ok(caller) => {
                service.serve(&caller);
                self.watch_again(id, service);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => self.try_again(id, service, &error),
        }
    }

    fn try_again(&self, id: u64, service: &dyn Service, error: &io::Error) {
        tracing::warn!("accepting a caller of MPS: {error}");
        thread::sleep(PAUSE_AFTER_ERROR);
        self.watch_again(id, service);
    }

    fn watch_again(&self, id: u64, service: &dyn Service) {
        if let Err(error) = self.epoll.modify(service.listener(), &mut next_caller(id)) {
            tracing::warn!("waiting for the callers of MPS: {error}");
        }
    }
}
