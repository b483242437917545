//! The cases, one module for each area.

mod changes;
mod commands;
mod files;
mod guest;
mod images;
mod isolation;
mod layers;
mod lifetimes;
mod limits;
mod memory;
mod mounts;
mod network;
mod output;
mod ports;
mod server;
mod snapshots;
mod timeouts;
mod trees;
mod volumes;

use crate::Case;

/// Every case that applies to all providers.
pub fn all() -> impl Iterator<Item = Case> {
    let areas = [
        commands::CASES,
        output::CASES,
        files::CASES,
        trees::CASES,
        mounts::CASES,
        changes::CASES,
        changes::conflicts::CASES,
        changes::git::CASES,
        changes::patches::CASES,
        images::CASES,
        layers::CASES,
        snapshots::CASES,
        memory::CASES,
        server::CASES,
        volumes::CASES,
        lifetimes::CASES,
        timeouts::CASES,
        isolation::CASES,
        network::CASES,
        ports::CASES,
        limits::CASES,
        guest::CASES,
    ];
    areas.into_iter().flatten().copied()
}

/// Bytes in which a lost, repeated or moved piece would show.
fn noise(len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    // A prime length, so that the pattern lines up with no buffer.
    let mut pattern = vec![0; 1_000_003];
    fastrand::fill(&mut pattern);
    bytes.chunks_mut(pattern.len()).for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
    bytes
}
