//! The addresses that stand in for names inside a sandbox.
//!
//! A connection to one tells the gateway which name is meant, in any protocol, and the sandbox
//! never learns an address that it could use directly. Programs remember what they looked up, so
//! the book outlives its gateway: it is a file of fixed slots.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::FileExt;
use std::path::Path;

use pinfold_core::{Context, HostName, Result, inside};

const FIRST: u32 = inside::OWN.to_bits() + 254;
/// Past this many names, the oldest address is given out again.
const SLOTS: usize = 16_384;
const SLOT: usize = 256;

pub(crate) struct Book {
    file: File,
    names: Vec<Option<HostName>>,
    slots: HashMap<HostName, usize>,
    next: usize,
    /// The name that each real address was last given for.
    told: HashMap<IpAddr, HostName>,
}

impl Book {
    pub(crate) fn open(desk: &Path) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let mut options = File::options();
            let mut file = options
                .create(true)
                .read(true)
                .write(true)
                .open(desk.join(pinfold_core::HEIRLOOMS[0]))?;
            let mut content = Vec::new();
            file.read_to_end(&mut content)?;
            let name = |slot| HostName::new(str::from_utf8(slot).ok()?.trim_end());
            let names: Vec<_> = content.chunks(SLOT).map(name).collect();
            let slots = names.iter().zip(0..).filter_map(|(it, slot)| Some((it.clone()?, slot)));
            let (slots, next) = (slots.collect(), names.len() % SLOTS);
            Ok(Self { file, names, slots, next, told: HashMap::new() })
        };
        open().context("cannot read the sandbox's names")
    }

    pub(crate) fn stand_in(&mut self, name: &HostName) -> Ipv4Addr {
        let slot = self.slots.get(name).copied().unwrap_or_else(|| self.enter(name));
        Ipv4Addr::from(FIRST + slot as u32)
    }

    fn enter(&mut self, name: &HostName) -> usize {
        let slot = self.next;
        self.next = (slot + 1) % SLOTS;
        self.names.resize(self.names.len().max(slot + 1), None);
        self.names[slot].replace(name.clone()).map(|old| self.slots.remove(&old));
        self.slots.insert(name.clone(), slot);
        // If this fails, only a later gateway is the poorer.
        let _ = self.file.write_all_at(format!("{name:SLOT$}").as_bytes(), (slot * SLOT) as u64);
        slot
    }

    /// The name that `address` stands in for.
    pub(crate) fn name(&self, address: IpAddr) -> Option<HostName> {
        let IpAddr::V4(address) = address else { return None };
        self.names.get(address.to_bits().checked_sub(FIRST)? as usize)?.clone()
    }

    pub(crate) fn note_told(&mut self, address: IpAddr, name: &HostName) {
        if self.told.len() >= SLOTS {
            self.told.clear();
        }
        self.told.insert(address, name.clone());
    }

    /// The name that a connection to a real address is likely to be for.
    pub(crate) fn told(&self, address: IpAddr) -> Option<HostName> {
        self.told.get(&address).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_a_restart_and_the_oldest_is_reused() {
        let desk = tempfile::tempdir().unwrap();
        let name = |number| HostName::new(&format!("n{number}.test")).unwrap();
        let mut book = Book::open(desk.path()).unwrap();
        let addresses = Vec::from_iter((0..=SLOTS).map(|number| book.stand_in(&name(number))));
        assert!(addresses.iter().all(|it| inside::RANGE.contains((*it).into())));
        assert_eq!(addresses[0], addresses[SLOTS]);
        let mut book = Book::open(desk.path()).unwrap();
        assert_eq!(book.name(addresses[0].into()), Some(name(SLOTS)));
        assert_eq!(book.stand_in(&name(7)), addresses[7]);
        assert_eq!(book.name(inside::OWN.into()), None);
    }
}
