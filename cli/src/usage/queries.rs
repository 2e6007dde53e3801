//! This file asks Prometheus what each claim has booked and used.

use std::{fmt, str::FromStr};

use anyhow::Result;
use serde_json::json;

use super::{
    period::Period,
    prometheus::{Prometheus, Sample},
};

#[derive(Clone)]
pub enum Grouping {
    Namespace,
    Workload,
    Label(String),
}

impl FromStr for Grouping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("label=")) {
            ("namespace", _) => Ok(Self::Namespace),
            ("workload", _) => Ok(Self::Workload),
            (_, Some(key)) if !key.is_empty() => Ok(Self::Label(key.into())),
            _ => Err("write namespace, workload, or label=KEY".into()),
        }
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespace => f.write_str("namespace"),
            Self::Workload => f.write_str("workload"),
            Self::Label(key) => write!(f, "label={key}"),
        }
    }
}

#[derive(Default)]
pub struct History {
    /// These four are in byte-hours, for each claim and GPU.
    pub booked: Vec<Sample>,
    pub charged: Vec<Sample>,
    pub used: Vec<Sample>,
    pub idle: Vec<Sample>,
    /// These three are in bytes, for each claim and GPU.
    pub request: Vec<Sample>,
    pub limit: Vec<Sample>,
    pub peak: Vec<Sample>,
    /// The claims whose program takes a fixed part of what it sees.
    pub fixed: Vec<Sample>,
    /// These three are for each GPU.
    pub capacities: Vec<Sample>,
    pub sizes_milli: Vec<Sample>,
    pub products: Vec<Sample>,
    /// The part of the period, from 0 to 1, for which Prometheus has metrics of Tranche.
    pub coverage: f64,
    /// The workload or the label of each pod.
    pub pods: Vec<Sample>,
    /// The label of each namespace.
    pub namespaces: Vec<Sample>,
}

/// The user's text goes into a query only as a JSON string, which PromQL reads as a string too.
pub async fn read(
    prometheus: &Prometheus,
    period: Period,
    by: &Grouping,
    namespace: Option<&str>,
) -> Result<History> {
    // Before version 3, Prometheus samples both ends of a range, which would count one step twice.
    let (range, step) = (period.milliseconds() - 1, period.step_milliseconds());
    let filter = namespace.map_or("namespace!=\"\"".into(), |name| {
        format!("namespace={}", json!(name))
    });
    // Two drivers overlap in an upgrade, and `max` counts their series once.
    let each_claim =
        |series: String| format!("max by (node, gpu, namespace, claim, pod) ({series})");
    let of_claims = |name: &str| format!("tranche_claim_{name}{{{filter}}}");
    let [booked, used, needed] = [
        "memory_booked_bytes",
        "memory_used_bytes",
        "memory_needed_bytes",
    ]
    .map(of_claims);
    let hours = |series: String| {
        format!("sum_over_time(({series})[{range}ms:{step}ms]) * {step} / 3600000")
    };
    let most = |series: &str| format!("max_over_time({series}[{range}ms])");
    // Prometheus also has the series of earlier releases, which know only what is booked and used.
    let charged = format!(
        "{} or {}",
        each_claim(of_claims("charged_bytes")),
        each_claim(booked.clone())
    );
    let idle = format!(
        "{} or clamp_min({} - {}, 0)",
        each_claim(of_claims("wasted_bytes")),
        each_claim(booked.clone()),
        each_claim(used.clone())
    );
    let query = async |query: String| prometheus.query(&query, period.end).await;

    let any = "count(tranche_controller_leader or tranche_driver_registered)";
    let steps = query(format!("count_over_time({any}[{range}ms:{step}ms])")).await?;
    let mut history = History {
        coverage: steps
            .first()
            .map_or(0.0, |steps| steps.value * step as f64 / range as f64),
        capacities: query(format!(
            "max by (node, gpu) ({}) > 0",
            most("tranche_gpu_memory_capacity_bytes")
        ))
        .await?,
        sizes_milli: query(most("tranche_gpu_size_milli")).await?,
        products: query(most("tranche_gpu_info")).await?,
        booked: query(hours(each_claim(booked.clone()))).await?,
        used: query(hours(each_claim(used.clone()))).await?,
        idle: query(hours(idle)).await?,
        request: query(each_claim(most(&booked))).await?,
        limit: query(each_claim(most(&of_claims("memory_limit_bytes")))).await?,
        peak: query(format!(
            "{} or {}",
            each_claim(most(&needed)),
            each_claim(most(&used))
        ))
        .await?,
        charged: query(hours(charged)).await?,
        fixed: query(each_claim(most(&of_claims("takes_fixed_part")))).await?,
        ..History::default()
    };
    let of_pods = match by {
        Grouping::Namespace => return Ok(history),
        Grouping::Workload => format!("tranche_pod_info{{{filter}}}"),
        Grouping::Label(key) => {
            let selector = format!("{{{filter}, key={}}}", json!(key));
            history.namespaces = query(format!(
                "count_over_time(tranche_namespace_label{selector}[{range}ms])"
            ))
            .await?;
            format!("tranche_pod_label{selector}")
        }
    };
    history.pods = query(format!("count_over_time({of_pods}[{range}ms])")).await?;
    Ok(history)
}
