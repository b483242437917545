//! End-to-end tests of the real binary: `PINFOLD_BIN`, or the one that cargo built.
#![allow(clippy::unwrap_used)]

mod bed;
mod copy;
mod crashes;
mod errors;
mod keeper;
mod manage;
mod programs;
mod removal;
mod run;
mod settings;
mod terminal;
mod traces;
