//! This file checks one node, from its Node object or from its driver's status. It does no I/O.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tranche_api::{
    device::{Sharing, Version},
    names::NVIDIA_GPU,
    status::{NodeStatus, Problem},
    text::plural,
};

use tranche_scheduling::model;

use super::check::{Check, Outcome};
use crate::{connect::describe, drivers::Statuses};

pub const ENABLE_CDI: &str = "set enable_cdi = true under [plugins.\"io.containerd.grpc.v1.cri\"] \
                              in containerd's configuration and restart it, and check that the \
                              chart's cdiDir is among its cdi_spec_dirs";
const SEE_DRIVER_POD: &str = "see this node's tranche-driver pod";

/// Without a driver to ask, only the Node object can be checked.
pub fn check_before_install(node: &Node) -> Vec<Check> {
    let Some(status) = &node.status else {
        return Vec::new();
    };
    let mut checks = Vec::new();
    if let Some(info) = &status.node_info {
        checks.push(check_runtime(&info.container_runtime_version));
    }
    if let Some(allocatable) = &status.allocatable
        && let Some(count) = allocatable.get(NVIDIA_GPU)
        && count.0 != "0"
    {
        checks.push(Check::warning(
            "device plugin",
            format!("a device plugin advertises {} {NVIDIA_GPU}", count.0),
            "turn it off on the nodes that Tranche is to serve",
        ));
    }
    let name = node.name_any();
    checks
        .into_iter()
        .map(|check| check.on_node(&name))
        .collect()
}

/// `runtime` is what the kubelet reports, such as `containerd://2.1.4`.
fn check_runtime(runtime: &str) -> Check {
    let (name, version) = runtime.split_once("://").unwrap_or_default();
    let version = Version::lenient(version.trim_start_matches('v'));
    match (name, version) {
        ("cri-o", _) | ("containerd", Version(2.., _, _)) => {
            Check::ok("CDI", format!("{runtime} has CDI on by default"))
        }
        ("containerd", Version(1, 7.., _)) => {
            let message = format!("{runtime} has CDI off unless it was turned on");
            Check::warning("CDI", message, ENABLE_CDI)
        }
        ("containerd", _) => {
            let fix = "upgrade containerd to 1.7 or later";
            Check::failed("CDI", format!("{runtime} has no CDI"), fix)
        }
        _ => Check::skipped(
            "CDI",
            format!("nothing is known of the runtime {runtime:?}"),
        ),
    }
}

/// A node that has no GPUs and no problems gets no checks.
pub fn check_driver(status: &Result<NodeStatus>) -> Vec<Check> {
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            let message = format!("it does not answer: {}", describe(error));
            return vec![Check::failed("driver", message, SEE_DRIVER_POD)];
        }
    };
    if status.devices.is_empty() && status.problems.is_empty() && status.registered {
        return Vec::new();
    }
    let mut checks = vec![check_registration(status)];
    checks.extend(check_driver_root(status));
    checks.extend(check_keeper(status));
    for device in &status.devices {
        if device.published.sharing == Sharing::Timeslice {
            let name = &device.published.name;
            let message = format!("{name} is time-sliced: {}", device.sharing_reason);
            checks.push(Check::ok("MPS", message));
        }
    }
    for device in status
        .devices
        .iter()
        .filter(|device| device.published.cordoned)
    {
        let name = &device.published.name;
        let fix = format!(
            "when it is ready, run kubectl tranche uncordon {}/{name}",
            status.node
        );
        checks.push(Check::warning("GPUs", format!("{name} is cordoned"), fix));
    }
    checks.extend(status.problems.iter().map(problem_as_check));
    checks.extend(status.notices.iter().map(|notice| Check {
        outcome: Outcome::Warning,
        ..problem_as_check(notice)
    }));
    checks
}

