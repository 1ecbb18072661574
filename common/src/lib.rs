//! What both ends of farblock share: wire formats without I/O, and safe wrappers over memory,
//! io_uring and verbs. All of the project's `unsafe` code is here.
//!
//! This crate is internal, and promises no stable interface.

pub mod auth;
pub mod counters;
pub mod memory;
pub mod nqn;
pub mod pace;
pub mod port;
pub mod ring;
pub mod send_queue;
pub mod slab;
pub mod socket;
pub mod tcp;
pub mod units;
pub mod url;
pub mod wire;
