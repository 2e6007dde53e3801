//! This file works out the chart values that keep a cluster's behaviour, from the configuration of
//! the programs that it runs today.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use serde_json::{Value, json};
use tranche_api::names::NVIDIA_GPU;
use tranche_scheduling::{
    state::ClusterState,
    translate::{MigStrategy, ResourceNaming},
};

use super::installed::{Agent, Installed, Program};
use crate::kinds::items;

/// The steps set this label on each node that has been moved.
pub const MOVED_LABEL: &str = "tranche.dev/enabled";
/// Names the device plugin's configuration file for a node.
const CONFIG_LABEL: &str = "nvidia.com/device-plugin.config";
/// The most that the chart accepts.
const MAX_REPLICAS: u64 = 1000;

/// What the device plugin does on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sharing {
    pub replicas: u32,
    pub naming: ResourceNaming,
    /// Whether pods may use more memory than they ask for.
    pub is_unenforced: bool,
}

#[derive(Default)]
pub struct Values {
    pub sharing: Sharing,
    pub nvidia_claims: bool,
    /// HAMi's settings for a container that names no size, where they are not its defaults.
    pub hami_defaults: Vec<String>,
    /// What no value can keep.
    pub notes: Vec<String>,
}

impl Values {
    pub fn for_cluster(installed: &Installed, state: &ClusterState) -> Result<Self> {
        let mut values = Self {
            nvidia_claims: installed
                .agents_of(Program::NvidiaDraDriver)
                .next()
                .is_some(),
            ..Self::default()
        };
        let mut by_node = BTreeMap::new();
        for plugin in installed.agents_of(Program::DevicePlugin) {
            values.sharing = read_plugin(plugin, None)?;
            for name in plugin.nodes.intersection(&installed.nodes) {
                let info = state.node(name).and_then(|node| node.info.as_ref());
                let file = info.and_then(|info| info.labels.get(CONFIG_LABEL));
                by_node.insert(
                    name.as_str(),
                    read_plugin(plugin, file.map(String::as_str))?,
                );
            }
        }
        values.follow_most_nodes(&by_node);
        for hami in installed.agents_of(Program::Hami) {
            values.add_hami(hami)?;
        }
        if installed.has_kai {
            values.sharing.is_unenforced = true;
            values.notes.push(
                "GPU pods go to the default scheduler, without KAI's queues and gangs. KAI's \
                 operator puts its webhooks back, so scale it to zero first."
                    .into(),
            );
        }
        Ok(values)
    }

    fn follow_most_nodes(&mut self, by_node: &BTreeMap<&str, Sharing>) {
        let nodes_with =
            |sharing: &&Sharing| by_node.values().filter(|other| other == sharing).count();
        self.sharing = by_node
            .values()
            .max_by_key(nodes_with)
            .copied()
            .unwrap_or(self.sharing);
        for (node, own) in by_node.iter().filter(|(_, own)| **own != self.sharing) {
            self.notes.push(format!(
                "Node {node} has its own plugin configuration, with replicas: {}. Tranche has one \
                 for the cluster, with replicas: {}. Give the pods for that node a size.",
                own.replicas, self.sharing.replicas
            ));
        }
    }

    fn add_hami(&mut self, hami: &Agent) -> Result<()> {
        self.sharing.replicas = self.sharing.replicas.max(1);
        let config = parse_file(hami, "device-config.yaml")?;
        let number = |name: &str| config["nvidia"][name].as_f64();
        for name in ["defaultMemory", "defaultCores"] {
            let value = number(name).filter(|value| *value > 0.0);
            self.hami_defaults
                .extend(value.map(|value| format!("{name}: {value}")));
        }
        for (name, consequence) in [
            (
                "deviceMemoryScaling",
                "Tranche never books more memory than a GPU has",
            ),
            ("memoryFactor", "Tranche reads nvidia.com/gpumem as MiB"),
        ] {
            if let Some(value) = number(name).filter(|value| *value > 1.0) {
                self.notes
                    .push(format!("HAMi has {name}: {value}, but {consequence}."));
            }
        }
        Ok(())
    }

    pub fn to_json(&self) -> Value {
        let Sharing {
            replicas,
            naming,
            is_unenforced,
        } = self.sharing;
        let mut values =
            json!({"nodeSelector": {MOVED_LABEL: "true"}, "translate": {"replicas": replicas}});
        if naming.rename_by_default {
            values["translate"]["renameByDefault"] = true.into();
        }
        if naming.mig_strategy == MigStrategy::Single {
            values["translate"]["migStrategy"] = "single".into();
        }
        if self.nvidia_claims {
            values["translate"]["nvidiaClaims"] = true.into();
        }
        if is_unenforced {
            values["driver"]["config"] = json!({
                "shim": "off",
                "sharing": "timeslice",
                "cgroupLimits": false,
                "watchdog": {"mode": "warn"},
            });
        }
        values
    }
}

/// `Null` if there is no such file.
fn parse_file(agent: &Agent, name: &str) -> Result<Value> {
    let Some(text) = agent.config_files.get(name) else {
        return Ok(Value::Null);
    };
    serde_saphyr::from_str(text)
        .with_context(|| format!("the file {name} of the DaemonSet {}", agent.name))
}

