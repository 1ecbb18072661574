//! Executes I/O commands (NVM Command Set 1.0, section 3.2), as block operations of the backend.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use farblock_common::memory::Span;
use farblock_common::platform::ZeroMode;
use farblock_common::wire::{BlockSize, CopyRange, DsmRange, Status};
use zerocopy::IntoBytes;

use super::command::{Command, INVALID_FIELD, Io, Outcome};
use super::compound::{Compound, Step};
use super::request::{DataBuffer, Request};
use super::validate;
use crate::backend::BlockIo;
use crate::limits;
use crate::namespace::NamespaceChannel;
use crate::registry::ConnectionHandle;
use crate::transport::{Data, Resources, Transport};

const INVALID_OPCODE: Status = Status::INVALID_OPCODE.permanent();

/// Checks the data of a command that is not for the registry, and says who continues it.
pub(super) fn execute(
    namespace: &NamespaceChannel,
    request: &mut Request,
) -> Result<Outcome, Status> {
    let Command::Io { io, .. } = &request.command else {
        unreachable!("{:?} is no I/O command", request.command);
    };
    match (io, &request.buffer) {
        _ if request.fused.is_some() => return Ok(Outcome::Fuse),
        (Io::Advertise(_) | Io::Withdraw(_), _) => return Ok(Outcome::Device),
        // If one range is invalid, none is deallocated.
        (&Io::Deallocate(ranges), DataBuffer::Staged(list)) => {
            let (block_size, size) = (
                namespace.namespace.info.block_size,
                namespace.state.geometry.size,
            );
            let is_valid =
                |index| dsm_range(block_size, list, index).is_some_and(|it| it.end <= size);
            (0..ranges)
                .all(is_valid)
                .then_some(())
                .ok_or(Status::LBA_OUT_OF_RANGE.permanent())?;
        }
        (Io::Compare(range), _) => {
            request.compound = Some(Compound::compare(range.clone(), request.bytes(), None))
        }
        (&Io::Copy(to, ranges), _) => {
            request.compound = Some(plan_copy(
                namespace,
                CopyRange::list(&request.bytes(), ranges)?,
                to,
            )?);
        }
        _ => {}
    }
    Ok(Outcome::Backend)
}

fn plan_copy(
    namespace: &NamespaceChannel,
    ranges: &[CopyRange],
    to: u64,
) -> Result<Box<Compound>, Status> {
    let bytes = |range: &CopyRange| validate::byte_range(namespace, range.lba(), range.blocks());
    let sources: VecDeque<_> = ranges.iter().map(bytes).collect::<Result<_, _>>()?;
    let length: u64 = sources.iter().map(|source| source.end - source.start).sum();
    let destination = to..to + length;
    if length > limits::COPY.into() {
        Err(Status::SIZE_LIMIT_EXCEEDED.permanent())
    } else if destination.end > namespace.state.geometry.size {
        Err(Status::LBA_OUT_OF_RANGE.permanent())
    } else if sources.iter().any(|source| intersect(source, &destination)) {
        Err(INVALID_FIELD)
    } else {
        Ok(Compound::copy(sources, destination))
    }
}

/// True if two ranges share a byte.
pub(super) fn intersect(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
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

/// What a request needs next. Its block operations run one at a time: the command's own, then a flush if
/// the command needs one.
#[inline]
pub(super) fn next_step(request: &mut Request, namespace: &NamespaceChannel) -> Step {
    match request.compound.as_mut().map(|compound| compound.step()) {
        None | Some(Step::Done) => {
            let operation = next_operation(request, namespace);
            request.submitted += 1;
            operation.map_or(Step::Done, Step::Submit)
        }
        Some(step) => step,
    }
}

/// Returns true if a request can do without the operation that has failed with this error.
pub(super) fn falls_back(request: &mut Request, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
        && request.compound.as_mut().is_some_and(|it| it.fall_back())
}

fn next_operation(request: &Request, namespace: &NamespaceChannel) -> Option<BlockIo> {
    let index = request.submitted;
    let Command::Io { io, fua } = &request.command else {
        // A controller shutdown.
        return (index == 0).then_some(BlockIo::Flush);
    };
    let own = match (io, &request.buffer) {
        (Io::Read(_) | Io::Write(_), DataBuffer::Staged(_))
        | (Io::WriteZeroes(..) | Io::Flush | Io::GetExtents(..), _) => 1,
        (Io::Deallocate(ranges), _) => *ranges,
        // The transport has moved the data directly, there is none, or the command is compound.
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
            range: dsm_range(namespace.namespace.info.block_size, list, index)?,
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
        Io::Write(range) => {
            stats.writes.increment();
            stats
                .bytes_written
                .add(usize::try_from(range.end - range.start).expect("a transfer"));
            stats.slot_writes.add(matches!(data, Data::Slot(_)).into());
            (stats.packed_writes).add(matches!(data, Data::Packed(_)).into());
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

/// The bytes of one range of a Dataset Management command, unless they overflow.
pub(super) fn dsm_range(block_size: BlockSize, list: &Span, index: u16) -> Option<Range<u64>> {
    let mut range = DsmRange::default();
    list.read(usize::from(index) * DsmRange::SIZE, range.as_mut_bytes());
    validate::to_bytes(block_size, range.lba(), range.blocks())
}
