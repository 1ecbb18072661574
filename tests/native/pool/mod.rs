//! A pool: its volumes and its snapshots, through restarts, kills and damage.

mod damage;
mod kills;
mod recipe;
mod snapshots;
mod volumes;

use farblock_tests::Sandbox;
use serde_json::Value;

/// One field of each object in a list.
fn column(list: &Value, field: &str) -> Vec<String> {
    let text = |it: &Value| {
        it[field]
            .as_str()
            .map_or(it[field].to_string(), String::from)
    };
    list.as_array().unwrap().iter().map(text).collect()
}

fn volumes(sandbox: &Sandbox) -> Value {
    sandbox.json("farblock volume list --json")["volumes"].take()
}

fn snapshots(sandbox: &Sandbox) -> Value {
    sandbox.json("farblock snapshot list --json")["snapshots"].take()
}
