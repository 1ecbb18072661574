//! Decodes a command and checks its fields, before any of its data moves.

use std::ops::Range;

use farblock_common::platform::ZeroMode;
use farblock_common::wire::extensions::{Advertisement, Extensions, Region};
use farblock_common::wire::{
    AdminCommand, BlockSize, CopyRange, DsmRange, FabricsCommand, IoCommand, Lba, NamespaceId,
    ReservationKeys, Sqe, Status, extents,
};

use super::command::{Command, INVALID_FIELD, Io, SEQUENCE_ERROR};
use super::state::{Phase, QueueState};
use crate::limits;
use crate::namespace::NamespaceChannel;
use crate::transport::Data;

const BAD_LENGTH: Status = Status::SGL_LENGTH_INVALID.permanent();
const AUTHENTICATION_REQUIRED: Status = Status::AUTHENTICATION_REQUIRED.permanent();

pub(super) fn validate(
    state: Option<&QueueState>,
    namespace: Option<&NamespaceChannel>,
    sqe: &Sqe,
    data: &Data,
    max_transfer: u32,
) -> Result<Command, Status> {
    let (command, length) = match (state, namespace) {
        _ if sqe.is_fabrics() => {
            let command = fabrics(state, sqe)?;
            (Command::Fabrics(command), command.data_length().into())
        }
        (None, _) => return Err(SEQUENCE_ERROR),
        (Some(state), _) if state.phase == Phase::Unauthenticated => {
            return Err(AUTHENTICATION_REQUIRED);
        }
        (Some(state), Some(namespace)) if !state.id.is_admin() => io(state, namespace, sqe, data)?,
        (Some(state), _) => {
            let command = AdminCommand::decode(sqe)?;
            if state.phase == Phase::Disabled && command != AdminCommand::KeepAlive {
                return Err(SEQUENCE_ERROR);
            } else if matches!(
                command,
                AdminCommand::GetFeatures { .. } | AdminCommand::SetFeatures { .. }
            ) && ![NamespaceId::NONE, NamespaceId::FIRST, NamespaceId::ALL]
                .contains(&sqe.namespace())
            {
                return Err(Status::INVALID_NAMESPACE.permanent());
            }
            (Command::Admin(command), command.data_length().into())
        }
    };
    let is_write = matches!(
        command,
        Command::Io {
            io: Io::Write(_),
            ..
        }
    );
    if length != data.len() as u64 {
        Err(BAD_LENGTH)
    } else if length > max_transfer.into() {
        Err(INVALID_FIELD)
    } else if matches!(data, Data::Slot(_) | Data::Packed(_)) && !is_write {
        Err(Status::SGL_TYPE_INVALID.permanent())
    } else {
        Ok(command)
    }
}

fn fabrics(state: Option<&QueueState>, sqe: &Sqe) -> Result<FabricsCommand, Status> {
    use FabricsCommand::{AuthenticationReceive, AuthenticationSend, Connect};
    let command = FabricsCommand::decode(sqe)?;
    match (command, state) {
        (Connect(_), None) => Ok(command),
        (Connect(_), Some(_)) | (_, None) => Err(SEQUENCE_ERROR),
        (AuthenticationSend { .. } | AuthenticationReceive { .. }, Some(_)) => Ok(command),
        (_, Some(state)) if state.phase == Phase::Unauthenticated => Err(AUTHENTICATION_REQUIRED),
        (_, Some(state)) if state.id.is_admin() => Ok(command),
        (_, Some(_)) => Err(Status::INVALID_OPCODE.permanent()),
    }
}

