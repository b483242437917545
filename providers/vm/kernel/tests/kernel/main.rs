//! Preparing made-up kernels. These tests need `depmod`, and no network.

#![cfg(test)]

mod content;
mod fixture;
mod store;
