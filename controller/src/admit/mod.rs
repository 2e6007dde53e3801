//! What is refused or warned about when it is written. No I/O.

mod amounts;
mod claims;
mod pods;

pub use amounts::{memory_fault, percent_fault};
pub(crate) use claims::forbidden_timeslice;
pub use claims::{check_claim, check_class};
pub use pods::check_pod;
pub(crate) use pods::pod_warnings;

#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}
