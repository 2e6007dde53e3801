//! This file explains a container that keeps crashing, and whether its share is the cause.

use k8s_openapi::api::core::v1 as core;
use tranche_api::{refusals, text::clip};

use super::{findings, report::Cause};

/// What CUDA, PyTorch, JAX, TensorFlow and vLLM print when an allocation fails, in lower case.
const OUT_OF_MEMORY: [&str; 6] = [
    "out of memory",
    "outofmemory",
    "out_of_memory",
    "resource_exhausted",
    "alloc_failed",
    "no available memory",
];

pub struct Crash<'a> {
    pub container: &'a str,
    ending: &'a core::ContainerStateTerminated,
}

impl<'a> Crash<'a> {
    /// Finds a container that has failed, and waits to be started again.
    pub fn find(pod: &'a core::Pod) -> Option<Self> {
        let status = pod.status.as_ref()?;
        let containers = status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses);
        containers.flatten().find_map(|container| {
            let state = container.state.as_ref()?;
            let earlier = container.last_state.as_ref()?.terminated.as_ref()?;
            let ending = state.terminated.as_ref().unwrap_or(earlier);
            let crash = Self {
                container: &container.name,
                ending,
            };
            (state.running.is_none() && ending.exit_code != 0).then_some(crash)
        })
    }

    /// `size` is what the pod has of a GPU, and `troubles` are what has happened to it there.
    pub fn cause(&self, size: Option<String>, troubles: &[Cause], log: &str) -> Cause {
        let summary = format!(
            "container {} keeps ending with status {}",
            self.container, self.ending.exit_code
        );
        if self.ending.reason.as_deref() == Some("OOMKilled") {
            let message =
                format!("{summary}, because it runs out of host memory, not of GPU memory");
            return Cause::new("OOMKilled", message).with_remedy("raise its limit of memory");
        }
        let find = |reasons: &[&str]| {
            troubles
                .iter()
                .find(|each| reasons.contains(&&*each.reason))
        };
        if let Some(fault) = find(&[findings::LOST, findings::UNHEALTHY]) {
            return Cause {
                message: format!("{summary}, and {}", fault.message),
                ..fault.clone()
            };
        }
        let violation = find(&["GpuMemoryExceeded", "GpuBurstEnded"]);
        let refusal = find(&[refusals::REASON]);
        let is_about_memory = |line: &&str| {
            let line = line.to_lowercase();
            OUT_OF_MEMORY.iter().any(|words| line.contains(words))
        };
        let logged = log.lines().rfind(is_about_memory);
        let logged = logged.map(|line| format!("its log says {:?}", clip(line.trim(), 200)));
        let message_of = |trouble: Option<&Cause>| trouble.map(|trouble| trouble.message.clone());
        match (
            size,
            message_of(violation).or(logged).or(message_of(refusal)),
        ) {
            (Some(size), Some(evidence)) => Cause::new(
                "GpuMemoryExceeded",
                format!("{summary} at its GPU limit of {size}: {evidence}"),
            )
            .with_remedy("ask for more GPU memory and recreate the pod, or use less"),
            (Some(size), None) => Cause::new(
                "CrashLoopBackOff",
                format!("{summary}; neither its log nor its Events blame its GPU limit of {size}"),
            ),
            (None, _) => Cause::new("CrashLoopBackOff", summary),
        }
    }
}
