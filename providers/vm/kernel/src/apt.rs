//! Kernel packages, fetched and unpacked without being installed.

use std::path::Path;
use std::{fs, io};

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use pinfold_image::digest_of;

use crate::files::Files;
use crate::program::Program;
use crate::{USE_OWN, distribution};

/// The packages that a kernel may be split into. Its release follows each of these.
const PARTS: [&str; 4] = ["linux-image-", "linux-binary-", "linux-modules-", "linux-base-"];

#[derive(Debug)]
struct Package {
    name: String,
    version: String,
    /// What apt checks the download against.
    sha256: String,
}

/// The packages that hold one kernel and its modules.
#[derive(Debug)]
pub(crate) struct Packages(Vec<Package>);

fn field<'a>(stanza: &'a str, name: &str) -> &'a str {
    let value = stanza.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_default().trim()
}

/// The parts of a kernel that a package depends on, each as `NAME` or `NAME=VERSION`.
fn parts(stanza: &str) -> impl Iterator<Item = String> {
    field(stanza, "Depends").split(',').filter_map(|choices| {
        let mut words = choices.split('|').next()?.split_whitespace();
        let name = words.next()?;
        let release = PARTS.iter().find_map(|part| name.strip_prefix(part))?;
        let wanted = match (words.next(), words.next()) {
            (Some("(="), Some(version)) => format!("{name}={}", version.trim_end_matches(')')),
            _ => name.to_owned(),
        };
        release.starts_with(|first: char| first.is_ascii_digit()).then_some(wanted)
    })
}

/// Mirrors drop a kernel soon after the next one is out, so old lists are the usual cause.
fn unavailable(message: String, cause: io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, message)
        .with_cause(cause)
        .with_hint(format!("run `sudo apt-get update` and try again,\nor {USE_OWN}"))
}

impl Packages {
    /// Follows the dependencies of the package `meta` in apt's lists, without using the network.
    pub(crate) fn resolve(meta: &str) -> Result<Self> {
        let apt = Program::find("apt-cache", "apt")?;
        let show =
            |name: &str| apt.run(|command| command.args(["show", "--no-all-versions", name]));
        Self::follow(meta, show)
            .map_err(|cause| unavailable(format!("cannot find the package `{meta}`"), cause))
    }

    fn follow(meta: &str, show: impl Fn(&str) -> io::Result<String>) -> io::Result<Self> {
        let mut wanted: Vec<_> = parts(&show(meta)?).collect();
        let mut packages = Vec::<Package>::new();
        while let Some(next) = wanted.pop() {
            let stanza = show(&next)?;
            let [name, version, sha256] =
                ["Package", "Version", "SHA256"].map(|name| field(&stanza, name).to_owned());
            if name.is_empty() {
                return Err(io::Error::other(format!("apt does not list `{next}`")));
            }
            if !packages.iter().any(|known| known.name == name) {
                packages.push(Package { name, version, sha256 });
                wanted.extend(parts(&stanza));
            }
        }
        match packages.is_empty() {
            true => Err(io::Error::other("apt lists no kernel for it")),
            false => Ok(Self(packages)),
        }
    }

    /// Stands for their content, and is known before any download.
    pub(crate) fn digest(&self) -> Digest {
        let line = |Package { name, version, sha256 }: &_| format!("{name} {version} {sha256}\n");
        digest_of(self.0.iter().map(line).collect::<String>())
    }

    pub(crate) fn fetch(&self, scratch: &Path, progress: &dyn Fn(&str)) -> Result<Files> {
        let (apt, dpkg) = (Program::find("apt-get", "apt")?, Program::find("dpkg-deb", "dpkg")?);
        let root = scratch.join("unpacked");
        for Package { name, version, .. } in &self.0 {
            progress(&format!("downloading {name} {version}"));
            let (dir, exact) = (scratch.join(name), format!("{name}={version}"));
            fs::create_dir(&dir)
                .and_then(|()| apt.run(|apt| apt.args(["download", &exact]).current_dir(&dir)))
                .map_err(|cause| unavailable(format!("cannot download `{name}`"), cause))?;
            let unpack = || {
                fs::read_dir(&dir)?.try_for_each(|file| {
                    let file = file?.path();
                    dpkg.run(|dpkg| dpkg.arg("--extract").arg(&file).arg(&root)).map(drop)
                })
            };
            unpack().with_context(|| format!("cannot unpack `{name}`"))?;
        }
        distribution::unpacked(&root).unwrap_or_else(|| {
            let message = "the distribution's packages hold no kernel where one was expected";
            Err(Error::new(ErrorKind::Unavailable, message).with_hint(USE_OWN))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Resolves the first of `lists`, which pair what apt is asked for with its dependencies.
    fn follow(lists: &[(&str, &str)]) -> io::Result<Vec<String>> {
        let show = |asked: &str| {
            let found = lists.iter().find(|(name, _)| *name == asked);
            Ok(found.map_or(String::new(), |(_, depends)| {
                let (name, version) = asked.split_once('=').unwrap_or((asked, "1"));
                format!("Package: {name}\nVersion: {version}\nDepends: {depends}\n")
            }))
        };
        Ok(Packages::follow(lists[0].0, show)?.0.into_iter().map(|found| found.name).collect())
    }

    #[test]
    fn the_parts_of_a_split_kernel_are_followed_and_nothing_else() {
        let (image, modules) = ("linux-image-6.8.0-1-generic", "linux-modules-6.8.0-1-generic");
        let ubuntu = [
            ("linux-image-virtual", image),
            (image, &format!("kmod, linux-base (>= 4.5), {modules}")),
            (modules, &format!("{image} | linux-image-unsigned-6.8.0-1-generic")),
        ];
        assert_eq!(follow(&ubuntu).unwrap(), [image, modules]);
        let debian = [
            ("linux-image-cloud-amd64", "linux-base-cloud-amd64, linux-image-7.0 (= 7.0-2)"),
            ("linux-image-7.0=7.0-2", "linux-modules-7.0 (>= 7), linux-binary-7.0"),
            ("linux-modules-7.0", ""),
            ("linux-binary-7.0", ""),
        ];
        let all = ["linux-image-7.0", "linux-binary-7.0", "linux-modules-7.0"];
        assert_eq!(follow(&debian).unwrap(), all);
        assert!(follow(&debian[..3]).is_err());
        assert!(follow(&[("linux-image-virtual", "kmod")]).is_err());
    }
}
