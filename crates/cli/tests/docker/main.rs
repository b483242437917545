//! Comparisons with the real Docker, at `DOCKER_HOST`.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../e2e/bed.rs"]
mod bed;
mod builds;
mod layers;
mod pair;
#[allow(dead_code)]
#[path = "../e2e/traces.rs"]
mod traces;
