//! Builds the launcher as a static program, for the provider to embed.
//!
//! It takes a cargo of its own: the launcher must be static, small and optimised whatever the
//! profile and flags of the program that embeds it.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["capture", "core", "guest", "layer", "share", "tree", "tunnel", "wire"] {
        println!("cargo::rerun-if-changed=../../crates/{source}/src");
    }
    for source in ["launcher", "plan", "../vm/modules/src", "../../Cargo.lock", "../../Cargo.toml"]
    {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = env::var("TARGET")?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("no OUT_DIR")?);
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("no CARGO")?);
    cargo
        .args(["build", "--locked", "--profile=embedded", "--manifest-path=launcher/Cargo.toml"])
        .args(["--target", &target, "--target-dir"])
        .arg(out.join("target"))
        // A fixed address saves each sandbox the relocations, and the pages that they dirty.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR");
    if !cargo.status()?.success() {
        return Err(
            "cannot build the launcher; it needs a static C library (libc6-dev or glibc-static)"
                .into(),
        );
    }
    let launcher = out.join("target").join(target).join("embedded/pinfold-launcher");
    let mut digest = DefaultHasher::new();
    digest.write(&fs::read(&launcher)?);
    println!("cargo::rustc-env=PINFOLD_LAUNCHER={}", launcher.display());
    println!("cargo::rustc-env=PINFOLD_LAUNCHER_DIGEST={:016x}", digest.finish());
    Ok(())
}
