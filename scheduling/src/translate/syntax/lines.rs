//! This file defines what each syntax reads from, and what it reads into.

use tranche_api::{config::Priority, units::Bytes};

use crate::{
    model::{Amount, Filter, GpuRequest},
    translate::{
        options::TranslationOptions,
        read::{ResourceLimits, WrittenContainer, WrittenPod},
    },
};

pub const ALL_MEMORY: Amount = Amount::Fraction(100, 100);

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub pod: &'a WrittenPod<'a>,
    pub container: &'a WrittenContainer<'a>,
    /// The container's limits, without the defaults that contradict them.
    pub limits: &'a ResourceLimits,
    pub options: TranslationOptions,
}

/// What a container's lines say, in whichever syntax. Each name is that of the line.
#[derive(Default)]
pub struct Lines {
    pub sizes: Vec<(&'static str, GpuRequest)>,
    /// What it gets if no line gives a size.
    pub default_size: Option<Amount>,
    pub sm_percents: Vec<(&'static str, u32)>,
    /// The number of GPUs on each of which it wants its size.
    pub gpus: Option<i64>,
    /// Whether nobody else may have those GPUs.
    pub is_exclusive: bool,
    /// What it asks for by a count alone.
    pub counted: Option<GpuRequest>,
    pub memory_limit: Option<Bytes>,
    pub sm_limit: Option<u32>,
    pub priority: Option<Priority>,
    pub filters: Vec<Filter>,
}

impl Lines {
    pub fn has_size(&self) -> bool {
        !self.sizes.is_empty() || self.default_size.is_some()
    }
}
