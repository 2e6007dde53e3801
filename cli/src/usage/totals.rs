//! This file adds the claims' figures up by group. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use tranche_api::{sizing::size_for_peak, units::Bytes};

use super::{
    prices::{self, Price},
    prometheus::Sample,
    queries::{Grouping, History},
};

/// For a pod that lacks the label, or whose workload is not known.
const NO_GROUP: &str = "(none)";
const GPU: [&str; 2] = ["node", "gpu"];
const NAMESPACE: [&str; 1] = ["namespace"];
const POD: [&str; 2] = ["namespace", "pod"];
const CLAIM: [&str; 2] = ["namespace", "claim"];
const CLAIM_ON_GPU: [&str; 5] = ["node", "gpu", "namespace", "claim", "pod"];

/// A GPU-hour is all of one GPU's memory for an hour. A figure that is not known is `None`.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: String,
    pub booked_gpu_hours: f64,
    /// For the larger of memory and SMs, with bursts, and without time on a lost GPU.
    pub charged_gpu_hours: f64,
    pub used_gpu_hours: Option<f64>,
    /// What was charged and not used.
    pub idle_gpu_hours: Option<f64>,
    pub cost: Option<f64>,
    pub idle_cost: Option<f64>,
    /// The largest that one claim had on one GPU.
    pub request_bytes: Bytes,
    pub enough_bytes: Option<Bytes>,
    pub takes_fixed_part: bool,
}

pub struct Totals {
    pub rows: Vec<Row>,
    /// The products that were booked and have no price, if any has one.
    pub unpriced: BTreeSet<String>,
}

fn label<'a>(sample: &'a Sample, name: &str) -> &'a str {
    sample.labels.get(name).map_or("", String::as_str)
}

fn key<'a, const N: usize>(sample: &'a Sample, names: [&str; N]) -> [&'a str; N] {
    names.map(|name| label(sample, name))
}

