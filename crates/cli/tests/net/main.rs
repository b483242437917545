//! Egress and secrets, with real clients, in the internet that `tests/internet/run` makes.
#![allow(clippy::unwrap_used)]

mod audit;
#[allow(dead_code)]
#[path = "../e2e/bed.rs"]
mod bed;
mod builds;
mod changes;
mod clients;
mod escapes;
mod keeper;
mod proxy;
mod rules;
mod secrets;
mod site;
#[allow(dead_code)]
#[path = "../e2e/traces.rs"]
mod traces;
