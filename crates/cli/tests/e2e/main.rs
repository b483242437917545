//! End-to-end tests of the real binary: `PINFOLD_BIN`, or the one that cargo built.
#![allow(clippy::unwrap_used)]

mod archives;
mod bed;
mod build;
mod build_cache;
mod build_files;
mod build_limits;
mod changes;
mod copy;
mod crashes;
mod debian;
mod durability;
mod errors;
mod fake;
mod faults;
mod fixture;
mod keeper;
mod lifetimes;
mod lodger;
mod logins;
mod manage;
mod names;
mod ports;
mod ports_bed;
mod ports_browser;
mod ports_http;
mod ports_lifetime;
mod programs;
mod pulls;
mod queue;
mod registry;
mod removal;
mod run;
mod settings;
mod terminal;
mod traces;
