//! `setup`.

use std::path::PathBuf;

use clap::{Subcommand, ValueHint};
use pinfold::{Client, KernelSource, Result};

use crate::args::Format;
use crate::print;

#[derive(Subcommand)]
pub(crate) enum SetupAction {
    /// Prepare the kernel that virtual machines boot, and print its release
    #[command(after_help = "\
Examples:
  pinfold setup vm
  pinfold setup vm --kernel bzImage --modules staging/lib/modules/6.12.8

It needs no root and installs nothing. Run it again to get the distribution's newer kernel.")]
    Vm {
        /// Use this kernel, and not the distribution's
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        kernel: Option<PathBuf>,
        /// Its `lib/modules/RELEASE` directory, unless all that it needs is built in
        #[arg(long, value_name = "DIR", requires = "kernel", value_hint = ValueHint::DirPath)]
        modules: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn perform(client: &Client, action: SetupAction) -> Result<()> {
    let SetupAction::Vm { kernel, modules, format } = action;
    let source =
        kernel.map_or(KernelSource::Distribution, |image| KernelSource::Own { image, modules });
    let release = client.set_up_vm(source, print::note).await?;
    match format.json {
        true => print::json(&serde_json::json!({ "release": release })),
        false => print::data(&format!("{release}\n")),
    }
}
