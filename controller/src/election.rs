//! This module elects the leader with a Lease, by the rules of Kubernetes' own controllers.
//!
//! No replica compares its clock with another's. The leader acts only for a time after it has sent
//! its last successful renewal, and the others wait longer than that after they have seen it.

use std::{pin::pin, task::Poll, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, api::PostParams};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::context::{CONTROLLER_NAME, log_failure};

const LEASE_DURATION: Duration = Duration::from_secs(15);
const ACTING_TIME: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

/// Until when this replica may act as the leader.
#[derive(Clone)]
pub struct Leading(watch::Receiver<Option<Instant>>);

fn is_current(until: &Option<Instant>) -> bool {
    until.is_some_and(|until| Instant::now() < until)
}

impl Leading {
    pub fn is_leading(&self) -> bool {
        is_current(&self.0.borrow())
    }

    /// Waits for the Lease, and runs `work` until it is lost. A write that is under way is dropped.
    pub async fn while_leading(&mut self, work: impl Future<Output = ()>) {
        self.wait_for(true).await;
        let (leading, mut work) = (self.clone(), pin!(work));
        // After the process was paused, no timer has told of the loss yet.
        let checked = std::future::poll_fn(|context| match leading.is_leading() {
            true => work.as_mut().poll(context),
            false => Poll::Ready(()),
        });
        tokio::select! {
            () = self.wait_for(false) => {}
            () = checked => {}
        }
    }

    /// Runs `work` until this replica leads.
    pub async fn while_standing_by(&mut self, work: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = self.wait_for(true) => {}
            () = work => {}
        }
    }

    async fn wait_for(&mut self, is_leading: bool) {
        if self
            .0
            .wait_for(|until| is_current(until) == is_leading)
            .await
            .is_err()
        {
            std::future::pending().await
        }
    }
}

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    until: watch::Sender<Option<Instant>>,
    /// The version of the Lease that another replica held, and when that was first seen.
    seen: Option<(Option<String>, Instant)>,
}

impl Election {
    pub fn new(client: Client, identity: String) -> Self {
        Self {
            leases: Api::default_namespaced(client),
            identity,
            until: watch::Sender::new(None),
            seen: None,
        }
    }

    pub fn leading(&self) -> Leading {
        Leading(self.until.subscribe())
    }

    /// Never returns.
    pub async fn take_part(&mut self) {
        loop {
            let (started, was_leading) = (Instant::now(), is_current(&self.until.borrow()));
            let earlier = *self.until.borrow();
            let until = match timeout(ATTEMPT_TIMEOUT, self.try_to_hold()).await {
                Ok(Ok(is_held)) => is_held.then_some(started + ACTING_TIME),
                Ok(Err(error)) => {
                    log_failure::<()>("holding the Lease", Err(error));
                    earlier
                }
                Err(_) => earlier,
            };
            let leading = is_current(&until);
            if leading != was_leading {
                tracing::info!(leading, "lease");
            }
            self.until.send_replace(until);
            sleep(if leading {
                RENEW_INTERVAL
            } else {
                STANDBY_INTERVAL
            })
            .await;
        }
    }

    async fn try_to_hold(&mut self) -> kube::Result<bool> {
        let mut lease = self
            .leases
            .get_opt(CONTROLLER_NAME)
            .await?
            .unwrap_or_default();
        let version = lease.metadata.resource_version.clone();
        let spec = lease.spec.get_or_insert_default();
        let holder = spec
            .holder_identity
            .as_deref()
            .filter(|name| !name.is_empty());
        let is_ours = holder == Some(&self.identity);
        if holder.is_some() && !is_ours {
            if self.seen.as_ref().is_none_or(|(seen, _)| *seen != version) {
                self.seen = Some((version.clone(), Instant::now()));
            }
        } else if version.is_some() {
            // A Lease that was deleted, unlike one that was given up, may still have a holder.
            self.seen = None;
        }
        if self
            .seen
            .as_ref()
            .is_some_and(|(_, since)| since.elapsed() < LEASE_DURATION)
        {
            return Ok(false);
        }

        let now = Some(MicroTime(Timestamp::now()));
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(
                spec.lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            );
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        lease.metadata.name = Some(CONTROLLER_NAME.into());
        let params = PostParams::default();
        match version {
            Some(_) => {
                self.leases
                    .replace(CONTROLLER_NAME, &params, &lease)
                    .await?
            }
            None => self.leases.create(&params, &lease).await?,
        };
        Ok(true)
    }

