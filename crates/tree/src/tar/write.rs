use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use tar::{EntryType, Header};

use super::{BLOCK, Kind, Member, XATTR, padding};

const SHORT_NAME: usize = 100;

/// Writes a member's header. A file's bytes must follow, and then [`write_padding`].
pub fn write_header(output: &mut impl Write, member: &Member) -> io::Result<()> {
    let (kind, size, link) = match &member.kind {
        Kind::File(size) => (EntryType::Regular, *size, None),
        Kind::Directory => (EntryType::Directory, 0, None),
        Kind::Symlink(target) => (EntryType::Symlink, 0, Some(target)),
        Kind::HardLink(target) => (EntryType::Link, 0, Some(target)),
        Kind::Fifo => (EntryType::Fifo, 0, None),
        Kind::Device => (EntryType::Char, 0, None),
    };
    let link = link.map_or(&[][..], |link| link.as_os_str().as_bytes());
    let name = match member.path.as_os_str().as_bytes() {
        b"" => b".",
        name => name,
    };
    let records = pax_records(member);
    if !records.is_empty() {
        extension(output, Header::new_ustar(), EntryType::XHeader, &records)?;
    }
    for (long, text) in [(EntryType::GNULongName, name), (EntryType::GNULongLink, link)] {
        if text.len() > SHORT_NAME {
            extension(output, Header::new_gnu(), long, &[text, b"\0"].concat())?;
        }
    }
    let mut header = Header::new_gnu();
    header.set_mode(member.mode);
    header.set_mtime(member.modified.as_secs());
    header.set_uid(member.uid.into());
    header.set_gid(member.gid.into());
    emit(output, header, kind, size, [name, link])
}

/// Fills the last block of a file of `size` bytes.
pub fn write_padding(output: &mut impl Write, size: u64) -> io::Result<()> {
    output.write_all(&[0; BLOCK][..padding(size)])
}

/// Ends an archive, and flushes it.
pub fn write_end(output: &mut impl Write) -> io::Result<()> {
    output.write_all(&[0; 2 * BLOCK]).and_then(|()| output.flush())
}

fn pax_records(member: &Member) -> Vec<u8> {
    let mut records = Vec::new();
    let mut add = |key: &[u8], value: &[u8]| {
        // The length counts its own digits.
        let rest = key.len() + value.len() + 3;
        let len = rest + (rest + rest.to_string().len()).to_string().len();
        records.extend([format!("{len} ").as_bytes(), key, b"=", value, b"\n"].concat());
    };
    if let (seconds, nanos @ 1..) = (member.modified.as_secs(), member.modified.subsec_nanos()) {
        add(b"mtime", format!("{seconds}.{nanos:09}").as_bytes());
    }
    member.xattrs.iter().for_each(|(name, value)| add(&[XATTR, name].concat(), value));
    records
}

fn extension(
    output: &mut impl Write,
    mut header: Header,
    kind: EntryType,
    content: &[u8],
) -> io::Result<()> {
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    emit(output, header, kind, content.len() as u64, [b"././@Extension", b""])?;
    output.write_all(content)?;
    write_padding(output, content.len() as u64)
}

fn emit(
    output: &mut impl Write,
    mut header: Header,
    kind: EntryType,
    size: u64,
    [name, link]: [&[u8]; 2],
) -> io::Result<()> {
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, link)] {
        let len = text.len().min(SHORT_NAME);
        field[..len].copy_from_slice(&text[..len]);
    }
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    output.write_all(header.as_bytes())
}
