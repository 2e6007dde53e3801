//! This file defines the answer of `usage`, and writes it as a table or as CSV.

use anyhow::Result;
use serde::Serialize;

use super::{
    period::Period,
    queries::Grouping,
    totals::{Row, Totals},
};
use crate::output::{Cell, Report, Style, cell, printable};

const CSV_HEADER: [&str; 10] = [
    "name",
    "bookedGpuHours",
    "usedGpuHours",
    "idleGpuHours",
    "cost",
    "idleCost",
    "requestBytes",
    "enoughBytes",
    "chargedGpuHours",
    "takesFixedPart",
];

#[derive(Serialize)]
pub struct Usage {
    since: String,
    until: String,
    by: String,
    rows: Vec<Row>,
    pub warnings: Vec<String>,
}

impl Usage {
    pub fn new(period: Period, by: &Grouping, totals: Totals) -> Self {
        let unpriced = totals.unpriced.iter();
        Self {
            since: period.start.to_string(),
            until: period.end.to_string(),
            by: by.to_string(),
            warnings: unpriced
                .map(|product| format!("no --price matches {product:?}, so the costs leave it out"))
                .collect(),
            rows: totals.rows,
        }
    }
}

/// A spreadsheet would run a cell that starts like a formula, and would turn a label such as `1e5`,
/// `TRUE` or `mar-1` into a number, a boolean or a date.
fn as_text(text: &str) -> String {
    let text = printable(text);
    if text.starts_with(|c: char| c.is_alphabetic() || c == '(') && !is_boolean_or_date(&text) {
        text
    } else {
        format!("'{text}")
    }
}

fn is_boolean_or_date(text: &str) -> bool {
    const MONTHS: [&str; 12] = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ];
    let text = text.to_lowercase();
    let word = text.trim_end_matches(|c: char| !c.is_alphabetic());
    let is_month = word.len() >= 3 && MONTHS.iter().any(|month| month.starts_with(word));
    matches!(&*text, "true" | "false") || (is_month && word != text)
}

/// To six places, and never with an exponent.
fn rounded(figure: f64) -> String {
    ((figure * 1e6).round() / 1e6).to_string()
}

fn or_dash<T>(figure: Option<T>, show: impl Fn(T) -> String) -> Cell {
    cell(figure.map_or("-".into(), show))
}

impl Report for Usage {
    fn text(&self, style: Style) -> String {
        let period = format!("from {} to {}", self.since, self.until);
        if self.rows.is_empty() {
            return format!("No claim held a GPU {period}.\n");
        }
        let two_places = |figure: f64| format!("{figure:.2}");
        let rows = self.rows.iter().map(|row| {
            vec![
                cell(&row.name),
                cell(two_places(row.booked_gpu_hours)),
                cell(two_places(row.charged_gpu_hours)),
                or_dash(row.used_gpu_hours, two_places),
                or_dash(
                    row.idle_gpu_hours.filter(|_| row.charged_gpu_hours > 0.0),
                    |idle| format!("{:.0}%", 100.0 * idle / row.charged_gpu_hours),
                ),
                or_dash(row.cost, two_places),
                or_dash(row.idle_cost, two_places),
                cell(row.request_bytes),
                or_dash(row.enough_bytes, |bytes| {
                    format!("{bytes}{}", if row.takes_fixed_part { " *" } else { "" })
                }),
            ]
        });
        let group = self.by.trim_start_matches("label=").to_uppercase();
        let table = style.table(
            &[
                &group,
                "BOOKED",
                "CHARGED",
                "USED",
                "IDLE",
                "COST",
                "IDLE COST",
                "REQUEST",
                "ENOUGH",
            ],
            rows.collect(),
        );
        let booked: f64 = self.rows.iter().map(|row| row.booked_gpu_hours).sum();
        let note = match self.rows.iter().any(|row| row.takes_fixed_part) {
            true => {
                "* A program takes a fixed part of the memory that it sees, so its use says nothing of what it needs.\n"
            }
            false => "",
        };
        format!("{table}\n{note}{booked:.2} GPU-hours were booked {period}.\n")
    }

    fn csv(&self) -> Result<String> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(CSV_HEADER)?;
        for row in &self.rows {
            let hours = (
                rounded(row.booked_gpu_hours),
                row.used_gpu_hours.map(rounded),
                row.idle_gpu_hours.map(rounded),
            );
            writer.serialize((
                as_text(&row.name),
                hours,
                row.cost.map(rounded),
                row.idle_cost.map(rounded),
                row.request_bytes,
                row.enough_bytes,
                rounded(row.charged_gpu_hours),
                row.takes_fixed_part,
            ))?;
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        for (name, expected) in [
            ("team-a", "team-a"),
            ("=1+1", "'=1+1"),
            ("\t@SUM(A1)", "' @SUM(A1)"),
            ("1e5", "'1e5"),
            ("TRUE", "'TRUE"),
            ("mar-1", "'mar-1"),
            ("Sept2027", "'Sept2027"),
            ("marketing-1", "marketing-1"),
            ("a,\"b\"\n=c", "\"a,\"\"b\"\" =c\""),
        ] {
            let usage = Usage {
                since: String::new(),
                until: String::new(),
                by: String::new(),
                rows: vec![Row {
                    name: name.into(),
                    booked_gpu_hours: 1.500_000_01,
                    ..Row::default()
                }],
                warnings: Vec::new(),
            };
            assert_eq!(
                usage.csv().unwrap().lines().nth(1).unwrap(),
                format!("{expected},1.5,,,,,0,,0,false")
            );
        }
    }
}
