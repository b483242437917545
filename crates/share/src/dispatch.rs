//! Which request goes where, and what is agreed at the start.

use rustix::fs::{AtFlags, RenameFlags};
use rustix::io::Errno;

use crate::abi::{self, feature, op};
use crate::message::{Reply, Request};
use crate::{MAX_DATA, Result, Share};

const ALWAYS: u32 = feature::ASYNC_READ
    | feature::ATOMIC_O_TRUNC
    | feature::BIG_WRITES
    | feature::PARALLEL_DIROPS
    | feature::MAX_PAGES
    | feature::HANDLE_KILLPRIV_V2;
const WHEN_SHARED: u32 = feature::AUTO_INVAL_DATA | feature::POSIX_LOCKS | feature::FLOCK_LOCKS;
/// These only pay if the machine may keep what it learns.
const WHEN_PRIVATE: u32 =
    feature::DO_READDIRPLUS | feature::READDIRPLUS_AUTO | feature::CACHE_SYMLINKS;

/// How many reads ahead and closes the kernel may have under way.
const BACKGROUND: u16 = 64;

impl Share {
    pub(crate) fn dispatch(&mut self, mut request: Request<'_>) {
        let mut reply = Reply::new();
        let outcome = match request.opcode {
            op::FORGET | op::BATCH_FORGET | op::INTERRUPT => {
                // These take no reply, even when they are malformed.
                let _ = self.note(&mut request);
                return;
            }
            op::SETLK | op::SETLKW if self.policy.shared => match self.set_lock(&mut request) {
                Err(Errno::AGAIN) if request.opcode == op::SETLKW => return,
                outcome => outcome,
            },
            _ => self.serve(&mut request, &mut reply),
        };
        self.replies.push_back(reply.answer(request.unique, outcome));
    }

    fn note(&mut self, request: &mut Request<'_>) -> Result<()> {
        match request.opcode {
            op::FORGET => self.nodes.forget(request.node, request.u64()?),
            op::BATCH_FORGET => {
                let [count, _] = request.u32s()?;
                for _ in 0..count {
                    let [node, lookups] = request.u64s()?;
                    self.nodes.forget(node, lookups);
                }
            }
            _ => self.interrupt(request.u64()?),
        }
        Ok(())
    }

    fn serve(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let shared = self.policy.shared;
        match request.opcode {
            op::INIT => self.init(request, reply),
            op::LOOKUP => self.lookup(request, reply),
            op::GETATTR => self.get_attributes(request.node, reply),
            op::SETATTR => self.set_attributes(request, reply),
            op::READLINK => self.read_link(request.node, reply),
            op::SYMLINK => self.make_symlink(request, reply),
            op::MKNOD => self.make_node(request, reply),
            op::MKDIR => self.make_directory(request, reply),
            op::LINK => self.link(request, reply),
            op::UNLINK => self.remove(request, AtFlags::empty()),
            op::RMDIR => self.remove(request, AtFlags::REMOVEDIR),
            op::RENAME => {
                let to = request.u64()?;
                self.rename(request, to, RenameFlags::empty())
            }
            op::RENAME2 => {
                let (to, [flags, _]) = (request.u64()?, request.u32s()?);
                self.rename(request, to, RenameFlags::from_bits_retain(flags))
            }
            op::OPEN => self.open(request, reply),
            op::CREATE => self.create(request, reply),
            op::READ => self.read(request, reply),
            op::WRITE => self.write(request, reply),
            op::FALLOCATE => self.allocate(request),
            op::LSEEK => self.seek(request, reply),
            op::FSYNC | op::FSYNCDIR => self.sync(request),
            op::RELEASE => self.release(request.u64()?),
            op::READDIR | op::READDIRPLUS => self.read_directory(request, reply),
            op::STATFS => self.describe_disk(request.node, reply),
            op::GETXATTR => self.get_xattr(request, reply),
            op::LISTXATTR => self.list_xattrs(request, reply),
            op::SETXATTR => self.set_xattr(request),
            op::REMOVEXATTR => self.remove_xattr(request),
            op::GETLK if shared => self.get_lock(request, reply),
            op::FLUSH if shared => self.flush(request),
            // Listing needs no handle, but a kernel that gets none caches what it lists.
            op::OPENDIR if shared => {
                reply.zeros(16);
                Ok(())
            }
            op::RELEASEDIR | op::DESTROY => Ok(()),
            // The kernel does without, and does not ask again.
            _ => Err(Errno::NOSYS),
        }
    }

    fn init(&self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let [major, minor, read_ahead, offered] = request.u32s()?;
        if major != abi::MAJOR || minor < abi::OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        let wanted = ALWAYS | if self.policy.shared { WHEN_SHARED } else { WHEN_PRIVATE };
        reply.u32s(&[abi::MAJOR, abi::MINOR, read_ahead, offered & wanted]);
        let congested = BACKGROUND / 4 * 3;
        reply.bytes(&BACKGROUND.to_ne_bytes());
        reply.bytes(&congested.to_ne_bytes());
        let (nanoseconds_per_tick, pages) = (1, (MAX_DATA / 4096) as u16);
        reply.u32s(&[MAX_DATA as u32, nanoseconds_per_tick]);
        reply.bytes(&pages.to_ne_bytes());
        reply.zeros(34);
        Ok(())
    }
}
