//! This file finds Prometheus, and sends it instant queries.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    env, fmt,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::{Client, Config, ResourceExt};
use serde::Deserialize;

use crate::{
    connect::Connection,
    snapshot::{ASK_FOR_ROLE, list_all},
};

/// What the Prometheus Operator and the usual charts call the Service.
const USUAL_SERVICES: [&str; 4] = [
    "prometheus-operated",
    "prometheus-server",
    "prometheus-k8s",
    "prometheus",
];
/// This is Prometheus's own default.
const QUERY_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Prometheus {
    client: Client,
    /// What comes before `/api/v1/query`.
    prefix: String,
    name: String,
    /// They come with partial data, as when a remote store is down.
    warnings: RefCell<BTreeSet<String>>,
}

pub struct Sample {
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

#[derive(Deserialize)]
struct Answer {
    data: Vector,
    #[serde(default)]
    warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Vector {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: BTreeMap<String, String>,
    value: (f64, String),
}

impl fmt::Display for Prometheus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prometheus at {}", self.name)
    }
}

impl Prometheus {
    pub async fn find(connection: &Connection, given: Option<&str>) -> Result<Self> {
        if let Some(url) = given.filter(|text| text.contains("://")) {
            let mut config = Config::new(
                url.parse()
                    .with_context(|| format!("--prometheus {url:?}"))?,
            );
            config.auth_info.token = env::var("PROMETHEUS_TOKEN").ok().map(Into::into);
            config.read_timeout = Some(QUERY_TIMEOUT);
            config.default_retry = false;
            return Ok(Self {
                name: config.cluster_url.host().unwrap_or_default().into(),
                client: config.try_into()?,
                prefix: String::new(),
                warnings: RefCell::default(),
            });
        }
        let client = connection.client_that_waits(QUERY_TIMEOUT).await?;
        let name = match given {
            Some(service) => service.to_owned(),
            None => find_service(&client).await?,
        };
        let is_name = |text: &str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-:".contains(c))
        };
        let parts = name
            .split_once('/')
            .filter(|(namespace, service)| is_name(namespace) && is_name(service));
        let (namespace, service) = parts.with_context(|| {
            format!("--prometheus is {name:?}; write a URL, or NAMESPACE/SERVICE:PORT")
        })?;
        Ok(Self {
            client,
            prefix: format!("/api/v1/namespaces/{namespace}/services/{service}/proxy"),
            name,
            warnings: RefCell::default(),
        })
    }

    /// What it has warned of in its answers so far.
    pub fn warnings(&self) -> Vec<String> {
        let describe = |warning| format!("{self} may have left data out: {warning}");
        self.warnings.borrow().iter().map(describe).collect()
    }

    pub async fn query(&self, query: &str, time: Timestamp) -> Result<Vec<Sample>> {
        let parameters = form_urlencoded::Serializer::new(String::new())
            .append_pair("query", query)
            .append_pair("time", &time.to_string())
            .finish();
        let request = http::Request::get(format!("{}/api/v1/query?{parameters}", self.prefix))
            .body(Vec::new())?;
        let answer: Answer = match self.client.request(request).await {
            Err(kube::Error::Api(status)) if status.is_forbidden() && !self.prefix.is_empty() => {
                bail!(
                    "you may not query {self}; {ASK_FOR_ROLE}, which covers a Service with an unusual name if the chart value monitoring.prometheusService names it"
                )
            }
            answer => answer.with_context(|| format!("asking {self}"))?,
        };
        self.warnings.borrow_mut().extend(answer.warnings);
        let samples = answer.data.result.into_iter().filter_map(|series| {
            Some(Sample {
                value: series
                    .value
                    .1
                    .parse()
                    .ok()
                    .filter(|value: &f64| value.is_finite())?,
                labels: series.metric,
            })
        });
        Ok(samples.collect())
    }
}

async fn find_service(client: &Client) -> Result<String> {
    let services = list_all::<Service>(client).await?;
    ensure!(
        services.complete,
        "you may not list Services to find Prometheus; {ASK_FOR_ROLE}, or give its URL with --prometheus"
    );
    let address = |service: &Service| {
        let port = service.spec.as_ref()?.ports.as_ref()?.first()?.port;
        Some(format!(
            "{}/{}:{port}",
            service.namespace()?,
            service.name_any()
        ))
    };
    for name in USUAL_SERVICES {
        let found: Vec<_> = services
            .items
            .iter()
            .filter(|service| service.name_any() == name)
            .filter_map(address)
            .collect();
        match &found[..] {
            [] => {}
            [only] => return Ok(only.clone()),
            _ => bail!(
                "there are several Prometheus servers; choose one with --prometheus: {}",
                found.join(", ")
            ),
        }
    }
    bail!(
        "no Service looks like Prometheus; name it with --prometheus URL or NAMESPACE/SERVICE:PORT"
    )
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    #[tokio::test]
    async fn a_warning_about_partial_data_is_passed_on() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let mut request = BufReader::new(&stream).lines();
            request.find(|line| line.as_ref().unwrap().is_empty());
            let body = r#"{"data": {"result": []}, "warnings": ["a store is down"]}"#;
            write!(
                stream,
                "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        });
        let prometheus = Prometheus::find(&Connection::default(), Some(&url))
            .await
            .unwrap();
        prometheus.query("up", Timestamp::UNIX_EPOCH).await.unwrap();
        let expected = "Prometheus at 127.0.0.1 may have left data out: a store is down";
        assert_eq!(prometheus.warnings(), [expected]);
    }
}
