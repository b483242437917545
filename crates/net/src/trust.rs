//! The certificate authorities that the host believes.

use std::path::{Path, PathBuf, absolute};
use std::sync::Arc;
use std::{env, fs};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pinfold_core::{Context, Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use serde::{Deserialize, Serialize};

/// The authorities that one caller trusts, in a form that another process can use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Authorities {
    /// Those besides the system's, such as a company's, as PEM.
    added: String,
    /// Where the caller's variables say that the system's are.
    file: Option<PathBuf>,
    dirs: Vec<PathBuf>,
}

impl Authorities {
    /// The system's, as this process sees them, and those in a PEM file.
    pub fn new(ca_file: Option<&Path>) -> Result<Self> {
        let dirs = env::var_os("SSL_CERT_DIR").unwrap_or_default();
        Ok(Self {
            added: ca_file.map(Self::read).transpose()?.unwrap_or_default(),
            file: env::var_os("SSL_CERT_FILE").and_then(|path| absolute(path).ok()),
            dirs: env::split_paths(&dirs).filter_map(|path| absolute(path).ok()).collect(),
        })
    }

    /// Any key beside the certificates is left behind.
    fn read(path: &Path) -> Result<String> {
        let failure = || format!("cannot use the CA file `{}`", path.display());
        let content = fs::read(path).with_context(failure)?;
        let content = content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&content);
        let found: Vec<_> = CertificateDer::pem_slice_iter(content)
            .collect::<Result<_, _>>()
            .map_err(|error| Error::invalid(failure()).with_cause(error))?;
        match found.is_empty() {
            false => Ok(found.iter().map(|it| to_pem(it)).collect()),
            true => Err(Error::invalid(failure())
                .with_cause("it holds no PEM certificate")
                .with_hint("`openssl x509 -inform der -in FILE` converts a binary one")),
        }
    }

    /// Those besides the system's, as PEM.
    pub fn added(&self) -> &str {
        &self.added
    }

    /// All of them.
    pub fn all(&self) -> Vec<CertificateDer<'static>> {
        let mut all =
            Vec::from_iter(CertificateDer::pem_slice_iter(self.added.as_bytes()).flatten());
        if self.file.is_none() && self.dirs.is_empty() {
            all.extend(load_native_certs().certs);
        }
        all.extend(load_certs_from_paths(self.file.as_deref(), None).certs);
        all.extend(self.dirs.iter().flat_map(|dir| load_certs_from_paths(None, Some(dir)).certs));
        all
    }

    /// All of them, as PEM.
    pub fn bundle(&self) -> String {
        self.all().iter().map(|it| to_pem(it)).collect()
    }

    /// The cryptography of all of pinfold's TLS.
    pub fn crypto() -> Arc<CryptoProvider> {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is far smaller")]
        Arc::new(rustls::crypto::ring::default_provider())
    }
}

pub(crate) fn to_pem(certificate: &[u8]) -> String {
    let lines = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n");
    format!("-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n", String::from_iter(lines))
}
