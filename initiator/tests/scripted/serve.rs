//! The scripted target's NVMe/TCP protocol. It panics if the host exceeds a reported limit.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use farblock_common::wire::extensions::{Extensions, Offer, PathAttempt};
use farblock_common::wire::pdu::{self, Digests, Header, PREFIX_SIZE, Pdu, TransferTag};
use farblock_common::wire::*;
use zerocopy::IntoBytes;

use crate::fake::{Command, GENERATION, Injection, Peer, Received, Target};

/// The most data in one H2CData or C2HData PDU.
const DATA_PDU_SIZE: u32 = 4096;
const ANA_GROUPS: u32 = 300;

fn receive(mut stream: &TcpStream, digests: Digests) -> io::Result<(Pdu, Vec<u8>)> {
    let mut prefix = [0; PREFIX_SIZE];
    stream.read_exact(&mut prefix)?;
    let mut bytes = prefix.to_vec();
    bytes.resize(pdu::header_length(&prefix, digests).unwrap(), 0);
    stream.read_exact(&mut bytes[PREFIX_SIZE..])?;
    let header = Header::decode(&bytes, digests).unwrap();
    let mut payload = vec![0; header.payload as usize];
    stream.read_exact(&mut payload)?;
    if header.data_digest {
        let mut digest = [0; 4];
        stream.read_exact(&mut digest)?;
        assert_eq!(digest, pdu::crc32c(&payload).to_le_bytes());
    }
    Ok((header.pdu, payload))
}

pub fn connection(stream: Arc<TcpStream>, target: &Mutex<Target>) -> io::Result<Infallible> {
    let (Pdu::IcReq { digests, .. }, _) = receive(&stream, Digests::NONE)? else {
        panic!("no ICReq");
    };
    let (peer, mut queue) = (Peer { stream, digests }, QueueId::ADMIN);
    let hello = Pdu::IcResp {
        alignment: 0,
        digests,
        max_h2c_data: DATA_PDU_SIZE,
    };
    peer.send(hello, &[]);
    let mut fetching: HashMap<CommandId, Command> = HashMap::new();
    loop {
        let (pdu, data) = receive(&peer.stream, digests)?;
        let mut target = target.lock().unwrap();
        let command = match pdu {
            Pdu::Command(sqe) => {
                assert!(sqe.is_fabrics() || data.len() <= target.profile.in_capsule as usize);
                assert!(fetching.len() + 1 < target.profile.queue_entries.into());
                let peer = peer.clone();
                Command { peer, sqe, data }
            }
            Pdu::H2cData {
                command, offset, ..
            } => {
                let mut command = fetching.remove(&command).unwrap();
                assert!(
                    offset as usize == command.data.len() && data.len() <= DATA_PDU_SIZE as usize
                );
                command.data.extend(data);
                command
            }
            other => panic!("{other:?}"),
        };
        let (id, length) = (command.sqe.id(), command.sqe.sgl().unwrap().length());
        assert!(length <= target.profile.max_transfer);
        if command.sqe.direction() == Direction::ToController
            && command.data.len() < length as usize
        {
            if command.data.is_empty() {
                let ready = Pdu::R2t {
                    command: id,
                    tag: TransferTag(7),
                    offset: 0,
                    length,
                };
                peer.send(ready, &[]);
            }
            fetching.insert(id, command);
        } else if target.frozen {
        } else if command.sqe.is_fabrics() {
            peer.respond(
                id,
                Status::SUCCESS,
                target.fabrics(&command.sqe, &mut queue),
            );
        } else if queue.is_admin() {
            target.admin(command);
        } else {
            target.received.push(Received::Io(queue.0));
            target.io(command);
        }
    }
}

impl Command {
    pub fn succeed(&self, data: &[u8]) {
        for (offset, piece) in (0..)
            .step_by(DATA_PDU_SIZE as usize)
            .zip(data.chunks(DATA_PDU_SIZE as usize))
        {
            let last = offset as usize + piece.len() == data.len();
            let pdu = Pdu::C2hData {
                command: self.sqe.id(),
                offset,
                last,
                // With digests a read ends with the SUCCESS flag, and without them with a
                // CapsuleResp.
                success: last && self.peer.digests.data,
            };
            self.peer.send(pdu, piece);
        }
        if data.is_empty() || !self.peer.digests.data {
            self.peer.respond(self.sqe.id(), Status::SUCCESS, 0);
        }
    }
}