/// An I/O command, and the length that its data must have.
fn io(
    state: &QueueState,
    namespace: &NamespaceChannel,
    sqe: &Sqe,
    data: &Data,
) -> Result<(Command, u64), Status> {
    let command = IoCommand::decode(sqe)?;
    let flushes_all = command == IoCommand::Flush && sqe.namespace() == NamespaceId::ALL;
    if sqe.namespace() != namespace.namespace.id && !flushes_all {
        return Err(Status::INVALID_NAMESPACE.permanent());
    }
    let range = |lba, blocks| byte_range(namespace, lba, blocks);
    let (io, fua) = match command {
        IoCommand::Read { lba, blocks, fua } => (Io::Read(range(lba, blocks)?), fua),
        IoCommand::Write { lba, blocks, fua } => (Io::Write(range(lba, blocks)?), fua),
        IoCommand::Compare { lba, blocks, fua } => (Io::Compare(range(lba, blocks)?), fua),
        IoCommand::Copy { ranges, .. } if data.len() < usize::from(ranges) * CopyRange::SIZE => {
            return Err(BAD_LENGTH);
        }
        IoCommand::Copy { to, ranges, fua } => (Io::Copy(range(to, 0)?.start, ranges), fua),
        IoCommand::Reservation(_) | IoCommand::ReservationReport { .. }
            if !namespace.namespace.has_reservations() =>
        {
            return Err(Status::INVALID_OPCODE.permanent());
        }
        IoCommand::Reservation(action) => (Io::Reservation(action), false),
        IoCommand::ReservationReport { length } if length as usize != data.len() => {
            return Err(BAD_LENGTH);
        }
        IoCommand::ReservationReport { .. } => (Io::ReservationReport, false),
        IoCommand::WriteZeroes {
            lba,
            blocks,
            fua,
            deallocate,
        } => {
            let mode = if deallocate {
                ZeroMode::PunchHole
            } else {
                ZeroMode::ZeroRange
            };
            (Io::WriteZeroes(range(lba, blocks)?, mode), fua)
        }
        IoCommand::DatasetManagement { ranges, .. }
            if data.len() < usize::from(ranges) * DsmRange::SIZE =>
        {
            return Err(BAD_LENGTH);
        }
        IoCommand::DatasetManagement { ranges, deallocate } if deallocate => {
            (Io::Deallocate(ranges), false)
        }
        IoCommand::DatasetManagement { .. } => (Io::Hint, false),
        IoCommand::Flush => (Io::Flush, false),
        IoCommand::GetExtents { .. } if !state.extensions.contains(Extensions::ALLOCATION) => {
            return Err(Status::INVALID_OPCODE.permanent());
        }
        IoCommand::GetExtents { offset, length } => {
            let end = offset.checked_add(length);
            let end = end.filter(|&end| offset < end && end <= namespace.state.geometry.size);
            let range = offset..end.ok_or(Status::LBA_OUT_OF_RANGE.permanent())?;
            let limit = extents::capacity(data.len()).ok_or(BAD_LENGTH)?;
            (Io::GetExtents(range, limit), false)
        }
        IoCommand::Advertise(region) => (Io::Advertise(negotiated(state, region)?), false),
        IoCommand::Withdraw(region) => (Io::Withdraw(negotiated(state, region)?), false),
    };
    let length = match &io {
        Io::Read(range) | Io::Write(range) | Io::Compare(range) => range.end - range.start,
        // Hosts pad a list of ranges.
        Io::Deallocate(_) | Io::Hint | Io::Copy(..) => data.len() as u64,
        Io::GetExtents(..) | Io::ReservationReport => data.len() as u64,
        // Linux 6.12 sends Release with room for two keys, as it does the other commands.
        Io::Reservation(_) if data.len() == ReservationKeys::SIZE => data.len() as u64,
        Io::Reservation(action) => action.data_length() as u64,
        Io::Advertise(_) => Advertisement::SIZE as u64,
        Io::WriteZeroes(..) | Io::Flush | Io::Withdraw(_) => 0,
    };
    if sqe.fuse().is_some() && length > limits::COMPARE_AND_WRITE.max(namespace.block_size()).into()
    {
        return Err(Status::ATOMIC_WRITE_UNIT_EXCEEDED.permanent());
    }
    Ok((Command::Io { io, fua }, length))
}

/// The bytes of a range of blocks, if they lie within the namespace.
pub(super) fn byte_range(
    namespace: &NamespaceChannel,
    lba: Lba,
    blocks: u32,
) -> Result<Range<u64>, Status> {
    to_bytes(namespace.namespace.info.block_size, lba, blocks)
        .filter(|bytes| bytes.end <= namespace.state.geometry.size)
        .ok_or(Status::LBA_OUT_OF_RANGE.permanent())
}

/// The bytes of a range of blocks, unless they overflow.
pub(super) fn to_bytes(block_size: BlockSize, lba: Lba, blocks: u32) -> Option<Range<u64>> {
    let start = block_size.offset(lba)?;
    Some(start..start.checked_add(block_size.to_bytes(blocks.into())?)?)
}

/// Checks that an extension which uses the region was negotiated.
fn negotiated(state: &QueueState, region: Region) -> Result<Region, Status> {
    let needed = match region {
        Region::WriteSlots => Extensions::WRITE_SLOTS | Extensions::PACKED_WRITES,
        Region::Volume => Extensions::ONE_SIDED_READ | Extensions::ATOMICS,
    };
    let is_negotiated = state.extensions.intersects(needed);
    (is_negotiated.then_some(region)).ok_or(Status::INVALID_OPCODE.permanent())
}
