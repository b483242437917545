//! Serving a machine its files.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use pinfold_core::MountMode;
use pinfold_native_plan::Plan;
use pinfold_share::{Policy, Share};
use pinfold_tunnel::message::channel;
use pinfold_tunnel::{Endpoint, Tunnel};

use crate::init::jail::place;

/// How often a lock that someone waits for is tried again.
const RETRY: Duration = Duration::from_millis(5);

/// The shares, in the order of their channels.
pub(super) struct Shares {
    all: Vec<Rc<RefCell<Share>>>,
    last_retry: Instant,
}

fn state_file(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("share-{number}"))
}

impl Shares {
    pub(super) fn open(plan: &Plan, trees: Vec<OwnedFd>, tunnel: &mut Tunnel) -> io::Result<Self> {
        // The guest's own writes to a disk of fixed size must fail only when that is full.
        let own_reserve = if plan.disk.is_some() { 0 } else { plan.disk_reserve };
        let private = Policy { shared: false, on_host: false, reserve: own_reserve };
        let mounts = plan.mounts.iter().map(|mount| Policy {
            shared: mount.mode != MountMode::CopyOnWrite,
            // Any mount may have another inside it.
            on_host: plan.writes_to_host(),
            reserve: if mount.mode == MountMode::CopyOnWrite {
                own_reserve
            } else {
                plan.disk_reserve
            },
        });
        let mut all = Vec::new();
        for ((tree, mut policy), number) in
            trees.into_iter().zip([private; 2].into_iter().chain(mounts)).zip(channel::ROOT..)
        {
            if policy.shared {
                let disk = rustix::fs::fstatvfs(&tree)?;
                policy.reserve = policy.reserve.min(disk.f_blocks * disk.f_frsize / 10);
            }
            let share = match File::open(state_file(place::RESUME.as_ref(), number)) {
                Ok(state) => Share::restore(tree, policy, &mut BufReader::new(state))?,
                Err(_) => Share::new(tree, policy)?,
            };
            let share = Rc::new(RefCell::new(share));
            tunnel.attach(number, Ok(Served { share: share.clone(), reply: None }));
            all.push(share);
        }
        Ok(Self { all, last_retry: Instant::now() })
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.all.iter().any(|share| share.borrow().is_waiting()).then(|| self.last_retry + RETRY)
    }

    pub(super) fn retry(&mut self, tunnel: &mut Tunnel) {
        self.last_retry = Instant::now();
        for (share, number) in self.all.iter().zip(channel::ROOT..) {
            share.borrow_mut().retry();
            tunnel.poke(number);
        }
    }

    pub(super) fn save(&self, dir: &Path) -> io::Result<()> {
        self.all.iter().zip(channel::ROOT..).try_for_each(|(share, number)| {
            let mut output = BufWriter::new(File::create_new(state_file(dir, number))?);
            share.borrow_mut().save(&mut output).and_then(|()| output.flush())
        })
    }
}

/// Answers each request as it is written.
struct Served {
    share: Rc<RefCell<Share>>,
    reply: Option<Vec<u8>>,
}

impl Served {
    fn has_reply(&mut self) -> bool {
        self.reply = self.reply.take().or_else(|| self.share.borrow_mut().reply());
        self.reply.is_some()
    }
}

impl Endpoint for Served {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.has_reply();
        let reply = self.reply.take().ok_or(io::ErrorKind::WouldBlock)?;
        buffer[..reply.len()].copy_from_slice(&reply);
        Ok(reply.len())
    }

    fn write(&mut self, request: &[u8]) -> io::Result<usize> {
        // A small request can have a large reply, so replies must not pile up.
        if self.has_reply() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.share.borrow_mut().handle(request).map(|()| request.len())
    }
}

const _: () = assert!(pinfold_share::MAX_MESSAGE <= pinfold_tunnel::MAX_DATA);
