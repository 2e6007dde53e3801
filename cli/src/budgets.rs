//! This module is the command `budgets`, which shows each budget, its use and who waits for it.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use serde::Serialize;
use tranche_api::names::MEMORY_BUDGET_KEY;
use tranche_scheduling::{
    budget,
    explain::Reason,
    model::{BudgetResource, ObjectKey},
    queue::Verdicts,
    state::ClusterState,
};

use crate::{
    chart_values::ChartValues,
    claim_status,
    connect::Connection,
    output::{self, Format, Report, Style, cell},
    snapshot::Snapshot,
    warnings::Warnings,
};

/// Only `-o wide` lists more of a namespace's waiting pods than this.
const MAX_PODS: usize = 5;

#[derive(Serialize)]
struct Budgets {
    budgets: Vec<Budget>,
    waiting: Vec<WaitingPod>,
}

/// Memory is in bytes, and SMs are in percent of one GPU.
#[derive(Serialize)]
struct Budget {
    namespace: String,
    quota: String,
    resource: &'static str,
    limit: u64,
    used: u64,
    allocated: u64,
    #[serde(skip)]
    unit: BudgetResource,
}

#[derive(Serialize)]
struct WaitingPod {
    namespace: String,
    pod: String,
    message: String,
}

pub async fn run(connection: &Connection, format: Option<Format>) -> Result<ExitCode> {
    let client = connection.client().await?;
    let mut snapshot = Snapshot::take(&client).await?;
    claim_status::complete_from_claims(&mut snapshot);
    let waiting = match snapshot.complete {
        true => held_by_verdicts(
            &ChartValues::installed(&client)
                .await?
                .verdicts(&snapshot.state),
        ),
        false => held_by_events(&snapshot.state, &Warnings::in_namespace(&client).await?),
    };
    let report = Budgets::of(&snapshot.state, waiting, connection.namespace.as_deref());
    output::write(&report.render(format)?)?;
    if !snapshot.has_all_claims {
        eprintln!(
            "note: you may not read the whole cluster, so only namespace {} is shown",
            client.default_namespace()
        );
    }
    let is_exceeded = report
        .budgets
        .iter()
        .any(|budget| budget.allocated > budget.limit);
    Ok(output::exit_status(
        report.waiting.is_empty() && !is_exceeded,
    ))
}

impl Budgets {
    fn of(
        state: &ClusterState,
        mut waiting: Vec<WaitingPod>,
        only_namespace: Option<&str>,
    ) -> Self {
        let is_shown = |namespace: &str| only_namespace.is_none_or(|only| only == namespace);
        let statuses = budget::statuses(state)
            .into_iter()
            .filter(|status| is_shown(status.quota.namespace()));
        let budgets = statuses.map(|status| Budget {
            namespace: status.quota.namespace().into(),
            quota: status.quota.name().into(),
            resource: status.resource.key(),
            limit: status.limit,
            used: status.used,
            allocated: status.allocated,
            unit: status.resource,
        });
        waiting.retain(|pod| is_shown(&pod.namespace));
        Self {
            budgets: budgets.collect(),
            waiting,
        }
    }
}

impl WaitingPod {
    fn new(key: &ObjectKey, message: &str) -> Self {
        Self {
            namespace: key.namespace().into(),
            pod: key.name().into(),
            message: message.into(),
        }
    }
}

fn held_by_verdicts(verdicts: &Verdicts) -> Vec<WaitingPod> {
    let by_name: BTreeMap<_, _> = verdicts.iter().collect();
    let held = by_name.into_iter().filter_map(|(key, verdict)| {
        let explanation = verdict
            .explanation
            .as_ref()
            .filter(|each| each.reason == Reason::OverBudget)?;
        Some(WaitingPod::new(key, &explanation.message))
    });
    held.collect()
}

/// A verdict takes the whole cluster. Without that, this repeats what the controller has said.
fn held_by_events(state: &ClusterState, warnings: &Warnings) -> Vec<WaitingPod> {
    let without_claims = state
        .pods()
        .iter()
        .filter(|(_, pod)| pod.claims.iter().any(|each| each.claim.is_none()));
    let held = without_claims.filter_map(|(key, pod)| {
        Some(WaitingPod::new(
            key,
            warnings.latest(&pod.uid, Reason::OverBudget.as_str())?,
        ))
    });
    held.collect()
}

impl Report for Budgets {
    fn text(&self, style: Style) -> String {
        if self.budgets.is_empty() {
            return format!(
                "No budget is set. To set one, write {MEMORY_BUDGET_KEY} in a ResourceQuota.\n"
            );
        }
        let rows = self.budgets.iter().map(|budget| {
            vec![
                cell(&budget.namespace),
                cell(&budget.quota),
                cell(budget.resource),
                cell(budget.unit.format(budget.limit)),
                cell(budget.unit.format(budget.used)),
                cell(budget.unit.format(budget.allocated))
                    .green_or_red(budget.allocated <= budget.limit),
            ]
        });
        let text = style.table(
            &[
                "NAMESPACE",
                "QUOTA",
                "RESOURCE",
                "LIMIT",
                "USED",
                "ALLOCATED",
            ],
            rows.collect(),
        );
        if self.waiting.is_empty() {
            return text;
        }
        let max_pods = if style.wide { usize::MAX } else { MAX_PODS };
        let mut rows = Vec::new();
        for pods in self
            .waiting
            .chunk_by(|left, right| left.namespace == right.namespace)
        {
            rows.extend(
                pods.iter()
                    .take(max_pods)
                    .map(|pod| vec![cell(&pod.namespace), cell(&pod.pod), cell(&pod.message)]),
            );
            if pods.len() > max_pods {
                rows.push(vec![
                    cell(&pods[0].namespace),
                    cell(format!("and {} more", pods.len() - max_pods)),
                ]);
            }
        }
        format!(
            "{text}\n{}",
            style.table(&["NAMESPACE", "WAITING POD", "REASON"], rows)
        )
    }
}
