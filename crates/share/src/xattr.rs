//! Extended attributes: the user's own, and file capabilities.

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use crate::host::path_of;
use crate::message::{Reply, Request};
use crate::reserve::BLOCK;
use crate::{Result, Share};

const CAPABILITY: &[u8] = b"security.capability";
/// These steer the host's overlay and the making of layers.
const HIDDEN: [&[u8]; 2] = [b"user.overlay.", b"user.pinfold."];
/// Linux's limit on a value, and on a list of names.
const MAX_SIZE: usize = 64 << 10;

fn check(name: &[u8], when_hidden: Errno) -> Result<()> {
    if HIDDEN.iter().any(|prefix| name.starts_with(prefix)) {
        return Err(when_hidden);
    }
    if name.starts_with(b"user.") || name == CAPABILITY { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

impl Share {
    pub(crate) fn get_xattr(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let ([room, _], name) = (request.u32s()?, request.string()?);
        check(name, Errno::NODATA)?;
        let file = self.find(request.node)?.file;
        let get = |buffer: &mut [u8]| fs::getxattr(path_of(&file), name, buffer);
        if room == 0 {
            reply.u32s(&[get(&mut [])? as u32, 0]);
            return Ok(());
        }
        reply.fill(MAX_SIZE.min(room as usize), get)
    }

    pub(crate) fn list_xattrs(
        &mut self,
        request: &mut Request<'_>,
        reply: &mut Reply,
    ) -> Result<()> {
        let (room, file) = (request.u32()? as usize, self.find(request.node)?.file);
        let mut all = vec![0; MAX_SIZE];
        let length = fs::listxattr(path_of(&file), &mut all[..])?;
        let mut shown = Vec::new();
        for name in all[..length].split(|&byte| byte == 0) {
            if check(name, Errno::NODATA).is_ok() {
                shown.extend(name.iter().chain(&[0]));
            }
        }
        match room {
            0 => reply.u32s(&[shown.len() as u32, 0]),
            _ if shown.len() > room => return Err(Errno::RANGE),
            _ => reply.bytes(&shown),
        }
        Ok(())
    }

    pub(crate) fn set_xattr(&mut self, request: &mut Request<'_>) -> Result<()> {
        let ([size, flags], name) = (request.u32s()?, request.string()?);
        let value = request.bytes(size as usize)?;
        check(name, Errno::PERM)?;
        if name == CAPABILITY && self.policy.on_host {
            return Err(Errno::PERM);
        }
        let file = self.find(request.node)?.file;
        self.take_space(request.node, &file, BLOCK + u64::from(size))?;
        fs::setxattr(path_of(&file), name, value, XattrFlags::from_bits_retain(flags))?;
        self.changed(request.node, file).map(drop)
    }

    pub(crate) fn remove_xattr(&mut self, request: &mut Request<'_>) -> Result<()> {
        let name = request.string()?;
        check(name, Errno::PERM)?;
        let file = self.find(request.node)?.file;
        fs::removexattr(path_of(&file), name)?;
        self.changed(request.node, file).map(drop)
    }
}
