//! The second step of translation decides what becomes of a pod, or why it is refused.

use std::collections::BTreeSet;

use tranche_api::{
    config::ClaimSharing,
    names::{GPU_MILLI, NVIDIA_GPU},
    quantity::Quantity,
};

use super::{
    claims::{PlannedClaim, assign_claims},
    limit_ranges,
    options::{TimesliceClaims, TranslationOptions, capacity_gate_message},
    read::{ResourceLimits, WrittenContainer, WrittenPod},
    syntax::{self, Input, REPLACED_SCHEDULERS, hami},
};
use crate::model::{
    Amount, GpuLimit, GpuRequest,
    json::{ContainerPath, about},
    quota_usage::RecordedLimits,
};

/// The RuntimeClasses that come with NVIDIA's device plugin.
pub const NVIDIA_RUNTIME_CLASSES: [&str; 3] = ["nvidia", "nvidia-cdi", "nvidia-legacy"];

/// The templates of more could not be created within the webhook's time.
const MAX_GPU_CONTAINERS: usize = 128;

/// What translation has to know of a pod's namespace.
#[derive(Clone, Debug, Default)]
pub struct PodContext {
    /// What its LimitRanges say.
    pub limits: Vec<GpuLimit>,
    /// The entries of the pod's own `resourceClaims` that are for Tranche's GPUs.
    pub gpu_claims: Vec<String>,
    /// The names of templates that differ from what Tranche would generate under that name.
    pub taken_names: BTreeSet<String>,
}

#[derive(Default)]
pub struct Translation {
    pub claims: Vec<PlannedClaim>,
    pub warnings: Vec<String>,
    pub(super) limit_changes: Vec<LimitChange>,
    /// The limits that the translated containers had, which quotas go on counting.
    pub(super) recorded_limits: RecordedLimits,
    pub(super) replaces_scheduler: bool,
    pub(super) drops_runtime_class: bool,
}

pub(super) struct LimitChange {
    pub container: ContainerPath,
    pub removed: ResourceLimits,
    /// What a LimitRange needs in their place.
    pub left: ResourceLimits,
}

pub fn decide(
    pod: &WrittenPod,
    options: TranslationOptions,
    context: &PodContext,
) -> Result<Translation, String> {
    let mut translation = Translation {
        recorded_limits: pod.recorded_limits.clone(),
        ..Translation::default()
    };
    let mut requests = Vec::new();
    let mut own_limits = Vec::new();
    for container in &pod.containers {
        let defaults = limit_ranges::contradicting_defaults(
            (pod, container),
            options,
            &context.gpu_claims,
            &context.limits,
        );
        let mut limits = container.limits.clone();
        limits.retain(|name, _| !defaults.contains_key(name));
        let input = Input {
            pod,
            container,
            limits: &limits,
            options,
        };
        let request = find_request(input).map_err(|error| about(container.name, &error))?;
        translation.replace_limits(input, request.is_some(), defaults, &context.limits)?;
        requests.extend(request.map(|request| (container, request)));
        own_limits.push(limits);
    }
    limit_ranges::check_bounds(pod, own_limits, &context.limits)?;
    if requests.is_empty() {
        return Ok(translation);
    }
    if requests.len() > MAX_GPU_CONTAINERS {
        return Err(format!(
            "{} of its containers have GPU limits, and the most is {MAX_GPU_CONTAINERS}; split the pod",
            requests.len()
        ));
    }
    if pod.has_node_name {
        return Err(
            "a pod with nodeName skips the scheduler, which is what allocates GPUs; use \
                    nodeSelector: {kubernetes.io/hostname: NODE}"
                .into(),
        );
    }
    for (mut request, users) in assign_claims(requests)? {
        let about_user = |message: String| about(users[0].name, &message);
        request.check_filters().map_err(about_user)?;
        let warning = choose_sharing(&mut request, options).map_err(about_user)?;
        translation.warnings.extend(warning.map(about_user));
        translation
            .warnings
            .extend(replicas_warning(&request, options));
        while context.taken_names.contains(&request.template_name()) {
            request.name_variant += 1;
        }
        let users = users.iter().map(|user| user.path).collect();
        translation.claims.push(PlannedClaim { request, users });
    }
    translation.replaces_scheduler = pod
        .scheduler_name
        .is_some_and(|name| REPLACED_SCHEDULERS.contains(&name));
    if let Some(name) = needless_runtime_class(pod, options) {
        translation.drops_runtime_class = true;
        translation.warnings.push(format!(
            "runtimeClassName: {name} is dropped, because its GPU needs no special runtime"
        ));
    }
    Ok(translation)
}

