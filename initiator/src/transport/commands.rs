//! The commands that are outstanding on one queue.

use std::collections::VecDeque;
use std::time::Instant;

use farblock_common::memory::Span;
use farblock_common::platform::rdma::Atomic;
use farblock_common::slab::Key;
use farblock_common::wire::{CommandId, Sqe, Status};

use crate::{ConnectError, ConnectErrorKind};

/// A command id (CID) is a table index in its low bits and a generation in the rest, so that a
/// duplicate completion cannot complete the entry's next command.
const INDEX_BITS: u32 = 10;
const GENERATION: u16 = 1 << INDEX_BITS;

/// What a command does. RDMA may use a one-sided READ for `Read`, and a write slot for `Write`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Command(Sqe),
    /// `offset` is where the data is in the volume. It is `None` for a map of extents, or a report.
    Read {
        sqe: Sqe,
        offset: Option<u64>,
    },
    Write(Sqe),
    Atomic {
        offset: u64,
        op: Atomic,
    },
}

impl Operation {
    /// An RDMA atomic has no NVMe opcode.
    pub fn opcode(&self) -> Option<u8> {
        match self {
            Self::Command(sqe) | Self::Read { sqe, .. } | Self::Write(sqe) => Some(sqe.opcode()),
            Self::Atomic { .. } => None,
        }
    }
}

/// A command's data. The span keeps the memory from being reused while the target may access it.
#[derive(Debug)]
pub(crate) enum Payload {
    None,
    ToTarget(Span),
    FromTarget(Span),
}

impl Payload {
    pub fn span(&self) -> Option<&Span> {
        match self {
            Self::None => None,
            Self::ToTarget(span) | Self::FromTarget(span) => Some(span),
        }
    }

    pub fn len(&self) -> usize {
        self.span().map_or(0, Span::len)
    }

    /// The length, as in an SGL descriptor.
    pub fn length(&self) -> u32 {
        u32::try_from(self.len()).expect("a payload within the transfer limit")
    }
}

/// Identifies the job that a command belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JobPart {
    pub job: Key,
    /// For the Read of a block that the job covers only partly, the block's offset in bytes.
    pub partial_block: Option<u64>,
}

/// Who receives a command's completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommandOwner {
    Job(JobPart),
    /// An entry in the table of awaited commands.
    Awaited(Key),
    /// An Advertise or a Withdraw that the queue submitted itself.
    WriteSlots,
}

impl CommandOwner {
    /// The job's number in trace events.
    pub fn job(self) -> Option<u64> {
        match self {
            Self::Job(part) => Some(part.job.into()),
            Self::Awaited(_) | Self::WriteSlots => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Command {
    pub owner: CommandOwner,
    pub payload: Payload,
    pub submitted: Instant,
    /// On TCP, the bytes of the payload that have been sent or received.
    pub transferred: usize,
    /// True if received data failed its digest or checksum.
    pub damaged: bool,
    /// On RDMA, true if the completion's dword 0 is the payload's checksum.
    pub has_checksum: bool,
    /// On RDMA, true if the command is an RDMA READ or atomic that bypasses the target's CPU.
    pub one_sided: bool,
    /// On RDMA, the write slot that holds the payload, alone or with others.
    pub slot: Option<u32>,
}

impl Command {
    pub fn new(owner: CommandOwner, payload: Payload, submitted: Instant) -> Self {
        Self {
            owner,
            payload,
            submitted,
            transferred: 0,
            damaged: false,
            has_checksum: false,
            one_sided: false,
            slot: None,
        }
    }

    /// The command's contribution to its queue's load: 1, or 1 for each 32 KiB of a large payload.
    fn weight(&self) -> usize {
        (self.payload.len() >> 15).max(1)
    }
}

pub(crate) struct CompletedCommand {
    pub id: CommandId,
    pub command: Command,
    pub status: Status,
    pub result: u64,
}

pub(super) struct CommandTable {
    entries: Vec<(CommandId, Option<Command>)>,
    vacant: Vec<usize>,
    depth: usize,
    load: usize,
    completed: VecDeque<CompletedCommand>,
}

impl CommandTable {
    /// A table for `depth` outstanding commands.
    pub fn new(depth: u16) -> Self {
        assert!(depth < GENERATION);
        Self {
            entries: (0..depth).map(|index| (CommandId(index), None)).collect(),
            vacant: (0..depth.into()).rev().collect(),
            depth: depth.into(),
            load: 0,
            completed: VecDeque::with_capacity(depth.into()),
        }
    }

    /// Lowers the depth.
    pub fn restrict(&mut self, depth: u16) {
        self.depth = self.depth.min(depth.into());
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub fn has_room(&self) -> bool {
        self.room() > 0
    }

    /// How many more commands it can take.
    pub fn room(&self) -> usize {
        self.depth.saturating_sub(self.len())
    }

    pub fn load(&self) -> usize {
        self.load
    }

    pub fn insert(&mut self, command: Command) -> CommandId {
        let index = self.vacant.pop().expect("the queue has room");
        self.load += command.weight();
        let (id, entry) = &mut self.entries[index];
        *entry = Some(command);
        *id
    }

    /// The outstanding command with this id. An unknown id is a protocol error.
    pub fn get(&mut self, id: CommandId) -> Result<&mut Command, ConnectError> {
        match self.entries.get_mut(index(id)) {
            Some((current, Some(command))) if *current == id => Ok(command),
            _ => Err(ConnectErrorKind::Protocol
                .because("the target answered an NVMe command that was not sent")),
        }
    }

    pub fn complete(
        &mut self,
        id: CommandId,
        status: Status,
        result: u64,
    ) -> Result<(), ConnectError> {
        self.get(id)?;
        let (current, entry) = &mut self.entries[index(id)];
        let command = entry.take().expect("just found");
        current.0 = current.0.wrapping_add(GENERATION);
        self.vacant.push(index(id));
        self.load -= command.weight();
        let status = if command.damaged && status.is_success() {
            Status::TRANSIENT_TRANSPORT_ERROR
        } else {
            status
        };
        self.completed.push_back(CompletedCommand {
            id,
            command,
            status,
            result,
        });
        Ok(())
    }

    pub fn next_completed(&mut self) -> Option<CompletedCommand> {
        self.completed.pop_front()
    }

    /// When the oldest outstanding command was submitted.
    pub fn oldest(&self) -> Option<Instant> {
        let commands = self.entries.iter().filter_map(|entry| entry.1.as_ref());
        commands.map(|command| command.submitted).min()
    }
}

fn index(id: CommandId) -> usize {
    (id.0 % GENERATION).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_completion_does_not_end_the_next_command() {
        let mut commands = CommandTable::new(1);
        let command = || Command::new(CommandOwner::WriteSlots, Payload::None, Instant::now());
        let first = commands.insert(command());
        commands.complete(first, Status::SUCCESS, 0).unwrap();
        let second = commands.insert(command());
        assert!(commands.complete(first, Status::SUCCESS, 0).is_err());
        assert!(
            commands
                .complete(CommandId(999), Status::SUCCESS, 0)
                .is_err()
        );
        commands.complete(second, Status::SUCCESS, 0).unwrap();
    }
}
