//! This file makes checks of budgets and quotas atomic across replicas.
//!
//! Before an object is admitted, its amount is reserved in one ConfigMap with a compare-and-swap.
//! Kubernetes' own quota admission does the same with the status of a ResourceQuota.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tranche_scheduling::budget::RESERVATION_SECONDS;

pub struct ReservationStore {
    api: Api<ConfigMap>,
    name: &'static str,
    /// Keeps this replica's own writes from conflicting with each other.
    write_lock: Mutex<()>,
}

impl ReservationStore {
    pub fn new(client: Client, name: &'static str) -> Self {
        Self {
            api: Api::default_namespaced(client),
            name,
            write_lock: Mutex::new(()),
        }
    }

    /// Stores the reservation that `decide` returns under an object's UID. `decide` gets the other
    /// reservations, and the time in Unix seconds at which the new one has to expire.
    pub async fn reserve<R, E>(
        &self,
        uid: &str,
        decide: impl Fn(&BTreeMap<String, R>, i64) -> Result<Option<R>, E>,
    ) -> Result<(), E>
    where
        R: Serialize + DeserializeOwned,
        E: From<kube::Error>,
    {
        let _lock = self.write_lock.lock().await;
        loop {
            let mut config_map = self.api.get(self.name).await?;
            let now = Timestamp::now().as_second();
            let mut reservations = unexpired(&config_map, now);
            reservations.remove(uid);
            let Some(reservation) = decide(&reservations, now + RESERVATION_SECONDS)? else {
                return Ok(());
            };
            reservations.insert(uid.into(), reservation);
            let entries = reservations.into_iter();
            config_map.data = Some(
                entries
                    .map(|(uid, each)| (uid, json!(each).to_string()))
                    .collect(),
            );
            match self
                .api
                .replace(self.name, &PostParams::default(), &config_map)
                .await
            {
                Ok(_) => return Ok(()),
                // Another replica has reserved something, so the check has to be repeated.
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn unexpired<R: DeserializeOwned>(config_map: &ConfigMap, now: i64) -> BTreeMap<String, R> {
    let mut reservations = BTreeMap::new();
    for (uid, text) in config_map.data.iter().flatten() {
        if let Ok(stored) = serde_json::from_str::<Value>(text)
            && stored["expires"].as_i64() > Some(now)
            && let Ok(reservation) = serde_json::from_value(stored)
        {
            reservations.insert(uid.clone(), reservation);
        }
    }
    reservations
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;
    use crate::fake_api::{FakeApi, anything};

    #[tokio::test]
    async fn after_a_conflict_the_check_sees_the_other_replicas_reservation() {
        let api = FakeApi::new(|call, earlier| match (call.line.as_str(), earlier) {
            ("PUT configmaps/budgets", 0) => Err(StatusCode::CONFLICT),
            ("GET configmaps/budgets", 1) => {
                let [live, expired] =
                    [i64::MAX, 1].map(|time| json!({"expires": time}).to_string());
                Ok(json!({"metadata": {}, "data": {"theirs": live, "expired": expired}}))
            }
            _ => anything(),
        });
        let decide = |others: &BTreeMap<String, Value>, _| {
            Ok::<_, kube::Error>(Some(json!(others.keys().collect::<Vec<_>>())))
        };
        let store = ReservationStore::new(api.client.clone(), "budgets");
        store.reserve("ours", decide).await.unwrap();

        let stored = api.calls().pop().unwrap().body["data"].take();
        assert_eq!(stored["ours"], r#"["theirs"]"#);
        assert!(
            stored["theirs"].is_string() && stored["expired"].is_null(),
            "{stored}"
        );
    }
}
