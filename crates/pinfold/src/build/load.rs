//! Reading the Dockerfile and its `.dockerignore`.
//!
//! Only a file that the caller named is opened as it is. The others are as hostile as the context.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use pinfold_core::{Context as _, Error, ErrorKind, Result};
use pinfold_dockerfile::{Dockerfile, MAX_FILE, Patterns};
use pinfold_tree::tar::Kind;

use super::context::Context;
use super::tree::{Tree, locate, resolve};
use super::{Build, Recipe};

const DEFAULT_FILES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
const IGNORE: &str = "dockerignore";

/// A file's content, and what errors call it.
struct Text {
    name: String,
    content: Vec<u8>,
}

impl Text {
    fn new(path: &Path) -> Self {
        let name = path.strip_prefix(".").unwrap_or(path).display().to_string();
        Self { name, content: Vec::new() }
    }

    fn failure(&self) -> String {
        format!("cannot read `{}`", self.name)
    }

    fn fill(&mut self, input: io::Result<impl Read>) -> Result<()> {
        let read = input.and_then(|it| it.take(MAX_FILE as u64 + 1).read_to_end(&mut self.content));
        read.map(drop).with_context(|| self.failure())
    }
}

impl Build {
    pub(super) fn load(&self) -> Result<(Dockerfile, Context)> {
        let context = Context::open(&self.context)?;
        let inside = |name: &Path| confined(&context, name, &self.context.join(name));
        let (text, own) = match &self.recipe {
            Recipe::Content(content) => {
                (Text { name: DEFAULT_FILES[0].into(), content: content.clone() }, None)
            }
            Recipe::File(path) => {
                let mut text = Text::new(path);
                text.fill(File::open(path))?;
                (text, self.beside(&context, &path.with_added_extension(IGNORE))?)
            }
            Recipe::InContext => {
                let mut names = DEFAULT_FILES.into_iter().map(Path::new);
                let found = names.find_map(|name| Some((name, inside(name).transpose()?)));
                let (name, text) = found.ok_or_else(|| {
                    let failure = Text::new(&self.context.join(DEFAULT_FILES[0])).failure();
                    Error::new(ErrorKind::NotFound, failure)
                        .with_cause("there is no such file")
                        .with_hint("name the Dockerfile with `-f`")
                })?;
                (text?, inside(&name.with_added_extension(IGNORE))?)
            }
        };
        let dockerfile = Dockerfile::parse(&text.name, &text.content)?;
        let ignored = match own {
            None => inside(".dockerignore".as_ref())?,
            own => own,
        };
        let ignored = ignored.map(|it| Patterns::parse(&it.name, &it.content)).transpose()?;
        Ok((dockerfile, context.ignoring(ignored.unwrap_or_default())))
    }

    /// Reads a file beside a named one, confined to the context or else to its own directory.
    fn beside(&self, context: &Context, path: &Path) -> Result<Option<Text>> {
        let Some(name) = path.file_name().filter(|_| path.symlink_metadata().is_ok()) else {
            return Ok(None);
        };
        let real = |path: &Path| {
            path.canonicalize().with_context(|| format!("cannot read `{}`", path.display()))
        };
        let dir = real(&path.with_file_name("."))?;
        match dir.strip_prefix(real(&self.context)?) {
            Ok(within) => confined(context, &within.join(name), path),
            Err(_) => confined(&Context::open(&dir)?, name.as_ref(), path),
        }
    }
}

/// Reads `path` in `root`, if there is such a name. Errors call it `shown`.
fn confined(root: &Context, path: &Path, shown: &Path) -> Result<Option<Text>> {
    if locate(root, path)?.is_none() {
        return Ok(None);
    }
    let (found, mut text) = (resolve(root, path)?, Text::new(shown));
    // To take it for missing would copy all that it was meant to hide.
    if found.missing > 0 {
        return Err(Error::invalid(text.failure())
            .with_cause("it is a link that leads to nothing inside the context")
            .with_hint("put the file itself there"));
    }
    root.read(&found.path, &|_| false, &mut |member, content| match member.kind {
        Kind::File(_) => text.fill(Ok(content)),
        _ => Err(Error::invalid(text.failure()).with_cause("it is not a regular file")),
    })?;
    Ok(Some(text))
}
