//! A server inside a sandbox, and a client that sends exactly what it is told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::bed::Bed;

pub(crate) const SERVER: &str = include_str!("ports_server.py");

impl Bed {
    /// With the server on port 3000 of `box`, and a preview of that.
    pub(crate) fn with_preview() -> (Self, Port) {
        let bed = Self::with_box();
        bed.serve("box", "127.0.0.1", 3000);
        let port = bed.port("box 3000");
        (bed, port)
    }

    /// Starts the server, and returns its command's id once it listens.
    pub(crate) fn serve(&self, sandbox: &str, host: &str, port: u16) -> String {
        self.write("server.py", SERVER);
        let start = format!("python3 -c \"$(cat server.py)\" {host} {port}");
        let id = self.ok(&format!("exec {sandbox} --detach -- {start}"));
        let wait = format!("until rm /tmp/ready-{port} 2>&-; do sleep 0.1; done");
        self.ok(&format!("exec {sandbox} -- sh -c '{wait}'"));
        id
    }

    /// The heads of the requests that the sandbox's servers have had.
    pub(crate) fn seen(&self, sandbox: &str) -> String {
        self.ok(&format!("exec {sandbox} -- cat /tmp/seen"))
    }

    #[track_caller]
    pub(crate) fn port(&self, arguments: &str) -> Port {
        let json = self.json(&format!("port {arguments} --json"));
        let text = |key| json[key].as_str().unwrap_or_default().to_owned();
        Port { address: text("address").parse().unwrap(), token: text("token"), url: text("url") }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    pub(crate) token: String,
    pub(crate) url: String,
}

impl Port {
    pub(crate) fn is_closed(&self) -> bool {
        TcpStream::connect(self.address).is_err()
    }

    #[track_caller]
    pub(crate) fn connect(&self) -> Visitor {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(240))).unwrap();
        Visitor { stream: BufReader::new(stream), port: self.clone() }
    }

    /// The header that a browser would send after its first visit.
    pub(crate) fn cookie(&self, token: &str) -> String {
        format!("Cookie: pinfold_preview_{}={token}", self.address.port())
    }

    /// Asks with these headers alone, and so with no token unless it is given.
    #[track_caller]
    pub(crate) fn get(&self, target: &str, headers: &[&str]) -> Reply {
        let mut visitor = self.connect();
        visitor.send(&format!("GET {target} HTTP/1.1"), headers, b"");
        visitor.reply().unwrap()
    }

    /// What its URL leads to.
    #[track_caller]
    pub(crate) fn visit(&self) -> Reply {
        self.get(self.url.split_once(&self.address.to_string()).unwrap().1, &[])
    }
}

pub(crate) struct Visitor {
    pub(crate) stream: BufReader<TcpStream>,
    port: Port,
}

impl Visitor {
    pub(crate) fn send(&mut self, line: &str, headers: &[&str], body: &[u8]) {
        let host = format!("Host: {}", self.port.address);
        let host = Some(&*host).filter(|_| !headers.iter().any(|it| it.starts_with("Host:")));
        let head = [&[line], host.as_slice(), headers, &["\r\n"]].concat().join("\r\n");
        self.stream.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
    }

    /// Sends a request that has the token.
    pub(crate) fn ask(&mut self, line: &str, body: impl AsRef<[u8]>) -> &mut Self {
        let token = format!("X-Pinfold-Token: {}", self.port.token);
        let length = format!("Content-Length: {}", body.as_ref().len());
        self.send(line, &[&token, &length], body.as_ref());
        self
    }

    pub(crate) fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.stream.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().into()),
        }
    }

    fn bytes(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn head(&mut self) -> io::Result<Reply> {
        let status = self.line()?.split(' ').nth(1).unwrap().parse().unwrap();
        let mut headers = Vec::new();
        while let Some((name, value)) = self.line()?.split_once(": ") {
            headers.push((name.to_lowercase(), value.into()));
        }
        Ok(Reply { status, headers, body: Vec::new() })
    }

    /// Fails if the client can tell that the reply is not whole.
    pub(crate) fn reply(&mut self) -> io::Result<Reply> {
        let mut reply = self.head()?;
        if let Some(len) = reply.header("content-length").first() {
            reply.body = self.bytes(len.parse().unwrap())?;
        } else if reply.header("transfer-encoding").is_empty() {
            self.stream.read_to_end(&mut reply.body)?;
        } else {
            while let len @ 1.. = usize::from_str_radix(&self.line()?, 16).unwrap() {
                reply.body.extend(&self.bytes(len + 2)?[..len]);
            }
            self.line()?;
        }
        Ok(reply)
    }

    /// Reads on, and says whether the other side ended the connection.
    pub(crate) fn is_ended(&mut self) -> bool {
        let read = io::copy(&mut self.stream, &mut io::sink());
        read.err().is_none_or(|error| error.kind() == io::ErrorKind::ConnectionReset)
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    headers: Vec<(String, String)>,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|it| it.0 == name).map(|it| &*it.1).collect()
    }

    /// Asserts its status, and that its body holds `text`.
    #[track_caller]
    pub(crate) fn is(self, status: u16, text: &str) -> Self {
        let body = String::from_utf8_lossy(&self.body);
        assert!(self.status == status && body.contains(text), "{} {body}", self.status);
        self
    }
}

/// Bytes in which a lost, repeated or moved piece would show.
pub(crate) fn noise(megabytes: usize) -> Vec<u8> {
    let mut pattern = vec![0; 1_000_003];
    fastrand::fill(&mut pattern);
    pattern.repeat(megabytes)
}
