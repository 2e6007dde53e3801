//! The `plugin` command. It builds the driver's parts, gives each task those that it uses, and runs
//! until it is told to stop or a task fails.

use std::{fs::File, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::Client;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{oneshot, watch},
};
use tranche_api::{device::Sharing, units::Bytes};
use tranche_http::Ports;

use super::{
    claim_status::StatusWriter,
    client,
    early_mps::EarlyMps,
    http,
    idle_trials::IdleTrials,
    kubelet::{self, KubeletService},
    metrics::PrepareMetrics,
    node_events,
    node_state::NodeSources,
    node_watch::NodeWatch,
    tasks::Tasks,
};
use crate::{
    claims::{
        burst_policy::BurstPolicy,
        ledger::{Access, LedgerSnapshot},
        prepare::Preparer,
        rebuild::Rebuilder,
        reconcile::Reconciler,
        setup::NodeSetup,
        stale::StaleClaims,
    },
    config::{Config, WatchdogMode},
    enforce::{
        bursts::{self, BurstManager},
        cgroup::CgroupLimit,
        hook_program::HookProgram,
        mps::{Mps, MpsServers},
        shim::Shim,
        shm::ShmSize,
        watchdog::{Pods, Watchdog},
    },
    host::{paths::Paths, process},
    inventory::{
        GpuTenants, Inventory, MpsTrials, Outputs, TenantsByUuid, monitor::GpuMonitor, publish,
    },
    usage::UsageTracker,
};

const MAX_BLOCKING_THREADS: usize = 64;
/// This lets a prepare that is under way finish. One that does not is recovered as after a crash.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const LEDGER_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, env = "NODE_NAME")]
    node: String,
    /// Tells this instance's sockets from those of another that overlaps it in an upgrade
    #[arg(long, env = "POD_UID", default_value = "")]
    instance: String,
    #[command(flatten)]
    ports: Ports,
    /// The size of /dev/shm for a pod that has a share and no volume there
    #[arg(long, default_value = "8Gi")]
    shm_size: Bytes,
}

pub fn run(paths: Paths, config: Config, options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .build()?;
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            result = serve(paths, config, options) => result,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    result
}

async fn serve(paths: Paths, config: Config, options: Options) -> Result<()> {
    ensure!(
        options.shm_size >= Bytes::mib(1),
        "--shm-size is {} bytes; give a unit, as in 8Gi",
        options.shm_size
    );
    paths.create_plugin_dirs()?;
    process::raise_open_file_limit()?;
    let client = client::connect().context("connecting to Kubernetes")?;
    let parts = Parts::new(&options, &paths, config, client);
    let mut tasks = Tasks::default();

    parts.start_monitor(&mut tasks).await;
    let probes = http::probes(parts.sources.clone());
    let private = http::private_routes(parts.sources.clone(), parts.prepare_metrics.clone());
    let server = options.ports.bind(parts.client.clone(), probes, private);
    tasks.spawn("HTTP server", server.await?);
    let _sockets = kubelet::serve(
        parts.kubelet_service(),
        &paths,
        &options.instance,
        &mut tasks,
    )?;

    // Two instances overlap during an upgrade. Both prepare claims, but only the one that has the
    // lock publishes, watches and reports.
    let _lock = tokio::select! {
        lock = wait_for_driver_lock(&paths) => lock?,
        error = tasks.first_to_end() => return Err(error),
    };
    parts.start_publishing_and_reconciling(&mut tasks);

    // A node without a GPU has no reason to watch pods.
    let mut inventory = parts.sources.inventory.receiver.clone();
    let has_gpus =
        |inventory: &Inventory| !inventory.devices.is_empty() || !inventory.problems.is_empty();
    tokio::select! {
        _ = inventory.wait_for(|inventory| inventory.as_deref().is_some_and(has_gpus)) => {}
        error = tasks.first_to_end() => return Err(error),
    }
    parts.start_watching_and_reporting(&mut tasks);
    Err(tasks.first_to_end().await)
}

/// The wait is on a thread of its own, because a blocking task would delay the shutdown.
async fn wait_for_driver_lock(paths: &Paths) -> Result<File> {
    let file = File::from(fs_err::File::create(paths.run_dir.join("driver.lock"))?);
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || sender.send(file.lock().map(|()| file)));
    Ok(receiver.await??)
}

/// The parts from which the tasks are made. No task gets more of them than it uses.
struct Parts {
    config: Arc<Config>,
    client: Client,
    mps: Arc<Mps>,
    mps_trials: Arc<MpsTrials>,
    shim: Arc<Shim>,
    setup: Arc<NodeSetup>,
    monitor_outputs: Arc<Outputs>,
    rebuilder: Arc<Rebuilder>,
    sources: NodeSources,
    prepare_metrics: PrepareMetrics,
    last_prepare: watch::Sender<Option<std::time::Instant>>,
}

