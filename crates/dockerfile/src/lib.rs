//! Dockerfiles as BuildKit reads them. Nothing here touches a file or a sandbox.
//!
//! [`Dockerfile::parse`] splits a file into stages of [`Statement`]s. What a statement means depends
//! on the variables before it, and so on the base image: [`Statement::evaluate`] takes those and
//! gives an [`Instruction`].

mod chmod;
mod copy;
mod expand;
mod file;
mod glob;
mod ignore;
mod instruction;
mod lines;
mod run;
mod statement;
mod words;

use pinfold_core::{Error, ErrorKind};

pub use chmod::Chmod;
pub use copy::{Source, Transfer};
pub use expand::{MAX_VARIABLES, Variables};
pub use file::{Base, Dockerfile, Stage};
pub use glob::{Glob, clean};
pub use ignore::Patterns;
pub use instruction::{CommandLine, Healthcheck, Instruction};
pub use lines::MAX_FILE;
pub use run::{Cache, Mount, MountKind, Run, Sharing};
pub use statement::{Place, Statement};

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{what} is not supported"))
}

fn over_limit(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::LimitReached, message)
}
