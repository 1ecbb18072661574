//! Memory that the kernel and RDMA devices read and write while we do other things.
//!
//! A [`Region`] is a mapping. A [`Span`] is a counted claim on part of one: whoever starts a
//! transfer keeps a span until it ends, so memory cannot be unmapped or reused under it. A [`Pool`]
//! leases its region out as [`Buffer`]s, each of which returns when its last span is dropped.

mod locked;
mod pool;
mod region;
mod sigbus;
mod span;

pub use locked::{LockedMemoryError, lockable};
pub use pool::{Buffer, Pool};
pub use region::{Region, RegionId};
pub use span::Span;

/// The unit in which pools lease memory, and the alignment of every lease.
pub const PAGE: usize = 4096;
