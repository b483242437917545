//! A sandbox's way out and way in, run on the host.
//!
//! A provider captures what a sandbox sends, and a [`Gateway`] judges it: by the name that was
//! looked up, by the address behind that name, and by the name that the client then asks the
//! server for. What passes is relayed untouched, unless its host gets a secret. A [`Preview`]
//! leads the other way, from a browser to a server inside. Nothing here knows any provider.

mod address;
mod audit;
mod book;
mod budget;
mod connection;
mod dial;
mod dns;
mod gateway;
mod http;
mod policy;
mod preview;
mod proxy;
mod pump;
mod relay;
mod resolve;
mod screen;
mod secrets;
mod sys;
mod trust;

pub use audit::{Action, Audit, Decision};
pub use budget::{Traffic, raise_descriptor_limit};
pub use dial::Upstream;
pub use gateway::{Gateway, Settings};
pub use preview::{Access, Dial, Opening, Preview};
pub use proxy::{Proxies, Proxy};
pub use secrets::{Authority, Vault};
pub use sys::prepare_lookups;
pub use trust::Authorities;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
