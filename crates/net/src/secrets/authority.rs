//! The certificate authority that one sandbox, and nothing else, trusts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pinfold_core::{Error, ErrorKind, HostName, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::trust::to_pem;
use crate::{Authorities, lock};

const MAX_REMEMBERED: usize = 256;

/// Signs for the hosts of one sandbox's secrets.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    configs: Mutex<HashMap<HostName, Arc<ServerConfig>>>,
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, "cannot make a certificate").with_cause(cause)
}

/// Strict clients, such as Python 3.13, want every extension that is set here.
fn params(common_name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts).map_err(failure)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (date_time_ymd(2000, 1, 1), date_time_ymd(2099, 1, 1));
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

impl Authority {
    /// A new key, to store. Programs that run on after a gateway's death go on trusting it.
    pub fn new_key() -> Result<Vec<u8>> {
        Ok(KeyPair::generate().map_err(failure)?.serialize_der())
    }

    /// The authority with this key.
    pub fn new(key: &[u8]) -> Result<Self> {
        let key = KeyPair::try_from(key).map_err(failure)?;
        let mut params = params("pinfold gateway", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let pem = to_pem(params.self_signed(&key).map_err(failure)?.der());
        Ok(Self { issuer: Issuer::new(params, key), pem, configs: Mutex::default() })
    }

    /// Its certificate.
    pub fn as_pem(&self) -> &str {
        &self.pem
    }

    pub(super) fn config_for(&self, name: &HostName) -> Result<Arc<ServerConfig>> {
        let mut configs = lock(&self.configs);
        if let Some(config) = configs.get(name) {
            return Ok(config.clone());
        }
        let mut params = params("pinfold secret host", vec![name.to_string()])?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(failure)?;
        let chain = vec![params.signed_by(&key, &self.issuer).map_err(failure)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(Authorities::crypto())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(failure)?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        if configs.len() >= MAX_REMEMBERED {
            configs.clear();
        }
        Ok(configs.entry(name.clone()).or_insert(config.into()).clone())
    }
}
