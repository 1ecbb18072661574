//! NVMe/TCP's framing over a [`Ring`], the same for both ends.
//!
//! A [`Channel`] knows how PDUs lie on the stream, and nothing of what they mean. Its owner feeds it
//! the ring's completions, pulls arrivals until there are none, pushes what it has to say, and
//! flushes. One receive and one send are in flight at most, and each carries many PDUs.

mod inbox;
mod outbox;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;

use self::inbox::Inbox;
use self::outbox::Outbox;
use crate::counters::Meter;
use crate::memory::Span;
use crate::port::{Op, Ring, Stream, Token};
use crate::slab::Key;
use crate::wire::pdu::{Digests, Fault, Pdu};

/// What the stream holds next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// A header. Its payload, if it has one, is thrown away unless [`Channel::receive_into`] is
    /// called before the next pull; either way, [`Arrival::Payload`] follows.
    Header {
        /// What it says.
        pdu: Pdu,
        /// The payload's length.
        payload: usize,
    },
    /// The end of the last header's payload. The channel has dropped its claim on the memory.
    Payload {
        /// False if it was kept and does not match its digest.
        intact: bool,
    },
}

/// A token's `detail`.
const CONNECT: u64 = 0;
const RECEIVE: u64 = 1;
const SEND: u64 = 2;

/// One connection.
pub struct Channel {
    stream: Box<dyn Stream>,
    kind: u8,
    owner: Key,
    digests: Digests,
    inbox: Inbox,
    outbox: Outbox,
    connecting: bool,
    receiving: bool,
    sending: bool,
    closed: bool,
    moved: u64,
}

impl Channel {
    /// A channel whose operations carry tokens of this `kind` and `owner`.
    pub fn new(stream: Box<dyn Stream>, kind: u8, owner: Key) -> io::Result<Self> {
        Ok(Self {
            stream,
            kind,
            owner,
            digests: Digests::NONE,
            inbox: Inbox::new()?,
            outbox: Outbox::new()?,
            connecting: false,
            receiving: false,
            sending: false,
            closed: false,
            moved: 0,
        })
    }

    /// Connects the socket. What is pushed meanwhile waits.
    pub fn connect(&mut self, ring: &mut dyn Ring, peer: SocketAddr) {
        self.connecting = true;
        ring.push(
            self.token(CONNECT),
            Op::Connect {
                socket: self.stream.descriptor(),
                peer,
            },
        );
    }

    /// Puts the negotiated digests in force.
    pub fn set_digests(&mut self, digests: Digests) {
        self.digests = digests;
    }

    /// The digests in force.
    pub fn digests(&self) -> Digests {
        self.digests
    }

    /// Takes the completion of an operation with one of this channel's tokens. After an error,
    /// which is `UnexpectedEof` if the peer hung up, the owner closes the channel.
    pub fn completed(&mut self, detail: u64, result: io::Result<usize>) -> io::Result<()> {
        match detail {
            CONNECT => self.connecting = false,
            RECEIVE => self.receiving = false,
            _ => self.sending = false,
        }
        let bytes = match result {
            _ if self.closed => return Ok(()),
            Err(error) if detail != CONNECT && is_transient(&error) => return Ok(()),
            result => result?,
        };
        self.moved += bytes as u64;
        match detail {
            CONNECT => {}
            _ if bytes == 0 => {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the peer disconnected",
                ));
            }
            RECEIVE => self.inbox.filled(bytes),
            _ => self.outbox.sent(bytes),
        }
        Ok(())
    }

    /// The next arrival. The channel receives more only once this has returned `None`.
    pub fn pull(&mut self, meter: &Meter) -> Result<Option<Arrival>, Fault> {
        if self.closed {
            Ok(None)
        } else {
            self.inbox.pull(self.digests, meter)
        }
    }

    /// Says where the payload of the header just pulled goes. The lengths must be equal.
    pub fn receive_into(&mut self, sink: Span) {
        self.inbox.receive_into(sink);
    }

    /// Queues a PDU. Its payload is claimed until the socket has taken it.
    pub fn push(&mut self, pdu: Pdu, payload: Option<Span>) {
        if !self.closed {
            self.outbox.push(pdu, payload);
        }
    }

    /// Queues a send and a receive on the ring, where each is due and none is in flight.
    pub fn flush(&mut self, ring: &mut dyn Ring, meter: &Meter) {
        if self.closed || self.connecting {
            return;
        }
        let socket = self.stream.descriptor();
        let (send, receive) = (self.token(SEND), self.token(RECEIVE));
        if !self.sending
            && let from @ [_, ..] = self.outbox.batch(self.digests, meter)
        {
            ring.push(send, Op::Send { socket, from });
            meter.socket_calls.bump();
            self.sending = true;
        }
        if !self.receiving && self.inbox.is_starved() {
            self.inbox
                .with_room(|into| ring.push(receive, Op::Receive { socket, into }));
            meter.socket_calls.bump();
            self.receiving = true;
        }
    }

    /// How many PDUs wait for their turn to be sent.
    pub fn backlog(&self) -> usize {
        self.outbox.backlog()
    }

    /// How many bytes of pools the unsent payloads hold.
    pub fn leased(&self) -> usize {
        self.outbox.leased()
    }

    /// Whether the socket has taken all that was pushed.
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether a PDU has arrived in part.
    pub fn is_mid_pdu(&self) -> bool {
        self.inbox.is_mid_pdu()
    }

    /// The bytes sent and received so far, by which a stalled peer shows.
    pub fn moved(&self) -> u64 {
        self.moved
    }

    /// Drops what is unsent and ends the connection. Keep feeding it completions until it
    /// [is drained](Self::is_drained).
    pub fn close(&mut self, ring: &mut dyn Ring) {
        if !std::mem::replace(&mut self.closed, true) {
            // What is queued may be our last words, and must not outlive the descriptor.
            ring.submit();
            self.stream.shut_down();
            if self.connecting {
                ring.cancel(self.token(CONNECT));
            }
            self.inbox.abandon();
            self.outbox.abandon();
        }
    }

    /// Whether it is closed, and the kernel has let go of all its memory.
    pub fn is_drained(&self) -> bool {
        self.closed && !(self.connecting || self.receiving || self.sending)
    }

    fn token(&self, detail: u64) -> Token {
        Token {
            kind: self.kind,
            owner: self.owner,
            detail,
        }
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
    )
}
