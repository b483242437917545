//! The server name in a TLS greeting.

use rustls::server::Acceptor;

use super::{Screen, refuse};
use crate::relay::Fault;

impl Screen<'_> {
    /// Reads a whole greeting, in however many records it comes, and keeps its bytes.
    pub(super) async fn read_hello(&mut self) -> Result<Option<String>, Fault> {
        const UNREADABLE: &str = "its TLS greeting cannot be read";
        let (mut acceptor, mut given) = (Acceptor::default(), 0);
        loop {
            if given == self.held.len() {
                self.fill_more().await?;
            }
            given += acceptor.read_tls(&mut &self.held[given..]).or_else(|_| refuse(UNREADABLE))?;
            if let Some(accepted) = acceptor.accept().or_else(|_| refuse(UNREADABLE))? {
                return Ok(accepted.client_hello().server_name().map(String::from));
            }
        }
    }
}
