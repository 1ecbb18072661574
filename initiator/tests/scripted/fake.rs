//! The scripted target's state: its profile, its log, and the faults that tests inject.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use farblock_common::wire::pdu::{Digests, MAX_HEADER_SIZE, Pdu, crc32c};
use farblock_common::wire::{
    AnaState, AsyncEvent, BlockSize, Cns, CommandId, Cqe, QueueId, Sqe, Status,
};
use farblock_initiator::{Transport, Url, Uuid};

pub const NQN: &str = "nqn.2026-12.com.example:fake";
pub const SIZE: usize = 1 << 20;
/// The result of every Claim.
pub const GENERATION: u32 = 7;

/// The limits that the target reports, and enforces.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub block_size: BlockSize,
    pub max_transfer: u32,
    pub in_capsule: u32,
    pub queue_entries: u16,
    /// Whether Write Zeroes and Dataset Management are supported.
    pub optional_commands: bool,
    /// Whether the fence and cache epoch extensions are offered.
    pub extensions: bool,
    /// Whether it reports ANA states, and offers the ownership and multipath extensions too.
    pub gateway: bool,
}

impl Profile {
    pub const FARBLOCK: Self = Self {
        block_size: BlockSize::B512,
        max_transfer: 128 << 10,
        in_capsule: 16 << 10,
        queue_entries: 128,
        optional_commands: true,
        extensions: true,
        gateway: false,
    };
    pub const GATEWAY: Self = Self {
        gateway: true,
        ..Self::FARBLOCK
    };

    pub const MINIMAL: Self = Self {
        block_size: BlockSize::B4096,
        max_transfer: 8 << 10,
        in_capsule: 0,
        queue_entries: 2,
        optional_commands: false,
        extensions: false,
        gateway: false,
    };
}

/// What to do with an I/O command instead of executing it.
#[derive(Clone, Copy, Debug)]
pub enum Injection {
    /// Keep the command until [`Target::release`].
    Hold,
    Fail(Status),
    /// Send the PDU that this function builds from the command id, with that many bytes of payload.
    Respond(fn(CommandId) -> (Pdu, usize)),
}

/// One connection's sending side.
#[derive(Clone)]
pub struct Peer {
    pub stream: Arc<TcpStream>,
    pub digests: Digests,
}

impl Peer {
    /// Errors are ignored, since the host may have disconnected.
    pub fn send(&self, pdu: Pdu, payload: &[u8]) {
        let length = u32::try_from(payload.len()).unwrap();
        let mut bytes = vec![0; MAX_HEADER_SIZE];
        let header = pdu.encode(self.digests, length, &mut bytes);
        bytes.truncate(header);
        bytes.extend(payload);
        if pdu.has_data_digest(self.digests, length) {
            bytes.extend(crc32c(payload).to_le_bytes());
        }
        let _ = (&*self.stream).write_all(&bytes);
    }

    pub fn respond(&self, id: CommandId, status: Status, result: u64) {
        self.send(response(id, status, result), &[]);
    }
}

pub fn response(id: CommandId, status: Status, result: u64) -> Pdu {
    Pdu::Response(Cqe::new(id, QueueId::ADMIN, 0, status, result))
}

/// A command with all its data.
pub struct Command {
    pub peer: Peer,
    pub sqe: Sqe,
    pub data: Vec<u8>,
}

/// A command in the target's log, with its queue id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Received {
    Connect(u16),
    Fence,
    /// With the path and the sequence number.
    FencePath(u16, u32),
    /// With the generation to resume.
    Claim(Option<u32>),
    Io(u16),
    /// The read of CSTS that showed the end of a shutdown.
    ShutdownComplete,
}

pub struct Target {
    pub profile: Profile,
    pub disk: Vec<u8>,
    pub uuid: Uuid,
    pub epoch: u64,
    /// Applied to the next I/O commands, one each.
    pub injections: VecDeque<Injection>,
    pub held: Vec<Command>,
    /// Applied to the next Fence Path commands, one each.
    pub fence_injections: VecDeque<Injection>,
    pub held_fence: Option<Command>,
    pub ana_state: AnaState,
    /// Whether an ANA Change notice waits for an AER.
    pub has_ana_notice: bool,
    /// Whether a Claim has succeeded since the namespace was last inaccessible.
    pub is_claimed: bool,
    /// How many more Claims fail with an ANA status, whatever the state.
    pub refused_claims: u8,
    /// The I/O commands received, and the flushes executed.
    pub commands: usize,
    pub flushes: usize,
    /// In the order of their arrival.
    pub received: Vec<Received>,
    /// Whether new connections are closed at once.
    pub refuses_connections: bool,
    /// Whether commands are ignored.
    pub frozen: bool,
    pub event_request: Option<Command>,
    /// The statuses with which the next Identify commands for these data structures fail.
    pub identify_failures: VecDeque<(Cns, Status)>,
    /// The KATO that it reports, whatever the host has asked for.
    pub min_keep_alive: Duration,
    /// During a shutdown, how many reads of CSTS have yet to show that it is going on.
    pub shutdown_polls: Option<u8>,
    /// How many such reads a shutdown takes.
    pub shutdown_length: u8,
    /// The admin commands that arrived meanwhile.
    pub commands_during_shutdown: usize,
    /// How each connection has ended.
    pub ends: Vec<ErrorKind>,
    pub streams: Vec<Arc<TcpStream>>,
}

