//! Executes I/O commands (NVM Command Set 1.0, section 3.2), as block operations of the backend.

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use farblock_common::memory::Span;
use farblock_common::platform::ZeroMode;
use farblock_common::wire::{DsmRange, Status};
use zerocopy::IntoBytes;

use super::command::{Command, Io, Outcome};
use super::request::{DataBuffer, Request};
use super::validate;
use crate::backend::BlockIo;
use crate::namespace::NamespaceChannel;
use crate::registry::ConnectionHandle;
use crate::transport::{Data, Resources, Transport};

const INVALID_OPCODE: Status = Status::INVALID_OPCODE.permanent();

pub(super) fn execute(
    namespace: &NamespaceChannel,
    io: &Io,
    buffer: &DataBuffer,
) -> Result<Outcome, Status> {
    match (io, buffer) {
        (Io::Advertise(_) | Io::Withdraw(_), _) => Ok(Outcome::Device),
        // If one range is invalid, none is deallocated.
        (&Io::Deallocate(ranges), DataBuffer::Staged(list)) => {
            (0..ranges).try_for_each(|index| dsm_range(namespace, list, index).map(drop))?;
            Ok(Outcome::Backend)
        }
        _ => Ok(Outcome::Backend),
    }
}

/// Starts or continues an Advertise or a Withdraw.
pub(super) fn change_window(
    resources: &mut Resources,
    transport: &mut dyn Transport,
    command: &Command,
) -> Poll<Result<Outcome, Status>> {
    let rdma = transport.rdma().ok_or(INVALID_OPCODE)?;
    match *command {
        Command::Io {
            io: Io::Advertise(region),
            ..
        } => (rdma.advertise(resources, region)).map_ok(|it| Outcome::Data(it.as_bytes().into())),
        Command::Io {
            io: Io::Withdraw(region),
            ..
        } => (rdma.withdraw(resources, region)).map_ok(|()| Outcome::SUCCESS),
        _ => unreachable!("{command:?} changes no window"),
    }
}

/// A request's next block operation. They run one at a time: the command's own, then a flush if the
/// command needs one.
pub(super) fn next_operation(request: &Request, namespace: &NamespaceChannel) -> Option<BlockIo> {
    let index = request.submitted;
    let Command::Io { io, fua } = &request.command else {
        // A controller shutdown.
        return (index == 0).then_some(BlockIo::Flush);
    };
    let own = match (io, &request.buffer) {
        (Io::Read(_) | Io::Write(_), DataBuffer::Staged(_))
        | (Io::WriteZeroes(..) | Io::Flush | Io::GetExtents(..), _) => 1,
        (Io::Deallocate(ranges), _) => *ranges,
        // The transport has moved the data directly, or there is none.
        _ => 0,
    };
    if index >= own {
        return (*fua && index == own).then_some(BlockIo::Flush);
    }
    Some(match (io, request.buffer.span()) {
        (Io::Read(range), Some(buffer)) => BlockIo::Read {
            offset: range.start,
            into: buffer.clone(),
        },
        (Io::Write(range), Some(buffer)) => BlockIo::Write {
            offset: range.start,
            from: buffer.clone(),
        },
        (Io::WriteZeroes(range, mode), _) => BlockIo::Zero {
            range: range.clone(),
            mode: *mode,
        },
        (Io::Deallocate(_), Some(list)) => BlockIo::Zero {
            range: dsm_range(namespace, list, index).ok()?,
            mode: ZeroMode::PunchHole,
        },
        (Io::GetExtents(range, limit), _) => BlockIo::Map {
            range: range.clone(),
            limit: *limit,
        },
        _ => BlockIo::Flush,
    })
}

/// Counts a command that has succeeded.
pub(super) fn count(handle: &ConnectionHandle, io: &Io, data: &Data, latency: Duration) {
    let (stats, latencies) = (&handle.stats, &handle.latency);
    let histogram = match io {
        Io::Read(_) => {
            stats.reads.increment();
            stats.bytes_read.add(data.len());
            &latencies.read
        }
        Io::Write(_) => {
            stats.writes.increment();
            stats.bytes_written.add(data.len());
            stats.slot_writes.add(matches!(data, Data::Slot(_)).into());
            &latencies.write
        }
        Io::Flush => {
            stats.flushes.increment();
            &latencies.flush
        }
        Io::WriteZeroes(..) | Io::Deallocate(_) | Io::Hint => &latencies.discard,
        _ => &latencies.other,
    };
    histogram.record(latency);
}

fn dsm_range(namespace: &NamespaceChannel, list: &Span, index: u16) -> Result<Range<u64>, Status> {
    let mut range = DsmRange::default();
    list.read(usize::from(index) * DsmRange::SIZE, range.as_mut_bytes());
    validate::byte_range(namespace, range.lba(), range.blocks())
}
