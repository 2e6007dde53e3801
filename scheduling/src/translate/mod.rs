//! This module turns GPU resource limits, such as `nvidia.com/gpu: 0.5`, into claims.
//!
//! The webhook rewrites a pod to name a generated ResourceClaimTemplate, and records in an
//! annotation what that template has to request. The leader creates the template afterwards, so
//! that admission has no side effect. Pods are edited as JSON, so that unknown fields survive.

mod amounts;
mod assign;
mod claim_template;
pub(crate) mod json;
mod options;
mod pod;
mod resource_limits;
pub(crate) mod sharing;
mod syntax;
pub mod templates;
mod workload;

pub use amounts::{memory_error, percent_error};
pub(crate) use assign::{CLAIM_PREFIX, SHIM_ANNOTATION, shim_choice};
pub(crate) use options::capacity_gate_message;
pub use options::{Settings, TimesliceClaims, TranslationOptions};
pub use pod::{gpu_requests_of, translate_pod};
pub use workload::{template_pointer, translate_workload};
