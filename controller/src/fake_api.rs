//! An API server for unit tests, which records its calls.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    http::{Method, StatusCode, Uri},
};
use kube::Client;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Call {
    /// The method and the path within the namespace, such as `POST pods/p/eviction`.
    pub line: String,
    pub body: Value,
}

pub struct FakeApi {
    pub client: Client,
    calls: Arc<Mutex<Vec<Call>>>,
}

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// An answer that passes for any object and for an empty list.
pub fn anything() -> Result<Value, StatusCode> {
    Ok(json!({"metadata": {"resourceVersion": "1"}, "items": []}))
}

impl FakeApi {
    /// `answer` gets each call, and the number of earlier calls with the same line.
    pub fn new(
        answer: impl Fn(&Call, usize) -> Result<Value, StatusCode> + Send + Sync + 'static,
    ) -> Self {
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let (recorded, answer) = (calls.clone(), Arc::new(answer));
        let serve = async move |method: Method, uri: Uri, body: Bytes| {
            let (_, path) = uri.path().split_once("/v1/").unwrap();
            let call = Call {
                line: format!("{method} {}", path.trim_start_matches("namespaces/ns/")),
                body: serde_json::from_slice(&body).unwrap_or_default(),
            };
            let mut recorded = recorded.lock();
            let earlier = recorded.iter().filter(|other| other.line == call.line);
            let result = answer(&call, earlier.count());
            recorded.push(call);
            match result {
                Ok(object) => (StatusCode::OK, Json(object)),
                Err(code) => {
                    let reason = code.canonical_reason().unwrap().replace(' ', "");
                    let status =
                        json!({"status": "Failure", "code": code.as_u16(), "reason": reason});
                    (code, Json(status))
                }
            }
        };
        Self {
            client: Client::new(Router::new().fallback(serve), "ns"),
            calls,
        }
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().clone()
    }

    pub fn lines(&self) -> Vec<String> {
        self.calls().into_iter().map(|call| call.line).collect()
    }
}
