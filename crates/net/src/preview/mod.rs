//! The way from the host to a server inside a sandbox.

mod door;
mod visit;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::BoxFuture;
use pinfold_core::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Traffic;
use crate::budget::REST;
use crate::pump::pump_all;
use crate::relay;

/// Connects to a port inside.
pub type Dial = Arc<dyn Fn(u16) -> BoxFuture<'static, Result<std::net::TcpStream>> + Send + Sync>;

/// Who may use a port, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// HTTP, for whoever has its token.
    #[default]
    Token,
    /// HTTP, for whoever can reach its address.
    Public,
    /// Any protocol over TCP, for whoever can reach its address.
    Tcp,
}

/// A sandbox's port, as it is reached from the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Opening {
    /// The port inside.
    pub port: u16,
    /// Who may use it.
    pub access: Access,
    /// Where the host listens.
    pub address: SocketAddr,
    /// What opens it, and nothing else.
    pub token: Option<String>,
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    random.map(|it| it.expose()).map_err(|_| Error::new(ErrorKind::Io, "cannot get random bytes"))
}

impl Opening {
    /// A new one, with a new token if it needs one. A port of 0 in `address` is chosen on binding.
    ///
    /// With no address, HTTP gets a loopback address to itself: browsers share cookies between the
    /// ports of one host, and a name under `localhost` does not resolve everywhere.
    pub fn new(port: u16, access: Access, address: Option<SocketAddr>) -> Result<Self> {
        let own = match (access, random()?) {
            (Access::Tcp, _) => Ipv4Addr::LOCALHOST,
            (_, [a, b, c]) => Ipv4Addr::new(127, a.max(1), b, c.clamp(1, 254)),
        };
        let token = BASE64_URL_SAFE_NO_PAD.encode(random::<24>()?);
        let token = (access == Access::Token).then_some(token);
        Ok(Self { port, access, address: address.unwrap_or((own, 0).into()), token })
    }

    /// A URL that works as it is, on this machine.
    pub fn url(&self) -> String {
        let mut address = self.address;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        match (self.access, &self.token) {
            (Access::Tcp, _) => format!("tcp://{address}"),
            (_, Some(token)) => format!("http://{address}/?{}={token}", door::PARAMETER),
            (_, None) => format!("http://{address}/"),
        }
    }
}

/// An opening that is being served. Dropping it ends all of its connections.
pub struct Preview {
    opening: Opening,
    listener: JoinSet<()>,
}

impl Preview {
    /// Listens, on the current runtime. `traffic` is told of the visits that are let in.
    pub async fn start(mut opening: Opening, dial: Dial, traffic: Traffic) -> Result<Self> {
        let failure = format!("cannot listen on {}", opening.address);
        let socket = TcpListener::bind(opening.address).await.context(&failure)?;
        opening.address = socket.local_addr().context(&failure)?;
        let mut listener = JoinSet::new();
        listener.spawn(listen(socket, Arc::new(opening.clone()), dial, traffic));
        Ok(Self { opening, listener })
    }

    /// What it serves, with the port that it was given.
    pub fn opening(&self) -> &Opening {
        &self.opening
    }

    /// Ends it, and returns once its address is free.
    pub async fn close(mut self) {
        self.listener.shutdown().await;
    }
}

async fn listen(socket: TcpListener, opening: Arc<Opening>, dial: Dial, traffic: Traffic) {
    let mut visits = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted.ok(),
            Some(_) = visits.join_next() => continue,
        };
        let Some(((visitor, _), ticket)) = accepted.zip(traffic.visits.take()) else {
            sleep(REST).await;
            continue;
        };
        relay::tune(&visitor);
        let (opening, dial, traffic) = (opening.clone(), dial.clone(), traffic.clone());
        visits.spawn(async move {
            match opening.access {
                Access::Tcp => forward(visitor, &dial, opening.port, &traffic).await,
                _ => visit::serve(visitor, opening, dial, traffic).await,
            }
            drop(ticket);
        });
    }
}

async fn connect(dial: &Dial, port: u16) -> Result<TcpStream> {
    let server = TcpStream::from_std(dial(port).await?).context("cannot connect to the sandbox");
    server.inspect(relay::tune)
}

async fn forward(visitor: TcpStream, dial: &Dial, port: u16, traffic: &Traffic) {
    relay::reset_on_close(&visitor, true);
    let Ok(server) = connect(dial, port).await else { return };
    let _busy = traffic.begin();
    let (inward, outward) = (pump_all(&visitor, &server), pump_all(&server, &visitor));
    let _ = relay::join(&visitor, &server, inward, outward).await;
}