impl Parts {
    fn new(options: &Options, paths: &Paths, config: Config, client: Client) -> Self {
        let node = &options.node;
        let pods = Pods::default();
        let known_pods = pods.clone();
        let mps_servers = MpsServers::new(paths.clone());
        let mps_trials = Arc::new(MpsTrials::load(paths));
        let mps = Arc::new(Mps::new(
            paths.clone(),
            &config,
            mps_servers.clone(),
            mps_trials.clone(),
            Box::new(move |claim| known_pods.leaves_connections(claim)),
        ));
        let hook_program = Arc::new(HookProgram::new(paths.clone()));
        let cgroup_limit = Arc::new(CgroupLimit::new(paths.clone(), hook_program.clone()));
        let shm_size = Arc::new(ShmSize {
            paths: paths.clone(),
            size: options.shm_size,
            hook_program,
        });
        let shim = Arc::new(Shim::new(paths.clone(), config.shim));
        // The shim comes last, because its trial joins MPS just as the containers will.
        let setup = Arc::new(NodeSetup::new(
            paths.clone(),
            vec![shm_size, mps.clone(), cgroup_limit, shim.clone()],
        ));

        let monitor_outputs = Arc::new(Outputs::new());
        let inventory = monitor_outputs.inventory();
        let rebuilder = Rebuilder::new(
            node,
            client.clone(),
            setup.clone(),
            inventory.clone(),
            BurstPolicy::new(&config),
        );
        let sources = NodeSources {
            node: node.into(),
            inventory,
            ledger: setup.ledger.snapshot(),
            pods,
            mps_servers,
            watchdog_report: watch::Sender::default(),
            figures: watch::Sender::default(),
            reports: watch::Sender::default(),
            is_registered: watch::Sender::default(),
            unwatched_devices: watch::Sender::default(),
            device_plugin: watch::Sender::default(),
        };
        Self {
            config: Arc::new(config),
            client,
            mps,
            mps_trials,
            shim,
            setup,
            monitor_outputs,
            rebuilder: Arc::new(rebuilder),
            sources,
            prepare_metrics: PrepareMetrics::default(),
            last_prepare: watch::Sender::default(),
        }
    }

    async fn start_monitor(&self, tasks: &mut Tasks) {
        let paths = &self.setup.paths;
        let (controls_sender, controls) = watch::channel(None);
        let node_watch = NodeWatch {
            client: self.client.clone(),
            node: self.sources.node.clone(),
            host: paths.host(),
            controls: controls_sender,
            device_plugin: self.sources.device_plugin.clone(),
        };
        tasks.spawn("node watch", node_watch.run());

        // What the node offers depends on its tenants, so the ledger is read first.
        refresh_ledger(&self.setup).await;
        tasks.spawn("ledger reader", keep_refreshing_ledger(self.setup.clone()));

        let ledger = self.sources.ledger.clone();
        let mps = self.mps.clone();
        let outputs = self.monitor_outputs.clone();
        let monitor = GpuMonitor {
            node: self.sources.node.clone(),
            paths: paths.clone(),
            config: self.config.clone(),
            tenants: Box::new(move || gpu_tenants(&ledger, &mps)),
            mps_trials: self.mps_trials.clone(),
            controls,
            outputs: outputs.clone(),
        };
        tasks.spawn("NVML thread", monitor.run());
        tasks.spawn(
            "check for a hanging NVML",
            outputs.withdraw_while_nvml_hangs(),
        );
    }

    fn stale_claims(&self) -> StaleClaims {
        let report = self.sources.watchdog_report.subscribe();
        StaleClaims {
            node: self.sources.node.clone(),
            client: self.client.clone(),
            setup: self.setup.clone(),
            is_in_use: Arc::new(move |claim| report.borrow().readings.may_be_active(claim)),
        }
    }

    fn kubelet_service(&self) -> KubeletService {
        KubeletService {
            preparer: Preparer {
                node: self.sources.node.clone(),
                client: self.client.clone(),
                setup: self.setup.clone(),
                inventory: self.sources.inventory.clone(),
                rebuilder: self.rebuilder.clone(),
                stale_claims: self.stale_claims(),
                allow_timeslice_claims: self.config.allow_timeslice_claims.get(),
                burst_policy: BurstPolicy::new(&self.config),
            },
            metrics: self.prepare_metrics.clone(),
            last_prepare: self.last_prepare.clone(),
            is_registered: self.sources.is_registered.clone(),
        }
    }

    fn start_publishing_and_reconciling(&self, tasks: &mut Tasks) {
        let inventory = self.sources.inventory.clone();
        let node = self.sources.node.clone();
        let publisher =
            publish::keep_published(self.client.clone(), node, inventory.receiver.clone());
        tasks.spawn("publisher of ResourceSlices", publisher);
        let reconciler = Reconciler {
            setup: self.setup.clone(),
            inventory,
            rebuilder: self.rebuilder.clone(),
            stale_claims: self.stale_claims(),
        };
        tasks.spawn("reconciler", reconciler.run());
    }

