//! Every case on the real QEMU. Run it with `--ignored`.
//!
//! The machines are emulated unless `PINFOLD_TEST_KVM=1`. `PINFOLD_TEST_KERNEL` names a directory
//! with an `image` and `modules/RELEASE`, which saves downloading the distribution's.

mod harness;
#[path = "vm/own.rs"]
mod own;

use std::env;
use std::path::PathBuf;

use pinfold::KernelSource;

fn main() -> harness::Outcome {
    harness::run(tokio::runtime::Runtime::new()?, "vm", own::CASES, async |target| {
        target.emulate = env::var_os("PINFOLD_TEST_KVM").is_none_or(|value| value != "1");
        target.slow |= target.emulate;
        let source =
            env::var_os("PINFOLD_TEST_KERNEL").map(PathBuf::from).map(|dir| KernelSource::Own {
                image: dir.join("image"),
                modules: harness::traces::entries(dir.join("modules")).next(),
            });
        target.client.set_up_vm(source.unwrap_or(KernelSource::Distribution), |_| {}).await?;
        Ok(())
    })
}
