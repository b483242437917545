use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Take};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use pinfold_core::{Context, Result};
use tar::{EntryType, Header};

use super::{BLOCK, Kind, Member, XATTR, padding, unreadable};

pub(super) const UNREADABLE: &str = "cannot read the archive";

/// The most that the long names and pax records of one member may take, headers included.
const MAX_EXTENSIONS: u64 = 1 << 20;

/// Reads an archive, which may be hostile, member by member.
pub struct Reader<R> {
    /// Limited to what is left of the current member.
    input: Take<R>,
    padding: usize,
    complete: bool,
}

/// What the headers before a member say about it.
#[derive(Default)]
struct Extensions {
    path: Option<PathBuf>,
    link: Option<PathBuf>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    modified: Option<Duration>,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl<R: BufRead> Reader<R> {
    /// Reads from the start of an archive.
    pub fn new(input: R) -> Self {
        Self { input: input.take(0), padding: 0, complete: false }
    }

    /// What is left of the current file's bytes.
    pub fn content(&mut self) -> &mut Take<R> {
        &mut self.input
    }

    /// Whether the end marker has been read. Some tools write none, but a cut stream has none too.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// Skips the rest of the current member, and reads the next one's header.
    pub fn next_member(&mut self) -> Result<Option<Member>> {
        let (mut extensions, mut allowance) = (Extensions::default(), MAX_EXTENSIONS);
        loop {
            let Some(header) = self.next_header()? else { return Ok(None) };
            let size = header.entry_size().context(UNREADABLE)?;
            match header.entry_type() {
                EntryType::GNULongName => {
                    extensions.path = Some(path(&self.extension(size, &mut allowance)?));
                }
                EntryType::GNULongLink => {
                    extensions.link = Some(path(&self.extension(size, &mut allowance)?));
                }
                EntryType::XHeader => extensions.add(&self.extension(size, &mut allowance)?)?,
                EntryType::XGlobalHeader => drop(self.extension(size, &mut allowance)?),
                _ => {
                    let member = extensions.complete(&header, size)?;
                    if let Kind::File(size) = member.kind {
                        self.expect(size);
                    }
                    return Ok(Some(member));
                }
            }
        }
    }

    fn expect(&mut self, size: u64) {
        self.input.set_limit(size);
        self.padding = padding(size);
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        let left = self.input.limit();
        crate::transfer(&mut self.input, &mut io::sink(), left).context(UNREADABLE)?;
        let (input, mut header) = (self.input.get_mut(), Header::new_old());
        if input.fill_buf().context(UNREADABLE)?.is_empty() {
            return Ok(None);
        }
        let block = header.as_mut_bytes();
        input.read_exact(&mut block[..std::mem::take(&mut self.padding)]).context(UNREADABLE)?;
        if input.fill_buf().context(UNREADABLE)?.is_empty() {
            return Ok(None);
        }
        input.read_exact(block).context(UNREADABLE)?;
        if *block == [0; BLOCK] {
            self.complete = input.read_exact(block).is_ok();
            return Ok(None);
        }
        let recorded = header.cksum().ok();
        header.set_cksum();
        match header.cksum().ok() == recorded {
            true => Ok(Some(header)),
            false => Err(unreadable("a header is damaged")),
        }
    }

    fn extension(&mut self, size: u64, allowance: &mut u64) -> Result<Vec<u8>> {
        *allowance = allowance
            .checked_sub(size.saturating_add(BLOCK as u64))
            .ok_or_else(|| unreadable("the name and attributes of an entry take over 1 MiB"))?;
        self.expect(size);
        let mut bytes = vec![0; size as usize];
        self.input.read_exact(&mut bytes).context(UNREADABLE)?;
        Ok(bytes)
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().unwrap_or(bytes)).into()
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_at(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == separator).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

fn time(text: &[u8]) -> Option<Duration> {
    let (seconds, fraction) = split_at(text, b'.').unwrap_or((text, b""));
    let nanos: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
    Some(Duration::new(number(seconds)?, number(&nanos)? as u32))
}

impl Extensions {
    /// Takes records of the form `LENGTH KEY=VALUE\n`, whose values may hold any byte.
    fn add(&mut self, mut records: &[u8]) -> Result<()> {
        let damaged = || unreadable("a pax record is damaged");
        while !records.is_empty() {
            let (len, _) = split_at(records, b' ').ok_or_else(damaged)?;
            let whole = number(len).and_then(|len| records.split_at_checked(len as usize));
            let (record, rest) = whole.ok_or_else(damaged)?;
            let pair = record.get(len.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
            let (key, value) = pair.and_then(|pair| split_at(pair, b'=')).ok_or_else(damaged)?;
            match key {
                b"path" => self.path = Some(path(value)),
                b"linkpath" => self.link = Some(path(value)),
                b"size" => self.size = Some(number(value).ok_or_else(damaged)?),
                b"uid" => self.uid = number(value),
                b"gid" => self.gid = number(value),
                b"mtime" => self.modified = time(value),
                _ if key.starts_with(b"GNU.sparse.") => return Err(sparse()),
                _ => {
                    self.xattrs.extend(key.strip_prefix(XATTR).map(|it| (it.into(), value.into())))
                }
            }
            records = rest;
        }
        Ok(())
    }

    fn complete(self, header: &Header, size: u64) -> Result<Member> {
        let name = self.path.unwrap_or_else(|| path(&header.path_bytes()));
        let link =
            || self.link.unwrap_or_else(|| path(&header.link_name_bytes().unwrap_or_default()));
        let size = self.size.unwrap_or(size);
        let kind = match header.entry_type() {
            // The oldest way to mark a directory.
            EntryType::Regular if size == 0 && name.as_os_str().as_bytes().ends_with(b"/") => {
                Kind::Directory
            }
            EntryType::Regular | EntryType::Continuous => Kind::File(size),
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(link()),
            EntryType::Link => Kind::HardLink(link()),
            EntryType::Fifo => Kind::Fifo,
            EntryType::Char | EntryType::Block => Kind::Device,
            EntryType::GNUSparse => return Err(sparse()),
            _ => return Err(unreadable(format_args!("`{}` is of no known type", name.display()))),
        };
        let id = |extended: Option<u64>, own: io::Result<u64>| {
            extended.or(own.ok()).unwrap_or(0).try_into().unwrap_or(u32::MAX)
        };
        Ok(Member {
            path: name,
            kind,
            mode: header.mode().unwrap_or(0) & 0o7777,
            uid: id(self.uid, header.uid()),
            gid: id(self.gid, header.gid()),
            modified: self.modified.unwrap_or(Duration::from_secs(header.mtime().unwrap_or(0))),
            xattrs: self.xattrs,
        })
    }
}

fn sparse() -> pinfold_core::Error {
    unreadable("it holds a sparse file").with_hint("make the archive without `--sparse`")
}
