//! This benchmark times the driver. It calls the driver in its pod over the socket that the kubelet
//! uses, and then times the driver's start.

use std::{
    fs::{self, File},
    io::Write,
    process::Stdio,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tonic::transport::{Channel, Endpoint};
use tranche_driver::serve::kubelet::proto::dra::{self, dra_plugin_client::DraPluginClient};
use tranche_tests::{Cluster, SIM_ROOT, SYSTEM_NAMESPACE, built, manifest::*, text, wait_eq};

use super::report::{Report, percentile, resident_mib, timed};

const PLUGIN_DIR: &str = "/var/lib/kubelet/plugins/gpu.tranche.dev";
const GPUS: usize = 8;
/// `/proc` counts CPU time in hundredths of a second.
const MS_PER_TICK: f64 = 10.0;

pub fn run(report: &mut Report) -> Result<()> {
    let cluster = Cluster::up(&[&format!("--gpus=t4:{GPUS}")]);
    cluster.wait_ready();
    let gpus = cluster.devices("node-a");
    let claims: Vec<dra::Claim> = (0..340)
        .map(|number| allocated_claim(&cluster, format!("c{number}"), &gpus[number % GPUS]))
        .collect();
    let (first_on_each_gpu, rest) = claims.split_at(GPUS);
    let driver = DriverClient::connect(&cluster)?;

    let starting_mps = driver.prepare_in_turn(first_on_each_gpu)?;
    let early = driver.prepare_and_report_cpu(report, "1st to 100th", &rest[..100])?;
    let memory = resident_mib(&cluster.file(&format!("/proc/{}", cluster.driver_pids()[0])))?;
    driver.prepare_in_turn(&rest[100..200])?;
    let late = driver.prepare_and_report_cpu(report, "201st to 300th", &rest[200..300])?;
    let together = driver.prepare_at_once(&rest[300..])?;

    let floor_is = "an empty call, an API read and a durable write";
    for (which, batch) in [("1st to 100th", &early), ("201st to 300th", &late)] {
        for percent in [50, 99] {
            let name = format!("prepare, {which}, p{percent}");
            report
                .add(name, percentile(&batch.prepares, percent), "ms")
                .floor(percentile(&batch.floors, percent), floor_is);
        }
    }
    let slowest = percentile(&together, 100);
    report
        .add("prepare, 32 at once, slowest", slowest, "ms")
        .floor(32.0 * percentile(&late.floors, 50), "32 of those in turn");
    let with_mps = percentile(&starting_mps, 50);
    report.add("prepare, first on a GPU (starts MPS), p50", with_mps, "ms");
    report.add("driver memory with 100 claims", memory, "MiB");
    let binary_bytes = fs::metadata(built().join("tranche-driver"))?.len();
    report.add("driver binary", binary_bytes as f64 / 1e6, "MB");
    time_start(report, &cluster)?;
    drop(driver);
    drop(cluster);
    for (which, mounts_token) in [("a pod", true), ("a pod without volumes", false)] {
        let times = time_first_pods(mounts_token)?;
        let name = format!("prepare, first on a GPU, for {which}, p50");
        report.add(name, percentile(&times, 50), "ms");
    }
    Ok(())
}

/// The calls above have no pod, so nothing starts MPS before them. Here the real kubelet calls, for
/// one pod on each GPU in turn, and the driver's own metric gives the time. MPS starts while the
/// kubelet mounts volumes, and by default a pod has one for its service account's token.
fn time_first_pods(mounts_token: bool) -> Result<Vec<Duration>> {
    let cluster = Cluster::up(&[&format!("--gpus=t4:{GPUS}")]);
    cluster.wait_ready();
    let mut times = Vec::new();
    let mut earlier = Duration::ZERO;
    for index in 0..GPUS as u32 {
        let name = format!("first-{index}");
        let request = on_gpu(index, share("3Gi", 25));
        cluster.create("default", &template(&name, one(request)));
        let token = json!({"spec": {"automountServiceAccountToken": mounts_token}});
        cluster.create("default", &with(pod_from(&name, IDLE, &name), token));
        cluster.pod_in("default", &name).running();
        let total = total_prepare_time(&cluster)?;
        times.push(total - earlier);
        earlier = total;
    }
    Ok(times)
}

fn total_prepare_time(cluster: &Cluster) -> Result<Duration> {
    let metrics = cluster.scrape("driver", "/metrics");
    let mut lines = metrics.lines();
    let sum = lines.find_map(|line| line.strip_prefix("tranche_prepare_duration_seconds_sum "));
    let seconds = sum.context("the driver reports no time for its prepares")?;
    Ok(Duration::from_secs_f64(seconds.parse()?))
}

/// Creates a claim, and allocates a share of `gpu` to it as the scheduler would.
fn allocated_claim(cluster: &Cluster, name: String, gpu: &Value) -> dra::Claim {
    let created = cluster.create("default", &claim(&name, one(share("256Mi", 0))));
    let status = allocation("node-a", text(&gpu["name"]), "256Mi", 0);
    cluster.patch(
        "ResourceClaim",
        "default",
        &format!("{name}/status"),
        status,
    );
    dra::Claim {
        namespace: "default".into(),
        uid: text(&created["metadata"]["uid"]).into(),
        name,
    }
}

/// The times of some prepares, and of the floor that was measured before each.
#[derive(Default)]
struct Batch {
    prepares: Vec<Duration>,
    floors: Vec<Duration>,
}

/// Calls the driver as the kubelet does.
struct DriverClient<'a> {
    cluster: &'a Cluster,
    client: DraPluginClient<Channel>,
}

