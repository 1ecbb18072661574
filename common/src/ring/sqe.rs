//! Builds the submission queue entry (SQE) of an operation, and keeps the memory that it points to.

use std::mem;

use io_uring::{opcode, squeue, types};
use rustix::fs::FallocateFlags;
use rustix::net::SocketAddrAny;

use super::{fuse, ublk};
use crate::memory::{Region, Span};
use crate::platform::{Fd, FuseEntry, Issue, MAX_SEGMENTS, Op, Token, UblkCommand, ZeroMode};

pub(super) const READABLE: u32 = libc::POLLIN.cast_unsigned() as u32;
const NO_SIGPIPE: i32 = libc::MSG_NOSIGNAL;

/// An operation that the kernel has yet to complete.
pub(super) struct InflightOp {
    pub(super) token: Token,
    memory: PinnedMemory,
}

impl InflightOp {
    /// True if the operation cannot be cancelled, and the kernel touches its memory only while the
    /// ring's own thread is in `io_uring_enter`.
    pub(super) fn ends_with_the_ring(&self) -> bool {
        matches!(
            self.memory,
            PinnedMemory::FuseEntry(..) | PinnedMemory::Ublk(_)
        )
    }
}

/// The memory that an SQE points to. Moving this value does not move that memory.
#[expect(dead_code, reason = "held for the kernel to read")]
enum PinnedMemory {
    Nothing,
    Span(Span),
    MsgHdr(Box<MsgHdr>),
    Address(Box<SocketAddrAny>),
    FuseEntry([Region; 2], Option<Box<[libc::iovec; 2]>>),
    /// The span that the kernel writes, if any. It only reads the data of a commit.
    Ublk(Option<Span>),
}

/// The arguments of `sendmsg` or `recvmsg`.
struct MsgHdr {
    header: libc::msghdr,
    segments: Vec<libc::iovec>,
    spans: Vec<Span>,
}

#[derive(Default)]
pub(super) struct SqeBuilder {
    /// The ring's registered buffer number 0.
    pub(super) registered: Option<Region>,
    #[expect(clippy::vec_box, reason = "the kernel holds their addresses")]
    spare: Vec<Box<MsgHdr>>,
}

