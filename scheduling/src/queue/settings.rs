//! This file holds the chart values that the verdicts depend on.

use crate::model::{GpuStrategy, Strategy};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub default_strategy: Strategy,
    pub default_gpu_strategy: GpuStrategy,
    pub has_free_gpu_taint: bool,
    pub may_preempt: bool,
    pub may_move: bool,
    /// The longest grace period that a victim gets.
    pub max_grace_seconds: u32,
    pub max_stand_ins: usize,
}

/// The chart's defaults.
impl Default for Settings {
    fn default() -> Self {
        Self {
            default_strategy: Strategy::Pack,
            default_gpu_strategy: GpuStrategy::Auto,
            has_free_gpu_taint: true,
            may_preempt: true,
            may_move: false,
            max_grace_seconds: 600,
            max_stand_ins: 0,
        }
    }
}
