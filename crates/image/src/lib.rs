//! OCI images: the local store, and the ways in and out of it. Every call blocks.

mod content;
mod image;
pub mod oci;
mod reference;
mod store;

pub use content::{Hasher, Verified, decompress, digest_of};
pub use image::{Image, Layer, MAX_LAYERS};
pub use reference::Reference;
pub use store::{Blob, Draft, Entry, Fetch, Inventory, Source, Store, Stored};
