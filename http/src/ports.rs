//! Listens on the two ports, and puts each one's check in front of the private routes.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::Response,
};
use kube::Client;
use tokio::net::TcpListener;

use crate::{
    access::{Access, Caller, Refusal},
    certificate::{SelfSigned, tls_config},
    listener::TlsListener,
};

#[derive(clap::Args)]
pub struct Ports {
    /// For probes, and for metrics and status through kubectl port-forward
    #[arg(long, default_value = "0.0.0.0:9420")]
    listen: SocketAddr,
    /// For metrics and status over HTTPS, with a token
    #[arg(long, default_value = "0.0.0.0:9421")]
    https_listen: SocketAddr,
}

impl Ports {
    /// Returns the server, which has to be run. Anyone may call `probes`.
    pub async fn bind(
        &self,
        client: Client,
        probes: Router,
        private: Router,
    ) -> Result<impl Future<Output = io::Result<()>> + use<>> {
        let plain = TcpListener::bind(self.listen).await;
        let plain = plain.with_context(|| format!("listening on {}", self.listen))?;
        let tls = TlsListener::bind(
            self.https_listen,
            tls_config(Arc::new(SelfSigned::default()))?,
        )
        .await;
        let tls = tls.with_context(|| format!("listening on {}", self.https_listen))?;

        let by_address = middleware::from_fn_with_state(self.https_listen.port(), require_loopback);
        let plain_routes = private
            .clone()
            .route_layer(by_address)
            .merge(probes.clone());
        let by_token = middleware::from_fn_with_state(Arc::new(Access::new(client)), require_token);
        let tls_routes = private.route_layer(by_token).merge(probes);
        let plain = axum::serve(
            plain,
            plain_routes.into_make_service_with_connect_info::<SocketAddr>(),
        );
        Ok(async move { tokio::try_join!(plain, axum::serve(tls, tls_routes)).map(drop) })
    }
}

/// Other loopback addresses do not count, because a service mesh passes strangers on from 127.0.0.6.
fn is_own_pod(address: IpAddr) -> bool {
    [
        IpAddr::from(Ipv4Addr::LOCALHOST),
        Ipv6Addr::LOCALHOST.into(),
    ]
    .contains(&address.to_canonical())
}

async fn require_loopback(
    State(https_port): State<u16>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if !is_own_pod(peer.ip()) {
        let message =
            format!("use HTTPS on port {https_port} with a token, or kubectl port-forward\n");
        return Err((StatusCode::FORBIDDEN, message));
    }
    Ok(next.run(request).await)
}

async fn require_token(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let header = request.headers().get(AUTHORIZATION);
    let token = header.and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, token)) =
        token.filter(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
    else {
        return Err((StatusCode::UNAUTHORIZED, "send a bearer token\n".into()));
    };
    let caller = Caller {
        token: token.into(),
        path: request.uri().path().into(),
    };
    access.check(caller).await?;
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_port_forwarding_uses_is_the_pods_own() {
        for (address, expected) in [
            ("127.0.0.1", true),
            ("::1", true),
            ("::ffff:127.0.0.1", true),
            ("127.0.0.6", false),
            ("10.88.0.1", false),
        ] {
            assert_eq!(is_own_pod(address.parse().unwrap()), expected, "{address}");
        }
    }
}