impl SqeBuilder {
    pub(super) fn build(&mut self, token: Token, op: Op<'_>) -> (squeue::Entry128, InflightOp) {
        let pinned = |entry: &FuseEntry<'_>, iovecs| {
            let regions = [entry.header, entry.payload].map(|span| span.region().clone());
            PinnedMemory::FuseEntry(regions, iovecs)
        };
        let (sqe, memory) = match op {
            Op::FuseRegister(entry) => {
                let (sqe, iovecs) = fuse::register(&entry);
                (sqe, pinned(&entry, Some(iovecs)))
            }
            Op::FuseCommitAndFetch { entry, commit_id } => (
                fuse::commit_and_fetch(&entry, commit_id),
                pinned(&entry, None),
            ),
            Op::Ublk {
                queue,
                tag,
                command,
            } => {
                let written = match command {
                    UblkCommand::GetData(into) => Some(into.clone()),
                    _ => None,
                };
                (
                    ublk::build(queue, tag, &command),
                    PinnedMemory::Ublk(written),
                )
            }
            op => {
                let (sqe, memory) = self.system_call(op);
                (sqe.into(), memory)
            }
        };
        (sqe, InflightOp { token, memory })
    }

    fn system_call(&mut self, op: Op<'_>) -> (squeue::Entry, PinnedMemory) {
        let fd = |fd: Fd| types::Fd(fd.0);
        match op {
            Op::Connect { socket, peer } => {
                let peer = Box::new(SocketAddrAny::from(peer));
                let connect =
                    opcode::Connect::new(fd(socket), peer.as_ptr().cast(), peer.addr_len());
                (connect.build(), PinnedMemory::Address(peer))
            }
            Op::Receive {
                socket,
                into: [into],
            } => {
                let receive = opcode::Recv::new(fd(socket), into.as_ptr(), len(into));
                (receive.build(), PinnedMemory::Span(into.clone()))
            }
            Op::Receive { socket, into } => {
                let mut msghdr = self.msghdr(into);
                (
                    opcode::RecvMsg::new(fd(socket), &raw mut msghdr.header).build(),
                    PinnedMemory::MsgHdr(msghdr),
                )
            }
            Op::Send {
                socket,
                from: [from],
            } => {
                let send = opcode::Send::new(fd(socket), from.as_ptr(), len(from));
                (
                    send.flags(NO_SIGPIPE).build(),
                    PinnedMemory::Span(from.clone()),
                )
            }
            Op::Send { socket, from } => {
                let msghdr = self.msghdr(from);
                let send = opcode::SendMsg::new(fd(socket), &raw const msghdr.header);
                (
                    send.flags(NO_SIGPIPE.cast_unsigned()).build(),
                    PinnedMemory::MsgHdr(msghdr),
                )
            }
            Op::Read {
                file,
                offset,
                into,
                issue,
            } => {
                let entry = self.read(fd(file), offset, &into);
                (entry.flags(flags(issue)), PinnedMemory::Span(into))
            }
            Op::Write {
                file,
                offset,
                from,
                issue,
            } => {
                let entry = self.write(fd(file), offset, &from);
                (entry.flags(flags(issue)), PinnedMemory::Span(from))
            }
            Op::Sync { file } => {
                let sync =
                    opcode::Fsync::new(fd(file)).flags(io_uring::types::FsyncFlags::DATASYNC);
                (sync.build(), PinnedMemory::Nothing)
            }
            Op::Fallocate { file, range, how } => {
                let mode = FallocateFlags::KEEP_SIZE
                    | match how {
                        ZeroMode::PunchHole => FallocateFlags::PUNCH_HOLE,
                        ZeroMode::ZeroRange => FallocateFlags::ZERO_RANGE,
                    };
                let erase = opcode::Fallocate::new(fd(file), range.end - range.start);
                (
                    erase
                        .offset(range.start)
                        .mode(mode.bits().cast_signed())
                        .build(),
                    PinnedMemory::Nothing,
                )
            }
            Op::Readable(file) => (
                opcode::PollAdd::new(fd(file), READABLE).build(),
                PinnedMemory::Nothing,
            ),
            Op::FuseRegister(_) | Op::FuseCommitAndFetch { .. } | Op::Ublk { .. } => {
                unreachable!("it is a command")
            }
        }
    }

    /// Drops a completed operation's spans, and keeps its `msghdr` for reuse.
    pub(super) fn complete(&mut self, op: InflightOp) -> Token {
        if let PinnedMemory::MsgHdr(mut msghdr) = op.memory {
            msghdr.spans.clear();
            msghdr.segments.clear();
            self.spare.push(msghdr);
        }
        op.token
    }

    fn read(&self, file: types::Fd, offset: u64, into: &Span) -> squeue::Entry {
        let (address, len) = (into.as_ptr(), len(into));
        if self.is_registered(into) {
            (opcode::ReadFixed::new(file, address, len, 0).offset(offset)).build()
        } else {
            opcode::Read::new(file, address, len).offset(offset).build()
        }
    }

    fn write(&self, file: types::Fd, offset: u64, from: &Span) -> squeue::Entry {
        let (address, len) = (from.as_ptr(), len(from));
        if self.is_registered(from) {
            (opcode::WriteFixed::new(file, address, len, 0).offset(offset)).build()
        } else {
            opcode::Write::new(file, address, len)
                .offset(offset)
                .build()
        }
    }

    fn is_registered(&self, span: &Span) -> bool {
        self.registered
            .as_ref()
            .is_some_and(|region| region.id() == span.region_id())
    }

    fn msghdr(&mut self, spans: &[Span]) -> Box<MsgHdr> {
        let mut msghdr = self.spare.pop().unwrap_or_else(|| {
            Box::new(MsgHdr {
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
        msghdr.spans.extend_from_slice(spans);
        msghdr.segments.extend(spans.iter().map(segment));
        msghdr.header.msg_iov = msghdr.segments.as_mut_ptr();
        msghdr.header.msg_iovlen = spans.len() as _;
        msghdr
    }
}

fn flags(issue: Issue) -> squeue::Flags {
    match issue {
        Issue::Inline => squeue::Flags::empty(),
        Issue::Worker => squeue::Flags::ASYNC,
    }
}

/// Transfers may be short, so clamping is safe.
fn len(span: &Span) -> u32 {
    u32::try_from(span.len()).unwrap_or(u32::MAX)
}
