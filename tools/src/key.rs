//! `farblock gen-key`: makes a DH-HMAC-CHAP secret.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use farblock_common::auth::Secret;
use serde_json::json;

use crate::failure::{self, Context, Failure, Outcome};
use crate::output;

#[derive(Debug, clap::Args)]
pub struct GenKeyArgs {
    /// A new file to write it to, which only you can read. [default: standard output]
    file: Option<PathBuf>,
}

pub fn run(args: GenKeyArgs) -> Outcome {
    let secret = Secret::generate().reveal();
    let Some(path) = args.file else {
        return output::report(&json!({"secret": secret.as_str()}), || secret.to_string());
    };
    let name = path.display();
    let mut options = File::options();
    let created = options.write(true).create_new(true).mode(0o600).open(&path);
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Failure::new(format_args!(
            "{name} exists, and may hold a secret that is in use; remove it, or name another file"
        ))
        .with_kind(failure::ErrorKind::WouldOverwrite)),
        _ => created
            .and_then(|mut file| {
                writeln!(file, "{}", secret.as_str()).and_then(|()| file.sync_all())
            })
            .context(format_args!("cannot write {name}")),
    }?;
    output::report_json(&json!({"file": path.to_string_lossy()}))
}