impl<'a> DriverClient<'a> {
    fn connect(cluster: &'a Cluster) -> Result<Self> {
        let names = cluster.list_dir(PLUGIN_DIR);
        let socket = names.iter().find(|name| name.ends_with(".sock"));
        let socket = cluster.file(PLUGIN_DIR).join(socket.context("no socket")?);
        let endpoint = Endpoint::try_from(format!("unix://{}", socket.display()))?;
        let channel = cluster.inside(async move { endpoint.connect().await })?;
        let client = DraPluginClient::new(channel);
        Ok(Self { cluster, client })
    }

    /// Makes one call for each claim, one after the other.
    fn prepare_in_turn(&self, claims: &[dra::Claim]) -> Result<Vec<Duration>> {
        let calls = claims
            .iter()
            .map(|claim| time_call(self.client.clone(), vec![claim.clone()]));
        calls.map(|call| self.cluster.inside(call)).collect()
    }

    /// Makes one call for each claim, all at the same time.
    fn prepare_at_once(&self, claims: &[dra::Claim]) -> Result<Vec<Duration>> {
        let calls: Vec<_> = claims
            .iter()
            .map(|claim| time_call(self.client.clone(), vec![claim.clone()]))
            .collect();
        self.cluster.inside(futures::future::try_join_all(calls))
    }

    /// Floors and prepares take turns, because the speed of the disk and of the API server drifts
    /// during a run.
    fn prepare_and_report_cpu(
        &self,
        report: &mut Report,
        which: &str,
        claims: &[dra::Claim],
    ) -> Result<Batch> {
        let before = cpu_ms(self.cluster);
        let mut batch = Batch::default();
        for claim in claims {
            batch.floors.push(self.time_floor(claim)?);
            let call = time_call(self.client.clone(), vec![claim.clone()]);
            batch.prepares.push(self.cluster.inside(call)?);
        }
        let cpu_per_claim = (cpu_ms(self.cluster) - before) / claims.len() as f64;
        report.add(
            format!("CPU for each prepare, {which}"),
            cpu_per_claim,
            "ms",
        );
        Ok(batch)
    }

    /// Times what any driver has to do in a prepare: write to disk, read the claim, and answer.
    fn time_floor(&self, claim: &dra::Claim) -> Result<Duration> {
        let started = Instant::now();
        durable_write(self.cluster, &claim.uid)?;
        self.cluster.get("ResourceClaim", "default", "c0");
        let write_and_read = started.elapsed();
        let empty_call = self
            .cluster
            .inside(time_call(self.client.clone(), Vec::new()))?;
        Ok(write_and_read + empty_call)
    }
}

