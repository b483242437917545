//! Generates `docs/cli.md` from the help. `PINFOLD_UPDATE_DOCS=1 cargo test -p pinfold-cli` writes it.

use clap::CommandFactory;

use crate::args::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md");

fn render() -> String {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut page = "# Command line\n\nThis page is generated from the program's help. \
                    [Using pinfold](usage.md) covers settings, JSON and signals.\n"
        .to_owned();
    page += &format!("\n```text\n{}```\n", cli.render_help());
    page + &sections(&mut cli, "pinfold")
}

fn sections(parent: &mut clap::Command, path: &str) -> String {
    let section = |command: &mut clap::Command| {
        let path = format!("{path} {}", command.get_name());
        format!("\n## {path}\n\n```text\n{}```\n", command.render_help())
            + &sections(command, &path)
    };
    parent.get_subcommands_mut().map(section).collect()
}

#[test]
fn the_reference_is_up_to_date() {
    Cli::command().debug_assert();
    if std::env::var_os("PINFOLD_UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, render()).unwrap();
    }
    assert!(
        std::fs::read_to_string(PAGE).unwrap() == render(),
        "run again with PINFOLD_UPDATE_DOCS=1"
    );
}
