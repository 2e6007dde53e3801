//! Lends the memory of a GPU that nobody has booked to the shares whose limit is above their
//! request, and takes back whatever a share holds beyond its request when that is needed.
//!
//! Booked memory is never lent, because it could not be taken back in time: a program that draws
//! cannot be made to wait, and the driver can be down. So a burst has to end only when another
//! claim is prepared, and that prepare waits for it.

mod decisions;
mod gpu;
mod task;
mod tenants;

pub use self::{gpu::Parts, task::BurstManager};
