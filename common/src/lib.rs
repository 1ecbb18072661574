//! What both ends of farblock share.

pub mod nqn;
pub mod units;
pub mod url;
pub mod wire;
