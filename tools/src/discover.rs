//! `farblock discover`: the volumes that a target offers this host.

use farblock_common::shell::Word;
use farblock_common::units::format_size;
use farblock_initiator::{Listing, Url};

use crate::connection::{Connection, connect_failure};
use crate::failure::{Failure, Outcome};
use crate::output;

#[derive(Debug, clap::Args)]
pub struct DiscoverArgs {
    /// The target: rdma://HOST[:PORT] or tcp://HOST[:PORT]. The ports tried are 4420 and 8009.
    url: Url,

    #[command(flatten)]
    connection: Connection,
}

impl DiscoverArgs {
    pub fn run(self) -> Outcome {
        if !self.connection.path.is_empty() {
            return Err(Failure::usage(
                "discover asks one address; drop --path, and run it for each",
            ));
        }
        let options = self.connection.options()?;
        let volumes =
            farblock_initiator::discover(&self.url, &options).map_err(|e| connect_failure(&e))?;
        if output::is_json() {
            return output::report_json(&serde_json::json!({ "volumes": volumes }));
        }
        if volumes.is_empty() {
            let host = options
                .host_nqn
                .unwrap_or_else(farblock_initiator::host_nqn);
            output::note(format_args!("the target has no volume that allows {host}"));
            return Ok(());
        }
        let heading = ["NAME", "SIZE", "BLOCK", "ACCESS", "URL"];
        output::print(output::headed_table(heading, volumes.iter().map(row)))?;
        for volume in &volumes {
            if let Some(error) = &volume.error {
                output::note(format_args!("cannot look into {}: {error}", volume.name));
            }
        }
        Ok(())
    }
}

fn row(volume: &Listing) -> [String; 5] {
    let known = |cell: Option<String>| cell.unwrap_or_else(|| "?".into());
    [
        volume.name.clone(),
        known(volume.size.map(format_size)),
        known(volume.block_size.map(|size| size.to_string())),
        known(volume.read_only.map(access)),
        Word(&volume.url).to_string(),
    ]
}

/// How a table says whether a volume can be written.
pub fn access(read_only: bool) -> String {
    if read_only { "read-only" } else { "read-write" }.into()
}
