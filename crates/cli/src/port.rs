//! `port`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use clap::Args;
use pinfold::{Access, Client, Error, ErrorKind, Opening, Result};
use serde_json::{Value, json};

use crate::args::{Format, Target, explained};
use crate::print;

#[derive(Args)]
#[command(after_help = "\
Examples:
  pinfold port dev 3000                        a URL with a token, for a browser or curl
  pinfold port dev 5432 --tcp --listen 5432    any protocol, at 127.0.0.1:5432
  pinfold port dev                             list its open ports

A port stays open until it is closed, and is served whenever the sandbox runs.")]
pub(crate) struct PortArgs {
    #[command(flatten)]
    target: Target,
    /// The port inside
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Ask for no token
    #[arg(long, requires = "port")]
    public: bool,
    /// Forward plain TCP, which has no token
    #[arg(long, requires = "port")]
    tcp: bool,
    /// Listen here on the host [default: a loopback address]
    #[arg(long, value_name = "ADDR|PORT|ADDR:PORT", requires = "port", value_parser = explained(parse_address))]
    listen: Option<SocketAddr>,
    /// Close the port, and void its token
    #[arg(long, requires = "port", conflicts_with_all = ["public", "tcp", "listen"])]
    close: bool,
    #[command(flatten)]
    format: Format,
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let text = text.replacen("localhost", "127.0.0.1", 1);
    let port = || Some((Ipv4Addr::LOCALHOST, text.trim_start_matches(':').parse().ok()?).into());
    let host = || Some((text.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, 0).into());
    let address = text.parse().ok().or_else(host).or_else(port);
    address.ok_or_else(|| Error::invalid("write an address, a port, or both, as in `0.0.0.0:8080`"))
}

fn to_json(opening: &Opening) -> Value {
    let Opening { port, access, address, token, .. } = opening;
    json!({ "port": port, "access": access, "address": address, "token": token, "url": opening.url() })
}

pub(crate) async fn port(client: &Client, args: PortArgs) -> Result<()> {
    let sandbox = client.get(&args.target.sandbox).await?;
    let Some(port) = args.port else {
        let ports = sandbox.care().await?.ports;
        return match args.format.json {
            true => print::json(&Vec::from_iter(ports.iter().map(to_json))),
            // The URL alone would not show that a port is open to other machines.
            false => print::table(
                ports.iter().map(|it| [it.port.to_string(), it.address.to_string(), it.url()]),
            ),
        };
    };
    if args.close {
        return sandbox.close_port(port).await;
    }
    let access = match (args.tcp, args.public) {
        (true, _) => Access::Tcp,
        (_, true) => Access::Public,
        _ => Access::Token,
    };
    let opening = sandbox.open_port(port, access, args.listen).await?;
    if !opening.address.ip().to_canonical().is_loopback() {
        let lack = if opening.token.is_some() { "TLS" } else { "TLS or a token" };
        print::note(&format!("other machines can reach {}, without {lack}", opening.address));
    }
    // Not for TCP: some servers take a connection that says nothing for a fault, or for their only one.
    if !args.tcp && sandbox.dial(port).await.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        print::note(&format!("nothing listens on the sandbox's port {port} yet"));
    }
    match args.format.json {
        true => print::json(&to_json(&opening)),
        false => print::data(&format!("{}\n", opening.url())),
    }
}