    /// Stops leading, and lets another replica take over at once.
    pub async fn resign(&mut self) {
        self.until.send_replace(None);
        let Ok(mut lease) = self.leases.get(CONTROLLER_NAME).await else {
            return;
        };
        let spec = lease.spec.take().unwrap_or_default();
        if spec.holder_identity.as_ref() == Some(&self.identity) {
            lease.spec = Some(LeaseSpec {
                lease_transitions: spec.lease_transitions,
                ..LeaseSpec::default()
            });
            let result = self
                .leases
                .replace(CONTROLLER_NAME, &PostParams::default(), &lease)
                .await;
            log_failure("giving up the Lease", result);
        }
    }
}

/// The replica that leads, if one does and that can be told.
pub async fn lease_holder(client: &Client) -> Option<String> {
    let lease = Api::<Lease>::default_namespaced(client.clone())
        .get(CONTROLLER_NAME)
        .await;
    let spec = lease.ok()?.spec?;
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    let is_current = Timestamp::now().duration_since(spec.renew_time?.0) < duration;
    spec.holder_identity.filter(|_| is_current)
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    };

    use axum::http::StatusCode;
    use serde_json::json;

    use super::*;
    use crate::fake_api::FakeApi;

    fn lease_of(holder: &str) -> serde_json::Value {
        json!({"metadata": {"resourceVersion": "1"}, "spec": {"holderIdentity": holder}})
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_is_cut_off_stops_its_work_before_another_takes_over() {
        let is_cut_off = Arc::new(AtomicBool::new(false));
        let flag = is_cut_off.clone();
        let api = FakeApi::new(move |_, _| match flag.load(Ordering::SeqCst) {
            true => Err(StatusCode::BAD_GATEWAY),
            false => Ok(lease_of("first")),
        });
        let others_api = FakeApi::new(|_, _| Ok(lease_of("first")));
        let [mut first, mut second] =
            [(api.client, "first"), (others_api.client, "second")].map(|(client, name)| {
                let mut election = Election::new(client, name.into());
                let leading = election.leading();
                tokio::spawn(async move { election.take_part().await });
                leading
            });
        let started = Instant::now();
        let work = async {
            is_cut_off.store(true, Ordering::SeqCst);
            std::future::pending().await
        };
        let stopped = timeout(LEASE_DURATION, first.while_leading(work)).await;
        assert!(stopped.is_ok() && started.elapsed() < LEASE_DURATION && !second.is_leading());
        second.while_leading(async {}).await;
        assert!(started.elapsed() >= LEASE_DURATION);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_given_up_is_taken_at_once_and_one_that_is_deleted_after_its_time() {
        for (later, is_taken_at_once) in [
            (Ok(lease_of("")), true),
            (Err(StatusCode::NOT_FOUND), false),
        ] {
            let api = FakeApi::new(move |call, earlier| {
                match call.line.starts_with("GET") && earlier > 0 {
                    true => later.clone(),
                    false => Ok(lease_of("other")),
                }
            });
            let mut election = Election::new(api.client, "me".into());
            assert!(!election.try_to_hold().await.unwrap());
            assert_eq!(election.try_to_hold().await.unwrap(), is_taken_at_once);
            sleep(LEASE_DURATION).await;
            assert!(election.try_to_hold().await.unwrap());
        }
    }
}
