//! This file warns of Jobs whose pods the plan places one by one, but that may need to start together.

use std::collections::HashMap;

use super::{
    report::Placement,
    workloads::{Replicas, Workload},
};
use crate::kinds::pod_template;

pub const START_JOBS_WHOLE: &str = "if their pods wait for one another, neither ends, so queue them with Kueue or make each a gang";
const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

pub fn warnings(workloads: &[Workload], pods: &[Placement]) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut unqueued = Vec::new();
    let mut does_one_wait = false;
    let has_several_pods =
        |job: &&Workload| job.kind == "Job" && matches!(job.replicas, Replicas::Count(2..));
    let mut has_waiting = HashMap::<_, bool>::new();
    for pod in pods.iter().filter(|pod| pod.kind == "Job") {
        *has_waiting
            .entry((&*pod.namespace, &*pod.name))
            .or_default() |= pod.node.is_none();
    }
    for job in workloads.iter().filter(has_several_pods) {
        let Some(&waits) = has_waiting.get(&(job.key.namespace(), job.key.name())) else {
            continue;
        };
        let starts_whole = !job.manifest["metadata"]["labels"][QUEUE_LABEL].is_null()
            || !pod_template(&job.manifest)["spec"]["schedulingGroup"].is_null();
        if !starts_whole {
            unqueued.push(job.key.name());
            does_one_wait |= waits;
        } else if waits {
            warnings.push(format!(
                "Job {}: not all its pods fit, so its queue or its gang may start none",
                job.key.name()
            ));
        }
    }
    if let [first @ .., last] = &unqueued[..]
        && !first.is_empty()
        && does_one_wait
    {
        warnings.push(format!(
            "the Jobs {} and {last} can hold each other up, because they do not fit together and each can get a part of its pods; {START_JOBS_WHOLE}",
            first.join(", ")
        ));
    }
    warnings
}
