//! The text indexes that `depmod` writes.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use crate::pattern::{matches, module_name, same};

/// An index that is read at its first use. One that is missing is empty.
#[derive(Debug)]
struct Text {
    path: PathBuf,
    content: OnceLock<String>,
}

impl Text {
    fn lines(&self) -> io::Result<impl Iterator<Item = &str>> {
        if let Some(content) = self.content.get() {
            return Ok(content.lines());
        }
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        Ok(self.content.get_or_init(|| String::from_utf8_lossy(&bytes).into_owned()).lines())
    }

    /// What follows the pattern, on each line `KEYWORD PATTERN ...` whose pattern matches `name`.
    fn rules(&self, keyword: &str, name: &str) -> io::Result<impl Iterator<Item = &str>> {
        let rules = self.lines()?.filter_map(move |line| line.strip_prefix(keyword));
        let rules = rules.filter_map(|rule| rule.trim_start().split_once(' '));
        Ok(rules.filter(move |(pattern, _)| matches(pattern, name)).map(|(_, rest)| rest.trim()))
    }
}

/// A line of `modules.dep`.
struct Module<'a> {
    file: &'a str,
    /// All the files that it needs, directly or not, with the one to load first at the end.
    needs: &'a str,
}

#[derive(Default)]
struct Order<'a> {
    entered: Vec<&'a str>,
    files: Vec<&'a str>,
}

/// A `/lib/modules/RELEASE` directory.
///
/// The kernel starts a new helper for each module that it wants, perhaps under slow emulation. So
/// nothing is parsed ahead, and an index is read only if the answer depends on it.
#[derive(Debug)]
pub struct Index {
    dir: PathBuf,
    dep: Text,
    alias: Text,
    softdep: Text,
    builtin: Text,
}

impl Index {
    /// Fails if `dir` is missing.
    pub fn open(dir: &Path) -> io::Result<Self> {
        fs::metadata(dir)?;
        let text = |name| Text { path: dir.join(name), content: OnceLock::new() };
        Ok(Self {
            dir: dir.to_owned(),
            dep: text("modules.dep"),
            alias: text("modules.alias"),
            softdep: text("modules.softdep"),
            builtin: text("modules.builtin"),
        })
    }

    /// The files to load for a module's name or alias, each after its dependencies and soft
    /// pre-dependencies. There are none for what is built in, and an unknown name is
    /// [`io::ErrorKind::NotFound`].
    pub fn files(&self, name: &str) -> io::Result<Vec<PathBuf>> {
        let modules = self.resolve(name)?;
        if modules.is_empty() && !self.builtin.lines()?.any(|file| same(module_name(file), name)) {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("no module `{name}`")));
        }
        let mut order = Order::default();
        modules.iter().try_for_each(|module| self.visit(module, &mut order))?;
        Ok(order.files.iter().map(|file| self.dir.join(file)).collect())
    }

    fn named(&self, name: &str) -> io::Result<Option<Module<'_>>> {
        let mut lines = self.dep.lines()?.filter_map(|line| line.split_once(':'));
        let found = lines.find(|(file, _)| same(module_name(file), name));
        Ok(found.map(|(file, needs)| Module { file, needs }))
    }

    /// The module of that name, or else all that have it as an alias.
    fn resolve(&self, name: &str) -> io::Result<Vec<Module<'_>>> {
        if let Some(module) = self.named(name)? {
            return Ok(vec![module]);
        }
        self.alias.rules("alias ", name)?.filter_map(|name| self.named(name).transpose()).collect()
    }

    /// The modules that `module` asks to have loaded first, though it uses no symbol of theirs.
    fn soft_needs(&self, module: &Module) -> io::Result<Vec<Module<'_>>> {
        let mut modules = Vec::new();
        for rule in self.softdep.rules("softdep ", module_name(module.file))? {
            let mut before = false;
            for word in rule.split_ascii_whitespace() {
                match word {
                    "pre:" | "post:" => before = word == "pre:",
                    name if before => modules.extend(self.resolve(name)?),
                    _ => {}
                }
            }
        }
        Ok(modules)
    }

    fn visit<'a>(&'a self, module: &Module<'a>, order: &mut Order<'a>) -> io::Result<()> {
        if order.entered.contains(&module.file) {
            return Ok(());
        }
        order.entered.push(module.file);
        let needs = module.needs.split_ascii_whitespace().rev();
        for file in needs.clone() {
            if let Some(needed) = self.named(module_name(file))? {
                self.visit(&needed, order)?;
            }
        }
        self.soft_needs(module)?.iter().try_for_each(|wanted| self.visit(wanted, order))?;
        // In a cycle, a hard dependency may still be waiting for this module. It goes first anyway.
        for file in needs.chain([module.file]) {
            if !order.files.contains(&file) {
                order.files.push(file);
            }
        }
        Ok(())
    }
}
