//! OCI images: the local store, and the ways in and out of it. Every call blocks.

pub mod archive;
mod content;
mod export;
mod image;
mod index;
pub mod oci;
mod reference;
mod registry;
mod store;
mod transfer;

pub use content::{Hasher, Verified, decompress, digest_of};
pub use image::{Image, Layer, MAX_LAYERS};
pub use reference::{Reference, id_digits};
pub use registry::{Mirror, Registries, RegistryHost};
pub use store::{Blob, Draft, Entry, Fetch, Inventory, Source, Store, Stored};
pub use transfer::{Progress, Transfer};
