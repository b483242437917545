use std::path::Path;

use pinfold_core::Result;
use pinfold_kernel::{Kernel, Source};
use pinfold_native::Native;

use crate::Vm;
use crate::outfit::KERNEL;

/// Prepares the kernel that new machines boot, and returns its release. It blocks.
///
/// `home` is as for [`open`](crate::open). Kernels that nothing uses any longer are removed.
pub fn set_up(home: &Path, source: &Source, progress: &dyn Fn(&str)) -> Result<String> {
    let provider = Native::with_engine(home, Vm::beside(home))?;
    let home = &Vm::beside(home).home;
    let kernel = Kernel::prepare(home, source, progress)?;
    let in_use = provider.facts_in_use()?.into_iter().filter_map(|mut facts| facts.remove(KERNEL));
    Kernel::remove_others(home, &Vec::from_iter(in_use))?;
    Ok(kernel.release)
}
