//! This file chooses time-slicing for the shares that MPS cannot serve, and words the warning.
//!
//! An MPS client can use only one GPU, and it needs the `/dev/shm` of that GPU's MPS server.

use serde_json::Value;
use tranche_api::config::ClaimSharing;

use super::{
    json::{containers, items},
    options::TimesliceClaims,
};
use crate::model::GpuRequest;

/// What a container has mounted at `/dev/shm`.
#[derive(Debug, PartialEq)]
pub enum DevShm<'a> {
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

pub fn dev_shm<'a>(pod: &Value, container: &'a Value) -> DevShm<'a> {
    let mount = items(&container["volumeMounts"])
        .iter()
        .find(|mount| is_at_dev_shm(mount));
    let Some(volume) = mount.and_then(|mount| mount["name"].as_str()) else {
        return DevShm::NoVolume;
    };
    let users = containers(pod)
        .iter()
        .filter(|(_, other)| mounts(other, volume))
        .count();
    let is_empty_dir = items(&pod["spec"]["volumes"])
        .iter()
        .any(|source| source["name"] == volume && source["emptyDir"].is_object());
    if users == 1 && is_empty_dir {
        DevShm::Private { volume }
    } else {
        DevShm::Shared { volume }
    }
}

fn is_at_dev_shm(mount: &Value) -> bool {
    let path = mount["mountPath"].as_str().unwrap_or_default();
    let components = path.split('/').filter(|part| !matches!(*part, "" | "."));
    components.eq(["dev", "shm"])
}

fn mounts(container: &Value, volume: &str) -> bool {
    items(&container["volumeMounts"])
        .iter()
        .any(|mount| mount["name"] == volume)
}

pub fn volume_replaced_warning(volume: &str) -> String {
    format!(
        "on a GPU with MPS, its volume {volume} at /dev/shm is replaced by a tmpfs that the GPU's \
         tenants share"
    )
}

/// Sets `request.sharing` for a claim that the containers `users` name. May return a warning.
pub(super) fn choose(
    pod: &Value,
    users: &[&Value],
    request: &mut GpuRequest,
    policy: TimesliceClaims,
) -> Result<Option<String>, String> {
    if !request.is_share() {
        return Ok(None);
    }
    let gpus = request.gpus;
    if gpus > 1 {
        if policy == TimesliceClaims::Forbidden {
            return Err(format!(
                "it asks for a part of each of {gpus} GPUs, which MPS cannot serve, and \
                 driver.config.allowTimesliceClaims forbids doing without; ask for a part of one \
                 GPU, or for whole ones"
            ));
        }
        let reason = format!("it has a share of each of {gpus} GPUs");
        return Ok(Some(use_timeslice(request, &reason)));
    }

    let mut shared_volume = None;
    let mut private_volume = None;
    for container in users {
        match dev_shm(pod, container) {
            DevShm::Shared { volume } => shared_volume = Some(volume),
            DevShm::Private { volume } => private_volume = Some(volume),
            DevShm::NoVolume => {}
        }
    }
    let Some(volume) = shared_volume else {
        return Ok(private_volume.map(volume_replaced_warning));
    };
    let warning = match policy {
        TimesliceClaims::Allowed => {
            let reason = format!("MPS would replace its volume {volume} at /dev/shm");
            use_timeslice(request, &reason)
        }
        TimesliceClaims::Forbidden => format!(
            "{}; driver.config.allowTimesliceClaims forbids doing without MPS",
            volume_replaced_warning(volume)
        ),
    };
    Ok(Some(warning))
}

/// Returns the warning that tells the user.
fn use_timeslice(request: &mut GpuRequest, reason: &str) -> String {
    request.sharing = ClaimSharing::Timeslice;
    format!("it is time-sliced and its SMs are not capped, because {reason}")
}

#[cfg(test)]
mod tests {
    use ClaimSharing::{Auto, Timeslice};
    use TimesliceClaims::{Allowed, Forbidden};
    use serde_json::json;

    use super::*;
    use crate::model::Amount;

    /// A pod with one volume, and one container for each path that it is mounted at.
    fn pod(volume_kind: &str, paths: &[&str]) -> Value {
        let container = |path| json!({"volumeMounts": [{"name": "v", "mountPath": path}]});
        let containers: Value = paths.iter().map(container).collect();
        json!({"spec": {"volumes": [{"name": "v", volume_kind: {}}], "containers": containers}})
    }

    fn choose_for_first_container(
        pod: &Value,
        gpus: u32,
        policy: TimesliceClaims,
    ) -> Result<(ClaimSharing, String), String> {
        let mut request = GpuRequest {
            gpus,
            ..GpuRequest::new(Amount::Fraction(1, 2), 0)
        };
        let warning = choose(pod, &[&pod["spec"]["containers"][0]], &mut request, policy)?;
        Ok((request.sharing, warning.unwrap_or_default()))
    }

    #[test]
    fn only_what_mps_cannot_serve_is_time_sliced_and_nothing_is_replaced_silently() {
        let no_shm = pod("emptyDir", &["/data", "/data"]);
        let private = pod("emptyDir", &["/dev/shm"]);
        let shared = pod("emptyDir", &["/dev/shm/", "/frames"]);
        let from_host = pod("hostPath", &["/dev/shm"]);
        for (pod, gpus, policy, expected, hint) in [
            (&no_shm, 1, Allowed, Auto, ""),
            (&no_shm, 2, Allowed, Timeslice, "each of 2 GPUs"),
            (&private, 1, Allowed, Auto, "is replaced"),
            (&shared, 1, Allowed, Timeslice, "replace its volume v"),
            (&from_host, 1, Allowed, Timeslice, "would replace"),
            (&shared, 1, Forbidden, Auto, "forbids"),
        ] {
            let (sharing, warning) = choose_for_first_container(pod, gpus, policy).unwrap();
            assert_eq!(sharing, expected, "{pod}");
            assert_eq!(warning.is_empty(), hint.is_empty(), "{pod}");
            assert!(warning.contains(hint), "{warning}");
        }
    }

    #[test]
    fn shares_of_two_gpus_are_refused_where_time_slicing_is_forbidden() {
        let pod = pod("emptyDir", &["/data"]);
        let error = choose_for_first_container(&pod, 2, Forbidden).unwrap_err();
        assert!(error.contains("allowTimesliceClaims"), "{error}");
    }
}
