//! The set of the driver's long-running tasks.
//!
//! None of them is meant to end. If one does, the driver exits and the kubelet restarts it. That is
//! better than a driver that looks healthy while, say, nothing publishes its GPUs any more.

use std::{collections::HashMap, fmt::Debug};

use anyhow::anyhow;
use tokio::task::{Id, JoinSet};

#[derive(Default)]
pub struct Tasks {
    /// Each task gives a description of its result.
    running: JoinSet<String>,
    names: HashMap<Id, &'static str>,
}

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output: Debug> + Send + 'static) {
        let handle = self.running.spawn(async { format!("{:?}", task.await) });
        self.names.insert(handle.id(), name);
    }

    /// Waits until any task has returned or panicked, and says which.
    pub async fn first_to_end(&mut self) -> anyhow::Error {
        let (id, outcome) = match self.running.join_next_with_id().await {
            Some(Ok(ended)) => ended,
            Some(Err(panic)) => (panic.id(), panic.to_string()),
            None => return std::future::pending().await,
        };
        anyhow!("the {} has stopped: {outcome}", self.names[&id])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_returns_or_panics_is_named() {
        let mut tasks = Tasks::default();
        tasks.spawn("watchdog", std::future::pending::<()>());
        tasks.spawn("server", async { "closed" });
        let error = tasks.first_to_end().await.to_string();
        assert_eq!(error, "the server has stopped: \"closed\"");

        tasks.spawn("publisher", async { panic!("a value") });
        let error = tasks.first_to_end().await.to_string();
        assert!(error.starts_with("the publisher has stopped") && error.contains("panicked"));
    }
}