impl Target {
    /// Breaks every connection. Held commands remain, like writes in a disk's queue.
    pub fn disconnect(&mut self) {
        self.event_request = None;
        for stream in self.streams.drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Executes the held commands.
    pub fn release(&mut self) {
        for command in std::mem::take(&mut self.held) {
            self.execute(&command);
        }
    }

    pub fn count(&self, command: Received) -> usize {
        self.received.iter().filter(|&&it| it == command).count()
    }

    /// The generation that each Claim so far has named.
    pub fn claims(&self) -> Vec<Option<u32>> {
        let resume = |command: &Received| match *command {
            Received::Claim(resume) => Some(resume),
            _ => None,
        };
        self.received.iter().filter_map(resume).collect()
    }

    /// Changes the ANA state without a notice.
    pub fn set_ana_state(&mut self, state: AnaState) {
        self.ana_state = state;
        self.is_claimed &= state.is_usable();
    }

    /// Changes the ANA state, with a notice.
    pub fn announce(&mut self, state: AnaState) {
        self.set_ana_state(state);
        self.has_ana_notice = true;
        self.send_ana_notice();
    }

    pub fn send_ana_notice(&mut self) {
        if let Some(Command { peer, sqe, .. }) = self.event_request.take_if(|_| self.has_ana_notice)
        {
            self.has_ana_notice = false;
            peer.respond(sqe.id(), Status::SUCCESS, AsyncEvent::ANA_CHANGED.0.into());
        }
    }

    /// Completes the AER with a Namespace Attribute Changed notice.
    pub fn notify(&mut self) {
        let Command { peer, sqe, .. } = self.event_request.take().unwrap();
        let event = AsyncEvent::NAMESPACE_CHANGED.0.into();
        peer.respond(sqe.id(), Status::SUCCESS, event);
    }
}

pub struct Fake {
    address: SocketAddr,
    target: Arc<Mutex<Target>>,
}

impl Fake {
    pub fn start(profile: Profile) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let target = Arc::new(Mutex::new(Target {
            profile,
            disk: vec![0; SIZE],
            uuid: Uuid::from_u128(1),
            epoch: 1,
            injections: VecDeque::new(),
            held: Vec::new(),
            fence_injections: VecDeque::new(),
            held_fence: None,
            ana_state: AnaState::Optimized,
            has_ana_notice: false,
            is_claimed: false,
            refused_claims: 0,
            commands: 0,
            flushes: 0,
            received: Vec::new(),
            refuses_connections: false,
            frozen: false,
            event_request: None,
            identify_failures: VecDeque::new(),
            min_keep_alive: Duration::ZERO,
            shutdown_polls: None,
            shutdown_length: 2,
            commands_during_shutdown: 0,
            ends: Vec::new(),
            streams: Vec::new(),
        }));
        let (address, shared) = (listener.local_addr().unwrap(), Arc::clone(&target));
        thread::spawn(move || {
            for stream in listener.incoming().map(|stream| Arc::new(stream.unwrap())) {
                stream.set_nodelay(true).unwrap();
                let mut target = shared.lock().unwrap();
                if !target.refuses_connections {
                    target.streams.push(Arc::clone(&stream));
                    let shared = Arc::clone(&shared);
                    thread::spawn(move || {
                        let Err(end) = crate::serve::connection(stream, &shared);
                        shared.lock().unwrap().ends.push(end.kind());
                    });
                }
            }
        });
        Self { address, target }
    }

    pub fn url(&self) -> Url {
        Url::new(Transport::Tcp, self.address).with_volume(NQN)
    }

    /// Fails the test if the host violated the protocol, since that poisons the lock.
    pub fn lock(&self) -> MutexGuard<'_, Target> {
        self.target.lock().unwrap()
    }
}
