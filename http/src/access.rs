//! Asks the API server who a token belongs to, and whether they may get a path.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use tokio::time::{sleep_until, timeout};

/// A permission that is withdrawn lasts so much longer.
const FRESH_FOR: Duration = Duration::from_secs(60);
/// While the API server cannot be asked, metrics matter most. A caller that it has allowed is then
/// let in for this long.
const USABLE_FOR: Duration = Duration::from_secs(900);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
/// A stranger must not be able to flood the API server through us.
const PAUSE_BETWEEN_STRANGERS: Duration = Duration::from_millis(100);

pub type Refusal = (StatusCode, String);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Caller {
    pub token: String,
    pub path: String,
}

pub struct Access {
    client: Client,
    allowed_at: Mutex<HashMap<Caller, Instant>>,
    /// When the next unknown caller may be reviewed.
    next_turn: tokio::sync::Mutex<Instant>,
}

impl Access {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            allowed_at: Mutex::default(),
            next_turn: Instant::now().into(),
        }
    }

    pub async fn check(&self, caller: Caller) -> Result<(), Refusal> {
        let age = self.allowed_at.lock().get(&caller).map(Instant::elapsed);
        if age.is_some_and(|age| age < FRESH_FOR) {
            return Ok(());
        }
        let in_turn = async {
            // A caller that was allowed before does not queue behind strangers.
            if age.is_none() {
                let mut next_turn = self.next_turn.lock().await;
                sleep_until((*next_turn).into()).await;
                *next_turn = Instant::now() + PAUSE_BETWEEN_STRANGERS;
            }
            let verdict = self.review(&caller).await?;
            if verdict.is_err() {
                self.allowed_at.lock().remove(&caller);
            }
            anyhow::Ok(verdict)
        };
        match timeout(REVIEW_TIMEOUT, in_turn)
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(verdict) => {
                verdict?;
                let mut allowed_at = self.allowed_at.lock();
                allowed_at.retain(|_, time| time.elapsed() < USABLE_FOR);
                allowed_at.insert(caller, Instant::now());
                Ok(())
            }
            Err(_)
                if self
                    .allowed_at
                    .lock()
                    .get(&caller)
                    .is_some_and(|time| time.elapsed() < USABLE_FOR) =>
            {
                Ok(())
            }
            Err(error) => {
                tracing::debug!("reviewing a token: {error:#}");
                let message = "the API server cannot be asked about the token; try again\n";
                Err((StatusCode::SERVICE_UNAVAILABLE, message.into()))
            }
        }
    }

    async fn review(&self, caller: &Caller) -> kube::Result<Result<(), Refusal>> {
        let params = PostParams::default();
        let who = TokenReview {
            spec: TokenReviewSpec {
                token: Some(caller.token.clone()),
                audiences: None,
            },
            ..TokenReview::default()
        };
        let who = Api::all(self.client.clone()).create(&params, &who).await?;
        let status = who
            .status
            .filter(|status| status.authenticated == Some(true));
        let Some(user) = status.and_then(|status| status.user) else {
            return Ok(Err((
                StatusCode::UNAUTHORIZED,
                "Kubernetes does not know this token\n".into(),
            )));
        };
        let name = user.username.clone().unwrap_or_default();
        let may = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: user.username,
                uid: user.uid,
                groups: user.groups,
                extra: user.extra,
                non_resource_attributes: Some(NonResourceAttributes {
                    path: Some(caller.path.clone()),
                    verb: Some("get".into()),
                }),
                resource_attributes: None,
            },
            ..SubjectAccessReview::default()
        };
        let may = Api::all(self.client.clone()).create(&params, &may).await?;
        if may.status.is_some_and(|status| status.allowed) {
            return Ok(Ok(()));
        }
        let message = format!(
            "{name} may not get {}; bind the ClusterRole tranche-metrics to it\n",
            caller.path
        );
        Ok(Err((StatusCode::FORBIDDEN, message)))
    }
}