/// Of several samples with the same values for these labels, it keeps the largest.
fn index<'a, const N: usize>(
    samples: impl IntoIterator<Item = &'a Sample>,
    names: [&str; N],
) -> HashMap<[&'a str; N], &'a Sample> {
    let mut sorted: Vec<_> = samples.into_iter().collect();
    sorted.sort_by(|left, right| left.value.total_cmp(&right.value));
    sorted
        .into_iter()
        .map(|sample| (key(sample, names), sample))
        .collect()
}

fn add(sum: &mut Option<f64>, amount: Option<f64>) {
    if let Some(amount) = amount {
        *sum.get_or_insert(0.0) += amount;
    }
}

pub fn add_up(history: &History, by: &Grouping, prices: &[Price]) -> Totals {
    let [charged, used, idle, request, limit, peak, fixed] = [
        &history.charged,
        &history.used,
        &history.idle,
        &history.request,
        &history.limit,
        &history.peak,
        &history.fixed,
    ]
    .map(|samples| index(samples, CLAIM_ON_GPU));
    let [capacities, sizes, products] =
        [&history.capacities, &history.sizes_milli, &history.products]
            .map(|samples| index(samples, GPU));
    let pods = index(&history.pods, POD);
    let namespaces = index(&history.namespaces, NAMESPACE);
    // A claim's series has no pod until the driver has seen one.
    let with_pod = index(
        history
            .booked
            .iter()
            .filter(|sample| !label(sample, "pod").is_empty()),
        CLAIM,
    );
    let group_of = |claim: &Sample| {
        let pod = pods
            .get(&key(claim, POD))
            .or_else(|| pods.get(&key(with_pod.get(&key(claim, CLAIM))?, POD)));
        match by {
            Grouping::Namespace => label(claim, "namespace").to_owned(),
            Grouping::Workload => format!(
                "{}/{}",
                label(claim, "namespace"),
                pod.map_or(NO_GROUP, |pod| label(pod, "workload"))
            ),
            Grouping::Label(_) => pod
                .or(namespaces.get(&key(claim, NAMESPACE)))
                .map_or(NO_GROUP, |found| label(found, "value"))
                .to_owned(),
        }
    };

    let mut rows: BTreeMap<String, Row> = BTreeMap::new();
    let mut unpriced = BTreeSet::new();
    for booked in &history.booked {
        let gpu = key(booked, GPU);
        let Some(capacity) = capacities.get(&gpu) else {
            continue;
        };
        let gpus_per_byte =
            sizes.get(&gpu).map_or(1.0, |size| size.value / 1000.0) / capacity.value;
        let product = products.get(&gpu).map_or("", |info| label(info, "product"));
        let price = prices::per_hour(prices, product);
        if price.is_none() && !prices.is_empty() {
            unpriced.insert(product.to_owned());
        }
        let figure = |samples: &HashMap<_, &Sample>| {
            samples
                .get(&key(booked, CLAIM_ON_GPU))
                .map(|sample| sample.value)
        };
        let booked_hours = booked.value * gpus_per_byte;
        let charged_hours = figure(&charged).map_or(booked_hours, |bytes| bytes * gpus_per_byte);
        let idle_hours = figure(&idle).map(|bytes| bytes * gpus_per_byte);

        let row = rows.entry(group_of(booked)).or_default();
        row.booked_gpu_hours += booked_hours;
        row.charged_gpu_hours += charged_hours;
        add(
            &mut row.used_gpu_hours,
            figure(&used).map(|bytes| bytes * gpus_per_byte),
        );
        add(&mut row.idle_gpu_hours, idle_hours);
        add(&mut row.cost, price.map(|price| price * charged_hours));
        add(
            &mut row.idle_cost,
            price.zip(idle_hours).map(|(price, hours)| price * hours),
        );
        let request = Bytes(figure(&request).unwrap_or_default() as u64);
        let takes_fixed_part = figure(&fixed).is_some();
        row.request_bytes = row.request_bytes.max(request);
        row.takes_fixed_part |= takes_fixed_part;
        // The use of a program that takes a fixed part follows its size, so only a refusal tells of a need.
        let keeps_size = takes_fixed_part && figure(&peak) <= figure(&limit);
        let enough = figure(&peak).map(|peak| {
            if keeps_size {
                request
            } else {
                size_for_peak(Bytes(peak as u64))
            }
        });
        row.enough_bytes = row.enough_bytes.max(enough);
    }
    let mut rows: Vec<_> = rows
        .into_iter()
        .map(|(name, row)| Row { name, ..row })
        .collect();
    rows.sort_by(|left, right| right.charged_gpu_hours.total_cmp(&left.charged_gpu_hours));
    Totals { rows, unpriced }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The labels are written as `gpu=a pod=p`.
    fn sample(labels: &str, value: f64) -> Sample {
        let pairs = labels.split(' ').filter_map(|pair| pair.split_once('='));
        Sample {
            labels: pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            value,
        }
    }

    #[test]
    fn a_mig_instance_counts_in_part_and_what_is_not_known_is_not_zero() {
        let history = History {
            booked: vec![
                sample("gpu=a claim=c pod=p", 48.0),
                sample("gpu=a claim=c", 16.0),
                sample("gpu=mig claim=d pod=q", 10.0),
            ],
            used: vec![sample("gpu=a claim=c pod=p", 16.0)],
            idle: vec![sample("gpu=a claim=c pod=p", 32.0)],
            capacities: vec![sample("gpu=a", 16.0), sample("gpu=mig", 5.0)],
            sizes_milli: vec![sample("gpu=mig", 250.0)],
            products: vec![
                sample("gpu=a product=T4", 1.0),
                sample("gpu=mig product=A30", 1.0),
            ],
            pods: vec![sample("pod=p value=vision", 1.0)],
            ..History::default()
        };
        let totals = add_up(
            &history,
            &Grouping::Label("team".into()),
            &["t4=0.5".parse().unwrap()],
        );
        let figures: Vec<_> = totals
            .rows
            .iter()
            .map(|row| {
                (
                    &*row.name,
                    row.booked_gpu_hours,
                    row.used_gpu_hours,
                    row.cost,
                    row.idle_cost,
                )
            })
            .collect();
        assert_eq!(
            figures,
            [
                ("vision", 4.0, Some(1.0), Some(2.0), Some(1.0)),
                (NO_GROUP, 0.5, None, None, None)
            ]
        );
        assert_eq!(Vec::from_iter(totals.unpriced), ["A30"]);
    }

    #[test]
    fn a_pods_label_wins_over_its_namespaces_and_a_fixed_part_keeps_its_size() {
        let claims = [
            "gpu=a namespace=n claim=c pod=labelled",
            "gpu=a namespace=n claim=d pod=plain",
        ];
        let each = |values: [u64; 2]| {
            claims
                .iter()
                .zip(values)
                .map(|(labels, gib)| sample(labels, Bytes::gib(gib).0 as f64))
                .collect()
        };
        let history = History {
            booked: each([4, 4]),
            charged: each([16, 0]),
            request: each([4, 4]),
            limit: each([4, 8]),
            peak: each([8, 7]),
            fixed: vec![sample(claims[1], 1.0)],
            capacities: vec![sample("gpu=a", Bytes::gib(16).0 as f64)],
            products: vec![sample("gpu=a product=T4", 1.0)],
            pods: vec![sample("namespace=n pod=labelled value=own", 1.0)],
            namespaces: vec![sample("namespace=n value=inherited", 1.0)],
            ..History::default()
        };
        let rows = add_up(
            &history,
            &Grouping::Label("team".into()),
            &["t4=2".parse().unwrap()],
        )
        .rows;
        let figures: Vec<_> = rows
            .iter()
            .map(|row| (&*row.name, row.cost, row.enough_bytes, row.takes_fixed_part))
            .collect();
        assert_eq!(
            figures,
            [
                ("own", Some(2.0), Some(Bytes::gib(10)), false),
                ("inherited", Some(0.0), Some(Bytes::gib(4)), true)
            ]
        );
    }
}
