//! What `--json` prints of a target's responses. These forms are stable, and the control protocol is not.

use serde_json::{Value, json};

use super::response::warnings;
use crate::protocol::Response;

pub fn response(response: &Response) -> Value {
    let mut value = match response {
        Response::Added {
            volume,
            hosts,
            changed,
            ..
        } => {
            json!({"volume": volume, "allowed": hosts, "changed": changed})
        }
        Response::Changed { volume, hosts, .. } => json!({"volume": volume, "allowed": hosts}),
        Response::Evicted {
            volume,
            host,
            was_connected,
        } => {
            json!({"volume": volume, "host": host, "was_connected": was_connected})
        }
        Response::Resized { volume } | Response::RolledBack { volume, .. } => {
            json!({"volume": volume})
        }
        Response::Removed { name, trouble, .. } | Response::Cleared { name, trouble } => {
            json!({"name": name, "trouble": trouble})
        }
        Response::Deleted { name, kept_image } => json!({"name": name, "kept_image": kept_image}),
        Response::Volumes { volumes } => json!({"volumes": volumes}),
        Response::Taken(taken) => json!(taken),
        Response::Snapshots { snapshots, .. } => json!({"snapshots": snapshots}),
        Response::Reloaded {
            changes,
            needs_restart,
            ..
        } => {
            json!({"changes": changes, "needs_restart": needs_restart})
        }
    };
    let warnings = warnings(response);
    if !warnings.is_empty() {
        value["warnings"] = json!(warnings);
    }
    value
}
