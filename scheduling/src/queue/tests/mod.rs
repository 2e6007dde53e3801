mod budgets;
mod late_watches;
mod placement;
mod preemption;
mod properties;
mod stand_ins;
mod victims;
mod world;
