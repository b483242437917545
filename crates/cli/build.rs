//! Links the release binary statically on Linux, which saves every call the dynamic loader.
//!
//! The usual way is `-C target-feature=+crt-static`, but `cargo install --git` takes no flags from
//! a repository. So the linker is asked directly, and each shared library that Rust names is
//! replaced by a linker script that names the static ones.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Asks the C compiler where it has `file`. It prints the bare name of one that it lacks.
fn locate(file: &str) -> Option<String> {
    let compiler = env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into());
    let output = Command::new(compiler).arg(format!("-print-file-name={file}")).output().ok()?;
    let path = String::from_utf8(output.stdout).ok()?.trim().to_owned();
    Path::new(&path).is_absolute().then_some(path)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let is_glibc = env::var("TARGET")?.ends_with("-linux-gnu");
    let is_static =
        env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if env::var("PROFILE")? != "release" || !is_glibc || is_static {
        return Ok(());
    }
    let archives: Option<Vec<_>> =
        ["libm.a", "libc.a", "libgcc_eh.a", "libgcc.a"].into_iter().map(locate).collect();
    let (Some(archives), Some(_)) = (archives, locate("rcrt1.o")) else {
        println!("cargo::warning=no static C library was found, so pinfold will start more slowly");
        return Ok(());
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("no OUT_DIR")?);
    for library in ["gcc_s", "util", "rt", "pthread", "m", "dl", "c"] {
        fs::write(
            out.join(format!("lib{library}.so")),
            format!("GROUP(\"{}\")", archives.join("\" \"")),
        )?;
    }
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    gather_hot_code()
}

/// Puts what every call executes side by side, which saves a fifth of its page faults.
fn gather_hot_code() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=hot.ld");
    // Other linkers than the default ones, mold among them, take no such script.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS")?;
    let is_chosen = ["fuse-ld", "ld-path", "linker"].iter().any(|flag| flags.contains(flag))
        || ["RUSTC_LINKER", "MOLD_PATH"].iter().any(|name| env::var_os(name).is_some());
    if !is_chosen {
        println!("cargo::rustc-link-arg-bins=-T{}/hot.ld", env::var("CARGO_MANIFEST_DIR")?);
    }
    Ok(())
}
