//! Collects the result of a self-test or a hardware check, and prints one line for each check, as
//! text or as JSON.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

/// The error of a check that cannot run on this machine. It is reported as skipped, and not as
/// failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CannotRun(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Pass,
    Fail,
    Skip,
    /// The answer to a question that NVIDIA's documentation leaves open. Tranche works either way.
    Note,
}

#[derive(Serialize)]
struct Line {
    check: String,
    outcome: Outcome,
    detail: String,
}

#[derive(Serialize)]
pub struct Report {
    simulated: bool,
    checks: Vec<Line>,
}

impl Report {
    pub(super) fn new(simulated: bool) -> Self {
        Self {
            simulated,
            checks: Vec::new(),
        }
    }

    pub fn passed(&self) -> bool {
        self.count(Outcome::Fail) == 0
    }

    fn count(&self, outcome: Outcome) -> usize {
        self.checks
            .iter()
            .filter(|line| line.outcome == outcome)
            .count()
    }

    fn add(&mut self, check: &str, outcome: Outcome, detail: String) {
        self.checks.push(Line {
            check: check.into(),
            outcome,
            detail,
        });
    }

    pub(super) fn check(&mut self, check: &str, result: Result<String>) {
        match result {
            Ok(seen) => self.add(check, Outcome::Pass, seen),
            Err(error) if error.is::<CannotRun>() => {
                self.add(check, Outcome::Skip, format!("{error:#}"))
            }
            Err(error) => self.add(check, Outcome::Fail, format!("{error:#}")),
        }
    }

    pub(super) fn note(&mut self, check: &str, result: Result<String>) {
        self.add(
            check,
            Outcome::Note,
            result.unwrap_or_else(|error| format!("{error:#}")),
        );
    }

    pub(super) fn skip(&mut self, check: &str, why: &str) {
        self.add(check, Outcome::Skip, why.into());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Line {
            check,
            outcome,
            detail,
        } in &self.checks
        {
            writeln!(
                f,
                "{}  {check:<44}{detail}",
                format!("{outcome:?}").to_uppercase()
            )?;
        }
        let [passed, failed, skipped] =
            [Outcome::Pass, Outcome::Fail, Outcome::Skip].map(|outcome| self.count(outcome));
        writeln!(
            f,
            "\n{passed} passed, {failed} failed, {skipped} could not run."
        )?;
        if self.simulated {
            writeln!(
                f,
                "This GPU is simulated: the results say nothing about hardware."
            )?;
        }
        Ok(())
    }
}
