//! This module starts the controller's tasks, follows the leader election, and shuts down.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use kube::Client;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch::Sender,
    task::JoinSet,
    time::{sleep, timeout},
};
use tranche_http::{Ports, TlsListener};
use tranche_scheduling::{
    advertise::Role,
    autoscaling::{NodeGroup, NodeTypes},
    lost_gpus::Delays,
    model::{GpuStrategy, Now, Strategy},
    placement::release::gated_for,
    queue::Settings,
    translate::{ResourceNaming, TimesliceClaims, TranslationOptions},
};

use crate::{
    context::Cache,
    election::{Election, Leading, lease_holder},
    leader::{
        Reconciler, autosize::SizeKeeper, eviction::Evictions, keepers, lost_gpus::Evictor,
        placing, preemption::Preempter, queue::QueueRunner, recent_sizes, runtime_classes,
    },
    metrics::Metrics,
    own_objects, watch,
    webhook::{self, WebhookConfig, certificates},
};

/// How long the API server gets to take this pod off the webhook's endpoints.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_enum, default_value = "pack")]
    placement: Strategy,
    #[arg(long, value_enum, default_value = "auto")]
    gpu_placement: GpuStrategy,
    /// What nvidia.com/gpu: 1 means. 0 leaves it alone, 1 is a whole GPU, N is 1/N of one
    #[arg(long, default_value_t = 0)]
    replicas_per_gpu: u32,
    /// The most whole GPUs for one container
    #[arg(long, default_value_t = TranslationOptions::default().max_devices)]
    max_devices: u32,
    #[command(flatten)]
    naming: ResourceNaming,
    /// Give nodes the device plugin's labels and resources, and provide its RuntimeClasses
    #[arg(long)]
    replace_device_plugin: bool,
    /// The handler of those RuntimeClasses
    #[arg(long, default_value = "runc")]
    runtime_handler: String,
    /// Expect claims for NVIDIA's DRA driver to be translated
    #[arg(long)]
    translate_nvidia_claims: bool,
    /// Show each pod to the admission policies, in a dry run, before it is translated
    #[arg(long)]
    check_policies: bool,
    /// With pack, steer pods that have no GPU away from nodes that have a free one
    #[arg(long)]
    taint_free_gpus: bool,
    /// Keep up to this many stand-in pods, which make an autoscaler add nodes
    #[arg(long, default_value_t = 0)]
    max_stand_ins: usize,
    /// A type of node that the autoscaler can add, as JSON; repeat it for more
    #[arg(long)]
    node_group: Vec<NodeGroup>,
    /// Evict pods of lower priority for a pod that waits for a GPU
    #[arg(long)]
    preempt: bool,
    /// Move pods for one that waits only because the free GPU memory is scattered
    #[arg(long)]
    move_pods: bool,
    /// The longest grace period that a preempted pod gets
    #[arg(long, default_value_t = Settings::default().max_grace_seconds)]
    preemption_grace_seconds: u32,
    /// The SMs that a fraction may use while they are idle, in percent of a GPU
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=100))]
    fraction_sm_limit: u32,
    /// Refuse claims that would do without MPS on a GPU that has it
    #[arg(long)]
    forbid_timeslice_claims: bool,
    /// Evict the pods of a GPU that has been lost for this long, if an owner will replace them
    #[arg(long)]
    evict_from_lost_gpus_after_seconds: Option<u32>,
    /// Evict them after this long if another GPU has room
    #[arg(long, default_value_t = 30)]
    move_from_lost_gpus_after_seconds: u32,
    /// How long a workload has to run before autosize makes it smaller
    #[arg(long, default_value_t = 600)]
    autosize_observe_seconds: u32,
    /// How long each webhook certificate is valid
    #[arg(long, default_value_t = 7_776_000)]
    certificate_seconds: u32,
    /// This replica's name in the lease
    #[arg(long, env = "POD_NAME")]
    identity: String,
    #[command(flatten)]
    ports: Ports,
    #[arg(long, default_value = "0.0.0.0:9443")]
    webhook_listen: SocketAddr,
}

impl Options {
    fn role(&self) -> Role {
        if self.replace_device_plugin {
            Role::ReplaceDevicePlugin {
                replicas: self.replicas_per_gpu,
                naming: self.naming,
            }
        } else if self.max_stand_ins > 0 {
            Role::MarkNodes
        } else {
            Role::Nothing
        }
    }

    fn has_free_gpu_taint(&self) -> bool {
        self.taint_free_gpus && self.placement == Strategy::Pack
    }

    fn node_types(&self) -> Option<NodeTypes> {
        let has_autoscaler = self.max_stand_ins > 0 || !self.node_group.is_empty();
        has_autoscaler.then(|| NodeTypes::new(self.node_group.clone()))
    }

    fn queue_settings(&self) -> Settings {
        Settings {
            default_strategy: self.placement,
            default_gpu_strategy: self.gpu_placement,
            has_free_gpu_taint: self.has_free_gpu_taint(),
            may_preempt: self.preempt,
            may_move: self.move_pods,
            max_grace_seconds: self.preemption_grace_seconds,
            max_stand_ins: self.max_stand_ins,
        }
    }
}

/// This process. It hands each task the parts that the task needs.
struct Replica {
    options: Options,
    client: Client,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    leading: Leading,
    ready: AtomicBool,
    stopping: Arc<AtomicBool>,
}