    fn start_watching_and_reporting(&self, tasks: &mut Tasks) {
        let sources = &self.sources;
        let client = || self.client.clone();
        let node = || sources.node.clone();
        // After a forced deletion, the watchdog has only a moment to stop the pod's MPS clients.
        let monitor = self.monitor_outputs.clone();
        let on_deletion = move || monitor.request_sample();
        tasks.spawn(
            "pod watch",
            sources.pods.clone().follow(client(), node(), on_deletion),
        );

        let early_mps = EarlyMps {
            node: node(),
            client: client(),
            pods: sources.pods.clone(),
            inventory: sources.inventory.clone(),
            setup: self.setup.clone(),
            mps: self.mps.clone(),
        };
        tasks.spawn("early start of MPS", early_mps.run());

        let idle_trials = IdleTrials {
            inventory: sources.inventory.clone(),
            setup: self.setup.clone(),
            mps: self.mps.clone(),
            servers: sources.mps_servers.clone(),
        };
        tasks.spawn("trial of MPS", idle_trials.run());

        let watchdog = Watchdog {
            node: node(),
            config: self.config.watchdog.clone(),
            client: client(),
            pods: sources.pods.clone(),
            ledger: sources.ledger.clone(),
            mps_servers: sources.mps_servers.clone(),
            shim: self.shim.clone(),
            report: sources.watchdog_report.clone(),
            inventory: sources.inventory.clone(),
            unwatched_devices: sources.unwatched_devices.clone(),
        };
        tasks.spawn("watchdog", watchdog.run(self.monitor_outputs.samples()));

        let usage = UsageTracker {
            client: client(),
            shim: self.shim.clone(),
            ledger: sources.ledger.clone(),
            pods: sources.pods.clone(),
            inventory: sources.inventory.clone(),
            figures: sources.figures.clone(),
            reports: sources.reports.clone(),
        };
        tasks.spawn(
            "tracker of usage",
            usage.run(sources.watchdog_report.subscribe()),
        );

        let bursts = BurstManager {
            parts: bursts::Parts {
                client: client(),
                shim: self.shim.clone(),
                mps_servers: sources.mps_servers.clone(),
                monitor: self.monitor_outputs.clone(),
                may_kill: self.config.watchdog.mode == WatchdogMode::Enforce,
            },
            ledger: sources.ledger.clone(),
            inventory: sources.inventory.clone(),
            report: sources.watchdog_report.subscribe(),
        };
        tasks.spawn("manager of bursts", bursts.run());

        let status_writer = StatusWriter {
            client: client(),
            setup: self.setup.clone(),
            sources: sources.clone(),
            watchdog_mode: self.config.watchdog.mode,
            last_prepare: self.last_prepare.subscribe(),
        };
        tasks.spawn("writer of claim status", status_writer.run());
        let kubelet_dir = self.setup.paths.kubelet_dir.clone();
        tasks.spawn(
            "sender of Events",
            node_events::run(client(), sources.clone(), kubelet_dir),
        );
    }
}

/// Taking the lock brings the snapshot up to date.
async fn refresh_ledger(setup: &Arc<NodeSetup>) {
    let result = setup
        .blocking(|setup| Ok(setup.ledger.lock().map(drop)?))
        .await;
    if let Err(error) = result {
        tracing::warn!("reading the ledger: {error:#}");
    }
}

/// Takes in what the other driver prepares during an upgrade. This polls one small file, because
/// busy nodes often have no inotify instance left.
async fn keep_refreshing_ledger(setup: Arc<NodeSetup>) {
    loop {
        tokio::time::sleep(LEDGER_REFRESH_INTERVAL).await;
        refresh_ledger(&setup).await;
    }
}

fn gpu_tenants(ledger: &LedgerSnapshot, mps: &Mps) -> TenantsByUuid {
    let mut tenants = TenantsByUuid::new();
    for claim in ledger.claims().unwrap_or_default() {
        for prepared in claim.booking() {
            let is_exclusive = prepared.access == Access::Exclusive;
            // A claim that has had to do without MPS works however its GPU is shared.
            let sharing = prepared
                .gpu_sharing()
                .filter(|_| !mps.has_fallen_back(&claim.uid, &prepared.device));
            let of_others = tenants.get(&prepared.uuid).map(|others| others.sharing);
            let of_gpu = GpuTenants {
                sharing: sharing.or(of_others).unwrap_or(Sharing::None),
                exclusive_memory: is_exclusive.then_some(prepared.booked.memory),
            };
            tenants.insert(prepared.uuid.clone(), of_gpu);
        }
    }
    for uuid in mps.gpus_in_use() {
        tenants.insert(uuid, Sharing::Mps.into());
    }
    tenants
}
