//! A bound on the memory of a plan, which variables can make far larger than its Dockerfile.

use std::fmt::{self, Debug, Write};
use std::sync::Arc;

use pinfold_core::{Error, ErrorKind, Result};
use pinfold_dockerfile::Variables;

const MAX_PLAN: usize = 16 << 20;
/// About what a variable takes besides its text.
const PER_VARIABLE: usize = 128;

#[derive(Default)]
pub(super) struct Budget {
    spent: usize,
    /// The latest that were counted. Steps share them until one changes.
    variables: Arc<Variables>,
}

impl Budget {
    /// Counts a value by the length of its text.
    pub(super) fn count(&mut self, value: &impl Debug) -> Result<()> {
        write!(self, "{value:?}").map_err(|_| {
            Error::new(ErrorKind::LimitReached, "the build takes over 16 MiB once it is expanded")
                .with_hint("use fewer or shorter variables, and set them together")
        })
    }

    pub(super) fn count_variables(&mut self, variables: &Arc<Variables>) -> Result<()> {
        if Arc::ptr_eq(&self.variables, variables) {
            return Ok(());
        }
        self.variables = variables.clone();
        self.spent += variables.len() * PER_VARIABLE;
        self.count(variables)
    }
}

impl Write for Budget {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.spent += text.len();
        if self.spent > MAX_PLAN { Err(fmt::Error) } else { Ok(()) }
    }
}
