//! This file defines the answer of `why`, and writes it as text.

use serde::Serialize;
use tranche_api::text::gpus_of_node;
use tranche_scheduling::model::ObjectKey;

use super::gpus::GpuFit;
use crate::output::{Cell, Report, Style, cell, printable};

const HEADER: [&str; 5] = ["GPU", "REQUEST", "FREE MEMORY", "FREE SMS", "VERDICT"];
/// Only `-o wide` lists more GPUs than this.
const MAX_ROWS: usize = 16;

/// Why a pod is in its state.
#[derive(Clone, Serialize)]
pub struct Cause {
    /// One word, as in an Event.
    pub reason: String,
    pub message: String,
    pub remedy: Option<String>,
}

impl Cause {
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            message: message.into(),
            remedy: None,
        }
    }

    pub fn and(self, more: &str) -> Self {
        Self {
            message: format!("{}; {more}", self.message),
            ..self
        }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub node: String,
    pub gpus: Vec<String>,
    /// False while it is only expected.
    pub is_allocated: bool,
}

#[derive(Serialize)]
pub struct Why {
    namespace: String,
    /// Empty for an owner that lacks the pod in question.
    pod: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    pub waiting: bool,
    reason: String,
    message: String,
    remedy: Option<String>,
    gpus: Vec<GpuFit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    /// What else has happened to the pod on its GPU.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Cause>,
}

impl Why {
    pub fn waiting(pod: &ObjectKey, cause: Cause, gpus: Vec<GpuFit>) -> Self {
        Self {
            namespace: pod.namespace().into(),
            pod: pod.name().into(),
            owner: None,
            waiting: true,
            reason: cause.reason,
            message: cause.message,
            remedy: cause.remedy,
            gpus,
            placement: None,
            findings: Vec::new(),
        }
    }

    pub fn and(self, more: &str) -> Self {
        Self {
            message: format!("{}; {more}", self.message),
            ..self
        }
    }

    pub fn of_owner(self, owner: String) -> Self {
        Self {
            owner: Some(owner),
            ..self
        }
    }

    pub fn not_waiting(pod: &ObjectKey, phase: &str) -> Self {
        let cause = Cause::new(phase, format!("it is {phase}"));
        Self {
            waiting: false,
            ..Self::waiting(pod, cause, Vec::new())
        }
    }
}

impl Report for Why {
    fn text(&self, style: Style) -> String {
        let state = if self.waiting {
            format!("waits ({})", self.reason)
        } else {
            "does not wait".into()
        };
        let message = printable(&self.message);
        let subject = match &self.owner {
            Some(owner) if self.pod.is_empty() => owner.clone(),
            Some(owner) => format!("{}/{} of {owner}", self.namespace, self.pod),
            None => format!("{}/{}", self.namespace, self.pod),
        };
        let mut text = format!("{subject} {state}: {message}\n");
        if let Some(Placement {
            node,
            gpus,
            is_allocated,
        }) = &self.placement
        {
            let verb = if *is_allocated { "has" } else { "is to get" };
            text += &format!("It {verb} {}.\n", printable(&gpus_of_node(node, gpus)));
        }

        let max_rows = if style.wide { usize::MAX } else { MAX_ROWS };
        let rows: Vec<_> = self.gpus.iter().take(max_rows).map(row).collect();
        let left_out = self.gpus.len() - rows.len();
        if !rows.is_empty() {
            text += &format!("\n{}", style.table(&HEADER, rows));
        }
        if left_out > 0 {
            text += &format!("and {left_out} more; -o wide lists all\n");
        }
        if let Some(remedy) = &self.remedy {
            let has_gpu = self
                .placement
                .as_ref()
                .is_some_and(|placement| placement.is_allocated);
            let label = if has_gpu {
                "Next step"
            } else {
                "To make it fit"
            };
            text += &format!("\n{label}: {}\n", printable(remedy));
        }
        for Cause {
            reason,
            message,
            remedy,
        } in self
            .findings
            .iter()
            .filter(|each| each.reason != self.reason)
        {
            text += &format!("\n{reason}: {}\n", printable(message));
            text.extend(
                remedy
                    .iter()
                    .map(|remedy| format!("Next step: {}\n", printable(remedy))),
            );
        }
        text
    }
}

fn row(fit: &GpuFit) -> Vec<Cell> {
    vec![
        cell(format!("{}/{}", fit.node, fit.gpu)),
        cell(&fit.request),
        cell(fit.free.memory),
        cell(format!("{}%", fit.free.sm_percent)),
        cell(&fit.verdict).green_or_red(fit.fits),
    ]
}
