//! This module turns kubectl's connection flags into an API client, and that client's errors into
//! messages for the user.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

const NO_CLUSTER: &str = "no cluster is configured; set KUBECONFIG, or pass --kubeconfig";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A request fails if the API server sends nothing for this long. That includes a quiet watch.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args, Default)]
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
    pub async fn client(&self) -> Result<Client> {
        self.try_client().await?.context(NO_CLUSTER)
    }

    /// The usual client retries status 429 for minutes, and that is how a disruption budget
    /// refuses.
    pub async fn client_without_retries(&self) -> Result<Client> {
        let mut config = self.config().await?.context(NO_CLUSTER)?;
        config.default_retry = false;
        Ok(config.try_into()?)
    }

    pub async fn client_that_waits(&self, read_timeout: Duration) -> Result<Client> {
        let mut config = self.config().await?.context(NO_CLUSTER)?;
        config.read_timeout = Some(read_timeout);
        config.default_retry = false;
        Ok(config.try_into()?)
    }

    /// Returns `None` if no cluster is configured.
    pub async fn try_client(&self) -> Result<Option<Client>> {
        Ok(self.config().await?.map(Client::try_from).transpose()?)
    }

    async fn config(&self) -> Result<Option<Config>> {
        let Some(mut config) = self.load_config().await? else {
            return Ok(None);
        };
        if let Some(namespace) = &self.namespace {
            config.default_namespace = namespace.clone();
        }
        if let Some(user) = &self.impersonate {
            config.auth_info.impersonate = Some(user.clone());
        }
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        Ok(Some(config))
    }

    /// Tries the flag `--kubeconfig`, then the default kubeconfig, then a pod's service account.
    async fn load_config(&self) -> Result<Option<Config>> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        if let Some(path) = &self.kubeconfig {
            let kubeconfig = Kubeconfig::read_from(path)?;
            return Ok(Some(
                Config::from_custom_kubeconfig(kubeconfig, &options).await?,
            ));
        }
        if has_default_kubeconfig() || self.context.is_some() {
            return Ok(Some(Config::from_kubeconfig(&options).await?));
        }
        Ok(Config::incluster().ok())
    }
}

fn has_default_kubeconfig() -> bool {
    env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
        || env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

/// Joins an error and its causes into one line. Of an API error, only the server's message is kept.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        let text = cause.to_string();
        let is_repeated = parts.last().is_some_and(|last| last.contains(&text));
        if !is_repeated {
            parts.push(text);
        }
    }
    parts.join(": ")
}
