//! From a source to the current kernel.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use pinfold_image::digest_of;

use crate::apt::Packages;
use crate::files::Files;
use crate::program::Program;
use crate::store::{FORMAT, Record, Store};
use crate::{IMAGE, Kernel, MODULES, Source, boot, distribution};

const CANNOT_STORE: &str = "cannot store the kernel";

/// A source, looked at just closely enough to tell whether it has been prepared before.
pub(crate) enum Found {
    Packages(Packages),
    Files(Files),
}

impl Found {
    fn digest(&self) -> Result<Digest> {
        match self {
            Self::Packages(packages) => Ok(packages.digest()),
            Self::Files(files) => files.digest(),
        }
    }

    /// Fills the new directory `built`.
    fn build(self, built: &Path, scratch: &Path, progress: &dyn Fn(&str)) -> Result<()> {
        // Looked for first, so that nobody waits for a download only to hear that it is missing.
        let depmod = match &self {
            Self::Files(files) if !files.has_modules() => None,
            _ => Some(Program::find("depmod", "kmod")?),
        };
        let files = match self {
            Self::Packages(packages) => packages.fetch(scratch, progress)?,
            Self::Files(files) => files,
        };
        progress(&format!("preparing Linux {}", files.release));
        let modules = built.join(MODULES).join(&files.release);
        fs::create_dir_all(&modules).context(CANNOT_STORE)?;
        files.copy(&built.join(IMAGE), &modules)?;
        let boot = match depmod {
            Some(depmod) => {
                index(depmod, &built.join(MODULES), &files.release, scratch)?;
                boot::modules(&modules, &files.release)?
            }
            None => Vec::new(),
        };
        Record { format: FORMAT, release: files.release, boot }.write(built).context(CANNOT_STORE)
    }
}

/// Writes the indexes that we, kmod and busybox find modules by.
fn index(depmod: Program, modules: &Path, release: &str, scratch: &Path) -> Result<()> {
    // It looks in `lib/modules` or `usr/lib/modules` under its base, as it was configured.
    let base = scratch.join("depmod");
    for lib in [base.join("lib"), base.join("usr/lib")] {
        fs::create_dir_all(&lib).context(CANNOT_STORE)?;
        symlink(modules, lib.join("modules")).context(CANNOT_STORE)?;
    }
    let run = depmod.run(|command| command.arg("-b").arg(&base).arg(release));
    run.map(drop).context("cannot index the kernel's modules")
}

impl Kernel {
    /// Stores the kernel of `source` in `home`, unless it is there already, and makes it current.
    ///
    /// Whenever this is killed, the current kernel is whole: the old one or the new. Older kernels
    /// stay, since running machines and saved memory use their modules.
    pub fn prepare(home: &Path, source: &Source, progress: &dyn Fn(&str)) -> Result<Self> {
        if ARCH != "x86_64" {
            let message = format!("the vm provider needs an x86_64 machine, and this is {ARCH}");
            return Err(
                Error::new(ErrorKind::Unsupported, message).with_hint("use the native provider")
            );
        }
        let found = match source {
            Source::Distribution => distribution::find()?,
            Source::Own { image, modules } => Found::Files(Files::open(image, modules.as_deref())?),
        };
        let id = digest_of(format!("{FORMAT} {}", found.digest()?)).short().to_owned();
        let store = Store::lock(home, progress)
            .with_context(|| format!("cannot keep kernels in `{}`", home.display()))?;
        if !matches!(Self::by_id(home, &id), Ok(Some(kernel)) if kernel.image().exists()) {
            let draft = store.draft().context(CANNOT_STORE)?;
            let built = draft.path().join("kernel");
            found.build(&built, draft.path(), progress)?;
            store.add(&built, &id).context(CANNOT_STORE)?;
        }
        store.make_current(&id).context(CANNOT_STORE)?;
        Self::by_id(home, &id)?.ok_or_else(|| Error::new(ErrorKind::Io, CANNOT_STORE))
    }
}
