//! Passes the requests that move no data to a `fuser` session, and its answers to the kernel.
//!
//! The kernel has one queue for all requests, and `fuser` can only wait for it on a thread of its
//! own. So the I/O thread reads that queue, and `fuser` sees a socket in the device's place.

use std::io::{self, IoSlice};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use fuser::{Config, Filesystem, Session, SessionACL};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType};
use zerocopy::IntoBytes;

use super::abi::Head;

/// More than a listing of the directory, which is the longest answer.
const LONGEST_ANSWER: usize = 128 << 10;

pub struct Relay {
    socket: OwnedFd,
    answers: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start(tree: impl Filesystem, device: BorrowedFd<'_>) -> io::Result<Self> {
        let (unix, messages) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (socket, theirs) = rustix::net::socketpair(unix, messages, SocketFlags::CLOEXEC, None)?;
        let mut answer = vec![0; LONGEST_ANSWER];

        // The kernel has been greeted already, and it decides who has access.
        rustix::io::write(&socket, Head::greeting().as_bytes())?;
        let session = Session::from_fd(tree, theirs, SessionACL::All, Config::default())?;
        rustix::io::read(&socket, &mut answer)?;
        session.spawn()?;

        let (from, to) = (socket.try_clone()?, device.try_clone_to_owned()?);
        let answers = thread::Builder::new()
            .name("answers".into())
            .spawn(move || {
                while let Ok(length @ 1..) = retry_on_intr(|| rustix::io::read(&from, &mut answer))
                {
                    // This fails only if the kernel has given the request up.
                    let _ = rustix::io::write(&to, &answer[..length]);
                }
            })?;
        Ok(Self {
            socket,
            answers: Some(answers),
        })
    }

    pub fn pass(&self, request: [&[u8]; 3]) -> rustix::io::Result<()> {
        retry_on_intr(|| rustix::io::writev(&self.socket, &request.map(IoSlice::new))).map(drop)
    }
}

impl Drop for Relay {
    /// The kernel fails what is left only once every descriptor of the device is closed.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        let _ = self.answers.take().map(JoinHandle::join);
    }
}