async fn time_call(
    mut client: DraPluginClient<Channel>,
    claims: Vec<dra::Claim>,
) -> Result<Duration> {
    let started = Instant::now();
    let request = dra::NodePrepareResourcesRequest { claims };
    let reply = client.node_prepare_resources(request).await?.into_inner();
    ensure!(
        reply.claims.values().all(|claim| claim.error.is_empty()),
        "{reply:?}"
    );
    Ok(started.elapsed())
}

/// Writes a small new file in the way that the ledger does, so that it would survive a power cut.
fn durable_write(cluster: &Cluster, name: &str) -> Result<()> {
    let dir = cluster.file(PLUGIN_DIR);
    let mut file = File::create(dir.join("floor.tmp"))?;
    file.write_all(&[0; 512])?;
    file.sync_data()?;
    fs::rename(dir.join("floor.tmp"), dir.join(format!("floor-{name}")))?;
    Ok(File::open(dir)?.sync_all()?)
}

/// Returns the CPU time that the driver and the keeper have used so far.
fn cpu_ms(cluster: &Cluster) -> f64 {
    let mut ticks = 0.0;
    for pid in cluster.pids_of("tranche-driver ") {
        let stat = fs::read_to_string(cluster.file(&format!("/proc/{pid}/stat")));
        let stat = stat.unwrap_or_default();
        // Fields 14 and 15 are the user time and the system time.
        for field in stat.split(' ').skip(13).take(2) {
            ticks += field.parse::<f64>().unwrap_or(0.0);
        }
    }
    ticks * MS_PER_TICK
}

/// Times how long a new driver takes to publish its ResourceSlice.
fn time_start(report: &mut Report, cluster: &Cluster) -> Result<()> {
    cluster.delete("DaemonSet", SYSTEM_NAMESPACE, "tranche-driver", json!({}));
    // The driver reads its credentials where a pod has them.
    cluster.sh(&format!(
        "cd {}; dir=/run/secrets/kubernetes.io/serviceaccount; mkdir -p $dir; cp ca.crt $dir; \
         echo -n default >$dir/namespace; head -1 tokens.csv | cut -d, -f1 | tr -d '\\n' >$dir/token",
        cluster.dir.display()
    )).ok();
    let mut starts = Vec::new();
    let mut slice_writes = Vec::new();
    for _ in 0..5 {
        wait_eq("drivers", 0, || cluster.driver_pids().len());
        let slice = cluster
            .list("ResourceSlice", "", "")
            .pop()
            .context("no slice")?;
        cluster.delete("ResourceSlice", "", "", json!({}));
        let copy = json!({
            "kind": "ResourceSlice",
            "metadata": {"name": "floor"},
            "spec": slice["spec"],
        });
        let (took, _) = timed(|| cluster.dry_run("", &copy));
        slice_writes.push(took);
        starts.push(time_one_start(cluster)?);
    }
    report
        .add("start to ResourceSlice, p50", percentile(&starts, 50), "ms")
        .floor(percentile(&slice_writes, 50), "the API taking one slice");
    Ok(())
}

/// The driver runs outside any pod, and its shell prints the time just before it starts. That
/// leaves out the time that the kubelet and our own scripts take.
fn time_one_start(cluster: &Cluster) -> Result<Duration> {
    let script = format!(
        "echo $EPOCHREALTIME; exec tranche-driver plugin --node node-a --listen 127.0.0.1:0 \
         --https-listen 127.0.0.1:0 \
         --driver-root {SIM_ROOT}"
    );
    let driver = cluster
        .command(&[
            "env",
            "LC_ALL=C",
            "KUBERNETES_SERVICE_HOST=10.96.0.1",
            "KUBERNETES_SERVICE_PORT=443",
            "bash",
            "-c",
            &script,
        ])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let spawned = Instant::now();
    while cluster.list("ResourceSlice", "", "").is_empty() {
        ensure!(spawned.elapsed().as_secs() < 30, "no slice was published");
        std::thread::sleep(Duration::from_millis(5));
    }
    let published_at = SystemTime::UNIX_EPOCH.elapsed()?;
    cluster.signal("TERM", &cluster.driver_pids());
    let printed = String::from_utf8(driver.wait_with_output()?.stdout)?;
    let started_at = Duration::from_secs_f64(printed.trim().parse()?);
    Ok(published_at - started_at)
}
