//! Pods come and go on the real node under random faults. The seed fixes the pods and the faults,
//! not their timing.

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
use tranche_api::{cards, names::GPU_MEMORY, units::Capacity};
use tranche_driver::ledger::Ledger;
use tranche_tests::{Cluster, LEDGER, Pod, manifest::*, text, wait_eq, wait_for};

use super::report::{Report, resident_mib};

const NS: &str = "default";
const IN_FLIGHT: usize = 14;
const PODS_PER_FAULT: usize = 18;
const SIZES: [&str; 4] = ["512Mi", "2Gi", "5Gi", "9Gi"];
const WATCHED: [(&str, &str); 3] = [
    ("driver", "tranche-driver plugin"),
    ("keeper", "tranche-driver keeper "),
    ("controller", "tranche-controller run"),
];

/// Reads the ledger under its own lock, until `done`. Returns how often.
fn audit(c: &Cluster, done: &AtomicBool) -> Result<usize> {
    let ledger = Ledger::new(
        c.file(LEDGER).parent().context("no directory")?,
        &c.file("/run/tranche"),
    );
    let (total, mut audits) = (cards::find("t4")?.offer("", 0).capacity, 0);
    while !done.load(Ordering::Relaxed) {
        let mut booked: HashMap<String, Capacity> = HashMap::new();
        for grant in ledger.entries().iter().flat_map(|entry| &entry.grants) {
            let sum = booked.entry(grant.device.clone()).or_default();
            *sum = *sum + grant.booked;
        }
        ensure!(
            booked.values().all(|sum| sum.fits_in(total)),
            "prepared beyond capacity: {booked:?}"
        );
        audits += 1;
        thread::sleep(Duration::from_millis(20));
    }
    Ok(audits)
}

/// Tranche's own processes are killed only while `kill_ours`, so that the rest of the run shows
/// whether they grow.
fn fault(c: &Cluster, rng: &mut Rng, bystander: &Pod, kill_ours: bool) -> Result<&'static str> {
    let restart = |component| {
        c.stop(component);
        c.start(component);
        wait_for("the API server", || {
            c.request("GET", "/readyz", &Value::Null)
        });
        component
    };
    Ok(match rng.u8(..if kill_ours { 28 } else { 14 }) {
        0 => restart("apiserver"),
        1 => restart("scheduler"),
        2..4 => restart("containerd"),
        4..7 => restart("kubelet"),
        7..9 => {
            c.inject(&format!("xid {} 31", rng.u8(..4)));
            "application XID"
        }
        9..14 => {
            let name = format!("surplus-{}", rng.u32(..));
            c.create(NS, &claim(&name, one(share("14Gi", 0))));
            c.patch(
                "ResourceClaim",
                NS,
                &format!("{name}/status"),
                allocation("node-a", &bystander.device(), "14Gi", 0),
            );
            c.create(NS, &pod_using(&name, IDLE, "resourceClaimName", &name));
            let pod = c.pod_in(NS, &name);
            wait_for("a refusal", || {
                pod.nudge()
                    .is_object()
                    .then(|| pod.events())
                    .filter(|events| events.contains("overbooked"))
                    .ok_or(name.clone())
            });
            pod.delete();
            c.delete("ResourceClaim", NS, &name, json!({}));
            "overbooking"
        }
        14..17 => {
            c.signal("KILL", &c.pids(|command| command.starts_with(WATCHED[2].1)));
            "controller"
        }
        17..20 => {
            fs::write(
                c.file(&format!(
                    "{LEDGER}/{}",
                    text(&bystander.claim()["metadata"]["uid"])
                )),
                "torn",
            )?;
            c.restart_driver();
            "ledger"
        }
        _ => {
            c.restart_driver();
            "driver"
        }
    })
}

fn measure(report: &mut Report, c: &Cluster, when: &str) -> Result<()> {
    for (name, start) in WATCHED {
        let process = c.file(&format!(
            "/proc/{}",
            c.pids(|command| command.starts_with(start))
                .first()
                .context(name)?
        ));
        report.add(
            format!("{name} memory, {when}"),
            resident_mib(&process)?,
            "MiB",
        );
        report.add(
            format!("{name} file descriptors, {when}"),
            fs::read_dir(process.join("fd"))?.count() as f64,
            "",
        );
    }
    Ok(())
}

