//! The driver in its pod, called over the kubelet's socket.

use std::{
    fs::{self, File},
    io::Write,
    process::Stdio,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tonic::transport::{Channel, Endpoint};
use tranche_driver::kubelet::dra::{self, dra_plugin_client::DraPluginClient};
use tranche_tests::{Cluster, SIM_ROOT, built, manifest::*, text, wait_eq};

use super::report::{Report, percentile, resident_mib, timed};

const PLUGIN_DIR: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev";

async fn call(mut client: DraPluginClient<Channel>, claims: Vec<dra::Claim>) -> Result<Duration> {
    let started = Instant::now();
    let reply = client
        .node_prepare_resources(dra::NodePrepareResourcesRequest { claims })
        .await?
        .into_inner();
    ensure!(
        reply.claims.values().all(|claim| claim.error.is_empty()),
        "{reply:?}"
    );
    Ok(started.elapsed())
}

fn durable_write(c: &Cluster) -> Result<()> {
    let dir = c.file(PLUGIN_DIR);
    let mut file = File::create(dir.join("floor.tmp"))?;
    file.write_all(&[0; 512]).and_then(|()| file.sync_data())?;
    fs::rename(dir.join("floor.tmp"), dir.join("floor"))?;
    Ok(File::open(dir)?.sync_all()?)
}

/// User and system time of the driver and the keeper.
fn cpu_ms(c: &Cluster) -> f64 {
    let ticks = |pid: u32| {
        let stat = fs::read_to_string(c.file(&format!("/proc/{pid}/stat"))).unwrap_or_default();
        stat.split(' ')
            .skip(13)
            .take(2)
            .filter_map(|field| field.parse::<f64>().ok())
            .sum::<f64>()
    };
    10.0 * c
        .pids(|command| command.starts_with("tranche-driver "))
        .into_iter()
        .map(ticks)
        .sum::<f64>()
}

pub fn run(report: &mut Report) -> Result<()> {
    let c = Cluster::up(&["--gpus=t4:8"]);
    c.wait_settled();
    let gpus = c.devices("node-a");
    let allocated = |n: usize| {
        let name = format!("c{n}");
        let uid =
            text(&c.create("default", &claim(&name, one(share("256Mi", 0))))["metadata"]["uid"])
                .into();
        c.patch(
            "ResourceClaim",
            "default",
            &format!("{name}/status"),
            allocation("node-a", text(&gpus[n % 8]["name"]), "256Mi", 0),
        );
        dra::Claim {
            namespace: "default".into(),
            uid,
            name,
        }
    };
    let claims: Vec<dra::Claim> = (0..340).map(allocated).collect();
    let socket = c
        .names(PLUGIN_DIR)
        .into_iter()
        .find(|name| name.ends_with(".sock"))
        .context("no socket")?;
    let endpoint = Endpoint::try_from(format!(
        "unix://{}",
        c.file(PLUGIN_DIR).join(socket).display()
    ))?;
    let client = DraPluginClient::new(c.inside(async move { endpoint.connect().await })?);
    let in_turn = |claims: &[dra::Claim]| {
        claims
            .iter()
            .map(|claim| c.inside(call(client.clone(), vec![claim.clone()])))
            .collect::<Result<Vec<_>>>()
    };

    let cold = in_turn(&claims[..8])?;
    let bare = |_| {
        let (took, written) =
            timed(|| durable_write(&c).map(|()| c.get("ResourceClaim", "default", "c0")));
        written
            .and(c.inside(call(client.clone(), Vec::new())))
            .map(|empty| took + empty)
    };
    let floor = (0..100).map(bare).collect::<Result<Vec<_>>>()?;
    let mut hundred = |name: &str, claims: &[dra::Claim]| -> Result<Vec<Duration>> {
        let (before, times, after) = (cpu_ms(&c), in_turn(claims)?, cpu_ms(&c));
        report.add(
            format!("CPU for each prepare, {name}"),
            (after - before) / claims.len() as f64,
            "ms",
        );
        Ok(times)
    };
    let first = hundred("1st to 100th", &claims[8..108])?;
    let memory = resident_mib(&c.file(&format!("/proc/{}", c.driver_pids()[0])))?;
    in_turn(&claims[108..208])?;
    let last = hundred("201st to 300th", &claims[208..308])?;
    let what = "an empty call, an API read and a durable write";
    for (name, times) in [("1st to 100th", &first), ("201st to 300th", &last)] {
        for percent in [50, 99] {
            report
                .add(
                    format!("prepare, {name}, p{percent}"),
                    percentile(times, percent),
                    "ms",
                )
                .floor(percentile(&floor, percent), what);
        }
    }
    let together: Vec<_> = claims[308..]
        .iter()
        .map(|claim| call(client.clone(), vec![claim.clone()]))
        .collect();
    let together = c.inside(futures::future::try_join_all(together))?;
    report
        .add(
            "prepare, 32 at once, slowest",
            percentile(&together, 100),
            "ms",
        )
        .floor(32.0 * percentile(&floor, 50), "32 of those in turn");
    report.add(
        "prepare, first on a GPU (starts MPS), p50",
        percentile(&cold, 50),
        "ms",
    );
    report.add("driver memory with 100 claims", memory, "MiB");
    report.add(
        "driver binary",
        fs::metadata(built().join("tranche-driver"))?.len() as f64 / 1e6,
        "MB",
    );
    start_up(report, &c)
}

/// From the exec of a driver outside any pod, so that the kubelet's part is left out.
fn start_up(report: &mut Report, c: &Cluster) -> Result<()> {
    c.delete("DaemonSet", "tranche-system", "tranche-driver", json!({}));
    let line = format!(
        "echo $EPOCHREALTIME; exec tranche-driver plugin --node node-a --listen 127.0.0.1:0 \
         --driver-root {SIM_ROOT}"
    );
    let (mut times, mut writes) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        wait_eq("drivers", 0, || c.driver_pids().len());
        let slice = c.list("ResourceSlice", "", "").pop().context("no slice")?;
        c.delete("ResourceSlice", "", "", json!({}));
        let copy =
            json!({"kind": "ResourceSlice", "metadata": {"name": "floor"}, "spec": slice["spec"]});
        writes.push(timed(|| c.dry_run("", &copy)).0);
        let driver = c
            .command(&["env", "LC_ALL=C", "bash", "-c", &line])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let started = Instant::now();
        while c.list("ResourceSlice", "", "").is_empty() {
            ensure!(started.elapsed().as_secs() < 30, "no slice was published");
            std::thread::sleep(Duration::from_millis(5));
        }
        let published = SystemTime::UNIX_EPOCH.elapsed()?;
        c.signal("TERM", &c.driver_pids());
        times.push(
            published
                - Duration::from_secs_f64(
                    String::from_utf8(driver.wait_with_output()?.stdout)?
                        .trim()
                        .parse()?,
                ),
        );
    }
    report
        .add("start to ResourceSlice, p50", percentile(&times, 50), "ms")
        .floor(percentile(&writes, 50), "the API taking one slice");
    Ok(())
}
