//! This file reads an AdmissionReview, and builds the answer to it.

use axum::{
    Json,
    extract::{FromRequest, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use kube::core::{
    DynamicObject, Status,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_scheduling::admission::Findings;

pub type Answer = Json<AdmissionReview<DynamicObject>>;

/// One request to a webhook. The objects are JSON, so that unknown fields survive an edit.
pub struct Review {
    pub namespace: String,
    pub dry_run: bool,
    /// The name that the writing program has given itself, or nothing.
    pub field_manager: String,
    pub subresource: Option<String>,
    pub object: Value,
    pub old_object: Option<Value>,
    /// Allows the request, until it is changed.
    response: AdmissionResponse,
}

impl<S: Send + Sync> FromRequest<S> for Review {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let body = Json::<Value>::from_request(request, state).await;
        let Json(body) = body.map_err(IntoResponse::into_response)?;
        Self::parse(body)
            .map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()).into_response())
    }
}

impl Review {
    fn parse(body: Value) -> anyhow::Result<Self> {
        let review: AdmissionReview<DynamicObject> = serde_json::from_value(body)?;
        let request: AdmissionRequest<DynamicObject> = review.try_into()?;
        let (kind, name) = (&request.kind.kind, &request.name);
        tracing::debug!(kind, namespace = request.namespace, name, "reviewing");
        Ok(Self {
            response: AdmissionResponse::from(&request),
            namespace: request.namespace.unwrap_or_default(),
            dry_run: request.dry_run,
            field_manager: json!(request.options)["fieldManager"]
                .as_str()
                .unwrap_or_default()
                .into(),
            subresource: request.sub_resource,
            // A request to delete an object has only its old version.
            object: json!(request.object.as_ref().or(request.old_object.as_ref())),
            old_object: request.old_object.map(|old| json!(old)),
        })
    }

    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    /// The part of the object at a JSON pointer. What does not parse is the API server's to refuse.
    pub fn part<T: DeserializeOwned>(&self, pointer: &str) -> Option<T> {
        T::deserialize(self.object.pointer(pointer)?).ok()
    }

    /// Answers a validating webhook.
    pub fn answer(&self, findings: Findings) -> Answer {
        let mut response = match findings.refusal() {
            Some(refusal) => self.deny(&refusal),
            None => self.response.clone(),
        };
        response.warnings = Some(findings.warnings);
        Json(response.into_review())
    }

    /// Answers a validating webhook that has no warnings.
    pub fn allow_if(&self, result: anyhow::Result<()>) -> Answer {
        let errors = result.err().map(|error| format!("{error:#}"));
        self.answer(Findings {
            errors: errors.into_iter().collect(),
            warnings: Vec::new(),
        })
    }

    /// Answers a mutating webhook. `edit` returns warnings, or the message to refuse with.
    pub fn mutate(&self, edit: impl FnOnce(&mut Value) -> Result<Vec<String>, String>) -> Answer {
        let mut edited = self.object.clone();
        let response = match edit(&mut edited) {
            Ok(warnings) => {
                let mut response = self.allow_as(&edited);
                response.warnings = Some(warnings);
                response
            }
            Err(refusal) => self.deny(&refusal),
        };
        Json(response.into_review())
    }

    /// Answers a mutating webhook with a patch that no diff would give.
    pub fn patch(&self, patch: serde_json::Result<json_patch::Patch>) -> Answer {
        let response = match patch {
            Ok(patch) => self.allow_with(patch),
            Err(error) => self.deny(&error.to_string()),
        };
        Json(response.into_review())
    }

    fn allow_as(&self, edited: &Value) -> AdmissionResponse {
        if *edited == self.object {
            return self.response.clone();
        }
        self.allow_with(json_patch::diff(&self.object, edited))
    }

    fn allow_with(&self, patch: json_patch::Patch) -> AdmissionResponse {
        self.response
            .clone()
            .with_patch(patch)
            .unwrap_or_else(|error| self.deny(&error.to_string()))
    }

    fn deny(&self, refusal: &str) -> AdmissionResponse {
        let metadata = &self.object["metadata"];
        let name = metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str());
        let message = format!("{} {}: {refusal}", self.kind(), name.unwrap_or_default());
        let mut response = self.response.clone().deny(&message);
        response.result = Status::failure(&message, "Forbidden").with_code(403);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn review() -> Review {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "p"},
            "spec": {"futureField": 1},
        });
        let request = json!({
            "uid": "u",
            "operation": "CREATE",
            "userInfo": {},
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "object": pod,
        });
        let version = "admission.k8s.io/v1";
        Review::parse(json!({"apiVersion": version, "kind": "AdmissionReview", "request": request}))
            .unwrap()
    }

    #[test]
    fn a_refusal_is_forbidden_and_names_the_object() {
        let Json(answer) = review().mutate(|_| Err("no".into()));
        let response = &json!(answer)["response"];
        assert_eq!(response["allowed"], false);
        assert_eq!(response["status"]["code"], 403);
        assert_eq!(response["status"]["reason"], "Forbidden");
        assert_eq!(response["status"]["message"], "Pod p: no");
    }

    #[test]
    fn a_patch_has_only_what_was_edited() {
        let Json(answer) = review().mutate(|pod| {
            pod["spec"]["added"] = true.into();
            Ok(vec!["careful".into()])
        });
        let response = answer.response.unwrap();
        let patch: Value = serde_json::from_slice(&response.patch.unwrap()).unwrap();
        assert_eq!(
            patch,
            json!([{"op": "add", "path": "/spec/added", "value": true}])
        );
        assert_eq!(response.warnings.unwrap(), ["careful"]);
    }
}
