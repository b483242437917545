//! `COPY` and `ADD`.

use pinfold_core::{Error, Result};

use crate::expand::Expander;
use crate::lines::Heredoc;
use crate::{Chmod, Patterns, Statement, unsupported};

/// A `COPY` or an `ADD`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transfer {
    /// What to copy.
    pub sources: Vec<Source>,
    /// Where to, as written.
    pub destination: String,
    /// The stage or image that has the sources, if not the context.
    pub from: Option<String>,
    /// Their new owner, as `USER[:GROUP]`.
    pub chown: Option<String>,
    /// Their new mode.
    pub chmod: Option<Chmod>,
    /// What to leave out of a directory.
    pub exclude: Patterns,
    /// Whether each source keeps its directories, from the root or from a `/./`.
    pub parents: bool,
    /// Whether a tar archive is unpacked.
    pub unpack: bool,
    /// Whether the destination takes the owner and mode of a source directory, as a mount does.
    pub with_root: bool,
}

/// Something to copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A path, which may have wildcards.
    Path(String),
    /// A here-document.
    Inline {
        /// Its delimiter, which names it in a directory.
        name: String,
        /// Its text.
        content: String,
    },
}

impl Transfer {
    pub(crate) fn new(statement: &Statement, expander: &Expander<'_>) -> Result<Self> {
        let words = statement.list()?;
        let mut heredocs = statement.heredocs.iter();
        let (destination, sources) = match words.split_last() {
            Some((last, rest @ [_, ..])) if Heredoc::opened_by(last).is_none() => (last, rest),
            _ => return Err(Error::invalid("give one or more sources, and then a destination")),
        };
        let source = |word: &String| match Heredoc::opened_by(word).and_then(|_| heredocs.next()) {
            Some(heredoc) => {
                let content = heredoc.content();
                let content = if heredoc.expands { expander.document(&content)? } else { content };
                Ok(Source::Inline { name: heredoc.name.clone(), content })
            }
            None => local(expander.word(word)?).map(Source::Path),
        };
        let sources = sources.iter().map(source).collect::<Result<_>>()?;
        if statement.values("checksum").next().is_some()
            || statement.switch("keep-git-dir")?.is_some()
        {
            return Err(Error::invalid("`--checksum` and `--keep-git-dir` are for remote sources"));
        }
        // It lets Docker reuse a layer on another base. Like Docker's own fallback, we copy anew.
        statement.switch("link")?;
        let exclude: Result<Vec<_>> =
            statement.values("exclude").map(|it| expander.word(it)).collect();
        Ok(Self {
            sources,
            destination: expander.word(destination)?,
            from: statement.value("from", expander)?,
            chown: statement.value("chown", expander)?,
            chmod: statement.value("chmod", expander)?.map(|mode| mode.parse()).transpose()?,
            exclude: Patterns::new(exclude?.iter().map(String::as_str))?,
            parents: statement.switch("parents")?.unwrap_or(false),
            unpack: statement.switch("unpack")?.unwrap_or(statement.keyword == "add"),
            with_root: false,
        })
    }
}

fn local(source: String) -> Result<String> {
    match ["http://", "https://", "git://", "ssh://", "git@"]
        .iter()
        .any(|it| source.starts_with(it))
    {
        true => Err(unsupported("a URL or a git repository as a source")
            .with_cause("only RUN has a network")
            .with_hint("fetch it in a RUN, or download it into the context")),
        false => Ok(source),
    }
}
