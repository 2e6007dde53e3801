//! This file makes checks of budgets and quotas atomic across replicas.
//!
//! Before an object is admitted, its amount is reserved in one ConfigMap with a compare-and-swap.
//! Kubernetes' own quota admission does the same with the status of a ResourceQuota. All requests
//! that are waiting go into one write, so a burst makes the writes larger but no more frequent.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tranche_scheduling::budget::RESERVATION_SECONDS;

use super::completeness::CHECK_TIMEOUT;
use crate::own_objects::get_or_restore;

const MAX_REQUESTS_PER_WRITE: usize = 256;
/// Keeps one namespace from filling the ConfigMap, which holds about four times as many.
const MAX_PER_NAMESPACE: usize = 1000;

/// By UID.
pub type Reservations<R> = BTreeMap<String, R>;
/// Gets the other reservations of the namespace, and the time in Unix seconds at which the new one
/// has to expire.
type Decide<R> = dyn Fn(&Reservations<R>, i64) -> Result<Option<R>> + Send + Sync;

struct Request<R> {
    namespace: String,
    uid: String,
    decide: Box<Decide<R>>,
    answer: oneshot::Sender<Result<()>>,
}

pub struct ReservationStore<R>(mpsc::UnboundedSender<Request<R>>);

impl<R: Serialize + DeserializeOwned + Send + 'static> ReservationStore<R> {
    pub fn new(client: Client, name: &'static str) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(serve(client, name, receiver));
        Self(sender)
    }

    /// Stores the reservation that `decide` returns, if any, under an object's UID.
    pub async fn reserve(
        &self,
        namespace: &str,
        uid: &str,
        decide: impl Fn(&Reservations<R>, i64) -> Result<Option<R>> + Send + Sync + 'static,
    ) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Request {
            namespace: namespace.into(),
            uid: uid.into(),
            decide: Box::new(decide),
            answer,
        });
        answered.await.context("the controller is stopping")?
    }
}

async fn serve<R: Serialize + DeserializeOwned>(
    client: Client,
    name: &str,
    mut requests: mpsc::UnboundedReceiver<Request<R>>,
) {
    let mut waiting = Vec::new();
    loop {
        if waiting.is_empty()
            && requests
                .recv_many(&mut waiting, MAX_REQUESTS_PER_WRITE)
                .await
                == 0
        {
            return;
        }
        let room = MAX_REQUESTS_PER_WRITE - waiting.len();
        waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()).take(room));
        waiting.retain(|request| !request.answer.is_closed());
        if waiting.is_empty() {
            continue;
        }
        match timeout(CHECK_TIMEOUT, write(&client, name, &waiting)).await {
            Ok(Ok(answers)) => {
                for (request, answer) in waiting.drain(..).zip(answers) {
                    let _ = request.answer.send(answer);
                }
            }
            // Another replica has reserved something, so the checks have to be repeated.
            Ok(Err(kube::Error::Api(status))) if status.is_conflict() => {}
            Ok(Err(error)) => {
                for request in waiting.drain(..) {
                    let _ = request.answer.send(Err(anyhow!(
                        "the ConfigMap {name} cannot be written: {error}"
                    )));
                }
            }
            Err(_) => {}
        }
    }
}

/// What the reservations of both kinds have in common.
#[derive(Deserialize)]
struct Stored {
    namespace: String,
    expires: i64,
}

/// Returns the answer to each request.
async fn write<R: Serialize + DeserializeOwned>(
    client: &Client,
    name: &str,
    requests: &[Request<R>],
) -> kube::Result<Vec<Result<()>>> {
    let mut config_map: ConfigMap = get_or_restore(client, name).await?;
    let (answers, is_changed) = decide_all(
        config_map.data.get_or_insert_default(),
        requests,
        Timestamp::now().as_second(),
    );
    if is_changed {
        // The API server would otherwise track each entry's writer.
        config_map.metadata.managed_fields = Some(vec![Default::default()]);
        let api = Api::<ConfigMap>::default_namespaced(client.clone());
        api.replace(name, &PostParams::default(), &config_map)
            .await?;
    }
    Ok(answers)
}

