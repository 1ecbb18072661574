//! Safe wrappers over Ceph's librados and librbd, which are loaded when they are first needed.
//!
//! Every call may block for as long as the cluster does not answer, but for those of [`AioQueue`].

#![allow(unsafe_code)]

mod aio;
mod client;
mod image;
mod library;
mod omap;

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;

pub use self::aio::{AioQueue, ImageIo};
pub use self::client::{Client, ClientOptions, ConnectError};
pub use self::image::{Features, Image, LockOwner, Snapshot};
pub use self::library::exit_if_loaded;
pub use self::omap::OmapWrite;

/// True for the error that every call gets once its client has been blocklisted.
pub fn is_blocklisted(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESHUTDOWN)
}

/// Both libraries return an error as a negative `errno`.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::from_raw_os_error(-result)),
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> io::Result<CString> {
    Ok(CString::new(text)?)
}

/// The text in a buffer, up to its first NUL.
fn text_in(buffer: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(buffer).unwrap_or_default();
    text.to_string_lossy().into()
}

/// # Safety
/// `text` must point to a string that ends with a NUL.
unsafe fn text_at(text: *const c_char) -> String {
    // SAFETY: the caller promises that.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}
