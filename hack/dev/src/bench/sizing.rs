//! This benchmark replays pods' use of GPU memory through the rule of autosize, and through two others.
//!
//! A rule sees a pod's first samples. From then on it names a size before each sample.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tranche_api::{sizing::Need, text::decode, units::Bytes};

use super::report::Report;

/// These are two hours in Alibaba's trace.
const WINDOW: usize = 126;

#[derive(Clone, Copy)]
struct Sample {
    seconds: f64,
    used: Bytes,
}

#[derive(Deserialize)]
struct Line {
    timestamp_anon: f64,
    value: f64,
    container_ip: String,
}

/// Gives the size that is named before each of a pod's samples, from the end of the window on.
type Rule = fn(&[Sample]) -> Vec<Bytes>;

const RULES: [(&str, Rule); 3] = [
    ("autosize", autosize),
    (
        "90th percentile of two hours, plus 15%",
        percentile_of_window,
    ),
    ("highest use so far, plus 10%", highest_so_far),
];

/// A sample above the size is an allocation that the shim refuses.
fn autosize(samples: &[Sample]) -> Vec<Bytes> {
    let (mut need, mut sizes) = (Need::default(), Vec::new());
    for (index, sample) in samples.iter().enumerate() {
        let size = need.size();
        let elapsed = sample.seconds - samples[index.saturating_sub(1)].seconds;
        need.observe(
            sample.used,
            Duration::try_from_secs_f64(elapsed).unwrap_or(Duration::MAX),
        );
        if index >= WINDOW {
            sizes.push(size);
            if sample.used > size {
                need.observe_refusal(sample.used);
            }
        }
    }
    sizes
}

fn percentile_of_window(samples: &[Sample]) -> Vec<Bytes> {
    let size_after = |window: &[Sample]| {
        let mut used: Vec<_> = window.iter().map(|sample| sample.used).collect();
        used.sort();
        Bytes((used[WINDOW * 9 / 10].0 as f64 * 1.15) as u64)
    };
    samples
        .windows(WINDOW)
        .map(size_after)
        .take(samples.len() - WINDOW)
        .collect()
}

fn highest_so_far(samples: &[Sample]) -> Vec<Bytes> {
    let sizes = samples.iter().scan(Bytes(0), |highest, sample| {
        *highest = sample.used.max(*highest);
        Some(*highest + Bytes(highest.0 / 10))
    });
    sizes
        .skip(WINDOW - 1)
        .take(samples.len() - WINDOW)
        .collect()
}

/// Returns each pod's samples in the order of time, without the pods that have too few.
fn parse(bytes: &[u8]) -> Result<Vec<Vec<Sample>>> {
    let text = decode(bytes).map_err(anyhow::Error::msg)?;
    let mut reader = csv::ReaderBuilder::new()
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let mut pods: BTreeMap<String, Vec<Sample>> = BTreeMap::new();
    for (index, line) in reader.deserialize().enumerate() {
        let Line {
            timestamp_anon: seconds,
            value,
            container_ip,
        } = line.context(
            "it needs the columns timestamp_anon, value and container_ip, with commas between them",
        )?;
        ensure!(
            seconds.is_finite() && value.is_finite() && value >= 0.0,
            "record {} has {value} bytes at {seconds} s",
            index + 1
        );
        pods.entry(container_ip).or_default().push(Sample {
            seconds,
            used: Bytes(value as u64),
        });
    }
    pods.retain(|_, samples| samples.len() > WINDOW);
    ensure!(!pods.is_empty(), "no pod has more than {WINDOW} samples");
    for samples in pods.values_mut() {
        samples.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
    }
    Ok(pods.into_values().collect())
}

/// Returns the number of runs of samples above their size, and the sizes over the use.
fn replay(pods: &[Vec<Sample>], rule: Rule) -> (usize, f64) {
    let (mut overruns, mut booked, mut used) = (0, 0.0, 0.0);
    for samples in pods {
        let mut was_over = false;
        for (size, sample) in rule(samples).into_iter().zip(&samples[WINDOW..]) {
            overruns += usize::from(sample.used > size && !was_over);
            was_over = sample.used > size;
            booked += size.0 as f64;
            used += sample.used.0 as f64;
        }
    }
    (overruns, booked / used)
}

pub fn run(report: &mut Report, file: &Path) -> Result<()> {
    let read = || parse(&std::fs::read(file)?);
    let pods = read().with_context(|| file.display().to_string())?;
    report.add_count("pods", pods.len());
    for (name, rule) in RULES {
        let (overruns, ratio) = replay(&pods, rule);
        report.add_count(format!("{name}: overruns"), overruns);
        report.add(format!("{name}: booked over used"), ratio, "x");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rule_sees_the_sample_that_it_names_a_size_for() {
        let gib = |index| if index < WINDOW + 2 { 4 } else { 8 };
        let lines: String = (0..WINDOW + 4)
            .rev()
            .map(|index| format!("{index},{},p\r\n", Bytes::gib(gib(index)).0))
            .collect();
        let pods =
            parse(format!("\u{feff}timestamp_anon,value,container_ip\r\n{lines}").as_bytes())
                .unwrap();
        assert_eq!(RULES.map(|(_, rule)| replay(&pods, rule).0), [1; 3]);
        assert_eq!(replay(&pods, autosize).1, 25.0 / 24.0);
    }
}
