//! Wires the driver's tasks together.

use std::{fs::File, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    client,
    config::Config,
    http, kubelet,
    monitor::Monitor,
    paths::Paths,
    prepare::Driver,
    publish,
    root::Host,
    setup::Setup,
    watchdog::{self, Pods},
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, env = "NODE_NAME")]
    node: String,
    /// Tells this instance's sockets from those of another that overlaps it in an upgrade
    #[arg(long, env = "POD_UID", default_value = "")]
    instance: String,
    /// For probes, metrics and status
    #[arg(long, default_value = "0.0.0.0:9420")]
    listen: SocketAddr,
}

pub fn run(paths: Paths, config: Config, options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(64)
        .build()?;
    let result = runtime.block_on(serve(paths, config, options));
    // Lets a prepare that is under way finish. One that does not is no worse off than after a
    // crash.
    runtime.shutdown_timeout(Duration::from_secs(5));
    result
}

async fn serve(paths: Paths, config: Config, options: Options) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    paths.create_plugin_dirs()?;
    let (config, host) = (Arc::new(config), Host(paths.host_root.clone()));
    let setup = Arc::new(Setup::new(paths, config.clone()));
    let for_monitor = setup.clone();
    let (inventory, samples) =
        Monitor::new(&options.node, host, config, move || for_monitor.in_use()).spawn();
    let client = client::connect()
        .await
        .context("connecting to Kubernetes")?;
    let (counters, readings, last_prepare, registered, rival, ledger_checked) = Default::default();
    let driver = Arc::new(Driver {
        node: options.node,
        client,
        setup,
        inventory,
        counters,
        readings,
        last_prepare,
        registered,
        rival,
        ledger_checked,
    });

    let pods = Pods::default();
    let listener = TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("listening on {}", options.listen))?;
    tokio::spawn(axum::serve(listener, http::router(driver.clone(), pods.clone())).into_future());
    let _sockets = kubelet::serve(&driver, &options.instance)?;

    // Of two overlapping instances, both prepare, but only the older one publishes, watches and
    // reports.
    let (lock, (acquired, turn)) = (
        File::create(driver.setup.paths.run_dir.join("driver.lock"))?,
        tokio::sync::oneshot::channel(),
    );
    std::thread::spawn(move || acquired.send(lock.lock().map(|()| lock)));
    let duties = async {
        let _lock = turn.await??;
        tokio::spawn(publish::keep_published(
            driver.client.clone(),
            driver.node.clone(),
            driver.inventory.clone(),
        ));
        tokio::spawn(driver.clone().keep_reconciled());
        // A node without a GPU watches no pods.
        driver
            .inventory
            .clone()
            .wait_for(|inventory| {
                inventory
                    .as_ref()
                    .is_some_and(|i| !i.devices.is_empty() || !i.problems.is_empty())
            })
            .await?;
        tokio::spawn(
            pods.clone()
                .follow(driver.client.clone(), driver.node.clone()),
        );
        tokio::spawn(driver.clone().watch_for_rival());
        tokio::spawn(driver.clone().keep_reporting(pods.clone()));
        watchdog::run(driver.clone(), pods, samples).await;
        anyhow::bail!("the NVML monitor has stopped")
    };
    tokio::select! {
        result = duties => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
