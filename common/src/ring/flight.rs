//! Turns an operation into a submission entry, and keeps what the entry points to.

use std::mem;

use io_uring::{opcode, squeue, types::Fd};
use rustix::fs::FallocateFlags;
use rustix::net::SocketAddrAny;

use crate::memory::{Region, Span};
use crate::port::{Descriptor, Erase, MAX_SEGMENTS, Op, Token};

pub(super) const READABLE: u32 = libc::POLLIN.cast_unsigned() as u32;
const NO_SIGPIPE: i32 = libc::MSG_NOSIGNAL;

/// An operation that the kernel has yet to complete.
pub(super) struct Flight {
    pub(super) token: Token,
    held: Held,
}

/// The memory of an entry. Moving this moves none of it.
#[expect(dead_code, reason = "held for the kernel to read")]
enum Held {
    Nothing,
    Span(Span),
    Vector(Box<Vector>),
    Address(Box<SocketAddrAny>),
}

/// The arguments of `sendmsg` or `recvmsg`.
struct Vector {
    header: libc::msghdr,
    segments: Vec<libc::iovec>,
    spans: Vec<Span>,
}

#[derive(Default)]
pub(super) struct Preparer {
    /// The ring's registered buffer number 0.
    pub(super) registered: Option<Region>,
    #[expect(clippy::vec_box, reason = "the kernel holds their addresses")]
    spare: Vec<Box<Vector>>,
}

impl Preparer {
    pub(super) fn prepare(&mut self, token: Token, op: Op<'_>) -> (squeue::Entry, Flight) {
        let fd = |descriptor: Descriptor| Fd(descriptor.0);
        let (entry, held) = match op {
            Op::Connect { socket, peer } => {
                let peer = Box::new(SocketAddrAny::from(peer));
                let connect =
                    opcode::Connect::new(fd(socket), peer.as_ptr().cast(), peer.addr_len());
                (connect.build(), Held::Address(peer))
            }
            Op::Receive {
                socket,
                into: [into],
            } => {
                let receive = opcode::Recv::new(fd(socket), into.as_ptr(), len(into));
                (receive.build(), Held::Span(into.clone()))
            }
            Op::Receive { socket, into } => {
                let mut vector = self.vector(into);
                (
                    opcode::RecvMsg::new(fd(socket), &raw mut vector.header).build(),
                    Held::Vector(vector),
                )
            }
            Op::Send {
                socket,
                from: [from],
            } => {
                let send = opcode::Send::new(fd(socket), from.as_ptr(), len(from));
                (send.flags(NO_SIGPIPE).build(), Held::Span(from.clone()))
            }
            Op::Send { socket, from } => {
                let vector = self.vector(from);
                let send = opcode::SendMsg::new(fd(socket), &raw const vector.header);
                (
                    send.flags(NO_SIGPIPE.cast_unsigned()).build(),
                    Held::Vector(vector),
                )
            }
            Op::Read { file, offset, into } => {
                let entry = if self.is_registered(&into) {
                    opcode::ReadFixed::new(fd(file), into.as_ptr(), len(&into), 0)
                        .offset(offset)
                        .build()
                } else {
                    opcode::Read::new(fd(file), into.as_ptr(), len(&into))
                        .offset(offset)
                        .build()
                };
                (entry, Held::Span(into))
            }
            Op::Write { file, offset, from } => {
                let entry = if self.is_registered(&from) {
                    opcode::WriteFixed::new(fd(file), from.as_ptr(), len(&from), 0)
                        .offset(offset)
                        .build()
                } else {
                    opcode::Write::new(fd(file), from.as_ptr(), len(&from))
                        .offset(offset)
                        .build()
                };
                (entry, Held::Span(from))
            }
            Op::Sync { file } => {
                let sync =
                    opcode::Fsync::new(fd(file)).flags(io_uring::types::FsyncFlags::DATASYNC);
                (sync.build(), Held::Nothing)
            }
            Op::Erase { file, range, how } => {
                let mode = FallocateFlags::KEEP_SIZE
                    | match how {
                        Erase::Punch => FallocateFlags::PUNCH_HOLE,
                        Erase::Zero => FallocateFlags::ZERO_RANGE,
                    };
                let erase = opcode::Fallocate::new(fd(file), range.end - range.start);
                (
                    erase
                        .offset(range.start)
                        .mode(mode.bits().cast_signed())
                        .build(),
                    Held::Nothing,
                )
            }
            Op::Readable(file) => (
                opcode::PollAdd::new(fd(file), READABLE).build(),
                Held::Nothing,
            ),
        };
        (entry, Flight { token, held })
    }

    /// Lets go of a completed operation's memory.
    pub(super) fn land(&mut self, flight: Flight) -> Token {
        if let Held::Vector(mut vector) = flight.held {
            vector.spans.clear();
            vector.segments.clear();
            self.spare.push(vector);
        }
        flight.token
    }

    fn is_registered(&self, span: &Span) -> bool {
        self.registered
            .as_ref()
            .is_some_and(|region| region.id() == span.region_id())
    }

    fn vector(&mut self, spans: &[Span]) -> Box<Vector> {
        let mut vector = self.spare.pop().unwrap_or_else(|| {
            Box::new(Vector {
                // SAFETY: all zeros is a `msghdr` with no address, segments or control data.
                header: unsafe { mem::zeroed() },
                segments: Vec::with_capacity(MAX_SEGMENTS),
                spans: Vec::with_capacity(MAX_SEGMENTS),
            })
        });
        let segment = |span: &Span| libc::iovec {
            iov_base: span.as_ptr().cast(),
            iov_len: span.len(),
        };
        vector.spans.extend_from_slice(spans);
        vector.segments.extend(spans.iter().map(segment));
        vector.header.msg_iov = vector.segments.as_mut_ptr();
        vector.header.msg_iovlen = spans.len() as _;
        vector
    }
}

/// Transfers may be short, so clamping is safe.
fn len(span: &Span) -> u32 {
    u32::try_from(span.len()).unwrap_or(u32::MAX)
}
