//! The admission webhooks, over TLS.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use k8s_openapi::{
    ByteString,
    api::{core::v1::PodSpec, resource::v1 as api},
};
use kube::Api;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig, server::TlsStream};

use super::{Controller, budgets};
use crate::{
    admit::{self, Findings},
    place,
    translate::{self, TimesliceClaims},
    world::{Demand, Key},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// An object and its former self, at the API's largest.
const BODY_LIMIT: usize = 7 << 20;

pub struct TlsListener {
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    /// Apart, so that a client that stalls holds up no other.
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl TlsListener {
    pub async fn bind(address: SocketAddr, config: ServerConfig) -> io::Result<Self> {
        Ok(Self {
            tcp: TcpListener::bind(address).await?,
            acceptor: Arc::new(config).into(),
            handshakes: JoinSet::new(),
        })
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                (stream, address) = axum::serve::Listener::accept(&mut self.tcp) => {
                    let _ = stream.set_nodelay(true);
                    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(stream));
                    self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, address)) });
                }
                Some(done) = self.handshakes.join_next() => if let Ok(Some(connection)) = done {
                    return connection;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.tcp.local_addr()
    }
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    dry_run: bool,
    object: Value,
    old_object: Option<Value>,
}

impl Request {
    fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    /// What does not parse is left for the API server to refuse.
    fn part<T: DeserializeOwned>(&self, pointer: &str) -> Option<T> {
        T::deserialize(self.object.pointer(pointer)?).ok()
    }

    fn answer(&self, findings: Findings, changed: Option<Value>) -> Json<Value> {
        let mut response = json!({"uid": self.uid, "allowed": findings.errors.is_empty(), "warnings": findings.warnings});
        if !findings.errors.is_empty() {
            let metadata = &self.object["metadata"];
            let name = metadata["name"]
                .as_str()
                .or(metadata["generateName"].as_str())
                .unwrap_or_default();
            response["status"] = json!({"code": 403, "reason": "Forbidden", "message": format!("{} {name}: {}", self.kind(), findings.errors.join("; also, "))});
        } else if let Some(changed) = changed.filter(|changed| *changed != self.object) {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = json!(ByteString(
                json!(json_patch::diff(&self.object, &changed))
                    .to_string()
                    .into_bytes()
            ));
        }
        Json(
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
        )
    }

    fn mutate(
        &self,
        change: impl FnOnce(&mut Value) -> Result<Vec<String>, String>,
    ) -> Json<Value> {
        let mut object = self.object.clone();
        match change(&mut object) {
            Ok(warnings) => self.answer(
                Findings {
                    errors: Vec::new(),
                    warnings,
                },
                Some(object),
            ),
            Err(error) => self.answer(
                Findings {
                    errors: vec![error],
                    warnings: Vec::new(),
                },
                None,
            ),
        }
    }
}

type Shared = State<Arc<Controller>>;

pub fn router(controller: Arc<Controller>) -> Router {
    Router::new()
        .route("/translate", post(translate))
        .route("/place", post(place))
        .route("/validate", post(validate))
        .route("/budget", post(budget))
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(controller)
}

async fn translate(
    State(controller): Shared,
    Json(Review { request }): Json<Review>,
) -> Json<Value> {
    let (settings, policy) = (controller.options.translate, controller.timeslice_claims());
    request.mutate(|object| match request.kind() {
        "Pod" => translate::translate_pod_under(object, settings, policy),
        _ => translate::translate_workload_under(
            object,
            request.old_object.as_ref(),
            settings,
            policy,
        ),
    })
}

async fn place(State(controller): Shared, Json(Review { request }): Json<Review>) -> Json<Value> {
    request.mutate(|pod| {
        if !controller.stopping.load(Ordering::Relaxed) {
            place::gate(
                &controller.world.read(),
                &request.namespace,
                pod,
                controller.options.placement,
            )?;
        }
        Ok(Vec::new())
    })
}

async fn validate(
    State(controller): Shared,
    Json(Review { request }): Json<Review>,
) -> Json<Value> {
    let world = &controller.world;
    let check_claim = |spec: api::ResourceClaimSpec| {
        let mut findings = admit::check_claim(&world.read(), &spec);
        if controller.timeslice_claims() == TimesliceClaims::Forbidden {
            findings.errors.extend(admit::forbidden_timeslice(&spec));
        }
        findings
    };
    let findings = match request.kind() {
        "ResourceClaim" => request.part("/spec").map(check_claim),
        "ResourceClaimTemplate" => request.part("/spec/spec").map(check_claim),
        "DeviceClass" => request
            .part("")
            .map(|class| admit::check_class(&world.read(), &class)),
        _ => match request.part::<PodSpec>("/spec") {
            Some(spec) => {
                let demands = demands(&controller, &request, &spec).await;
                let world = world.read();
                let warnings = admit::pod_warnings(&world, &request.object, &demands);
                Some(Findings {
                    warnings,
                    ..admit::check_pod(&world, &spec, &demands)
                })
            }
            None => None,
        },
    };
    request.answer(findings.unwrap_or_default(), None)
}

/// A template and its pod often come in one file, before the watch has brought the template.
async fn demands(
    controller: &Controller,
    request: &Request,
    spec: &PodSpec,
) -> BTreeMap<String, Arc<Demand>> {
    let (client, namespace, mut demands) = (
        &controller.client,
        request.namespace.as_str(),
        BTreeMap::new(),
    );
    let asks = translate::read_asks(
        request.object["metadata"]["annotations"][translate::ASKS_ANNOTATION]
            .as_str()
            .unwrap_or_default(),
    );
    for reference in spec.resource_claims.iter().flatten() {
        let demand = match (
            &reference.resource_claim_name,
            &reference.resource_claim_template_name,
        ) {
            (Some(name), _) => {
                let known = controller
                    .world
                    .read()
                    .claims
                    .get(&Key::new(namespace, name))
                    .map(|claim| claim.demand.clone());
                match known {
                    None => Api::<api::ResourceClaim>::namespaced(client.clone(), namespace)
                        .get(name)
                        .await
                        .ok()
                        .map(|claim| Demand::read(&claim.spec).into()),
                    known => known,
                }
            }
            (_, Some(name)) => {
                let known = controller
                    .world
                    .read()
                    .templates
                    .get(&Key::new(namespace, name))
                    .map(|template| template.demand.clone());
                match (known, asks.get(name)) {
                    (None, Some(ask)) => ask.demand(&translate::Sizes::parse("1024")).map(Arc::new),
                    (None, None) => {
                        let template = Api::<api::ResourceClaimTemplate>::namespaced(
                            client.clone(),
                            namespace,
                        )
                        .get(name)
                        .await;
                        template
                            .ok()
                            .map(|template| Demand::read(&template.spec.spec).into())
                    }
                    (known, _) => known,
                }
            }
            _ => None,
        };
        demands.extend(demand.map(|demand| (reference.name.clone(), demand)));
    }
    demands
}

async fn budget(State(controller): Shared, Json(Review { request }): Json<Review>) -> Json<Value> {
    let refusal = match request.part::<api::ResourceClaim>("") {
        Some(claim) => budgets::admit(&controller, &request.namespace, &claim, request.dry_run)
            .await
            .err(),
        None => None,
    };
    request.answer(
        Findings {
            errors: refusal.into_iter().collect(),
            warnings: Vec::new(),
        },
        None,
    )
}
