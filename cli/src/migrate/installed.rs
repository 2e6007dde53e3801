//! This file recognises the programs that hand out a cluster's GPUs today.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tranche_scheduling::state::ClusterState;

use crate::kinds::{items, kind_of, name_of, pod_template};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    DevicePlugin,
    /// GPU feature discovery, or the device plugin's MPS daemon.
    PluginCompanion,
    Hami,
    NvidiaDraDriver,
}

/// A DaemonSet that has to leave a node before Tranche takes over.
pub struct Agent {
    pub program: Program,
    pub namespace: String,
    pub name: String,
    pub pod_spec: Value,
    /// The GPU Operator's label that keeps it on a node. The operator would undo any other change.
    pub operator_label: Option<String>,
    pub nodes: BTreeSet<String>,
    pub config_maps: Vec<String>,
    /// The files of those ConfigMaps, by name.
    pub config_files: BTreeMap<String, String>,
}

impl Agent {
    fn read(set: &Value, workloads: &[Value]) -> Option<Self> {
        let spec = &pod_template(set)["spec"];
        let program = program_of(name_of(set), spec)?;
        let is_its_pod = |pod: &&Value| {
            let mut owners = items(&pod["metadata"]["ownerReferences"]).iter();
            owners.any(|owner| owner["uid"] == set["metadata"]["uid"])
        };
        let text = |value: &Value| value.as_str().map(String::from);
        let mut selected = spec["nodeSelector"]
            .as_object()
            .into_iter()
            .flat_map(|labels| labels.keys());
        Some(Self {
            program,
            namespace: text(&set["metadata"]["namespace"])?,
            name: name_of(set).into(),
            operator_label: selected
                .find(|label| label.starts_with("nvidia.com/gpu.deploy."))
                .cloned(),
            nodes: workloads
                .iter()
                .filter(is_its_pod)
                .filter_map(|pod| text(&pod["spec"]["nodeName"]))
                .collect(),
            config_maps: items(&spec["volumes"])
                .iter()
                .filter_map(|volume| text(&volume["configMap"]["name"]))
                .collect(),
            config_files: BTreeMap::new(),
            pod_spec: spec.clone(),
        })
    }

    /// A setting that one of its containers has as a variable, or as the flag of the same name.
    pub fn setting(&self, variable: &str) -> Option<&str> {
        let flag = format!("--{}=", variable.to_lowercase().replace('_', "-"));
        items(&self.pod_spec["containers"])
            .iter()
            .find_map(|container| {
                let mut words = items(&container["command"])
                    .iter()
                    .chain(items(&container["args"]));
                let from_flag = words.find_map(|word| word.as_str()?.strip_prefix(&flag));
                let entry = items(&container["env"])
                    .iter()
                    .find(|entry| entry["name"] == variable);
                from_flag
                    .or_else(|| entry?["value"].as_str())
                    .filter(|value| !value.is_empty())
            })
    }
}

/// Images are often mirrored under other names, so the names of containers count too.
fn program_of(name: &str, spec: &Value) -> Option<Program> {
    let containers = items(&spec["containers"]).iter();
    let words = containers.flat_map(|container| [&container["name"], &container["image"]]);
    let words: Vec<&str> = words.filter_map(Value::as_str).chain([name]).collect();
    let has = |parts: &[&str]| {
        words
            .iter()
            .any(|word| parts.iter().any(|part| word.contains(part)))
    };
    if has(&["projecthami/hami", "hami-device-plugin"]) {
        Some(Program::Hami)
    } else if has(&["dra-driver-gpu", "dra-driver-nvidia-gpu"]) {
        Some(Program::NvidiaDraDriver)
    } else if has(&["gpu-feature-discovery", "mps-control-daemon"]) {
        Some(Program::PluginCompanion)
    } else if has(&[
        "nvidia-device-plugin",
        "nvidia/k8s-device-plugin",
        "nvidia-gpu-device-plugin",
    ]) {
        Some(Program::DevicePlugin)
    } else {
        None
    }
}

pub struct Installed {
    pub agents: Vec<Agent>,
    pub has_kai: bool,
    /// As `KIND/NAME`.
    pub webhooks: Vec<String>,
    /// The nodes that have GPUs.
    pub nodes: BTreeSet<String>,
}

impl Installed {
    pub fn find(workloads: &[Value], state: &ClusterState) -> Self {
        let of_kind = |kind| {
            workloads
                .iter()
                .filter(move |object| kind_of(object) == kind)
        };
        let agents: Vec<_> = of_kind("DaemonSet")
            .filter_map(|set| Agent::read(set, workloads))
            .collect();
        let mut containers =
            of_kind("Deployment").flat_map(|each| items(&pod_template(each)["spec"]["containers"]));
        // The device plugin often runs on nodes without a GPU too.
        let advertises_gpus = |name: &str| {
            let info = state.node(name).and_then(|node| node.info.as_ref());
            info.is_some_and(|info| {
                info.extended_resources
                    .keys()
                    .any(|name| name.starts_with("nvidia.com/"))
            })
        };
        let mut nodes = BTreeSet::new();
        for agent in &agents {
            let has_gpus =
                |node: &&String| agent.program == Program::NvidiaDraDriver || advertises_gpus(node);
            nodes.extend(agent.nodes.iter().filter(has_gpus).cloned());
        }
        Self {
            has_kai: containers.any(|each| {
                each["image"]
                    .as_str()
                    .is_some_and(|image| image.contains("kai-scheduler/"))
            }),
            agents,
            webhooks: Vec::new(),
            nodes,
        }
    }

    pub fn agents_of(&self, program: Program) -> impl Iterator<Item = &Agent> {
        self.agents
            .iter()
            .filter(move |agent| agent.program == program)
    }

    pub fn describe(&self) -> Vec<String> {
        let describe = |agent: &Agent| {
            let program = match agent.program {
                Program::DevicePlugin => "NVIDIA's device plugin",
                Program::PluginCompanion => "a companion of the device plugin",
                Program::Hami => "HAMi",
                Program::NvidiaDraDriver => "NVIDIA's DRA driver",
            };
            format!("{program} (DaemonSet {}/{})", agent.namespace, agent.name)
        };
        let kai = self.has_kai.then(|| "the KAI scheduler".to_owned());
        self.agents.iter().map(describe).chain(kai).collect()
    }
}
