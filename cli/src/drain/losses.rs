//! This file decides which pods `drain` may evict without being told to, by the rules of `kubectl
//! drain`.

use k8s_openapi::api::core::v1 as core;
use tranche_scheduling::model::{ObjectKey, Pod};

#[derive(Clone, Copy, clap::Args)]
pub struct Consent {
    /// Also evict pods that no controller will replace
    #[arg(long)]
    force: bool,
    /// Also evict pods that have an emptyDir volume, whose data is then lost
    #[arg(long)]
    delete_emptydir_data: bool,
}

/// Each list names pods.
#[derive(Default)]
pub struct Losses {
    unowned: Vec<String>,
    with_empty_dir: Vec<String>,
}

impl Losses {
    pub fn add(&mut self, key: &ObjectKey, object: &core::Pod) {
        // A pod that has finished, or is ending anyway, has nothing left to lose.
        let Some(pod) = Pod::read(object).filter(|pod| !pod.is_terminating) else {
            return;
        };
        if pod.owner.is_none() {
            self.unowned.push(format!("pod {key}"));
        }
        let mut volumes = object
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten());
        if volumes.any(|volume| volume.empty_dir.is_some()) {
            self.with_empty_dir.push(format!("pod {key}"));
        }
    }

    /// Returns `None` if the user has agreed to all of them.
    pub fn refusal(&self, consent: Consent) -> Option<String> {
        let mut reasons = Vec::new();
        let mut flags = Vec::new();
        if !consent.force && !self.unowned.is_empty() {
            reasons.push(format!(
                "no controller would replace {}",
                self.unowned.join(", ")
            ));
            flags.push("--force");
        }
        if !consent.delete_emptydir_data && !self.with_empty_dir.is_empty() {
            reasons.push(format!(
                "the emptyDir data of {} would be lost",
                self.with_empty_dir.join(", ")
            ));
            flags.push("--delete-emptydir-data");
        }
        (!reasons.is_empty()).then(|| {
            format!(
                "{}, so nothing was evicted; pass {} to evict anyway",
                reasons.join(", and "),
                flags.join(" and ")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(phase: &str, force: bool, delete_emptydir_data: bool) -> Option<String> {
        let pod: core::Pod = serde_json::from_value(json!({
            "metadata": {"namespace": "n", "name": "p", "uid": "1"},
            "spec": {"containers": [], "volumes": [{"name": "v", "emptyDir": {}}]},
            "status": {"phase": phase},
        }))
        .unwrap();
        let mut losses = Losses::default();
        losses.add(&ObjectKey::of(&pod), &pod);
        losses.refusal(Consent {
            force,
            delete_emptydir_data,
        })
    }

    #[test]
    fn each_loss_needs_its_own_flag() {
        assert_eq!(
            refusal("Running", true, false).unwrap(),
            "the emptyDir data of pod n/p would be lost, so nothing was evicted; pass \
             --delete-emptydir-data to evict anyway"
        );
        assert!(
            refusal("Running", false, true)
                .unwrap()
                .contains("pass --force to")
        );
        assert!(
            refusal("Running", false, false)
                .unwrap()
                .contains("--force and --delete-emptydir-data")
        );
        assert_eq!(refusal("Running", true, true), None);
        assert_eq!(refusal("Succeeded", false, false), None);
    }
}
