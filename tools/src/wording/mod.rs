//! Words the target library's values for the user.

pub mod error;
pub mod json;
pub mod response;
mod tables;
pub mod volume;
