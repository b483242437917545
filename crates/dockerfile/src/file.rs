//! A whole Dockerfile, as stages.

use pinfold_core::{Error, Result};

use crate::expand::Expander;
use crate::{Statement, Variables, lines, over_limit, words};

const MAX_STAGES: usize = 128;

/// A parsed Dockerfile.
#[derive(Clone, Debug)]
pub struct Dockerfile {
    /// The `ARG`s before the first `FROM`.
    pub globals: Vec<Statement>,
    /// Its stages. There is at least one.
    pub stages: Vec<Stage>,
}

/// A `FROM`, and what follows it up to the next.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Its name, in lower case.
    pub name: Option<String>,
    /// Its `FROM`.
    pub from: Statement,
    /// The rest of it.
    pub body: Vec<Statement>,
}

/// What a `FROM` names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    /// An image, or an earlier stage.
    pub name: String,
    /// The platform that it asks for.
    pub platform: Option<String>,
}

impl Dockerfile {
    /// Parses the content of a file. Errors call it `file`.
    pub fn parse(file: &str, content: &[u8]) -> Result<Self> {
        let mut parsed = Self { globals: Vec::new(), stages: Vec::new() };
        for statement in lines::statements(file, &lines::decode(file, content)?)? {
            let place = statement.place.clone();
            parsed.add(statement).map_err(|error| place.blame(error))?;
        }
        match parsed.stages.is_empty() {
            true => Err(Error::invalid(format!("`{file}` has no FROM instruction"))),
            false => Ok(parsed),
        }
    }

    /// The index of the stage with this name.
    pub fn stage(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_ascii_lowercase());
        self.stages.iter().position(|stage| stage.name == name)
    }

    fn add(&mut self, statement: Statement) -> Result<()> {
        match (statement.keyword, self.stages.last_mut()) {
            ("from", _) => {
                let name = stage_name(&statement.arguments)?;
                if let Some(name) = name.as_ref().filter(|name| self.stage(name).is_some()) {
                    return Err(Error::invalid(format!("an earlier stage is named `{name}` too")));
                }
                if self.stages.len() == MAX_STAGES {
                    return Err(over_limit(format!("over {MAX_STAGES} stages")));
                }
                self.stages.push(Stage { name, from: statement, body: Vec::new() });
            }
            (_, Some(stage)) => stage.body.push(statement),
            ("arg", None) => self.globals.push(statement),
            _ => return Err(Error::invalid("only ARG can come before the first FROM")),
        }
        Ok(())
    }
}

fn stage_name(arguments: &str) -> Result<Option<String>> {
    let is_valid = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match arguments.split_whitespace().collect::<Vec<_>>()[..] {
        [_] => Ok(None),
        [_, word, name] if word.eq_ignore_ascii_case("as") => match is_valid(name) {
            true => Ok(Some(name.to_ascii_lowercase())),
            false => Err(Error::invalid(format!("`{name}` cannot name a stage"))
                .with_hint("use letters, digits, `-`, `_` or `.`, starting with a letter")),
        },
        _ => Err(Error::invalid("write `FROM IMAGE` or `FROM IMAGE AS NAME`")),
    }
}

impl Stage {
    /// What it starts from, given the global arguments.
    pub fn base(&self, globals: &Variables) -> Result<Base> {
        let expander = Expander::new(globals, self.from.escape);
        let written = words::head(&self.from.arguments).0;
        let base = expander.word(written).and_then(|name| match name.is_empty() {
            true => Err(Error::invalid(format!("`{written}` names no image")).with_hint(
                "declare its ARG before the first FROM, with a default or `--build-arg`",
            )),
            false => Ok(Base { name, platform: self.from.value("platform", &expander)? }),
        });
        base.map_err(|error| self.from.place.blame(error))
    }
}
