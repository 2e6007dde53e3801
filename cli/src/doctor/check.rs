//! This file defines the result of one check, and the report that lists them all.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::output::{Cell, Colour, Report, Style, cell, printable};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Check {
    /// What was checked.
    #[serde(rename = "check")]
    pub name: &'static str,
    /// `None` for a check of the whole cluster.
    pub node: Option<String>,
    pub outcome: Outcome,
    pub message: String,
    pub fix: Option<String>,
}

impl Check {
    pub fn ok(name: &'static str, message: impl Into<String>) -> Self {
        Self::new(name, Outcome::Ok, message.into(), None)
    }

    pub fn skipped(name: &'static str, message: impl Into<String>) -> Self {
        Self::new(name, Outcome::Skipped, message.into(), None)
    }

    pub fn warning(name: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(name, Outcome::Warning, message.into(), Some(fix.into()))
    }

    pub fn failed(name: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(name, Outcome::Failed, message.into(), Some(fix.into()))
    }

    fn new(name: &'static str, outcome: Outcome, message: String, fix: Option<String>) -> Self {
        Self {
            name,
            node: None,
            outcome,
            message,
            fix,
        }
    }

    pub fn on_node(self, node: &str) -> Self {
        Self {
            node: Some(node.into()),
            ..self
        }
    }

    pub fn has_failed(&self) -> bool {
        self.outcome == Outcome::Failed
    }

    fn row(&self) -> Vec<Cell> {
        let outcome = match self.outcome {
            Outcome::Ok => cell("ok").coloured(Colour::Green),
            Outcome::Warning => cell("warning").coloured(Colour::Yellow),
            Outcome::Failed => cell("FAILED").coloured(Colour::Red),
            Outcome::Skipped => cell("skipped"),
        };
        let node = self.node.as_deref().unwrap_or("-");
        vec![outcome, cell(self.name), cell(node), cell(&self.message)]
    }

    fn fix_paragraph(&self) -> Option<String> {
        let fix = printable(self.fix.as_ref()?);
        Some(format!("\nFix for {}: {fix}\n", self.name))
    }
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
}

impl Report for Diagnosis {
    fn text(&self, style: Style) -> String {
        let rows = self.checks.iter().map(Check::row).collect();
        let mut text = style.table(&["RESULT", "CHECK", "NODE", "FOUND"], rows);
        // A fix that many nodes need is printed once.
        let fixes: BTreeSet<String> = self
            .checks
            .iter()
            .filter_map(Check::fix_paragraph)
            .collect();
        text.extend(fixes);
        text
    }
}
