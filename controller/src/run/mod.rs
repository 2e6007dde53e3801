//! The controller's I/O: watches, webhooks, and the leader's loops.

mod budgets;
mod certificates;
mod events;
mod keepers;
mod leader;
mod metrics;
mod placing;
pub mod uninstall;
mod watch;
mod webhook;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    routing::get,
};
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use parking_lot::{Mutex, RwLock};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tranche_api::cluster::Cluster;

pub use self::watch::has_consumable_capacity;
use crate::{
    place::Strategy,
    translate::{self, TimesliceClaims},
    world::World,
};

const NAME: &str = "tranche-controller";
const LEASE_SECONDS: u64 = 15;
const RENEW_BEFORE_SECONDS: u64 = 10;
/// For the API server to take this pod off the webhook's endpoints.
const DRAIN: Duration = Duration::from_secs(2);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_enum, default_value = "pack")]
    placement: Strategy,
    #[command(flatten)]
    translate: translate::Settings,
    /// Refuse claims that would do without MPS on a GPU that has it
    #[arg(long)]
    forbid_timeslice_claims: bool,
    /// How long each webhook certificate is valid
    #[arg(long, default_value_t = 7_776_000)]
    certificate_seconds: u32,
    /// This replica's name in the lease
    #[arg(long, env = "POD_NAME")]
    identity: String,
    /// For probes and metrics
    #[arg(long, default_value = "0.0.0.0:9420")]
    listen: SocketAddr,
    #[arg(long, default_value = "0.0.0.0:9443")]
    webhook_listen: SocketAddr,
}

/// What the controller's tasks share.
pub(crate) struct Controller {
    client: Client,
    options: Options,
    world: RwLock<World>,
    /// Signalled when the world changes.
    changed: tokio::sync::watch::Sender<()>,
    ready: AtomicBool,
    leading: AtomicBool,
    stopping: AtomicBool,
    unmet: Mutex<metrics::Unmet>,
    counters: metrics::Counters,
    budget_turn: tokio::sync::Mutex<()>,
}

impl Controller {
    fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    fn timeslice_claims(&self) -> TimesliceClaims {
        if self.options.forbid_timeslice_claims {
            TimesliceClaims::Forbidden
        } else {
            TimesliceClaims::Allowed
        }
    }

    fn is_leading(&self) -> bool {
        self.leading.load(Ordering::Relaxed)
    }
}

/// A write that lost a race needs no retry: the watch brings what won.
fn settled<T>(what: &str, result: kube::Result<T>) -> bool {
    match result {
        Ok(_) => true,
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => true,
        Err(error) => {
            tracing::warn!("{what}: {error}");
            false
        }
    }
}

pub async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default()
        .await
        .context("connecting to Kubernetes")?;
    let (ready, leading, stopping, unmet, counters, budget_turn) = Default::default();
    let (world, changed) = (
        RwLock::new(World::new(Cluster::CURRENT)),
        tokio::sync::watch::Sender::new(()),
    );
    let controller = Arc::new(Controller {
        client,
        options,
        world,
        changed,
        ready,
        leading,
        stopping,
        unmet,
        counters,
        budget_turn,
    });

    type Shared = State<Arc<Controller>>;
    let probes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |State(c): Shared| {
                if c.ready.load(Ordering::Relaxed) {
                    StatusCode::OK
                } else {
                    StatusCode::SERVICE_UNAVAILABLE
                }
            }),
        )
        .route(
            "/metrics",
            get(async |State(c): Shared| {
                ([(header::CONTENT_TYPE, OPENMETRICS)], metrics::render(&c))
            }),
        );
    let listener = TcpListener::bind(controller.options.listen).await?;
    tokio::spawn(axum::serve(listener, probes.with_state(controller.clone())).into_future());

    let mut tasks = JoinSet::new();
    let (mut lease, lease_task) = tokio::select! {
        started = start(&controller, &mut tasks) => started?,
        _ = terminate.recv() => return Ok(()),
    };
    controller.ready.store(true, Ordering::Relaxed);
    loop {
        let leading = *lease.borrow_and_update();
        tracing::info!(leading, "lease");
        controller.leading.store(leading, Ordering::Relaxed);
        controller.changed.send_replace(());
        tokio::select! {
            changed = lease.changed() => changed.context("the lease manager has stopped")?,
            ended = tasks.join_next() => anyhow::bail!("a task has stopped: {ended:?}"),
            _ = terminate.recv() => break,
        }
    }

    // This may be the last replica, so it gates no more pods and releases those that wait.
    controller.stopping.store(true, Ordering::Relaxed);
    controller.leading.store(false, Ordering::Relaxed);
    drop(lease);
    let _ = tokio::join!(
        tokio::time::timeout(DRAIN, lease_task),
        tokio::time::sleep(DRAIN)
    );
    placing::release_all(&controller, Duration::ZERO).await;
    Ok(())
}

type Lease = (
    tokio::sync::watch::Receiver<bool>,
    tokio::task::JoinHandle<kube_lease_manager::Result<kube_lease_manager::LeaseManager>>,
);

async fn start(controller: &Arc<Controller>, tasks: &mut JoinSet<()>) -> Result<Lease> {
    let tls = certificates::start(controller, tasks).await?;
    watch::start(controller, tasks).await;
    let listener = webhook::TlsListener::bind(controller.options.webhook_listen, tls).await?;
    let router = webhook::router(controller.clone());
    tasks.spawn(async { drop(axum::serve(listener, router).await) });
    tasks.spawn(leader::run(controller.clone()));
    tasks.spawn(placing::run(controller.clone()));
    tasks.spawn(keepers::run(controller.clone()));
    let lease = LeaseManagerBuilder::new(controller.client.clone(), NAME)
        .with_namespace(controller.namespace())
        .with_identity(&controller.options.identity)
        .with_duration(LEASE_SECONDS)
        .with_grace(RENEW_BEFORE_SECONDS);
    Ok(lease.build().await?.watch().await)
}
