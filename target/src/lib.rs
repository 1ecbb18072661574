//! The farblock target: serves files and block devices by NVMe over Fabrics.
//!
//! This crate is the engine of `farblock serve`, and promises no stable interface of its own.

mod image;
pub mod limits;
pub mod media;
mod spec;
mod status;

pub use image::{Context, Image, ImageError};
pub use spec::{Backend, HostRule, ImageSpec, OneSided, Policy, Settings, VolumeSpec};
pub use status::{HostStatus, ListenerStatus, Tally, TargetStatus, Trouble, VolumeStatus};
