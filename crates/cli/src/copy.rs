//! `cp`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use pinfold::{ByteStream, Client, Context, Error, Result, Sandbox};

use crate::stdio;

enum Place<'a> {
    Standard,
    Host(&'a Path),
    Inside(Sandbox, &'a Path),
}

impl<'a> Place<'a> {
    async fn parse(client: &Client, text: &'a OsStr) -> Result<Self> {
        let bytes = text.as_bytes();
        // `./a:b` is a file on the host.
        match bytes.iter().position(|byte| b":/".contains(byte)).filter(|at| bytes[*at] == b':') {
            _ if text == "-" => Ok(Self::Standard),
            None => Ok(Self::Host(text.as_ref())),
            Some(colon) => {
                let sandbox = client.get(&String::from_utf8_lossy(&bytes[..colon])).await?;
                let path = if colon + 1 == bytes.len() { b"./" } else { &bytes[colon + 1..] };
                Ok(Self::Inside(sandbox, OsStr::from_bytes(path).as_ref()))
            }
        }
    }
}

fn ends_with(path: &Path, suffix: &str) -> bool {
    path.as_os_str().as_bytes().ends_with(suffix.as_bytes())
}

/// Where `source` lands, by the rules of `cp -r`. The name comes from the user, never the sandbox.
fn landing(source: &Path, destination: &Path, is_dir: bool) -> PathBuf {
    match source.file_name().filter(|_| !ends_with(source, "/.")) {
        Some(name) if is_dir || ends_with(destination, "/") => destination.join(name),
        _ => destination.to_owned(),
    }
}

async fn is_dir_inside(sandbox: &Sandbox, path: &Path) -> bool {
    sandbox.stat(path.join(".")).await.is_ok()
}

pub(crate) async fn copy(client: &Client, source: &OsStr, destination: &OsStr) -> Result<()> {
    match (Place::parse(client, source).await?, Place::parse(client, destination).await?) {
        (Place::Standard, Place::Inside(sandbox, to)) => {
            sandbox.write_stream(to, stdio::input()).await
        }
        (Place::Host(from), Place::Inside(sandbox, to)) => {
            sandbox.upload(from, landing(from, to, is_dir_inside(&sandbox, to).await)).await
        }
        (Place::Inside(first, from), Place::Inside(second, to)) => {
            let to = landing(from, to, is_dir_inside(&second, to).await);
            match first.id() == second.id() {
                true => first.copy(from, to).await,
                false => second.write_tree(to, first.read_tree(from).await?).await,
            }
        }
        (Place::Inside(sandbox, from), Place::Standard) => {
            pour(open(&sandbox, from).await?, rustix::stdio::stdout()).await
        }
        (Place::Inside(sandbox, from), Place::Host(to)) => {
            let is_standard = to
                .parent()
                .is_some_and(|dir| dir == Path::new("/dev/fd") || dir == Path::new("/dev"));
            // An earlier copy out of a sandbox may have planted it.
            if to.is_symlink() && !is_standard {
                return Err(Error::invalid(format!("`{}` is a symbolic link", to.display()))
                    .with_hint("name what it points to; for a directory, adding a `/` does that"));
            }
            if to
                .metadata()
                .is_ok_and(|file| !file.is_dir() && (to.is_symlink() || !file.is_file()))
            {
                let device = File::options()
                    .write(true)
                    .open(to)
                    .with_context(|| format!("cannot write `{}`", to.display()))?;
                return pour(open(&sandbox, from).await?, device).await;
            }
            sandbox.download(from, landing(from, to, to.is_dir())).await
        }
        _ => Err(Error::invalid("one side of a copy must be in a sandbox")
            .with_hint("write it as BOX:/path")),
    }
}

async fn open(sandbox: &Sandbox, path: &Path) -> Result<ByteStream> {
    match is_dir_inside(sandbox, path).await {
        true => sandbox.read_tree(path).await,
        false => sandbox.read_stream(path).await,
    }
}

async fn pour(mut content: ByteStream, to: impl AsFd) -> Result<()> {
    while let Some(chunk) = content.try_next().await? {
        match stdio::write_all(&to, &chunk) {
            // As in `pinfold cp dev:/log - | head`.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.context("cannot write the copy")?,
        }
    }
    Ok(())
}
