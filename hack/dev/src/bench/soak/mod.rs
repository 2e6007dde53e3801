//! This benchmark starts and stops many pods on the real node under random faults. It checks that
//! no GPU is ever overbooked, that a budget holds through preemptions, that no request is refused and that nothing
//! leaks, and reports whether Tranche's processes grow.
//!
//! The seed fixes the pods and the faults, but not their timing.

mod budget;
mod faults;
mod guarantee;
mod idle_and_sizes;
mod preemption;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tranche_api::{names::GPU_MEMORY, products, units::Capacity};
use tranche_driver::claims::ledger::Ledger;
use tranche_tests::{Cluster, LEDGER, Pod, manifest::*, text, wait_eq, wait_for};

use self::{
    faults::{CONTROLLER_COMMAND, kill_controllers, random_fault},
    guarantee::NAMESPACE,
};
use super::report::{Report, resident_mib};

const PODS_AT_ONCE: usize = 14;
const PODS_PER_FAULT: usize = 18;
const SIZES_MIB: [u64; 4] = [512, 2048, 5120, 9216];
/// What a pod leaves of its request for its CUDA context.
const CONTEXT_MIB: u64 = 128;
const NUDGE_INTERVAL: Duration = Duration::from_secs(5);
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(240);

pub fn run(report: &mut Report, pods: usize, seed: u64) -> Result<()> {
    let cluster = Cluster::up(&["--gpus=t4:4", "--set=driver.config.health.recoverSeconds=2"]);
    // Two GPUs keep a tenant throughout. On the other two, MPS starts and stops all the time.
    let bystanders = [0, 1].map(|gpu| start_bystander(&cluster, gpu));
    let artifacts = cluster.claim_artifacts();

    guarantee::start(&cluster);
    budget::start(&cluster);
    preemption::start(&cluster);
    let done = AtomicBool::new(false);
    let audits = thread::scope(|scope| {
        let auditor = scope.spawn(|| audit_ledger(&cluster, &done));
        let budget_auditor = scope.spawn(|| budget::audit(&cluster, &done));
        let preemptor = scope.spawn(|| preemption::run(&cluster, &done));
        let reclaimer = scope.spawn(|| idle_and_sizes::reclaim(&cluster, &done));
        let sizer = scope.spawn(|| idle_and_sizes::autosize(&cluster, &done));
        let stop_audit = SetOnDrop(&done);
        Churn::new(&cluster, &bystanders, pods, seed).run(report)?;
        drop(stop_audit);
        let replaced = budget_auditor.join().ok().context("the audit failed")??;
        report.add_count("pods replaced under a budget, which held", replaced);
        let (bound, victims) = preemptor.join().ok().context("the preemptions failed")??;
        report.add_count("urgent pods bound within a full budget", bound);
        report.add_count("victims, for budget or for room", victims);
        report.add_count(
            "idle pods that gave way, and no busy one",
            reclaimer.join().ok().context("the reclaims failed")??,
        );
        report.add_count(
            "workloads that found their size",
            sizer.join().ok().context("autosize failed")??,
        );
        auditor.join().ok().context("the audit failed")?
    })?;

    let allocations = guarantee::owners_allocations(&cluster)?;
    report.add_count("allocations of a whole request, none refused", allocations);
    let bursts = guarantee::stop(&cluster);
    ensure!(
        bursts > pods / 50,
        "only {bursts} bursts have started, which proves little"
    );
    report.add_count("bursts beside them", bursts);
    wait_eq("what is on the node", artifacts, || {
        cluster.claim_artifacts()
    });
    bystanders.iter().for_each(Pod::assert_undisturbed);
    for bystander in &bystanders {
        check_shim(bystander)?;
    }
    bystanders.iter().for_each(Pod::delete);
    cluster.wait_clean();
    report.add_count("ledger audits, all within capacity", audits);
    Ok(())
}

