use std::time::Duration;

use pinfold_wire::Reply;

use crate::peer::{Address, Peers};
use crate::sweep::sweep;

const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A tree that is being killed.
#[derive(Default)]
pub(super) struct Hunt {
    pub(super) next_sweep: Duration,
    pause: Duration,
    /// What the last sweep killed.
    found: Vec<i32>,
    /// Who asked, and gets an answer when the tree is gone.
    pub(super) waiting: Vec<Address>,
}

impl Hunt {
    /// Sweeps if it is time, and says whether the hunt is over.
    pub(super) fn advance(&mut self, job: u64, leader_lives: bool, now: Duration) -> bool {
        if now < self.next_sweep {
            return false;
        }
        let before = std::mem::replace(&mut self.found, sweep(job));
        // A killed process stays while it is stuck in the kernel, or while another command's
        // debugger holds it. It runs no more code, so we need not wait for ever.
        let stuck = self.pause == LONGEST_PAUSE && self.found == before;
        self.pause = (self.pause * 3 / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.next_sweep = now + self.pause;
        stuck || self.found.is_empty() && !leader_lives
    }

    pub(super) fn announce(self, peers: &mut Peers) {
        for Address { peer, stream } in self.waiting {
            peers.get_mut(&peer).map(|peer| peer.reply(stream, &Reply::Done));
        }
    }
}
