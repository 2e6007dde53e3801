//! This file accepts TLS connections for the HTTP server.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::serve::Listener;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig, server::TlsStream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

type Connection = (TlsStream<TcpStream>, SocketAddr);

pub struct TlsListener {
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    /// Each handshake has its own task, so that a client that stalls holds up no other.
    handshakes: JoinSet<Option<Connection>>,
}

impl TlsListener {
    pub async fn bind(address: SocketAddr, config: ServerConfig) -> io::Result<Self> {
        Ok(Self {
            tcp: TcpListener::bind(address).await?,
            acceptor: Arc::new(config).into(),
            handshakes: JoinSet::new(),
        })
    }

    fn start_handshake(&mut self, stream: TcpStream, peer: SocketAddr) {
        let _ = stream.set_nodelay(true);
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(stream));
        self.handshakes.spawn(async move {
            match handshake.await {
                Ok(Ok(stream)) => Some((stream, peer)),
                _ => None,
            }
        });
    }
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> Connection {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp) => {
                    self.start_handshake(stream, peer);
                }
                Some(handshake) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = handshake {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
