//! Turns a request into a job, and checks it against its namespace.

use farblock_common::memory::Span;
use farblock_common::platform::rdma::Atomic;

use super::job::{Job, JobOp, Submitter};
use crate::volume::NamespaceEntry;
use crate::{Buffer, Buffers, Error, Request};

const WORD: u64 = size_of::<u64>() as u64;

/// `namespace` is the index of `entry` in the namespace table.
pub(super) fn to_job(
    submitter: Submitter,
    namespace: usize,
    entry: &NamespaceEntry,
    request: Request,
) -> Job {
    let mut buffer = None;
    let mut hold = |taken: Buffer| buffer.insert(Span::from(taken)).len() as u64;
    let (op, offset, length) = match request {
        Request::Read { offset, buffer } => (JobOp::Read, offset, hold(buffer)),
        Request::Write {
            offset,
            buffer,
            fua,
        } => (JobOp::Write { fua }, offset, hold(buffer)),
        // Give a flush length 1, so that the job submits one command.
        Request::Flush => (JobOp::Flush(entry.flushes.mark()), 0, 1),
        Request::Discard { offset, length } => (JobOp::Discard, offset, length),
        Request::WriteZeroes {
            offset,
            length,
            deallocate,
        } => (JobOp::Zero { deallocate }, offset, length),
        Request::CompareAndSwap {
            offset,
            expected,
            new,
        } => {
            let swap = Atomic::CompareAndSwap { expected, new };
            (JobOp::Atomic(swap), offset, WORD)
        }
        Request::FetchAndAdd { offset, addend } => {
            (JobOp::Atomic(Atomic::FetchAndAdd(addend)), offset, WORD)
        }
        Request::Extents {
            offset,
            length,
            buffer,
        } => {
            hold(buffer);
            (JobOp::Extents, offset, length)
        }
    };
    let range = offset..offset.saturating_add(length);
    Job::new(
        submitter,
        op,
        namespace,
        entry.info.block_size,
        range,
        buffer,
    )
}

/// The buffer of a request that does not become a job.
pub(super) fn into_buffer(request: Request) -> Option<Span> {
    match request {
        Request::Read { buffer, .. }
        | Request::Write { buffer, .. }
        | Request::Extents { buffer, .. } => Some(buffer.into()),
        _ => None,
    }
}

/// Checks a job, and narrows its range to the bytes that need commands, which may be none. `refusal`
/// is why the channel can send no command, if it cannot.
pub(super) fn validate(
    job: &mut Job,
    entry: &NamespaceEntry,
    buffers: &Buffers,
    refusal: Option<Error>,
) -> Result<(), Error> {
    let (namespace, range) = (&entry.info.namespace, job.range.clone());
    let is_atomic = matches!(job.op, JobOp::Atomic(_));
    let is_foreign = |buffer: &Span| buffer.region_id() != buffers.0.region().id();
    if job.buffer.as_ref().is_some_and(is_foreign)
        || (is_atomic && !range.start.is_multiple_of(WORD))
    {
        return Err(Error::Invalid);
    } else if namespace.read_only && (job.op.writes() || is_atomic) {
        return Err(Error::ReadOnly);
    }
    let block = u64::from(namespace.block_size);
    job.range = match job.op {
        JobOp::Flush(_) if namespace.read_only && !entry.flushes.needs_flush() => 0..0,
        _ if refusal.is_some() => return refusal.map_or(Ok(()), Err),
        JobOp::Flush(_) => range,
        _ if range.end > namespace.size => return Err(Error::OutOfRange),
        JobOp::Discard => range.start.next_multiple_of(block)..range.end / block * block,
        _ => range,
    };
    job.rewind();
    Ok(())
}
