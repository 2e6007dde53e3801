//! kubectl's connection flags.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig file, instead of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig cluster
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig user
    #[arg(long, global = true)]
    user: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// The namespace, instead of the context's
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
}

impl Connection {
    /// `None` where nothing names a cluster.
    pub async fn try_client(&self) -> Result<Option<Client>> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let configured = std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
            || std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
        let mut config = match &self.kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if configured || self.context.is_some() => {
                Config::from_kubeconfig(&options).await?
            }
            None => match Config::incluster() {
                Ok(config) => config,
                Err(_) => return Ok(None),
            },
        };
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        config.auth_info.impersonate = self.impersonate.clone().or(config.auth_info.impersonate);
        (config.connect_timeout, config.read_timeout) = (Some(TIMEOUT / 3), Some(TIMEOUT));
        Ok(Some(config.try_into()?))
    }

    pub async fn client(&self) -> Result<Client> {
        self.try_client()
            .await?
            .context("no cluster is configured; set KUBECONFIG, or pass --kubeconfig")
    }
}

/// The API's own message, without the client library's dump of it.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        let text = cause.to_string();
        if parts.last().is_none_or(|last| !last.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}
