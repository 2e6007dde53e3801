//! What a node's object and its driver's status show. No I/O.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tranche_api::{
    device::{Sharing, Version},
    names::NVIDIA_GPU,
    status::NodeStatus,
    text::plural,
};

use super::Check;
use crate::connect::describe;

pub const ENABLE_CDI: &str = "set enable_cdi = true under [plugins.\"io.containerd.grpc.v1.cri\"] \
                              in containerd's configuration and restart it, and check that the \
                              chart's cdiDir is among its cdi_spec_dirs";

fn runtime(version: &str) -> Check {
    match version
        .split_once("://")
        .map(|(name, number)| (name, Version::lenient(number.trim_start_matches('v'))))
    {
        Some(("containerd", Version(2.., ..))) | Some(("cri-o", _)) => {
            Check::ok("CDI", format!("{version} has CDI on by default"))
        }
        Some(("containerd", Version(1, 7.., _))) => Check::warning(
            "CDI",
            format!("{version} has CDI off unless it was turned on"),
            ENABLE_CDI,
        ),
        Some(("containerd", _)) => Check::failed(
            "CDI",
            format!("{version} has no CDI"),
            "upgrade containerd to 1.7 or later",
        ),
        _ => Check::skipped(
            "CDI",
            format!("nothing is known of the runtime {version:?}"),
        ),
    }
}

pub fn before_install(node: &Node) -> Vec<Check> {
    let status = node.status.clone().unwrap_or_default();
    let advertised = status
        .allocatable
        .and_then(|mut list| list.remove(NVIDIA_GPU))
        .filter(|count| count.0 != "0");
    let rival = advertised.map(|count| {
        Check::warning(
            "device plugin",
            format!("a device plugin advertises {} {NVIDIA_GPU}", count.0),
            "turn it off on the nodes that Tranche is to serve",
        )
    });
    let runtime = status
        .node_info
        .map(|info| runtime(&info.container_runtime_version));
    runtime
        .into_iter()
        .chain(rival)
        .map(|check| check.on(&node.name_any()))
        .collect()
}

pub fn driver(status: &Result<NodeStatus>) -> Vec<Check> {
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            return vec![Check::failed(
                "driver",
                format!("it does not answer: {}", describe(error)),
                "see this node's tranche-driver pod",
            )];
        }
    };
    if status.devices.is_empty() && status.problems.is_empty() && status.registered {
        return Vec::new();
    }
    let mut checks = vec![if status.registered {
        Check::ok("registration", "the kubelet knows the driver")
    } else {
        Check::failed(
            "registration",
            "the kubelet has not found the driver",
            "set the chart's kubeletDir to the kubelet's --root-dir",
        )
    }];
    let simulated = if status.devices.iter().any(|device| device.offer.simulated) {
        ", simulated"
    } else {
        ""
    };
    checks.extend(status.driver_root.iter().map(|root| {
        Check::ok(
            "driver root",
            format!(
                "{root}, with {}{simulated}",
                plural(status.devices.len(), "device")
            ),
        )
    }));
    let shared_by = |sharing| {
        status
            .devices
            .iter()
            .filter(move |device| device.offer.sharing == sharing)
    };
    match shared_by(Sharing::Mps).count() {
        0 => {}
        count if status.keeper_running => checks.push(Check::ok(
            "MPS",
            format!("on {}, and the keeper answers", plural(count, "GPU")),
        )),
        _ => checks.push(Check::failed(
            "MPS",
            "the keeper does not answer, so no share can start",
            "see this node's tranche-mps pod",
        )),
    }
    checks.extend(shared_by(Sharing::Timeslice).map(|device| {
        Check::ok(
            "MPS",
            format!(
                "{} is time-sliced: {}",
                device.offer.name, device.sharing_reason
            ),
        )
    }));
    checks.extend(status.problems.iter().map(|problem| {
        let (found, fix) = problem
            .message
            .rsplit_once("; ")
            .unwrap_or((&problem.message, "see this node's tranche-driver pod"));
        let check = match problem.reason.as_str() {
            "RivalDevicePlugin" => "device plugin",
            "NoNvidiaDriver" | "NvmlFailed" | "NvmlHanging" => "driver root",
            _ => "GPUs",
        };
        Check::failed(check, found, fix)
    }));
    checks
}

#[cfg(test)]
mod tests {
    use super::{super::Outcome::*, *};

    #[test]
    fn runtimes_are_judged_by_their_version() {
        let versions = [
            "containerd://2.1.4-k3s1",
            "cri-o://1.34.0",
            "containerd://1.7.24",
            "containerd://1.6.20",
            "docker://28",
        ];
        assert_eq!(
            versions.map(|version| runtime(version).outcome),
            [Ok, Ok, Warning, Failed, Skipped]
        );
    }
}
