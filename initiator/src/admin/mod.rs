//! The admin queue, and the command sequences that run on it as `async` functions.

mod ana;
mod claim;
mod configure;
mod controller;
mod discovery_log;
mod fence;
mod keep_alive;
mod lifetime;
mod locate;
mod namespaces;
mod queue;

pub(crate) use self::claim::{Claim, claim};
pub(crate) use self::configure::{
    CommandLimits, ControllerInfo, configure, enable_notices, negotiate_extensions,
};
pub(crate) use self::controller::EnabledController;
pub(crate) use self::discovery_log::DiscoveryLog;
pub(crate) use self::fence::fence;
pub(crate) use self::locate::{LastLocation, connect_listed, discover, locate, relocate};
pub use self::namespaces::NamespaceIdentity;
pub(crate) use self::namespaces::{
    NamespaceInfo, Punch, check_same_volume, scan_namespaces, unmask_event,
};
pub(crate) use self::queue::AdminQueue;
