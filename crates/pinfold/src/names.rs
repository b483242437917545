//! Which names an image may be given, and which may be looked for in a registry.

use std::path::Path;

use pinfold_core::{Error, Result};
use pinfold_image::{Reference, Store, id_digits};

/// What makes `name` one that no image may have, if anything does.
fn reservation(name: &Reference) -> Option<&'static str> {
    match name.single_word()? {
        "host" | "scratch" => Some("that name is built in"),
        word if word == "sha256" || id_digits(word).is_some() => Some("it looks like an id"),
        _ => None,
    }
}

/// Whether `text` is built in or looks like an id, and so is not to be looked for in a registry.
pub(crate) fn is_local(text: &str) -> bool {
    id_digits(text).is_some() || text.parse().is_ok_and(|name| reservation(&name).is_some())
}

/// Reads a name that is about to be given to a local image.
pub(crate) fn new_name(text: &str) -> Result<Reference> {
    let name: Reference = text.parse()?;
    match reservation(&name).or(name.digest().map(|_| "a digest follows from the content")) {
        Some(cause) => {
            Err(Error::invalid(format!("an image cannot be named `{text}`")).with_cause(cause))
        }
        None => Ok(name),
    }
}

/// Reads a name that is about to be sent to a registry, unless it means something on this machine.
pub(crate) fn remote_name(store: &Store, text: &str) -> Result<Reference> {
    let refusal = || Error::invalid(format!("`{text}` is not a name in a registry"));
    check_not_path(text)?;
    let name: Reference = text.parse()?;
    if is_local(text) {
        return Err(refusal().with_hint(match name.single_word() {
            Some(word @ ("host" | "scratch")) => {
                format!("`{word}` is built in: write it with no tag, and do not pull it")
            }
            _ => "write NAME:TAG, or NAME@sha256:... for one exact image".into(),
        }));
    }
    if text.bytes().all(|byte| byte.is_ascii_hexdigit())
        && let Some(entry) = store.entries()?.iter().find(|it| it.image.hex().starts_with(text))
    {
        let id = entry.image.short();
        return Err(refusal().with_cause("a stored image's id starts with it").with_hint(format!(
            "write `{id}` for that image, or `{text}:latest` for one on Docker Hub"
        )));
    }
    Ok(name)
}

/// Refuses what names no registry and is a path on this machine.
pub(crate) fn check_not_path(text: &str) -> Result<()> {
    let path = Path::new(text);
    let is_for_hub = text.parse::<Reference>().map_or(true, |name| name.is_on_hub());
    let is_layout = || path.join("oci-layout").exists();
    // A `debian` or `python` directory in a project is no reason to refuse that image.
    let is_meant = || text.contains(['/', '.']) || is_layout() || path.join("usr").is_dir();
    if !(is_for_hub && path.exists() && is_meant()) {
        return Ok(());
    }
    let fix = match path.is_dir() && !is_layout() {
        true => format!("`--rootfs {text}` starts from a directory"),
        false => format!("`pinfold image load {text}` takes it in, and prints its name"),
    };
    Err(Error::invalid(format!("`{text}` is a path, not the name of an image"))
        .with_hint(format!("{fix}\nfor an image on Docker Hub, add its tag")))
}