/// Also returns whether anything was added to `data`.
fn decide_all<R: Serialize + DeserializeOwned>(
    data: &mut BTreeMap<String, String>,
    requests: &[Request<R>],
    now: i64,
) -> (Vec<Result<()>>, bool) {
    let namespaces = requests
        .iter()
        .map(|request| (request.namespace.as_str(), Reservations::new()));
    let mut by_namespace: HashMap<&str, Reservations<R>> = namespaces.collect();
    data.retain(|uid, text| {
        let Some(stored) = serde_json::from_str::<Stored>(text)
            .ok()
            .filter(|stored| stored.expires > now)
        else {
            return false;
        };
        if let Some(reservations) = by_namespace.get_mut(stored.namespace.as_str()) {
            reservations.extend(
                serde_json::from_str(text)
                    .ok()
                    .map(|reservation| (uid.clone(), reservation)),
            );
        }
        true
    });
    let mut is_changed = false;
    let mut answers = Vec::new();
    for request in requests {
        let reservations = by_namespace.entry(&request.namespace).or_default();
        reservations.remove(&request.uid);
        let decided = (request.decide)(reservations, now + RESERVATION_SECONDS);
        answers.push(decided.and_then(|reservation| {
            if let Some(reservation) = reservation {
                ensure!(
                    reservations.len() < MAX_PER_NAMESPACE,
                    "the namespace has asked for GPUs {MAX_PER_NAMESPACE} times in {RESERVATION_SECONDS} s, which is the most; try again"
                );
                data.insert(request.uid.clone(), json!(reservation).to_string());
                reservations.insert(request.uid.clone(), reservation);
                is_changed = true;
            }
            Ok(())
        }));
    }
    (answers, is_changed)
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use serde_json::Value;

    use super::*;
    use crate::fake_api::{FakeApi, anything};

    /// Reserves the UIDs of the others.
    fn list_others(others: &Reservations<Value>, _: i64) -> Result<Option<Value>> {
        Ok(Some(json!(others.keys().collect::<Vec<_>>())))
    }

    #[tokio::test]
    async fn after_a_conflict_the_check_sees_the_other_replicas_reservation() {
        let api = FakeApi::new(|call, earlier| match (call.line.as_str(), earlier) {
            ("PUT configmaps/budgets", 0) => Err(StatusCode::CONFLICT),
            ("GET configmaps/budgets", 1) => {
                let [live, expired] = [i64::MAX, 1]
                    .map(|time| json!({"namespace": "a", "expires": time}).to_string());
                Ok(json!({"metadata": {}, "data": {"theirs": live, "expired": expired}}))
            }
            _ => anything(),
        });
        let store = ReservationStore::new(api.client.clone(), "budgets");
        store.reserve("a", "ours", list_others).await.unwrap();
        let stored = api.calls().pop().unwrap().body["data"].take();
        assert_eq!(stored["ours"], r#"["theirs"]"#);
        assert!(
            stored["theirs"].is_string() && stored["expired"].is_null(),
            "{stored}"
        );
    }

    #[tokio::test]
    async fn requests_that_wait_together_take_one_write_and_see_each_other() {
        let api = FakeApi::new(|_, _| anything());
        let store = ReservationStore::new(api.client.clone(), "budgets");
        let requests = [("a", "1"), ("b", "2"), ("a", "3")]
            .map(|(namespace, uid)| store.reserve(namespace, uid, list_others));
        futures::future::try_join_all(requests).await.unwrap();
        assert_eq!(
            api.lines(),
            ["GET configmaps/budgets", "PUT configmaps/budgets"]
        );
        assert_eq!(
            api.calls()[1].body["data"],
            json!({"1": "[]", "2": "[]", "3": r#"["1"]"#})
        );
    }
}
