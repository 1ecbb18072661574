//! What the first release promised, under "What stays stable" in `docs/README.md`.
//!
//! The files in `release/` were recorded from that release's binary, and the programs in `library/`
//! were written against its library. A later version may add to the interface, and passes as long
//! as everything recorded is still there with the same meaning. These tests need root.

mod command_line;
mod configuration;
mod environment;
mod fixture;
mod json;
mod library;
mod metrics;
mod owner_record;
mod pool_records;
mod stored_data;
mod truncation_record;