/// Finds the GPUs of which the scheduler has allocated more than they have.
pub fn check_bookings(node: &model::Node) -> impl Iterator<Item = Check> {
    node.real_gpus()
        .filter(|gpu| gpu.is_overbooked())
        .map(|gpu| {
            let message = format!(
                "{} is overbooked: {} is booked, and it has {}",
                gpu.name(),
                gpu.allocated.amounts.rounded(),
                gpu.model.total.rounded()
            );
            let fix = "find its claims with kubectl tranche top, and delete the pods or claims \
                       that do not fit";
            Check::failed("GPUs", message, fix).on_node(&node.name)
        })
}

/// Finds the rules that match on no node. That can be told only if every driver has answered.
pub fn check_rules(statuses: &Statuses) -> Vec<Check> {
    let Ok(nodes) = statuses
        .values()
        .map(Result::as_ref)
        .collect::<Result<Vec<_>, _>>()
    else {
        return Vec::new();
    };
    let mut is_unused = BTreeMap::new();
    for status in nodes {
        for rule in &status.gpu_rules {
            // A node has its own notice for a rule that names it.
            let has_notice = status
                .notices
                .iter()
                .any(|notice| notice.message.starts_with(&rule.rule));
            *is_unused.entry(&rule.rule).or_insert(true) &= !rule.matches && !has_notice;
        }
    }
    is_unused.retain(|_, is_unused| *is_unused);
    let warning = |rule| {
        Check::warning(
            "GPU rules",
            format!("{rule} matches no GPU"),
            "correct the rule, or remove it",
        )
    };
    is_unused.into_keys().map(warning).collect()
}

fn check_registration(status: &NodeStatus) -> Check {
    if status.registered {
        return Check::ok("registration", "the kubelet knows the driver");
    }
    Check::failed(
        "registration",
        "the kubelet has not found the driver",
        "set the chart's kubeletDir to the kubelet's --root-dir",
    )
}

fn check_driver_root(status: &NodeStatus) -> Option<Check> {
    let root = status.driver_root.as_ref()?;
    let mut message = format!("{root}, with {}", plural(status.devices.len(), "device"));
    if status
        .devices
        .iter()
        .any(|device| device.published.simulated)
    {
        message += ", simulated";
    }
    Some(Check::ok("driver root", message))
}

/// Returns `None` if no GPU of the node uses MPS.
fn check_keeper(status: &NodeStatus) -> Option<Check> {
    let devices = status.devices.iter();
    let mps_gpus = devices
        .filter(|device| device.published.sharing == Sharing::Mps)
        .count();
    if mps_gpus == 0 {
        return None;
    }
    if status.keeper_running {
        let message = format!("on {}, and the keeper answers", plural(mps_gpus, "GPU"));
        return Some(Check::ok("MPS", message));
    }
    Some(Check::failed(
        "MPS",
        "the keeper does not answer, so no share can start",
        "see this node's tranche-mps pod",
    ))
}

fn problem_as_check(problem: &Problem) -> Check {
    let name = match problem.reason.as_str() {
        "RivalDevicePlugin" => "device plugin",
        "NoNvidiaDriver" | "NoDeviceNodes" | "NvmlFailed" | "NvmlHanging" | "RebootNeeded" => {
            "driver root"
        }
        "LedgerUnwritable" => "ledger",
        "GpuRuleUnused" => "GPU rules",
        _ => "GPUs",
    };
    // The status of every released driver has one message for a problem, which ends with the fix.
    match problem.message.rsplit_once("; ") {
        Some((message, fix)) => Check::failed(name, message, fix),
        None => Check::failed(name, &problem.message, SEE_DRIVER_POD),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runtimes_are_judged_by_their_version() {
        for (runtime, expected) in [
            ("containerd://2.1.4-k3s1", Outcome::Ok),
            ("cri-o://1.34.0", Outcome::Ok),
            ("containerd://1.7.24", Outcome::Warning),
            ("containerd://1.6.20", Outcome::Failed),
            ("docker://28", Outcome::Skipped),
            ("containerd", Outcome::Skipped),
        ] {
            assert_eq!(check_runtime(runtime).outcome, expected, "{runtime}");
        }
    }
}