fn find_request(input: Input) -> Result<Option<GpuRequest>, String> {
    if !input.container.has_generated_claim() {
        return syntax::parse_request(input);
    }
    if has_only_left_amounts(input.pod, input.container, input.limits) {
        return Ok(None);
    }
    Err(
        "it has GPU limits beside the claim that Tranche made from earlier ones; remove its claims"
            .into(),
    )
}

/// A LimitRange can make translation leave an amount in place.
fn has_only_left_amounts(
    pod: &WrittenPod,
    container: &WrittenContainer,
    limits: &ResourceLimits,
) -> bool {
    let recorded = pod.recorded_limits.get(container.name);
    limits.iter().all(|(name, amount)| {
        let earlier = recorded.and_then(|recorded| recorded.get(name));
        amount.ceil() <= earlier.map_or(0, |earlier| earlier.ceil())
    })
}

impl Translation {
    /// The GPU limits go from a container that gets a claim or wants no GPU. Any other loses only
    /// the `defaults` that contradict its own limits.
    fn replace_limits(
        &mut self,
        Input {
            container,
            limits,
            options,
            ..
        }: Input,
        gets_claim: bool,
        defaults: ResourceLimits,
        limit_ranges: &[GpuLimit],
    ) -> Result<(), String> {
        let loses_all = gets_claim || hami::is_switched_off(limits);
        if !loses_all && defaults.is_empty() {
            return Ok(());
        }
        let removed = if loses_all {
            container.limits.clone()
        } else {
            defaults
        };
        let mut left = limit_ranges::amounts_to_leave(&removed, limit_ranges);
        left.retain(|name, _| loses_all || !limits.contains_key(name));
        if gets_claim {
            // Only a replacement for the device plugin may advertise an amount that is left.
            let positive = left.iter().find(|(_, amount)| **amount > Quantity::ZERO);
            if let Some((name, _)) = positive.filter(|_| options.replicas == 0) {
                let error = format!(
                    "a LimitRange makes it keep {name}, which Tranche's nodes do not have; remove \
                     the LimitRange's min and maxLimitRequestRatio, or set the chart value \
                     translate.replicas"
                );
                return Err(about(container.name, &error));
            }
            let mut recorded = limits.clone();
            for (name, amount) in &left {
                let entry = recorded.entry(name.clone()).or_default();
                *entry = (*amount).max(*entry);
            }
            self.recorded_limits.insert(container.name.into(), recorded);
        }
        self.limit_changes.push(LimitChange {
            container: container.path,
            removed,
            left,
        });
        Ok(())
    }
}

/// An MPS client can use only one GPU, so shares of several are time-sliced. Returns a warning then.
fn choose_sharing(
    request: &mut GpuRequest,
    options: TranslationOptions,
) -> Result<Option<String>, String> {
    if !request.is_share() {
        return Ok(None);
    }
    if !options.consumable_capacity {
        let problem = capacity_gate_message("a share of a GPU");
        return Err(format!(
            "{problem}; turn it on, or write {GPU_MILLI}: 1000 for a whole GPU"
        ));
    }
    let gpus = request.gpus;
    if gpus <= 1 {
        return Ok(None);
    }
    if options.timeslice_claims == TimesliceClaims::Forbidden {
        return Err(format!(
            "it asks for a part of each of {gpus} GPUs, which MPS cannot serve, and \
             driver.config.allowTimesliceClaims forbids doing without; ask for a part of one GPU, \
             or for whole ones"
        ));
    }
    request.sharing = ClaimSharing::Timeslice;
    Ok(Some(format!(
        "it is time-sliced and its SMs are not capped, because it has a share of each of {gpus} GPUs"
    )))
}

/// Someone who writes `nvidia.com/gpu: 2` may expect two GPUs rather than two replicas of one.
fn replicas_warning(request: &GpuRequest, options: TranslationOptions) -> Option<String> {
    let Amount::Fraction(count, replicas) = request.amount else {
        return None;
    };
    let counts_replicas =
        replicas == options.replicas && request.sm_percent == 0 && request.gpus == 1;
    (counts_replicas && count > 1).then(|| {
        format!("{NVIDIA_GPU}: {count} means {count}/{replicas} of one GPU here, not {count} GPUs")
    })
}

/// The node may have lost NVIDIA's runtime with the device plugin. A class with an overhead has to
/// stay, because the API server has already copied that into the pod.
fn needless_runtime_class<'a>(
    pod: &WrittenPod<'a>,
    options: TranslationOptions,
) -> Option<&'a str> {
    pod.runtime_class.filter(|name| {
        options.replicas > 0 && NVIDIA_RUNTIME_CLASSES.contains(name) && !pod.has_overhead
    })
}
