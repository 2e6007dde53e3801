//! This file gives a new pod the sizes that its workload has learned.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use tranche_api::{names::GPU_MEMORY, units::Bytes, workload};

use super::{bounds, learning::Wanted};
use crate::{
    model::{
        AUTOSIZE_ANNOTATION, Amount, Autosize, GIVEN_SIZES_ANNOTATION, GivenSize, GivenSizes,
        Learned,
        json::{annotate, name_of, set_resource},
    },
    translate::{self, PodContext, TranslationOptions, WrittenPod},
};

pub fn is_wanted(pod: &Value) -> bool {
    let mode = pod["metadata"]["annotations"][AUTOSIZE_ANNOTATION].as_str();
    mode.and_then(|mode| mode.parse().ok())
        .is_some_and(|mode| Autosize::Off != mode)
}

/// Returns a name such as `deployment/web`, if the pod is to be sized.
pub fn workload_to_size(pod: &Value) -> Option<String> {
    let metadata = is_wanted(pod)
        .then(|| ObjectMeta::deserialize(&pod["metadata"]))?
        .ok()?;
    Some(workload::name(&metadata)).filter(|name| !name.starts_with("pod/"))
}

/// The pod has to be as it was written. It is left alone if it would be refused anyway, or has been
/// translated already.
pub fn give_sizes(
    pod: &mut Value,
    learned: &Learned,
    options: TranslationOptions,
    context: &PodContext,
) {
    let written = pod.clone();
    let choose = |name: &str, size: &mut GivenSize| {
        let Some(known) = learned.of(name, size.written_bytes) else {
            return;
        };
        let wanted = Wanted {
            size: known.size_bytes,
            reason: known.reason.clone(),
            stopped_by: known.stopped_by.clone(),
        };
        let wanted = bounds::within(
            wanted,
            size.written_bytes,
            bounds::of_pod(&context.limits, size.limit_bytes),
        );
        (size.given_bytes, size.learned_bytes) = (wanted.size, known.size_bytes);
        size.reason = [wanted.reason]
            .into_iter()
            .chain(wanted.stopped_by)
            .collect::<Vec<_>>()
            .join("; ");
    };
    write_sizes(pod, options, context, choose);
    if let Err(refusal) = translate::translate_pod(&mut pod.clone(), options, context) {
        *pod = written;
        keep_written_sizes(pod, learned, options, context, &refusal);
    }
}

/// For a pod that would be refused with the learned sizes, for the reason given.
pub fn keep_written_sizes(
    pod: &mut Value,
    learned: &Learned,
    options: TranslationOptions,
    context: &PodContext,
    refusal: &str,
) {
    write_sizes(pod, options, context, |name, size| {
        if let Some(known) = learned.of(name, size.written_bytes) {
            size.is_refused = true;
            size.learned_bytes = known.size_bytes;
            size.reason = format!(
                "a pod with {} would be refused: {}",
                known.size_bytes,
                tranche_api::text::clip(refusal, 300)
            );
        }
    });
}

fn write_sizes(
    pod: &mut Value,
    options: TranslationOptions,
    context: &PodContext,
    choose: impl Fn(&str, &mut GivenSize),
) {
    let original = pod.clone();
    let Ok(written) = WrittenPod::read(&original) else {
        return;
    };
    let Ok(translation) = translate::decide(&written, options, context) else {
        return;
    };
    let mut sizes = GivenSizes::new();
    for claim in &translation.claims {
        let names_memory = |path| {
            let mut containers = written.containers.iter();
            containers.any(|each| {
                each.path == path
                    && each
                        .limits
                        .get(GPU_MEMORY)
                        .is_some_and(|amount| Bytes::from(*amount) > Bytes(0))
            })
        };
        let Amount::Memory(memory) = claim.request.amount else {
            continue;
        };
        if !claim.users.iter().all(|user| names_memory(*user)) {
            continue;
        }
        let name = name_of(claim.users[0].get(&original));
        let mut size = GivenSize {
            written_bytes: memory,
            given_bytes: memory,
            learned_bytes: memory,
            is_refused: false,
            limit_bytes: claim.request.memory_limit,
            reason: "nothing has been learned of the workload yet".into(),
        };
        choose(name, &mut size);
        if size.given_bytes != memory {
            claim.users.iter().for_each(|user| {
                set_resource(user.get_mut(pod), GPU_MEMORY, size.given_bytes.into())
            });
        }
        sizes.insert(name.into(), size);
    }
    if !sizes.is_empty() {
        annotate(pod, GIVEN_SIZES_ANNOTATION, json!(sizes).to_string());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::fixtures::{cluster, parse};

    /// Returns the size that a pod with `written` gets, and the reason.
    fn given(written: &str, learned_gib: u64, max: &str) -> (Value, String) {
        let mut pod = json!({"metadata": {}, "spec": {"containers": [{"name": "main", "resources": {"limits": {GPU_MEMORY: written}}}]}});
        let learned = parse(
            json!({"containers": [{"name": "main", "writtenBytes": Bytes::gib(1), "sizeBytes": Bytes::gib(learned_gib), "reason": "so"}]}),
        );
        let range: k8s_openapi::api::core::v1::LimitRange = parse(
            json!({"metadata": {"namespace": "ns", "name": "r"}, "spec": {"limits": [{"type": "Container", "max": {GPU_MEMORY: max}}]}}),
        );
        let mut state = cluster(&[]);
        state.apply(&range);
        let context = PodContext {
            limits: state.gpu_limits("ns"),
            ..PodContext::default()
        };
        give_sizes(&mut pod, &learned, TranslationOptions::default(), &context);
        let sizes: GivenSizes = serde_json::from_str(
            pod["metadata"]["annotations"][GIVEN_SIZES_ANNOTATION]
                .as_str()
                .unwrap(),
        )
        .unwrap();
        (
            pod["spec"]["containers"][0]["resources"]["limits"][GPU_MEMORY].clone(),
            sizes["main"].reason.clone(),
        )
    }

    #[test]
    fn a_pod_gets_the_learned_size_within_its_limit_range_unless_another_size_is_written() {
        assert_eq!(
            given("1Gi", 5, "8Gi"),
            (json!((5_u64 << 30).to_string()), "so".into())
        );
        assert_eq!(
            given("1Gi", 9, "8Gi"),
            (
                json!((8_u64 << 30).to_string()),
                "so; it would get 9Gi, but the LimitRange r allows at most 8Gi".into()
            )
        );
        assert_eq!(
            given("2Gi", 5, "8Gi"),
            (
                json!("2Gi"),
                "nothing has been learned of the workload yet".into()
            )
        );
    }
}