impl Target {
    fn fabrics(&mut self, sqe: &Sqe, queue: &mut QueueId) -> u64 {
        match FabricsCommand::decode(sqe).unwrap() {
            FabricsCommand::Connect(connect) => {
                *queue = connect.queue;
                self.received.push(Received::Connect(queue.0));
                assert!(queue.is_admin() || connect.sq_size < self.profile.queue_entries);
                1
            }
            FabricsCommand::PropertyGet { property, .. } => match property {
                Property::CAP => Cap::new(self.profile.queue_entries - 1, 1).0,
                Property::VERSION => Version::new(1, 3, 0).0.into(),
                _ => {
                    let shut_down = self.shutdown_polls.take_if(|left| *left == 0).is_some();
                    self.shutdown_polls = self.shutdown_polls.map(|left| left - 1);
                    self.received
                        .extend(shut_down.then_some(Received::ShutdownComplete));
                    Csts {
                        shut_down,
                        ..Csts::decode(1)
                    }
                    .encode()
                    .into()
                }
            },
            FabricsCommand::PropertySet { value, .. } => {
                let wants_shutdown = Cc(value.try_into().unwrap()).wants_shutdown();
                self.shutdown_polls = wants_shutdown.then_some(self.shutdown_length);
                0
            }
            _ => 0,
        }
    }

    fn admin(&mut self, command: Command) {
        self.commands_during_shutdown += usize::from(self.shutdown_polls.is_some());
        let (peer, id) = (&command.peer, command.sqe.id());
        match AdminCommand::decode(&command.sqe).unwrap() {
            AdminCommand::Identify { cns, .. }
                if self.identify_failures.front().is_some_and(|it| it.0 == cns) =>
            {
                peer.respond(id, self.identify_failures.pop_front().unwrap().1, 0);
            }
            AdminCommand::GetFeatures { .. } => {
                peer.respond(
                    id,
                    Status::SUCCESS,
                    self.min_keep_alive.as_millis().try_into().unwrap(),
                );
            }
            AdminCommand::Identify { cns, .. } => match self.identify(cns) {
                Some(data) => command.succeed(&data),
                None => peer.respond(id, Status::INVALID_FIELD.permanent(), 0),
            },
            AdminCommand::SetFeatures { value, .. } => {
                peer.respond(id, Status::SUCCESS, value.into());
            }
            AdminCommand::GetLogPage {
                log,
                offset,
                length,
                ..
            } => {
                let mut page = if log == LogId::ANA {
                    self.ana_log()
                } else {
                    Vec::new()
                };
                let start = usize::try_from(offset).unwrap();
                page.resize(start + length as usize, 0);
                command.succeed(&page[start..]);
            }
            AdminCommand::AsyncEventRequest => {
                self.event_request = Some(command);
                self.send_ana_notice();
            }
            AdminCommand::Claim { resume } => self.claim(&command, resume),
            AdminCommand::FencePath(attempt) => self.fence_path(command, attempt),
            AdminCommand::Fence { label, .. } => {
                assert!(self.profile.extensions && label.is_some() == self.profile.gateway);
                self.received.push(Received::Fence);
                self.release();
                command.succeed(&[]);
            }
            _ => command.succeed(&[]),
        }
    }

    /// The namespace's group comes after so many empty ones that the log takes two commands to read.
    fn ana_log(&self) -> Vec<u8> {
        let group = |id| AnaGroup {
            id,
            change_count: 0,
            state: self.ana_state,
            namespaces: Vec::from_iter((id == ANA_GROUPS).then_some(NamespaceId::FIRST)),
        };
        let groups = (1..=ANA_GROUPS).map(group).collect();
        AnaLog {
            change_count: 0,
            groups,
        }
        .encode()
    }

    fn claim(&mut self, command: &Command, resume: Option<u32>) {
        self.received.push(Received::Claim(resume));
        self.is_claimed = self.ana_state.is_usable() && self.refused_claims == 0;
        self.refused_claims = self.refused_claims.saturating_sub(1);
        let status = if self.is_claimed {
            Status::SUCCESS
        } else {
            Status::ANA_TRANSITION
        };
        command
            .peer
            .respond(command.sqe.id(), status, GENERATION.into());
    }

