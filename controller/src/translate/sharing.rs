//! Chooses time-slicing for the shares that MPS cannot serve, and says so.

use serde_json::Value;
use tranche_api::config::ClaimSharing;

use super::{Amount, Ask, containers};

/// Whether the administrator lets a claim do without MPS on a GPU that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimesliceClaims {
    Allowed,
    Forbidden,
}

/// What a container has mounted at `/dev/shm`. Under MPS, the GPU's own tmpfs takes its place.
#[derive(Debug, PartialEq)]
pub(crate) enum DevShm<'a> {
    NoVolume,
    /// An `emptyDir` that is there only to make `/dev/shm` larger.
    Private {
        volume: &'a str,
    },
    /// A volume through which it talks to another container, or to something outside the pod.
    Shared {
        volume: &'a str,
    },
}

fn mounts(container: &Value) -> impl Iterator<Item = &Value> {
    container["volumeMounts"].as_array().into_iter().flatten()
}

pub(crate) fn dev_shm<'a>(pod: &Value, container: &'a Value) -> DevShm<'a> {
    let is_dev_shm = |mount: &&Value| {
        let path = mount["mountPath"].as_str().unwrap_or_default();
        path.split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .eq(["dev", "shm"])
    };
    let Some(volume) = mounts(container)
        .find(is_dev_shm)
        .and_then(|mount| mount["name"].as_str())
    else {
        return DevShm::NoVolume;
    };
    let users = containers(pod)
        .filter(|(_, other)| mounts(other).any(|mount| mount["name"] == volume))
        .count();
    let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let is_empty_dir =
        volumes.any(|source| source["name"] == volume && source["emptyDir"].is_object());
    if users == 1 && is_empty_dir {
        DevShm::Private { volume }
    } else {
        DevShm::Shared { volume }
    }
}

pub(crate) fn replaced_warning(volume: &str) -> String {
    format!(
        "on a GPU with MPS, its volume {volume} at /dev/shm is replaced by a tmpfs that the GPU's \
         tenants share"
    )
}

/// Sets `ask.sharing` for a claim that `users` name. Returns a warning, if there is something to
/// say.
pub(super) fn choose(
    pod: &Value,
    users: &[&Value],
    ask: &mut Ask,
    policy: TimesliceClaims,
) -> Result<Option<String>, String> {
    if matches!(ask.amount, Amount::Gpus(_)) {
        return Ok(None);
    }
    let (mut shared, mut private) = (None, None);
    for container in users {
        match dev_shm(pod, container) {
            DevShm::Shared { volume } => shared = Some(volume),
            DevShm::Private { volume } => private = Some(volume),
            DevShm::NoVolume => {}
        }
    }
    let reason = match (ask.gpus, shared, policy) {
        (2.., _, TimesliceClaims::Forbidden) => {
            return Err(format!(
                "it asks for a part of each of {} GPUs, which MPS cannot serve, and \
                 driver.config.allowTimesliceClaims forbids doing without; ask for a part of one \
                 GPU, or for whole ones",
                ask.gpus
            ));
        }
        (2.., ..) => format!("it has a share of each of {} GPUs", ask.gpus),
        (_, Some(volume), TimesliceClaims::Allowed) => {
            format!("MPS would replace its volume {volume} at /dev/shm")
        }
        (_, Some(volume), TimesliceClaims::Forbidden) => {
            let forbidden = "driver.config.allowTimesliceClaims forbids doing without MPS";
            return Ok(Some(format!("{}; {forbidden}", replaced_warning(volume))));
        }
        (_, None, _) => return Ok(private.map(replaced_warning)),
    };
    ask.sharing = ClaimSharing::Timeslice;
    Ok(Some(format!(
        "it is time-sliced and its SMs are not capped, because {reason}"
    )))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::units::Bytes;

    use super::*;

    fn pod(source: Value, paths: &[&str]) -> Value {
        let container = |path: &&str| json!({"volumeMounts": [{"name": "v", "mountPath": path}]});
        let mut volume = source;
        volume["name"] = "v".into();
        json!({"spec": {"volumes": [volume], "containers": paths.iter().map(container).collect::<Value>()}})
    }

    fn outcome(
        pod: &Value,
        gpus: u32,
        policy: TimesliceClaims,
    ) -> Result<(ClaimSharing, String), String> {
        let mut ask = Ask {
            gpus,
            ..Ask::new(Amount::Memory(Bytes::gib(1)), 0)
        };
        let warning = choose(pod, &[&pod["spec"]["containers"][0]], &mut ask, policy)?;
        Ok((ask.sharing, warning.unwrap_or_default()))
    }

    #[test]
    fn only_what_mps_cannot_serve_is_time_sliced_and_nothing_is_replaced_silently() {
        use ClaimSharing::{Auto, Timeslice};
        use TimesliceClaims::{Allowed, Forbidden};
        let empty_dir = || json!({"emptyDir": {}});
        for (pod, gpus, policy, sharing, warning) in [
            (pod(empty_dir(), &["/data", "/data"]), 1, Allowed, Auto, ""),
            (
                pod(empty_dir(), &["/data"]),
                2,
                Allowed,
                Timeslice,
                "each of 2 GPUs",
            ),
            (
                pod(empty_dir(), &["/dev/shm"]),
                1,
                Allowed,
                Auto,
                "is replaced",
            ),
            (
                pod(empty_dir(), &["/dev/shm/", "/frames"]),
                1,
                Allowed,
                Timeslice,
                "would replace its volume v",
            ),
            (
                pod(json!({"hostPath": {"path": "/dev/shm"}}), &["/dev/shm"]),
                1,
                Allowed,
                Timeslice,
                "would replace",
            ),
            (
                pod(empty_dir(), &["/dev/shm", "/dev/shm"]),
                1,
                Forbidden,
                Auto,
                "forbids",
            ),
        ] {
            let (chosen, said) = outcome(&pod, gpus, policy).unwrap();
            assert_eq!(
                (chosen, said.is_empty()),
                (sharing, warning.is_empty()),
                "{pod}"
            );
            assert!(said.contains(warning), "{said}");
        }
        assert!(
            outcome(&pod(empty_dir(), &["/data"]), 2, Forbidden)
                .unwrap_err()
                .contains("allowTimesliceClaims")
        );
    }
}