fn churn(
    report: &mut Report,
    c: &Cluster,
    bystanders: &[Pod],
    pods: usize,
    seed: u64,
) -> Result<()> {
    let (mut sizes, mut faults, mut kinds) =
        (Rng::with_seed(seed), Rng::with_seed(!seed), BTreeMap::new());
    let (mut made, mut ran, mut progress, mut nudged) = (0, 0, Instant::now(), Instant::now());
    loop {
        let present = c.list("Pod", NS, "labelSelector=app=churn");
        if present.is_empty() && made == pods {
            break;
        }
        ensure!(progress.elapsed().as_secs() < 240, "stuck after {ran} pods");
        let nudge = nudged.elapsed().as_secs() >= 5;
        for object in &present {
            let name = text(&object["metadata"]["name"]);
            ensure!(
                object["status"]["phase"] != "Failed"
                    || object["metadata"]["deletionTimestamp"].is_string(),
                "{object}"
            );
            if object["status"]["phase"] == "Running"
                && object["metadata"]["deletionTimestamp"].is_null()
            {
                c.delete(
                    "Pod",
                    NS,
                    name,
                    json!({"gracePeriodSeconds": if name.ends_with("00") { 0 } else { 30 }}),
                );
                (ran, progress) = (ran + 1, Instant::now());
            } else if nudge {
                // After a failed prepare, the kubelet would wait more than a minute.
                let patch = json!({"metadata": {"annotations": {"nudged": ran.to_string()}}});
                c.request(
                    "PATCH",
                    &format!("/api/v1/namespaces/{NS}/pods/{name}"),
                    &patch,
                )
                .ok();
                nudged = Instant::now();
            }
        }
        for _ in present.len()..IN_FLIGHT.min(present.len() + pods - made) {
            let object = pod(
                &format!("p{made}"),
                IDLE,
                json!({"limits": {GPU_MEMORY: SIZES[sizes.usize(..SIZES.len())]}}),
            );
            let object = with(
                workload("Pod", 1, object),
                json!({"metadata": {"labels": {"app": "churn"}}, "spec": {"restartPolicy": "Always"}}),
            );
            wait_for("admission", || c.try_create(NS, &object));
            made += 1;
            if made % PODS_PER_FAULT == 0 {
                let kind = fault(
                    c,
                    &mut faults,
                    &bystanders[made / PODS_PER_FAULT % bystanders.len()],
                    made < pods * 2 / 5,
                )?;
                eprintln!("{made} pods; fault: {kind}");
                *kinds.entry(kind).or_insert(0) += 1;
            }
            if [pods / 2, pods * 3 / 4, pods].contains(&made) {
                c.wait_settled();
                measure(report, c, &format!("at pod {made}"))?;
            }
        }
        thread::sleep(Duration::from_millis(250));
    }
    report.add("pods started and stopped", ran.into(), "");
    kinds
        .into_iter()
        .for_each(|(kind, count)| _ = report.add(format!("faults: {kind}"), count.into(), ""));
    Ok(())
}

/// Ends the audit however the churn ends.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub fn run(report: &mut Report, pods: usize, seed: u64) -> Result<()> {
    let c = Cluster::up(&["--gpus=t4:4"]);
    let bystander = |index: u8| {
        let name = format!("bystander-{index}");
        c.create(
            NS,
            &template(
                &name,
                one(selecting(share("1Gi", 10), &format!("@.index == {index}"))),
            ),
        );
        c.create(NS, &pod_from(&name, "exec gpu-load --memory 512Mi", &name));
        c.pod_in(NS, &name).loaded().running()
    };
    // The other two GPUs' daemons start and stop all the time.
    let (bystanders, done) = ([0, 1].map(bystander), AtomicBool::new(false));
    let traces = c.traces();
    let audits = thread::scope(|scope| {
        let (auditor, stop) = (scope.spawn(|| audit(&c, &done)), Done(&done));
        churn(report, &c, &bystanders, pods, seed)?;
        drop(stop);
        auditor.join().ok().context("the audit failed")?
    })?;
    wait_eq("what is on the node", traces, || c.traces());
    bystanders.iter().for_each(Pod::assert_undisturbed);
    bystanders.iter().for_each(Pod::delete);
    c.wait_clean();
    report.add("ledger audits, all within capacity", audits as f64, "");
    Ok(())
}
