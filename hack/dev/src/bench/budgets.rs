//! This benchmark times how long the pods of many teams take to get their claims from the real claim
//! controller, with a budget for each team and without.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;
use tranche_api::names::GPU_MEMORY;
use tranche_tests::{Cluster, manifest::*, text};

use super::report::Report;
use crate::hollow;

const TEAMS: usize = 125;
const PODS_PER_TEAM: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(report: &mut Report) -> Result<()> {
    let (without, _) = time_claims(false)?;
    let (with, refusals) = time_claims(true)?;
    report
        .add("500 pods have their claims, with budgets", with, "s")
        .floor(without, "without budgets");
    report.add("with over without", with / without, "x");
    report.add_count("pods that were refused a claim, or timed out", refusals);
    Ok(())
}

/// Returns the seconds, and the number of pods whose claim Kubernetes failed to create at first.
fn time_claims(has_budgets: bool) -> Result<(f64, usize)> {
    let cluster = Cluster::up(&["--gpus=t4:8", "--hollow-nodes=16"]);
    cluster.wait_ready();
    cluster.wait_gpu_nodes(17);
    let teams: Vec<_> = (0..TEAMS).map(|number| format!("team-{number}")).collect();
    for team in &teams {
        cluster.namespace(team, json!({}));
        if has_budgets {
            cluster.create(team, &budget("12Gi"));
        }
    }
    let on_hollow_nodes = json!({"spec": {"nodeSelector": {hollow::LABEL: "true"}}});
    let pod = with(
        pod_with_limits("p", json!({GPU_MEMORY: "3Gi"})),
        on_hollow_nodes,
    );

    let started = Instant::now();
    for team in &teams {
        cluster.create(team, &workload("Deployment", PODS_PER_TEAM, pod.clone()));
    }
    // A page of one tells how many are left, and costs the API server little.
    let claims = || -> Result<u64> {
        let page = cluster.request(
            "GET",
            "/apis/resource.k8s.io/v1/resourceclaims?limit=1",
            &json!(null),
        );
        let page: serde_json::Value = serde_json::from_str(&page.map_err(anyhow::Error::msg)?)?;
        Ok(page["metadata"]["remainingItemCount"]
            .as_u64()
            .map_or(0, |left| left + 1))
    };
    while claims()? < (TEAMS * PODS_PER_TEAM) as u64 {
        ensure!(
            started.elapsed() < TIMEOUT,
            "only {} pods have got a claim",
            claims()?
        );
        thread::sleep(POLL_INTERVAL);
    }
    let seconds = started.elapsed().as_secs_f64();
    let failures = cluster.list(
        "Event",
        "",
        "fieldSelector=reason=FailedResourceClaimCreation",
    );
    let refusals = failures
        .iter()
        .filter(|event| text(&event["message"]).contains("tranche.dev"));
    Ok((seconds, refusals.count()))
}