/// Starts a tenant that no fault may disturb.
fn start_bystander(cluster: &Cluster, gpu: u32) -> Pod<'_> {
    let name = format!("bystander-{gpu}");
    let request = on_gpu(gpu, share("1Gi", 10));
    cluster.create(NAMESPACE, &template(&name, one(request)));
    let pod = pod_from(&name, "exec gpu-load --memory 512Mi", &name);
    cluster.create(NAMESPACE, &pod);
    cluster.pod_in(NAMESPACE, &name).loaded().running()
}

/// MPS limits each process by itself, so only the shim can refuse the larger of these.
fn check_shim(bystander: &Pod) -> Result<()> {
    let fits = |size| {
        bystander
            .exec(&format!("gpu-load --memory {size} --seconds 0"))
            .code
            == Some(0)
    };
    ensure!(
        fits("128Mi") && !fits("512Mi"),
        "the shim no longer holds {} to its share",
        bystander.name
    );
    Ok(())
}

/// Sets a flag even on an error or a panic. The scope would otherwise wait for the audit for ever.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Checks again and again that the ledger overbooks no GPU, until `done` is set. It returns the
/// number of checks.
fn audit_ledger(cluster: &Cluster, done: &AtomicBool) -> Result<usize> {
    let ledger_dir = cluster.file(LEDGER);
    let plugin_dir = ledger_dir.parent().context("no directory")?;
    let ledger = Ledger::new(plugin_dir, &cluster.file("/run/tranche"));
    let capacity = products::find("t4")?.to_published_device("", 0).capacity;
    let mut audits = 0;
    while !done.load(Ordering::Relaxed) {
        let mut booked: HashMap<String, Capacity> = HashMap::new();
        let claims: Vec<_> = ledger.lock()?.claims().entries().cloned().collect();
        for prepared in claims.iter().flat_map(|claim| &claim.devices) {
            let sum = booked.entry(prepared.device.clone()).or_default();
            *sum = *sum + prepared.booked;
        }
        ensure!(
            booked.values().all(|sum| sum.fits_in(capacity)),
            "prepared beyond capacity: {booked:?}"
        );
        audits += 1;
        thread::sleep(Duration::from_millis(20));
    }
    Ok(audits)
}

/// Creates pods, deletes each one as soon as it has its memory, and injects faults on the way.
struct Churn<'a> {
    cluster: &'a Cluster,
    bystanders: &'a [Pod<'a>],
    total: usize,
    created: usize,
    started: usize,
    size_rng: Rng,
    fault_rng: Rng,
    fault_counts: BTreeMap<&'static str, usize>,
    last_start: Instant,
    last_nudge: Instant,
}

impl<'a> Churn<'a> {
    fn new(cluster: &'a Cluster, bystanders: &'a [Pod<'a>], total: usize, seed: u64) -> Self {
        Self {
            cluster,
            bystanders,
            total,
            created: 0,
            started: 0,
            size_rng: Rng::with_seed(seed),
            fault_rng: Rng::with_seed(!seed),
            fault_counts: BTreeMap::new(),
            last_start: Instant::now(),
            last_nudge: Instant::now(),
        }
    }

    fn run(mut self, report: &mut Report) -> Result<()> {
        let measure_at = [self.total / 2, self.total * 3 / 4, self.total];
        loop {
            let present = self
                .cluster
                .list("Pod", NAMESPACE, "labelSelector=app=churn");
            if present.is_empty() && self.created == self.total {
                break;
            }
            let is_stuck = self.last_start.elapsed() >= PROGRESS_TIMEOUT;
            ensure!(!is_stuck, "stuck after {} pods", self.started);
            self.delete_or_nudge(&present)?;

            let room = PODS_AT_ONCE.saturating_sub(present.len());
            for _ in 0..room.min(self.total - self.created) {
                self.create_pod();
                if self.created.is_multiple_of(PODS_PER_FAULT) {
                    self.inject_fault()?;
                }
                // The budget has to hold through these, so they are not left to chance.
                if self.may_kill_ours() && self.created % PODS_PER_FAULT == PODS_PER_FAULT / 2 {
                    self.count(kill_controllers(self.cluster));
                }
                if measure_at.contains(&self.created) {
                    self.cluster.wait_ready();
                    measure_processes(report, self.cluster, self.created)?;
                }
            }
            thread::sleep(Duration::from_millis(250));
        }
        report.add_count("pods started and stopped", self.started);
        for (fault, count) in self.fault_counts {
            report.add_count(format!("faults: {fault}"), count);
        }
        Ok(())
    }

    fn delete_or_nudge(&mut self, pods: &[Value]) -> Result<()> {
        let nudge_is_due = self.last_nudge.elapsed() >= NUDGE_INTERVAL;
        for pod in pods {
            let name = text(&pod["metadata"]["name"]);
            let phase = text(&pod["status"]["phase"]);
            let is_terminating = pod["metadata"]["deletionTimestamp"].is_string();
            ensure!(phase != "Failed" || is_terminating, "{pod}");
            if phase == "Running" && !is_terminating {
                let tenant = self.cluster.pod_in(NAMESPACE, name);
                if guarantee::allocations(&tenant, &tenant.log())? == 0 {
                    continue;
                }
                // One pod in a hundred is deleted by force.
                let seconds = if name.ends_with("00") { 0 } else { 30 };
                let options = json!({"gracePeriodSeconds": seconds});
                self.cluster.delete("Pod", NAMESPACE, name, options);
                self.started += 1;
                self.last_start = Instant::now();
            } else if nudge_is_due {
                // After a failed prepare, the kubelet would otherwise wait more than a minute.
                let annotations = json!({"nudged": self.started.to_string()});
                let patch = json!({"metadata": {"annotations": annotations}});
                let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}");
                // This fails if the pod has gone in the meantime.
                let _ = self.cluster.request("PATCH", &path, &patch);
                self.last_nudge = Instant::now();
            }
        }
        Ok(())
    }

