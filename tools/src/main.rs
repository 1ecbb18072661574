//! The `farblock` command.

fn main() {}
