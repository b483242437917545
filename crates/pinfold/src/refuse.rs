//! The one place where a request is held against a provider's capabilities.

use pinfold_core::{Error, ErrorKind, Need, Result, Spec, text};

use crate::registry::{Backend, Registry};

impl Registry {
    /// Refuses a spec that `backend` would not honour in full.
    pub(crate) fn admit(&self, backend: &Backend, spec: &Spec) -> Result<()> {
        spec.validate()?;
        let known = backend.provider.capabilities().options;
        if let Some(key) = spec.options.keys().find(|key| !known.contains(&key.as_str())) {
            return Err(text::unknown(
                &format!("{} option", backend.name),
                key,
                known.iter().copied(),
            ));
        }
        self.require(backend, spec.demands())
    }

    /// Refuses unless `backend` meets every need, and names the providers that would.
    pub(crate) fn require(
        &self,
        backend: &Backend,
        needs: impl IntoIterator<Item: Into<Need>>,
    ) -> Result<()> {
        let needs: Vec<Need> = needs.into_iter().map(Into::into).collect();
        let capabilities = backend.provider.capabilities();
        let Some(unmet) = needs.iter().find(|need| !capabilities.meets(**need)) else {
            return Ok(());
        };

        let is_able =
            |other: Backend| needs.iter().all(|need| other.provider.capabilities().meets(*need));
        let able: Vec<&str> =
            self.names().filter(|name| self.open(name).is_ok_and(is_able)).collect();
        let others = match able.as_slice() {
            [] => "no other provider here offers it".to_owned(),
            names => format!(
                "these providers offer it: {}; choose one with `--provider`",
                names.join(", ")
            ),
        };
        let error = Error::new(
            ErrorKind::Unsupported,
            format!("the {} provider cannot give `{unmet}`", backend.name),
        );
        Err(match unmet {
            Need::Isolation(_) => error
                .with_cause(format!("its isolation is `{}`", capabilities.isolation))
                .with_hint(others),
            Need::Feature(feature) => match capabilities.shortfalls.get(feature) {
                Some(shortfall) => error
                    .with_cause(&shortfall.reason)
                    .with_hint(format!("{}\n{others}", shortfall.fix)),
                None => error.with_hint(others),
            },
        })
    }
}
