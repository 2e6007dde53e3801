//! This file writes the commands that move a cluster to Tranche node by node, and back.
//!
//! The names and label values in them come from the API server, which allows no character in those
//! that a shell would interpret. A DaemonSet's affinity can hold any text, so it is quoted.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use tranche_api::names::{COMPONENT_LABEL, GPU_NODE_LABEL};
use tranche_scheduling::model::{json::avoid_nodes_with, untranslated_resource};

use super::{
    installed::{Agent, Installed},
    values::{MOVED_LABEL, Values},
};
use crate::kinds::{items, kind_of, name_of};

const HELM_UPGRADE: &str =
    "helm upgrade --install tranche \"$CHART\" --namespace tranche-system --wait";

#[derive(Serialize)]
pub struct Step {
    pub title: String,
    pub commands: Vec<String>,
}

fn step(title: impl Into<String>, commands: impl IntoIterator<Item = String>) -> Step {
    Step {
        title: title.into(),
        commands: commands.into_iter().collect(),
    }
}

pub fn forward(installed: &Installed, values: &Values, workloads: &[Value]) -> Result<Vec<Step>> {
    let set_aside = |webhook: &String| {
        format!(
            "kubectl get {webhook} -o yaml >{} && kubectl delete {webhook}",
            backup_file(webhook)
        )
    };
    let yaml = serde_saphyr::to_string(&values.to_json())?;
    let mut steps = vec![
        step(
            format!("Keep the old programs off the nodes that will get the label {MOVED_LABEL}"),
            patchable(installed).map(|agent| {
                let mut pod = json!({"spec": agent.pod_spec});
                avoid_nodes_with(&mut pod, MOVED_LABEL);
                set_affinity(agent, &pod["spec"]["affinity"])
            }),
        ),
        step(
            "Install Tranche. CHART is the chart, and my-values.yaml has your image and your \
             platform's values. From now on, new GPU pods run only on nodes that have moved",
            [
                format!("cat >tranche-values.yaml <<'END'\n{yaml}END"),
                format!(
                    "{HELM_UPGRADE} --create-namespace -f my-values.yaml -f tranche-values.yaml"
                ),
            ],
        ),
        step(
            "Set the old webhooks aside",
            installed.webhooks.iter().map(set_aside),
        ),
        step(
            "Have the pods that were waiting for a GPU created again",
            delete_gpu_pods(workloads, |pod| pod["spec"]["nodeName"].is_null()),
        ),
    ];
    for node in &installed.nodes {
        let mut commands = vec![drain(node)];
        commands.extend(delete_gpu_pods(workloads, |pod| {
            pod["spec"]["nodeName"] == **node
                && pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
        }));
        commands.push(label(
            installed,
            node,
            &format!("{MOVED_LABEL}=true"),
            false,
        ));
        commands.extend(wait_for_own_pods(node));
        if values.sharing.replicas > 0 {
            let path = GPU_NODE_LABEL.replace('.', "\\.");
            commands.push(format!("kubectl wait node/{node} --for='jsonpath={{.metadata.labels.{path}}}=true' --timeout=5m"));
        }
        commands.push(format!("kubectl uncordon {node}"));
        steps.push(step(format!("Move the node {node}"), commands));
    }
    steps.push(step(
        format!("Check the result. Give new nodes the label {MOVED_LABEL}=true too, or uninstall the old programs and remove the nodeSelector"),
        ["kubectl tranche doctor --no-probe".into()],
    ));
    steps.retain(|step| !step.commands.is_empty());
    Ok(steps)
}

