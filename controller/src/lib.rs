//! The cluster side of Tranche. Only `run` does I/O; the rest decides from a [`world::World`].

pub mod admit;
pub mod budget;
pub mod eval;
pub mod explain;
pub mod place;
pub mod repair;
pub mod run;
pub mod translate;
pub mod world;
