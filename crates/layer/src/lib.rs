//! OCI layers as directories.
