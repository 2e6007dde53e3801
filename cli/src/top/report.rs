//! This file draws the table of `top`: a row for each GPU, and under it a row for each tenant.

use std::time::Duration;

use serde::Serialize;
use tranche_api::{
    status::Usage,
    text::short_duration,
    units::{Bytes, Capacity},
};

use super::gpus::{GpuEntry, HEALTHY, Tenant};
use crate::output::{Cell, Colour, Report, Style, cell};

const HEADER: [&str; 9] = [
    "GPU AND TENANTS",
    "MEMORY",
    "USED / BOOKED",
    "SMS",
    "USED / BOOKED",
    "ACTIVE",
    "MODEL",
    "SHARING",
    "HEALTH",
];
const WIDE_HEADER: [&str; 2] = ["SHARES", "UUID OR CLAIM"];
/// In characters.
const BAR_WIDTH: u64 = 12;
/// After a shorter rest, the activity says more.
const MIN_IDLE_SECONDS: u64 = 5;
const UNKNOWN: &str = "-";

#[derive(Serialize)]
pub struct Top {
    /// False if the user may not read all GPUs and claims.
    pub complete: bool,
    pub gpus: Vec<GpuEntry>,
}

impl Report for Top {
    fn text(&self, style: Style) -> String {
        if self.gpus.is_empty() && self.complete {
            return "No GPUs are published. Run: kubectl tranche doctor\n".into();
        }
        if self.gpus.is_empty() {
            return "No claim of yours holds a GPU.\n".into();
        }
        let mut rows = Vec::new();
        for gpu in &self.gpus {
            rows.push(gpu_row(gpu));
            rows.extend(gpu.tenants.iter().map(|tenant| tenant_row(tenant, gpu)));
            rows.extend(others_row(gpu));
        }
        let mut header = HEADER.to_vec();
        if style.wide {
            header.extend(WIDE_HEADER);
        }
        style.table(&header, rows)
    }
}

fn gpu_row(gpu: &GpuEntry) -> Vec<Cell> {
    let total = gpu.capacity.unwrap_or_default();
    let mut memory = memory_text(gpu.used, gpu.booked);
    let mut max_shares = UNKNOWN.to_owned();
    if let Some(total) = gpu.capacity {
        memory += &format!(" of {}", short_size(total.memory));
        max_shares = total.shares.to_string();
    }
    let simulated = if gpu.simulated { " (sim)" } else { "" };
    vec![
        cell(format!("{}/{}", gpu.node, gpu.name)).coloured(Colour::Bold),
        gpu.booked
            .map(|booked| memory_bar(gpu.used, booked, total))
            .unwrap_or_default(),
        cell(memory),
        gpu.booked
            .map(|booked| sm_bar(gpu.used, booked, total))
            .unwrap_or_default(),
        cell(sm_text(gpu.used, gpu.booked)),
        Cell::default(),
        cell(format!("{}{simulated}", gpu.product_name)),
        cell(&gpu.sharing),
        cell(&gpu.health).green_or_red(gpu.health == HEALTHY),
        cell(format!(
            "{} / {max_shares}",
            or_unknown(gpu.booked.map(|booked| booked.shares.to_string()))
        )),
        cell(&gpu.uuid),
    ]
}

fn tenant_row(tenant: &Tenant, gpu: &GpuEntry) -> Vec<Cell> {
    let total = gpu.capacity.unwrap_or_default();
    let name = match &tenant.pods[..] {
        [] => format!("{} (no pod)", tenant.claim),
        [only] => only.clone(),
        [first, others @ ..] => format!("{first} +{}", others.len()),
    };
    let limits = tenant.limits.as_ref();
    let memory_limit = limits
        .and_then(|limits| limits.memory)
        .map(|limit| format!(", limit {}", short_size(limit)));
    let sm_limit = limits
        .and_then(|limits| limits.sm_percent)
        .map(|limit| format!(", limit {limit}%"));
    let is_bursting =
        memory_limit.is_some() && tenant.used.memory_bytes > Some(tenant.booked.memory);
    let mut row = vec![
        cell(format!("  {}/{name}", tenant.namespace)),
        memory_bar(tenant.used, tenant.booked, total),
        cell(memory_text(tenant.used, Some(tenant.booked)) + &memory_limit.unwrap_or_default())
            .coloured(if is_bursting {
                Colour::Yellow
            } else {
                Colour::Plain
            }),
        sm_bar(tenant.used, tenant.booked, total),
        cell(sm_text(tenant.used, Some(tenant.booked)) + &sm_limit.unwrap_or_default()),
        activity(tenant),
    ];
    let last_column = HEADER.len() + WIDE_HEADER.len() - 1;
    row.resize(last_column, Cell::default());
    row.push(cell(&tenant.claim));
    row
}

