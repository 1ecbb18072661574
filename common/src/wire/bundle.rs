//! Bundles: several commands, or several completions, in one RDMA capsule. These are extensions, which
//! `docs/protocol.md` describes.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{CommandId, Cqe, Sgl, Sqe};
use crate::memory::Span;

/// The commands of a bundle after its first.
#[derive(Debug)]
pub struct Bundle(Span);

/// A bundle whose length is no multiple of a command's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialCommand;

/// What follows the first command of a capsule, on a queue that has negotiated bundles.
#[derive(Debug)]
pub enum CapsuleRest {
    /// The first command's in-capsule data.
    Data(Span),
    /// Further commands.
    Commands(Bundle),
}

impl CapsuleRest {
    /// Interprets the bytes `rest` that follow the command `first`.
    pub fn decode(first: &Sqe, rest: Span) -> Result<Self, PartialCommand> {
        if matches!(first.sgl(), Ok(Sgl::InCapsule { .. })) {
            Ok(Self::Data(rest))
        } else if rest.len().is_multiple_of(Sqe::SIZE) {
            Ok(Self::Commands(Bundle(rest)))
        } else {
            Err(PartialCommand)
        }
    }
}

impl Iterator for Bundle {
    type Item = Sqe;

    fn next(&mut self) -> Option<Sqe> {
        (!self.0.is_empty()).then(|| {
            let mut command = Sqe::default();
            self.0.read(0, command.as_mut_bytes());
            self.0.narrow(Sqe::SIZE..self.0.len());
            command
        })
    }
}

/// A response capsule: a CQE, and the ids of further commands that succeeded with a result of 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompletionBundle {
    capsule: ResponseCapsule,
    further: usize,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ResponseCapsule {
    first: Cqe,
    further: [U16; 16],
}

impl CompletionBundle {
    /// The longest capsule. Sending that much inline enlarges no send queue on ConnectX or Soft-RoCE.
    pub const MAX_SIZE: usize = size_of::<ResponseCapsule>();

    /// A capsule with nothing but its CQE, as the standard has it.
    pub fn new(first: Cqe) -> Self {
        let mut bundle = Self::default();
        bundle.capsule.first = first;
        bundle
    }

    /// `None` unless the bytes are a CQE and a whole number of ids.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ids = bytes.len().checked_sub(Cqe::SIZE)?;
        let mut bundle = Self {
            further: ids / size_of::<U16>(),
            ..Self::default()
        };
        (bundle.capsule.as_mut_bytes().get_mut(..bytes.len())?).copy_from_slice(bytes);
        ids.is_multiple_of(size_of::<U16>()).then_some(bundle)
    }

    /// The capsule's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.capsule.as_bytes()[..Cqe::SIZE + self.further * size_of::<U16>()]
    }

    /// The CQE.
    pub fn first(&self) -> Cqe {
        self.capsule.first
    }

    /// The further commands.
    pub fn further(&self) -> impl ExactSizeIterator<Item = CommandId> {
        let ids = self.capsule.further[..self.further].iter();
        ids.map(|id| CommandId(id.get()))
    }

    /// True if it has no room for another command.
    pub fn is_full(&self) -> bool {
        self.further == self.capsule.further.len()
    }

    /// Adds a command. The bundle must not be full.
    pub fn push(&mut self, id: CommandId) {
        self.capsule.further[self.further] = id.0.into();
        self.further += 1;
    }

    /// Replaces the CQE's SQHD.
    pub fn set_sq_head(&mut self, sq_head: u16) {
        self.capsule.first.sq_head = sq_head.into();
    }
}
