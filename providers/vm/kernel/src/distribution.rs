//! Which kernel this machine's distribution offers.

use std::fs;
use std::path::{Path, PathBuf};

use pinfold_core::{Error, ErrorKind, Result};

use crate::USE_OWN;
use crate::apt::Packages;
use crate::files::Files;
use crate::prepare::Found;

/// Ubuntu comes first, because it and its relatives also call themselves like Debian.
const PACKAGES: [(&str, &str); 2] =
    [("ubuntu", "linux-image-virtual"), ("debian", "linux-image-cloud-amd64")];

/// The package that depends on the newest kernel for virtual machines.
fn package(os_release: &str) -> Option<&'static str> {
    let fields = os_release.lines().filter_map(|line| line.split_once('='));
    let values = fields.filter(|(key, _)| matches!(*key, "ID" | "ID_LIKE"));
    let names: Vec<_> = values.flat_map(|(_, value)| value.split([' ', '"', '\''])).collect();
    PACKAGES.iter().find(|(family, _)| names.contains(family)).map(|(_, package)| *package)
}

fn module_dirs(root: &Path) -> [PathBuf; 2] {
    [root.join("usr/lib/modules"), root.join("lib/modules")]
}

/// The kernel `release` of the system at `root`.
fn installed(root: &Path, release: &str) -> Option<Result<Files>> {
    let modules = module_dirs(root).map(|dir| dir.join(release));
    let modules = modules.iter().find(|dir| dir.is_dir())?;
    let images = [modules.join("vmlinuz"), root.join(format!("boot/vmlinuz-{release}"))];
    Some(Files::open(images.iter().find(|image| image.is_file())?, Some(modules)))
}

/// The kernel in packages that were unpacked at `root`.
pub(crate) fn unpacked(root: &Path) -> Option<Result<Files>> {
    let mut releases = module_dirs(root).into_iter().flat_map(fs::read_dir).flatten().flatten();
    releases.find_map(|entry| installed(root, entry.file_name().to_str()?))
}

pub(crate) fn find() -> Result<Found> {
    let os_release = fs::read_to_string("/etc/os-release")
        .or_else(|_| fs::read_to_string("/usr/lib/os-release"));
    if let Some(package) = package(&os_release.unwrap_or_default()) {
        return Packages::resolve(package).map(Found::Packages);
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let files = installed(Path::new("/"), &release).unwrap_or_else(|| {
        Err(Error::new(ErrorKind::Unavailable, "cannot find a kernel for virtual machines")
            .with_cause(format!("the image and modules of Linux {release} are not installed")))
    });
    files.map(Found::Files).map_err(|error| error.with_hint(USE_OWN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relatives_get_the_package_of_their_family() {
        for (os_release, expected) in [
            ("NAME=\"Debian\"\nID=debian\n", Some("linux-image-cloud-amd64")),
            ("ID=kali\r\nID_LIKE=debian\r\n", Some("linux-image-cloud-amd64")),
            ("ID=ubuntu\nID_LIKE=debian\n", Some("linux-image-virtual")),
            ("ID=pop\nID_LIKE=\"ubuntu debian\"\n", Some("linux-image-virtual")),
            ("ID=fedora\nVARIANT_ID=debian\n", None),
            ("", None),
        ] {
            assert_eq!(package(os_release), expected, "{os_release}");
        }
    }

    #[test]
    fn each_layout_of_a_system_is_found() {
        for (modules, image) in [
            ("lib/modules/6.1.0", "boot/vmlinuz-6.1.0"),
            ("usr/lib/modules/6.1.0", "boot/vmlinuz-6.1.0"),
            ("usr/lib/modules/6.1.0", "usr/lib/modules/6.1.0/vmlinuz"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let root = root.path();
            fs::create_dir_all(root.join(modules)).unwrap();
            fs::create_dir(root.join("boot")).unwrap();
            fs::write(root.join(modules).join("modules.builtin"), "").unwrap();
            assert!(unpacked(root).is_none());
            let kernel = b"\x7fELF\x02\x01............\x3e\0Linux version 6.1.0 ";
            fs::write(root.join(image), kernel).unwrap();
            assert_eq!(unpacked(root).unwrap().unwrap().release, "6.1.0");
        }
    }
}
