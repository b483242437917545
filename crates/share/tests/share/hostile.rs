//! Requests that no kernel would send.

use std::fs;
use std::os::unix::fs::symlink;

use pinfold_share::{MAX_MESSAGE, Policy, Share};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::mount::{point_at, sh};
use crate::{PRIVATE, SHARED};

const ROOT: u64 = 1;
const LOOKUP: u32 = 1;
const SETATTR: u32 = 4;
const MKDIR: u32 = 9;
const OPEN: u32 = 14;
const READ: u32 = 15;
const CREATE: u32 = 35;

/// A share of `root`, beside an `outside` that must stay as it is.
struct Machine {
    dir: TempDir,
    share: Share,
    before: String,
}

impl Machine {
    fn new(policy: Policy) -> Self {
        let dir = tempfile::tempdir().unwrap();
        sh(&format!(
            "cd '{}'; mkdir -p root/d outside; echo secret >outside/f; cd root; echo text >f
            mkfifo pipe; ln -s ../outside out; ln -s ../outside/f link; ln -s ../outside/new loose",
            dir.path().display()
        ));
        let share = Share::new(point_at(dir.path().join("root")), policy).unwrap();
        Self { before: outside(&dir), dir, share }
    }

    fn ask(&mut self, opcode: u32, node: u64, body: &[u8]) -> Result<Vec<u8>, Errno> {
        let head = [40 + body.len() as u32, opcode].map(u32::to_ne_bytes).concat();
        let request = [&head, &words(&[7, node, 0, 0]), body].concat();
        self.share.handle(&request).unwrap();
        let reply = std::iter::from_fn(|| self.share.reply()).last().ok_or(Errno::AGAIN)?;
        assert!(reply.len() <= MAX_MESSAGE);
        match i32::from_ne_bytes(reply[4..8].try_into().unwrap()) {
            0.. => Ok(reply[16..].to_vec()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn lookup(&mut self, node: u64, name: &str) -> Result<u64, Errno> {
        self.ask(LOOKUP, node, &named(&[], name)).map(|reply| first_word(&reply))
    }

    fn assert_contained(&self) {
        assert_eq!(outside(&self.dir), self.before);
    }
}

fn outside(dir: &TempDir) -> String {
    sh(&format!("cd '{}'; ls -A; find outside -printf '%p %m %n %s %C@\n'", dir.path().display()))
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

fn named(values: &[u64], name: &str) -> Vec<u8> {
    [&words(values), name.as_bytes(), b"\0"].concat()
}

fn first_word(reply: &[u8]) -> u64 {
    u64::from_ne_bytes(reply[..8].try_into().unwrap())
}

#[test]
fn names_and_links_do_not_lead_out() {
    let mut machine = Machine::new(PRIVATE);
    for name in ["", ".", "..", "../outside", "d/..", "/"] {
        assert_eq!(machine.lookup(ROOT, name), Err(Errno::INVAL));
    }
    let [out, link, pipe, d] =
        ["out", "link", "pipe", "d"].map(|it| machine.lookup(ROOT, it).unwrap());
    assert_eq!(machine.lookup(out, "f"), Err(Errno::NOTDIR));
    for node in [link, pipe, d] {
        assert_eq!(machine.ask(OPEN, node, &words(&[0])), Err(Errno::ACCESS));
    }
    // The mode, the size and the times.
    for valid in [1, 8, 48] {
        let _ = machine.ask(SETATTR, link, &words(&[valid, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]));
    }
    assert!(machine.ask(CREATE, ROOT, &named(&[2, 0], "loose")).is_err());

    fs::remove_dir(machine.dir.path().join("root/d")).unwrap();
    symlink("../outside", machine.dir.path().join("root/d")).unwrap();
    assert_eq!(machine.lookup(d, "f"), Err(Errno::STALE));
    assert_eq!(machine.ask(MKDIR, d, &named(&[0o755], "new")), Err(Errno::STALE));
    machine.assert_contained();
}

#[test]
fn broken_messages_are_errors() {
    let mut machine = Machine::new(PRIVATE);
    assert!((0..80).all(|length| machine.share.handle(&vec![0xff; length]).is_err()));
    assert_eq!(machine.ask(LOOKUP, ROOT, b"unended"), Err(Errno::INVAL));
    assert_eq!(machine.lookup(99, "f"), Err(Errno::STALE));
    assert_eq!(machine.ask(READ, ROOT, &words(&[99, 0, 1])), Err(Errno::BADF));
    assert_eq!(machine.ask(READ, ROOT, &words(&[99, 0, u64::MAX])), Err(Errno::INVAL));
}

#[test]
fn paths_may_be_longer_than_the_host_allows() {
    let (mut machine, mut node) = (Machine::new(PRIVATE), ROOT);
    for _ in 0..40 {
        node = first_word(&machine.ask(MKDIR, node, &named(&[0o755], &"n".repeat(255))).unwrap());
    }
}

#[test]
fn random_requests_do_no_harm() {
    const NAMES: [&str; 11] =
        ["f", "d", "e", "out", "link", "loose", "pipe", "..", "../outside/f", "user.a", ""];
    /// Each opcode, with how many words and names it takes. Syncing is slow, and allocating could
    /// fill the disk.
    #[rustfmt::skip]
    const SHAPES: [(u32, usize, usize); 30] = [
        (1, 0, 1), (2, 1, 0), (3, 2, 0), (4, 11, 0), (5, 0, 0), (6, 0, 2), (8, 2, 1), (9, 1, 1),
        (10, 0, 1), (11, 0, 1), (12, 1, 2), (13, 1, 1), (14, 1, 0), (15, 5, 0), (16, 7, 0),
        (18, 3, 0), (21, 1, 2), (22, 1, 1), (25, 3, 0), (26, 2, 0), (28, 5, 0), (31, 6, 0),
        (32, 6, 0), (33, 6, 0), (35, 2, 1), (36, 1, 0), (42, 5, 0), (44, 5, 0), (45, 2, 2),
        (46, 3, 0),
    ];
    for seed in 0..16 {
        let policy = if seed % 2 == 0 { PRIVATE } else { SHARED };
        let (mut machine, mut random) = (Machine::new(policy), fastrand::Rng::with_seed(seed));
        NAMES.iter().for_each(|name| _ = machine.lookup(ROOT, name));
        for turn in 1..=4000 {
            let (opcode, count, names) = random.choice(SHAPES).unwrap();
            let mut word = || match random.u8(..10) {
                0 => random.choice([u64::MAX, i64::MAX as u64, 1 << 63, 4096, 0o100644]).unwrap(),
                1 | 2 => random.u64(..40),
                _ => random.u64(..4),
            };
            let node = word();
            let mut body = words(&(0..count).map(|_| word()).collect::<Vec<_>>());
            (0..names).for_each(|_| body.extend(named(&[], random.choice(NAMES).unwrap())));
            if random.u8(..10) == 0 {
                body.truncate(random.usize(..=body.len()));
            }
            let _ = machine.ask(opcode, node, &body);
            if turn % 500 == 0 {
                let (mut saved, root) = (Vec::new(), point_at(machine.dir.path().join("root")));
                machine.share.save(&mut saved).unwrap();
                machine.share = Share::restore(root, policy, &mut &saved[..]).unwrap();
                machine.share.retry();
            }
        }
        machine.assert_contained();
        sh(&format!("chmod -R u+rwx '{}'", machine.dir.path().display()));
    }
}