/// `file` is the one that a node's label names. The plugin falls back in this order.
fn read_plugin(plugin: &Agent, file: Option<&str>) -> Result<Sharing> {
    let files = &plugin.config_files;
    let by_path = plugin
        .setting("CONFIG_FILE")
        .and_then(|path| path.rsplit('/').next());
    let only = files
        .keys()
        .next()
        .filter(|_| files.len() == 1)
        .map(String::as_str);
    let names = [
        file,
        plugin.setting("DEFAULT_CONFIG"),
        by_path,
        Some("default"),
        only,
    ];
    let name = names
        .into_iter()
        .flatten()
        .find(|name| files.contains_key(*name));
    // The GPU Operator mounts a script from a ConfigMap too.
    let config = parse_file(
        plugin,
        name.filter(|name| !name.ends_with(".sh"))
            .unwrap_or_default(),
    )?;

    let uses_mps = !items(&config["sharing"]["mps"]["resources"]).is_empty();
    let section = &config["sharing"][if uses_mps { "mps" } else { "timeSlicing" }];
    let resource = items(&section["resources"])
        .iter()
        .find(|each| each["name"] == NVIDIA_GPU || each["name"] == "gpu");
    let replicas = resource.map_or(Some(1), |resource| resource["replicas"].as_u64());
    let replicas = replicas
        .filter(|count| (1..=MAX_REPLICAS).contains(count))
        .with_context(|| {
            format!(
                "the replicas of the DaemonSet {} have to be a number from 1 to {MAX_REPLICAS}",
                plugin.name
            )
        })?;
    let strategy = plugin
        .setting("MIG_STRATEGY")
        .or(config["flags"]["migStrategy"].as_str());
    Ok(Sharing {
        replicas: replicas as u32,
        naming: ResourceNaming {
            rename_by_default: replicas > 1 && section["renameByDefault"] == true,
            mig_strategy: match strategy {
                // Such a plugin offers no instances, so Tranche's default takes nothing away.
                None | Some("none") => MigStrategy::default(),
                Some(name) => MigStrategy::from_str(name, true)
                    .map_err(|error| anyhow!("migStrategy: {error}"))?,
            },
        },
        is_unenforced: replicas > 1 && !uses_mps,
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use tranche_api::cluster::Cluster;

    use super::*;

    /// The values for a DaemonSet with this image and these files, on nodes that name these files.
    fn values(image: &str, files: &[(&str, &str)], files_of_nodes: &[&str]) -> Values {
        let template = json!({"spec": {"containers": [{"image": image}]}});
        let metadata = json!({"namespace": "n", "name": "set", "uid": "u"});
        let mut workloads = vec![
            json!({"kind": "DaemonSet", "metadata": metadata, "spec": {"template": template}}),
        ];
        let mut state = ClusterState::new(Cluster::CURRENT);
        for (index, file) in files_of_nodes.iter().enumerate() {
            let name = format!("node-{index}");
            let node = json!({
                "metadata": {"name": name, "labels": {CONFIG_LABEL: file}},
                "status": {"capacity": {NVIDIA_GPU: "1"}},
            });
            state.apply(&serde_json::from_value::<Node>(node).unwrap());
            workloads.push(json!({"metadata": {"ownerReferences": [{"uid": "u"}]}, "spec": {"nodeName": name}}));
        }
        let mut installed = Installed::find(&workloads, &state);
        installed.agents[0].config_files = files
            .iter()
            .map(|(name, text)| ((*name).into(), (*text).into()))
            .collect();
        Values::for_cluster(&installed, &state).unwrap()
    }

    #[test]
    fn the_values_follow_the_configuration_that_most_nodes_have() {
        let plugin = "nvcr.io/nvidia/k8s-device-plugin:v0.17.0";
        let mps = "flags: {migStrategy: single}\r\nsharing: {mps: {renameByDefault: true, \
                   resources: [{name: nvidia.com/gpu, replicas: 8}]}}";
        let files = [("mps", mps), ("plain", "version: v1")];
        let found = values(plugin, &files, &["mps", "plain", "mps"]);
        let expected = json!({"replicas": 8, "renameByDefault": true, "migStrategy": "single"});
        assert_eq!(found.to_json()["translate"], expected);
        assert!(found.to_json()["driver"].is_null());
        assert!(found.notes[0].starts_with("Node node-1 has its own"));
        assert_eq!(
            values(plugin, &[], &["x"]).to_json()["translate"],
            json!({"replicas": 1})
        );
    }

    #[test]
    fn hami_and_nvidias_dra_driver_are_recognised() {
        let config = [(
            "device-config.yaml",
            "nvidia: {defaultMemory: 2000, deviceMemoryScaling: 1.5}",
        )];
        let hami = values("projecthami/hami:v2.6.0", &config, &["x"]);
        assert_eq!(hami.sharing.replicas, 1);
        assert_eq!(hami.hami_defaults, ["defaultMemory: 2000"]);
        assert!(hami.notes[0].contains("deviceMemoryScaling: 1.5"));
        let driver = values("nvcr.io/nvidia/k8s-dra-driver-gpu:v25.8.0", &[], &["x"]);
        assert_eq!(
            driver.to_json()["translate"],
            json!({"replicas": 0, "nvidiaClaims": true})
        );
    }
}