/// Runs until SIGTERM, or until a task ends.
pub async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default()
        .await
        .context("connecting to Kubernetes")?;
    let mut election = Election::new(client.clone(), options.identity.clone());
    let replica = Arc::new(Replica {
        cache: Arc::new(Cache::new(options.node_types())),
        options,
        client,
        metrics: Arc::default(),
        leading: election.leading(),
        ready: AtomicBool::new(false),
        stopping: Arc::default(),
    });
    let (probes, metrics) = routes(replica.clone());
    let ports = &replica.options.ports;
    tokio::spawn(ports.bind(replica.client.clone(), probes, metrics).await?);

    let mut tasks = JoinSet::new();
    tokio::select! {
        started = replica.start(&mut tasks) => started?,
        _ = terminate.recv() => return Ok(()),
    }
    replica.ready.store(true, Ordering::Relaxed);
    tokio::select! {
        () = election.take_part() => {}
        ended = tasks.join_next() => bail!("a task has stopped: {ended:?}"),
        _ = terminate.recv() => {}
    }

    // This may be the last replica, so it gates no more pods.
    replica.stopping.store(true, Ordering::Relaxed);
    let _ = tokio::join!(timeout(DRAIN_TIME, election.resign()), sleep(DRAIN_TIME));
    // Unless another replica leads by now, nobody may come to release the pods that wait.
    let holder = lease_holder(&replica.client).await;
    if holder.is_none_or(|holder| holder == replica.options.identity) {
        let gated = gated_for(&replica.cache.read(), Duration::ZERO, Now::read_clocks());
        placing::remove_gates(&replica.client, gated).await;
    }
    Ok(())
}

impl Replica {
    async fn start(&self, tasks: &mut JoinSet<()>) -> Result<()> {
        let Self {
            options,
            client,
            cache,
            metrics,
            leading,
            ..
        } = self;
        for mib in options.node_group.iter().flat_map(NodeGroup::gpu_sizes_mib) {
            cache.write().expect_gpu_size(mib);
        }
        let tls = certificates::start(client, options.certificate_seconds, tasks).await?;
        let sizes_are_listed = watch::start(
            client,
            cache,
            options.translate_nvidia_claims,
            options.max_stand_ins > 0,
            tasks,
        )
        .await;

        let listener = TlsListener::bind(options.webhook_listen, tls).await?;
        let router = webhook::router(client.clone(), cache.clone(), self.webhook_config());
        tasks.spawn(async {
            let _ = axum::serve(listener, router).await;
        });

        let evictions = Evictions::new().await?;
        let latest = Sender::new(None);
        let queue = latest.subscribe();
        let runner = QueueRunner {
            client: client.clone(),
            cache: cache.clone(),
            metrics: metrics.clone(),
            preempter: Preempter {
                client: client.clone(),
                evictions: evictions.clone(),
                metrics: metrics.clone(),
            },
            settings: options.queue_settings(),
            latest,
        };
        tasks.spawn(runner.run(leading.clone()));

        let evict_after = options
            .evict_from_lost_gpus_after_seconds
            .map(|seconds| Delays {
                with_room_elsewhere: Duration::from_secs(
                    options.move_from_lost_gpus_after_seconds.into(),
                ),
                without: Duration::from_secs(seconds.into()),
            });
        let sizes = SizeKeeper {
            client: client.clone(),
            cache: cache.clone(),
            metrics: metrics.clone(),
            evictions: evictions.clone(),
            queue: queue.clone(),
            observe: Duration::from_secs(options.autosize_observe_seconds.into()),
        };
        tasks.spawn(sizes.run(sizes_are_listed, leading.clone()));
        let reconciler = Reconciler {
            client: client.clone(),
            cache: cache.clone(),
            metrics: metrics.clone(),
            evictor: Evictor {
                evictions,
                evict_after,
            },
            queue,
            role: options.role(),
            has_free_gpu_taint: options.has_free_gpu_taint(),
            may_preempt: options.preempt,
            has_stand_ins: options.max_stand_ins > 0,
        };
        tasks.spawn(reconciler.run(leading.clone()));

        let handler = options
            .replace_device_plugin
            .then(|| options.runtime_handler.clone());
        tasks.spawn(runtime_classes::run(
            client.clone(),
            handler,
            leading.clone(),
        ));
        tasks.spawn(recent_sizes::run(
            client.clone(),
            cache.clone(),
            leading.clone(),
        ));
        tasks.spawn(keepers::run(client.clone(), cache.clone(), leading.clone()));

        tasks.spawn(own_objects::keep_config_maps(
            client.clone(),
            leading.clone(),
        ));
        Ok(())
    }

    fn webhook_config(&self) -> WebhookConfig {
        let timeslice_claims = if self.options.forbid_timeslice_claims {
            TimesliceClaims::Forbidden
        } else {
            TimesliceClaims::Allowed
        };
        WebhookConfig {
            translation: TranslationOptions {
                replicas: self.options.replicas_per_gpu,
                max_devices: self.options.max_devices,
                naming: self.options.naming,
                timeslice_claims,
                fraction_sm_limit: self.options.fraction_sm_limit,
                consumable_capacity: true,
            },
            default_strategy: self.options.placement,
            checks_policies: self.options.check_policies,
            stopping: self.stopping.clone(),
        }
    }
}

/// Returns the routes that anyone may call, and the others.
fn routes(replica: Arc<Replica>) -> (Router, Router) {
    let probes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness));
    let metrics = Router::new().route("/metrics", get(render_metrics));
    (
        probes.with_state(replica.clone()),
        metrics.with_state(replica),
    )
}

async fn readiness(State(replica): State<Arc<Replica>>) -> StatusCode {
    if replica.ready.load(Ordering::Relaxed) {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn render_metrics(State(replica): State<Arc<Replica>>) -> impl IntoResponse {
    let text = replica.cache.pass(|state| {
        let state = replica.leading.is_leading().then_some(state);
        replica.metrics.render(&replica.options.identity, state)
    });
    ([(header::CONTENT_TYPE, OPENMETRICS)], text)
}
