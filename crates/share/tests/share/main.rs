//! A share as the real kernel uses it, and as a hostile machine might.
#![allow(clippy::unwrap_used)]

mod files;
mod hostile;
mod mount;
mod restore;
mod shared;

use pinfold_share::Policy;

const PRIVATE: Policy = Policy { shared: false, on_host: false, reserve: 0 };
const SHARED: Policy = Policy { shared: true, on_host: true, reserve: 0 };
