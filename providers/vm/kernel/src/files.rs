//! A kernel and its modules as they lie on disk, before they are stored.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use lzma_rust2::XzReader;
use pinfold_core::{Context, Digest, Error, Result};
use pinfold_image::{Hasher, decompress, digest_of};

use crate::image;

/// What the kernel's build wrote and `depmod` reads. The other indexes are made anew.
const LISTS: [&str; 3] = ["modules.builtin", "modules.builtin.modinfo", "modules.order"];
const GIVE_MODULES: &str = "give `--modules` the `lib/modules/RELEASE` directory of that kernel";

pub(crate) struct Files {
    pub(crate) release: String,
    image: PathBuf,
    /// The path that each file gets among the stored modules, and where it is now.
    modules: BTreeMap<PathBuf, PathBuf>,
}

/// The name to store a file under, if it is one to keep.
fn stored_name(name: &str) -> Option<&str> {
    let plain = [".xz", ".zst", ".gz"].iter().find_map(|end| name.strip_suffix(end));
    Some(plain.unwrap_or(name)).filter(|plain| plain.ends_with(".ko") || LISTS.contains(plain))
}

/// A link to a file counts as that file, and one to a directory is left out.
fn walk(dir: &Path, stored: &Path, found: &mut BTreeMap<PathBuf, PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    // Of `a.ko` and `a.ko.xz`, the same one must win each time.
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let (name, path) = (entry.file_name(), entry.path());
        if entry.file_type()?.is_dir() {
            if name != "build" && name != "source" {
                walk(&path, &stored.join(name), found)?;
            }
        } else if let Some(name) = name.to_str().and_then(stored_name)
            && path.is_file()
        {
            found.entry(stored.join(name)).or_insert(path);
        }
    }
    Ok(())
}

/// The release that `dir` is named for, and the files in it.
fn open_modules(dir: &Path) -> Result<(String, BTreeMap<PathBuf, PathBuf>)> {
    let cannot_read = || format!("cannot read the modules in `{}`", dir.display());
    let refuse = |cause: &str| {
        Error::invalid(format!("`{}` is not a kernel's directory of modules", dir.display()))
            .with_cause(cause)
            .with_hint(GIVE_MODULES)
    };
    let real = dir.canonicalize().with_context(cannot_read)?;
    let name = real.file_name().and_then(|name| name.to_str());
    let release = name.filter(|name| image::is_release(name));
    let release = release.ok_or_else(|| refuse("its name is not a release, such as `6.12.0`"))?;
    let mut found = BTreeMap::new();
    walk(&real, Path::new(""), &mut found).with_context(cannot_read)?;
    match found.is_empty() {
        true => Err(refuse("it holds neither modules nor `modules.builtin`")),
        false => Ok((release.to_owned(), found)),
    }
}

/// Neither busybox nor every kernel can undo every compression, and under emulation it is slow.
fn copy_decompressed(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::open(from)?;
    let mut input: Box<dyn Read> = match from.extension().is_some_and(|end| end == "xz") {
        true => Box::new(XzReader::new(BufReader::new(file), true)),
        false => decompress(file)?,
    };
    io::copy(&mut input, &mut File::create(to)?).map(drop)
}

impl Files {
    pub(crate) fn open(image: &Path, modules: Option<&Path>) -> Result<Self> {
        let (release, modules) =
            match (image::release(image)?, modules.map(open_modules).transpose()?) {
                (Some(stated), Some((named, _))) if stated != named => {
                    let message =
                        format!("the kernel is {stated}, but the modules are for {named}");
                    return Err(Error::invalid(message).with_hint(GIVE_MODULES));
                }
                (_, Some(modules)) => modules,
                (Some(stated), None) => (stated, BTreeMap::new()),
                (None, None) => {
                    let message = format!("`{}` does not state its release", image.display());
                    return Err(Error::invalid(message).with_hint(GIVE_MODULES));
                }
            };
        Ok(Self { release, image: image.to_owned(), modules })
    }

    pub(crate) fn has_modules(&self) -> bool {
        !self.modules.is_empty()
    }

    /// Covers names and contents, but not where the files came from.
    pub(crate) fn digest(&self) -> Result<Digest> {
        let mut hasher = Hasher::default();
        let modules = self.modules.iter().map(|(name, path)| (name.as_path(), path));
        for (name, path) in modules.chain([(Path::new(&self.release), &self.image)]) {
            let content =
                fs::read(path).with_context(|| format!("cannot read `{}`", path.display()))?;
            hasher.update(name.as_os_str().as_encoded_bytes());
            hasher.update(format!("\0{}", digest_of(content)).as_bytes());
        }
        Ok(hasher.digest())
    }

    pub(crate) fn copy(&self, image: &Path, modules: &Path) -> Result<()> {
        let cannot_copy = |path: &Path| format!("cannot copy `{}`", path.display());
        fs::copy(&self.image, image).with_context(|| cannot_copy(&self.image))?;
        self.modules.iter().try_for_each(|(name, path)| {
            copy_decompressed(path, &modules.join(name)).with_context(|| cannot_copy(path))
        })
    }
}