    fn fence_path(&mut self, command: Command, attempt: PathAttempt) {
        assert!(self.profile.gateway);
        self.received
            .push(Received::FencePath(attempt.path, attempt.sequence));
        match self.fence_injections.pop_front() {
            Some(Injection::Hold) => self.held_fence = Some(command),
            Some(Injection::Fail(status)) => command.peer.respond(command.sqe.id(), status, 0),
            _ => command.succeed(&[]),
        }
    }

    fn identify(&self, cns: Cns) -> Option<Vec<u8>> {
        let profile = &self.profile;
        Some(match cns {
            Cns::CONTROLLER => {
                let mut data = IdentifyController::default();
                data.set_max_transfer(profile.max_transfer);
                data.set_in_capsule(profile.in_capsule);
                data.oaes = Notices::NAMESPACE_CHANGED;
                data.cqt.set(1);
                if profile.optional_commands {
                    data.oncs = OptionalCommands::all();
                }
                if profile.extensions {
                    data.offer = Offer::new(Extensions::FENCE | Extensions::CACHE_EPOCH);
                }
                if profile.gateway {
                    let more = Extensions::OWNERSHIP | Extensions::MULTIPATH;
                    data.offer = Offer::new(Extensions::FENCE | Extensions::CACHE_EPOCH | more);
                    (data.cmic, data.oaes) =
                        (MultipathFlags::all(), data.oaes | Notices::ANA_CHANGED);
                    (data.nanagrpid, data.mnan) = (ANA_GROUPS.into(), 1.into());
                }
                data.as_bytes().into()
            }
            Cns::ACTIVE_NAMESPACES => NamespaceList::from_iter([NamespaceId::FIRST])
                .as_bytes()
                .into(),
            Cns::NAMESPACE => {
                let blocks = profile.block_size.to_blocks(self.disk.len() as u64)?;
                let mut data = IdentifyNamespace::new(blocks, profile.block_size);
                data.cache_epoch.set(self.epoch);
                data.as_bytes().into()
            }
            Cns::DESCRIPTORS => {
                let descriptors = NamespaceDescriptors {
                    uuid: Some(self.uuid),
                    ..Default::default()
                };
                descriptors.encode()
            }
            _ => return None,
        })
    }

    fn io(&mut self, command: Command) {
        self.commands += 1;
        if self.profile.gateway && !self.is_claimed {
            return command
                .peer
                .respond(command.sqe.id(), Status::ANA_INACCESSIBLE, 0);
        }
        match self.injections.pop_front() {
            None => self.execute(&command),
            Some(Injection::Hold) => self.held.push(command),
            Some(Injection::Fail(status)) => command.peer.respond(command.sqe.id(), status, 0),
            Some(Injection::Respond(answer)) => {
                let (pdu, payload) = answer(command.sqe.id());
                command.peer.send(pdu, &vec![0xEE; payload]);
            }
        }
    }

    pub fn execute(&mut self, command: &Command) {
        let block = self.profile.block_size.bytes() as usize;
        let bytes = |lba: Lba, blocks: u32| {
            let start = usize::try_from(lba.0).unwrap() * block;
            start..start + blocks as usize * block
        };
        match IoCommand::decode(&command.sqe).unwrap() {
            IoCommand::Read { lba, blocks, .. } => {
                return command.succeed(&self.disk[bytes(lba, blocks)]);
            }
            IoCommand::Write { lba, blocks, .. } => {
                self.disk[bytes(lba, blocks)].copy_from_slice(&command.data);
            }
            IoCommand::Flush => self.flushes += 1,
            IoCommand::WriteZeroes { lba, blocks, .. } if self.profile.optional_commands => {
                self.disk[bytes(lba, blocks)].fill(0);
            }
            IoCommand::DatasetManagement { ranges, .. } if self.profile.optional_commands => {
                for range in DsmRange::list(&command.data, ranges).unwrap() {
                    self.disk[bytes(range.lba(), range.blocks())].fill(0);
                }
            }
            other => panic!("{other:?} was not on offer"),
        }
        command.succeed(&[]);
    }
}
