//! The sandbox's name server. No packet of the sandbox's is passed on, only a name that was allowed.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use pinfold_core::HostName;
use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::audit::{Action, Decision};
use crate::gateway::Shared;
use crate::lock;
use crate::policy::Denial;
use crate::resolve::{FRESH, Unresolved, own_addresses};

pub(crate) const PORT: u16 = 53;
/// What every client can take over UDP. It asks again over TCP for more.
pub(crate) const MAX_DATAGRAM: usize = 512;
const PATIENCE: Duration = Duration::from_secs(4);
/// The records, besides addresses, that clients need in order to find a service.
const PASSED_ON: [TYPE; 3] = [TYPE::MX, TYPE::SRV, TYPE::TXT];

type Records = Result<Vec<RData<'static>>, RCODE>;

impl Shared {
    /// The reply to `query`, in at most `room` bytes. What is no query gets none.
    pub(crate) async fn reply(&self, query: &[u8], room: usize) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
        let records = match &query.questions[..] {
            [question] if query.opcode() == OPCODE::StandardQuery => self.look_up(question).await,
            _ => Err(RCODE::NotImplemented),
        };
        build_reply(&query, records, room)
    }

    async fn look_up(&self, question: &Question<'_>) -> Records {
        let (text, policy) = (question.qname.to_string(), self.policy());
        let record = |verdict, failure| {
            let decision = Decision::new(Action::Lookup, &text, None, verdict);
            self.audit.record(Decision { failure, ..decision });
        };
        // Clients give up on this at once, where they would retry a refusal for a minute.
        let deny = |denial| {
            record(Err(denial), None);
            RCODE::NameError
        };
        let name = HostName::new(&text).ok_or_else(|| deny(Denial::new("it is no host name")))?;
        let grant = policy.name(&name, None).map_err(deny)?;
        match question.qtype {
            QTYPE::TYPE(TYPE::A) => {}
            QTYPE::TYPE(kind) if PASSED_ON.contains(&kind) => {
                record(Ok(grant), None);
                let passed = timeout(PATIENCE, ask_name_server(&name, kind)).await;
                return passed.ok().and_then(Result::ok).unwrap_or(Err(RCODE::ServerFailure));
            }
            // A connection would seem to succeed even if the host has no IPv6, and the client would
            // not fall back. So it gets IPv4 alone, and we choose.
            _ => return Ok(Vec::new()),
        }

        let is_proxied = self.dialer().has_proxy(name.as_str());
        let addresses = self.addresses(&name, is_proxied).await.map_err(|unresolved| {
            record(Ok(grant), Some(unresolved.describe()));
            match unresolved {
                Unresolved::NoSuchName => RCODE::NameError,
                Unresolved::NoAnswer => RCODE::ServerFailure,
            }
        })?;
        let (grant, mut addresses) =
            policy.usable(&name, &addresses, None, &own_addresses()).map_err(deny)?;
        record(Ok(grant), None);
        addresses.retain(IpAddr::is_ipv4);
        let mut book = lock(&self.book);
        // Where nothing depends on the name, the truth is safer: some programs shun reserved ranges.
        if is_proxied
            || addresses.is_empty()
            || policy.singles_out(&name)
            || self.vault.is_for(&name)
        {
            addresses = vec![book.stand_in(&name).into()];
        } else {
            addresses.iter().for_each(|address| book.note_told(*address, &name));
        }
        let record = |address| match address {
            IpAddr::V4(address) => Some(RData::A(address.into())),
            IpAddr::V6(_) => None,
        };
        Ok(addresses.into_iter().take(8).filter_map(record).collect())
    }

    /// Answers one query on a connection to any name server.
    pub(crate) async fn serve_query(&self, stream: &mut TcpStream) -> io::Result<()> {
        let query = timeout(PATIENCE, read_framed(stream)).await??;
        let is_admitted = lock(&self.lookups).admit();
        let reply = match is_admitted {
            true => self.reply(&query, u16::MAX.into()).await,
            false => None,
        };
        write_framed(stream, &reply.ok_or(io::ErrorKind::InvalidData)?).await
    }
}

pub(crate) fn refusal(query: &[u8]) -> Option<Vec<u8>> {
    build_reply(&Packet::parse(query).ok()?, Err(RCODE::Refused), MAX_DATAGRAM)
}

fn build_reply(query: &Packet<'_>, records: Records, room: usize) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.extend(query.questions.first().cloned());
    match (records, query.questions.first()) {
        (Ok(records), Some(Question { qname, .. })) => {
            reply.answers.extend(records.into_iter().map(|it| {
                ResourceRecord::new(qname.clone(), CLASS::IN, FRESH.as_secs() as u32, it)
            }))
        }
        (records, _) => *reply.rcode_mut() = records.err().unwrap_or(RCODE::FormatError),
    }
    reply.build_bytes_vec_compressed().ok().filter(|bytes| bytes.len() <= room).or_else(|| {
        reply.answers.clear();
        reply.set_flags(PacketFlag::TRUNCATION);
        reply.build_bytes_vec_compressed().ok()
    })
}

/// Asks the first name server of the host's, since the C library looks up addresses alone.
async fn ask_name_server(name: &HostName, kind: TYPE) -> io::Result<Records> {
    let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| line.strip_prefix("nameserver")?.trim().parse().ok();
    let server: IpAddr = settings.lines().find_map(server).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut query = Packet::new_query(fastrand::u16(..));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name.as_str());
    query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
    let question = query.build_bytes_vec().map_err(io::Error::other)?;

    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, PORT)).await?;
    socket.send(&question).await?;
    let mut bytes = Vec::with_capacity(4096);
    socket.recv_buf(&mut bytes).await?;
    if Packet::parse(&bytes).is_ok_and(|reply| reply.has_flags(PacketFlag::TRUNCATION)) {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        write_framed(&mut stream, &question).await?;
        bytes = read_framed(&mut stream).await?;
    }
    let reply = Packet::parse(&bytes).map_err(io::Error::other)?;
    Ok(match reply.rcode() {
        _ if reply.id() != query.id() => Err(RCODE::ServerFailure),
        RCODE::NoError => {
            let records = reply.answers.into_iter().map(|record| record.rdata.into_owned());
            Ok(records.filter(|record| record.type_code() == kind).collect())
        }
        failure => Err(failure),
    })
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