pub fn back(installed: &Installed) -> Vec<Step> {
    let mut commands = vec![
        // A pod could start without its GPU if a node still had the resource when translation ends.
        format!("{HELM_UPGRADE} --reuse-values --set translate.advertise=false"),
        format!(
            "while kubectl get nodes -l {GPU_NODE_LABEL} -o name | grep -q .; do sleep 1; done"
        ),
        format!(
            "{HELM_UPGRADE} --reuse-values --set translate.enabled=false,translate.nvidiaClaims=false"
        ),
    ];
    commands.extend(
        installed
            .webhooks
            .iter()
            .map(|webhook| format!("kubectl create -f {}", backup_file(webhook))),
    );
    let mut steps = vec![step(
        "Stop translating. Then recreate any GPU pod that was already waiting",
        commands,
    )];
    for node in &installed.nodes {
        let commands = [
            drain(node),
            label(installed, node, &format!("{MOVED_LABEL}-"), true),
            format!("kubectl uncordon {node}"),
        ];
        steps.push(step(
            format!("Move the node {node} back, if it has moved"),
            commands,
        ));
    }
    let restore =
        patchable(installed).map(|agent| set_affinity(agent, &agent.pod_spec["affinity"]));
    let uninstall = "helm uninstall tranche --namespace tranche-system".to_owned();
    steps.push(step(
        "Remove Tranche",
        [uninstall].into_iter().chain(restore),
    ));
    steps
}

fn patchable(installed: &Installed) -> impl Iterator<Item = &Agent> {
    installed
        .agents
        .iter()
        .filter(|agent| agent.operator_label.is_none())
}

fn set_affinity(agent: &Agent, affinity: &Value) -> String {
    let patch = json!([{"op": "add", "path": "/spec/template/spec/affinity", "value": affinity}]);
    format!(
        "kubectl patch daemonset {} -n {} --type json -p {}",
        agent.name,
        agent.namespace,
        shell_word(&patch.to_string())
    )
}

fn shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn backup_file(webhook: &str) -> String {
    format!("{}.yaml", webhook.replace('/', "-"))
}

/// The controller stays, because it has to translate the pods that replace the evicted ones.
fn drain(node: &str) -> String {
    format!(
        "kubectl drain {node} --ignore-daemonsets --pod-selector 'app.kubernetes.io/name!=tranche'"
    )
}

/// The node's labels appear before its pods are ready. `kubectl wait` fails for a pod that does not
/// exist yet, unless it is told to wait for that first.
fn wait_for_own_pods(node: &str) -> Vec<String> {
    let mut commands = Vec::new();
    for component in ["driver", "mps"] {
        for condition in ["create", "condition=Ready"] {
            commands.push(format!(
                "kubectl wait pod -n tranche-system -l {COMPONENT_LABEL}={component} \
                 --field-selector spec.nodeName={node} --for={condition} --timeout=5m"
            ));
        }
    }
    commands
}

fn label(installed: &Installed, node: &str, change: &str, runs_old_programs: bool) -> String {
    let mut command = format!("kubectl label node {node} --overwrite {change}");
    for label in installed
        .agents
        .iter()
        .filter_map(|agent| agent.operator_label.as_ref())
    {
        command += &format!(" {label}={runs_old_programs}");
    }
    command
}

/// Only pods that an owner will replace are deleted.
fn delete_gpu_pods(workloads: &[Value], is_chosen: impl Fn(&Value) -> bool) -> Vec<String> {
    let asks_for_gpu = |pod: &Value| {
        let spec = serde_json::from_value(pod["spec"].clone());
        spec.is_ok_and(|spec| untranslated_resource(&spec).is_some())
    };
    let pods = workloads.iter().filter(|object| kind_of(object) == "Pod");
    pods.filter(|pod| {
        is_chosen(pod)
            && !items(&pod["metadata"]["ownerReferences"]).is_empty()
            && asks_for_gpu(pod)
    })
    .map(|pod| {
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
        format!(
            "kubectl delete pod {} -n {namespace} --ignore-not-found",
            name_of(pod)
        )
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_does_not_end_a_shell_word() {
        assert_eq!(shell_word("a'; id '$b"), r"'a'\''; id '\''$b'");
    }
}