    fn create_pod(&mut self) {
        let name = format!("p{}", self.created);
        let mib = SIZES_MIB[self.size_rng.usize(..SIZES_MIB.len())];
        let mut pod = pod(
            &name,
            &format!("exec gpu-load --memory {}Mi", mib - CONTEXT_MIB),
            json!({"limits": {GPU_MEMORY: format!("{mib}Mi")}}),
        );
        pod["metadata"]["labels"] = json!({"app": "churn"});
        pod["spec"]["restartPolicy"] = json!("Always");
        wait_for("admission", || self.cluster.try_create(NAMESPACE, &pod));
        self.created += 1;
    }

    fn inject_fault(&mut self) -> Result<()> {
        let bystander = &self.bystanders[self.created / PODS_PER_FAULT % self.bystanders.len()];
        let may_kill_ours = self.may_kill_ours();
        let fault = random_fault(self.cluster, &mut self.fault_rng, bystander, may_kill_ours)?;
        self.count(fault);
        Ok(())
    }

    /// Our own processes live through the later part of the run, which shows whether they grow.
    fn may_kill_ours(&self) -> bool {
        self.created < self.total * 2 / 5
    }

    fn count(&mut self, fault: &'static str) {
        eprintln!("{} pods; fault: {fault}", self.created);
        *self.fault_counts.entry(fault).or_default() += 1;
    }
}

fn measure_processes(report: &mut Report, cluster: &Cluster, pods_so_far: usize) -> Result<()> {
    for (name, command) in [
        ("driver", "tranche-driver plugin"),
        ("keeper", "tranche-driver keeper "),
        ("controller", CONTROLLER_COMMAND),
    ] {
        let pid = *cluster.pids_of(command).first().context(name)?;
        let process = cluster.file(&format!("/proc/{pid}"));
        let when = format!("at pod {pods_so_far}");
        let memory = resident_mib(&process)?;
        report.add(format!("{name} memory, {when}"), memory, "MiB");
        let entries = fs::read_dir(process.join("fd"))?.flatten();
        let targets: Vec<_> = entries
            .filter_map(|entry| fs::read_link(entry.path()).ok())
            .collect();
        report.add_count(format!("{name} file descriptors, {when}"), targets.len());
        let sockets = targets
            .iter()
            .filter(|target| target.to_string_lossy().starts_with("socket:"));
        report.add_count(
            format!("{name} sockets among them, {when}"),
            sockets.count(),
        );
    }
    Ok(())
}
