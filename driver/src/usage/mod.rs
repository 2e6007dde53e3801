//! Follows what each claim does on its GPU: when it is active, the most that it holds, and which
//! allocations it is refused.

mod activity;
mod charge;
mod pacing;
mod signs;
mod task;

pub use self::{
    activity::{Activity, SharedLoad, Signs, judge},
    task::{ClaimFigures, Figures, Reports, UsageTracker},
};
