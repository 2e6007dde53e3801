//! This module evaluates CEL device selectors as kube-scheduler does.
//!
//! Users write the selectors, so the time and memory that one can take are bounded. Where the
//! scheduler's result cannot be reproduced, the result is unknown rather than a guess.

mod cache;
mod comprehensions;
mod cost;
mod environment;
mod functions;
mod lists;
mod result;
mod rewrite;
#[cfg(test)]
mod tests;
mod value;

pub use cache::{Selector, SelectorCache};
pub use cost::CEL_COST_LIMIT;
pub use result::SelectorResult;
