//! The real [RDMA port](crate::port::rdma), over libibverbs and the RDMA connection manager.
//!
//! Each handle keeps its parents alive, so objects are destroyed in the order that verbs asks for.
//! The connection manager only finds devices and exchanges messages: we open our own context and
//! move our own queue pairs, so a program that links the initiator can use RDMA for itself too.
#![allow(unsafe_code)]

mod chain;
mod cm;
mod completions;
mod device;
mod endpoint;
mod error;
mod lane;
mod link;
mod lookout;
mod notices;
mod queue_pair;
mod receives;
mod survey;
mod window;

pub use endpoint::{Devices, Listener};
pub use survey::{DeviceInfo, PortInfo, devices, reaches};
