//! This file names the annotations, labels, taints and the scheduling gate that Tranche stores on objects.

use std::str::FromStr;

/// The name under which the controller creates templates.
pub const FIELD_MANAGER: &str = "tranche-controller";
/// Keeps a new pod from the scheduler until a node has been nominated for it.
pub const SCHEDULING_GATE: &str = "tranche.dev/placement";
/// Steers pods without a GPU away from a node that has a free one.
pub const FREE_GPU_TAINT: &str = "tranche.dev/free-gpu";
/// Release 0.2.0 kept a whole node for a preemptor with this taint, and may have left it there.
pub const OLD_TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/tranche-preemption";
/// The scheduler may try a preemptor just while a rival's allocation is being refused, and then
/// leaves it for minutes. Of all that we can change, only a node's labels make it try again.
pub const WAKE_LABEL: &str = "tranche.dev/room-is-free";
/// On a pod: the [`Strategy`] to use instead of the cluster's default.
pub const PLACEMENT_ANNOTATION: &str = "tranche.dev/placement";
/// On a pod: the [`GpuStrategy`] to use instead of the cluster's default.
pub const GPU_PLACEMENT_ANNOTATION: &str = "tranche.dev/gpu-placement";
/// HAMi's name for that.
pub const HAMI_GPU_POLICY_ANNOTATION: &str = "hami.io/gpu-scheduler-policy";
/// On the replacement of a pod that was moved: the node and the GPUs that the other had.
pub const MOVED_FROM_ANNOTATION: &str = "tranche.dev/moved-from";
/// On a pod: the name of its PodGroup. The types of the oldest Kubernetes lack the pod's own field.
pub const POD_GROUP_ANNOTATION: &str = "tranche.dev/pod-group";
/// On a translated pod: what each of its generated templates has to request.
pub const REQUESTS_ANNOTATION: &str = "tranche.dev/requests";
/// On a translated pod: the GPU limits that its containers had, which quotas go on counting.
pub const LIMITS_ANNOTATION: &str = "tranche.dev/limits";
/// How the names of generated entries in a pod's `resourceClaims` start.
pub const CLAIM_PREFIX: &str = "tranche-gpu-";
/// On a claim that was generated for a fraction: the GPU sizes that it covers.
pub const SIZES_ANNOTATION: &str = "tranche.dev/gpu-sizes";

/// How to choose among the nodes that a pod fits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Strategy {
    Pack,
    Spread,
    Off,
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ignore_case = true;
        clap::ValueEnum::from_str(text.trim(), ignore_case).map_err(|_| {
            format!("annotation {PLACEMENT_ANNOTATION} is {text:?}; write pack, spread or \"off\"")
        })
    }
}

/// How to choose among the GPUs of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum GpuStrategy {
    Auto,
    Spread,
    Pack,
}

impl GpuStrategy {
    /// Reads our annotation, or else HAMi's, whose other values mean nothing here.
    pub fn of_pod<'a>(
        annotation: impl Fn(&'static str) -> Option<&'a str>,
    ) -> Result<Option<Self>, String> {
        match annotation(GPU_PLACEMENT_ANNOTATION) {
            Some(text) => text.parse().map(Some),
            None => Ok(annotation(HAMI_GPU_POLICY_ANNOTATION).and_then(Self::of_hami)),
        }
    }

    pub fn of_hami(policy: &str) -> Option<Self> {
        match policy {
            "binpack" => Some(Self::Pack),
            "spread" => Some(Self::Spread),
            "topology-aware" => Some(Self::Auto),
            _ => None,
        }
    }
}

impl FromStr for GpuStrategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ignore_case = true;
        clap::ValueEnum::from_str(text.trim(), ignore_case).map_err(|_| {
            format!("annotation {GPU_PLACEMENT_ANNOTATION} is {text:?}; write auto, spread or pack")
        })
    }
}