/// What is booked by tenants that are not listed.
fn others_row(gpu: &GpuEntry) -> Option<Vec<Cell>> {
    let others = gpu.booked? - gpu.tenants.iter().map(|tenant| tenant.booked).sum();
    let (total, used) = (gpu.capacity.unwrap_or_default(), Usage::default());
    (others.memory > Bytes(0)).then(|| {
        vec![
            cell("  (other namespaces)"),
            memory_bar(used, others, total),
            cell(memory_text(used, Some(others))),
            sm_bar(used, others, total),
            cell(sm_text(used, Some(others))),
        ]
    })
}

fn activity(tenant: &Tenant) -> Cell {
    let Some(seconds) = tenant
        .idle_seconds
        .filter(|seconds| *seconds >= MIN_IDLE_SECONDS)
    else {
        return cell(or_unknown(
            tenant.active_percent.map(|percent| format!("{percent}%")),
        ));
    };
    let idle_for = short_duration(Duration::from_secs(seconds));
    match tenant.reclaimable {
        true => cell(format!("idle {idle_for}, reclaimable")).coloured(Colour::Yellow),
        false => cell(format!("idle {idle_for}")),
    }
}

fn or_unknown(figure: Option<String>) -> String {
    figure.unwrap_or(UNKNOWN.into())
}

fn memory_text(used: Usage, booked: Option<Capacity>) -> String {
    let sizes = [used.memory_bytes, booked.map(|booked| booked.memory)];
    sizes
        .map(|size| or_unknown(size.map(short_size)))
        .join(" / ")
}

fn sm_text(used: Usage, booked: Option<Capacity>) -> String {
    let percents = [
        used.sm_percent.map(u64::from),
        booked.map(|booked| booked.sm_percent),
    ];
    percents
        .map(|percent| or_unknown(percent.map(|percent| format!("{percent}%"))))
        .join(" / ")
}

/// Such as `512Mi`, `3Gi` or `14.5Gi`.
fn short_size(bytes: Bytes) -> String {
    if bytes < Bytes::gib(1) {
        return format!("{}Mi", bytes.ceil_mib());
    }
    let gib = bytes.0 as f64 / Bytes::gib(1).0 as f64;
    format!("{gib:.1}Gi").replace(".0", "")
}

fn memory_bar(used: Usage, booked: Capacity, total: Capacity) -> Cell {
    let used = used.memory_bytes.unwrap_or_default();
    bar(used.0, booked.memory.0, total.memory.0)
}

fn sm_bar(used: Usage, booked: Capacity, total: Capacity) -> Cell {
    let used = used.sm_percent.unwrap_or_default();
    bar(used.into(), booked.sm_percent, total.sm_percent)
}

/// From the left, the bar shows what is used, what is booked but not used, and what is free.
fn bar(used: u64, booked: u64, total: u64) -> Cell {
    if total == 0 {
        return Cell::default();
    }
    let used_width = width_in_bar(used, total);
    let booked_width = width_in_bar(booked, total);
    let symbol_at = |position| match position {
        _ if position < used_width => '█',
        _ if position < booked_width => '▒',
        _ => '·',
    };
    let nearly_full = total / 10 * 8;
    let colour = match booked {
        _ if booked > total => Colour::Red,
        _ if booked > nearly_full => Colour::Yellow,
        _ => Colour::Green,
    };
    let symbols: String = (0..BAR_WIDTH).map(symbol_at).collect();
    cell(symbols).coloured(colour)
}

/// Any amount above zero gets at least one character.
fn width_in_bar(amount: u64, total: u64) -> u64 {
    if amount == 0 {
        return 0;
    }
    let width = amount as f64 / total as f64 * BAR_WIDTH as f64;
    (width.round() as u64).clamp(1, BAR_WIDTH)
}
