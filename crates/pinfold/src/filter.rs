use pinfold_core::{Result, SandboxInfo, State};

use crate::Client;

/// Which sandboxes to list. The default is all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Filter {
    /// Labels that each must have, with this value if one is given.
    pub labels: Vec<(String, Option<String>)>,
    /// If there are any, it must be in one of these states.
    pub states: Vec<State>,
    /// Its provider, by name or alias.
    pub provider: Option<String>,
}

impl Client {
    /// Describes the sandboxes that pass `filter`, oldest first.
    pub async fn list_where(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        let backend =
            filter.provider.as_deref().map(|name| self.backend(Some(name))).transpose()?;
        let passes = |info: &SandboxInfo| {
            let has_label = |(key, wanted): &(String, Option<String>)| {
                info.spec.labels.get(key).is_some_and(|value| wanted.iter().all(|it| it == value))
            };
            filter.labels.iter().all(has_label)
                && (filter.states.is_empty() || filter.states.contains(&info.state))
                && backend.iter().all(|backend| backend.name == info.provider)
        };
        Ok(self.list().await?.into_iter().filter(passes).collect())
    }
}
