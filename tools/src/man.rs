//! `farblock man`: writes the manual pages, from the definition of the command line.

use std::path::Path;
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_mangen::Man;

use crate::cli::Cli;
use crate::failure::{Context, Outcome};
use crate::mount::helper::HelperArgs;
use crate::output;

const SOURCE: &str = concat!("farblock ", env!("CARGO_PKG_VERSION"));

pub fn run(directory: &Path) -> Outcome {
    let mut root = Cli::command().disable_help_subcommand(true);
    // This gives each subcommand its whole name, such as farblock-volume-add.
    root.build();
    write(&root, "1", directory)
        .and_then(|()| write(&HelperArgs::command(), "8", directory))
        .context(format_args!("cannot write to {}", directory.display()))?;
    output::report_json(&serde_json::json!({"directory": directory.to_string_lossy()}))
}

fn write(command: &Command, section: &str, directory: &Path) -> io::Result<()> {
    let section_directory = directory.join(format!("man{section}"));
    fs::create_dir_all(&section_directory)?;
    let page = Man::new(command.clone()).section(section).source(SOURCE);
    page.generate_to(section_directory)?;
    let mut inner = command.get_subcommands().filter(|it| !it.is_hide_set());
    inner.try_for_each(|command| write(command, section, directory))
}
