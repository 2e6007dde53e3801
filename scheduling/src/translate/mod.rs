//! This module turns GPU resource limits, such as `nvidia.com/gpu: 0.5`, into claims.
//!
//! A pod goes through three steps: `read`, `decide` and `write`. It then names a generated
//! ResourceClaimTemplate, and records in an annotation what that template has to request. The
//! webhook creates the template at once, and the leader keeps it up to date from the annotation.

mod amounts;
mod claim_template;
mod claims;
mod decide;
pub mod for_policies;
mod limit_ranges;
pub mod nvidia_claims;
mod options;
mod read;
mod reapply;
pub(crate) mod syntax;
pub mod templates;
mod workload;
mod write;

use serde_json::Value;

pub(crate) use self::options::capacity_gate_message;
pub use self::{
    amounts::{memory_error, percent_error},
    decide::{NVIDIA_RUNTIME_CLASSES, PodContext, Translation, decide},
    limit_ranges::{apply_defaults, has_defaults},
    options::{MigStrategy, ResourceNaming, TimesliceClaims, TranslationOptions},
    read::{WrittenPod, gpu_requests_of},
    reapply::keep_translation,
    workload::{template_pointer, translate_workload},
};

/// Takes all three steps. Returns warnings for the user, or the message to refuse the pod with.
pub fn translate_pod(
    pod: &mut Value,
    options: TranslationOptions,
    context: &PodContext,
) -> Result<Vec<String>, String> {
    let translation = decide(&WrittenPod::read(pod)?, options, context)?;
    translation.write_to(pod);
    Ok(translation.warnings)
}

#[cfg(test)]
mod tests;
