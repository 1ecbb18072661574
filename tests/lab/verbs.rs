//! The verbs wrappers, on Soft-RoCE.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use farblock_common::memory::Region;
use farblock_common::platform::Route;
use farblock_common::platform::rdma::{
    Access, Atomic, DisconnectReason, Error, Message, QpCaps, RecvWr, SendOp, SendWr,
};
use farblock_common::verbs::{self, Devices, Listener};
use farblock_common::wire::{RemoteAddr, RemoteKey};
use farblock_tests::rdma::{
    QpHandle, RdmaPeer, accept_request, assert_denied, conn_param, resolve_route,
};
use farblock_tests::{Sandbox, Transport, assert_same, lab_source, noise, wait_for};

const WITH_RQ: QpCaps = QpCaps {
    sends: 14,
    receives: Some(15),
};
const WITH_SRQ: QpCaps = QpCaps {
    receives: None,
    ..WITH_RQ
};
const KEEP_ALIVE: SendOp = SendOp::Write {
    from: None,
    to: NULL_ADDR,
    immediate: None,
};
const NULL_ADDR: RemoteAddr = RemoteAddr {
    address: 0,
    key: RemoteKey(0),
};

/// An [`RdmaPeer`] at each end of the cable.
struct DevicePair {
    devices: Devices,
    listener: Listener,
    host: RdmaPeer,
    target: RdmaPeer,
}

impl DevicePair {
    fn new(shared_receives: u32) -> Self {
        let devices = Devices::default();
        let listener = devices
            .listen((Transport::Rdma.address(), 0).into(), Some(0x60))
            .unwrap();
        Self {
            host: RdmaPeer::new(resolve_route(&devices, listener.local()).device(), 0),
            target: RdmaPeer::new(listener.device().unwrap(), shared_receives),
            devices,
            listener,
        }
    }

    fn start_connecting(&mut self, peer: SocketAddr) -> QpHandle {
        let qp = self
            .host
            .attach(resolve_route(&self.devices, peer), WITH_RQ);
        self.host
            .poll_group
            .establish(qp.id, &conn_param(b"may I"))
            .unwrap();
        qp
    }

    /// The host's end and the target's, of a new connection.
    fn connect(&mut self, caps: QpCaps) -> (QpHandle, QpHandle) {
        let near = self.start_connecting(self.listener.local());
        let far = self.target.attach(accept_request(&self.listener), caps);
        self.target
            .poll_group
            .establish(far.id, &conn_param(b"you may"))
            .unwrap();
        assert!(self.host.established(near).unwrap().starts_with(b"you may"));
        self.target.established(far).unwrap();
        (near, far)
    }

    /// Exposes all of a region through a window on the target's queue pair.
    fn expose(
        &mut self,
        qp: QpHandle,
        region: &Region,
        access: Access,
    ) -> Result<RemoteAddr, Error> {
        let registration = self.target.device.register(region, Access::empty())?;
        let all = region.span(0..region.size());
        let created = self
            .target
            .poll_group
            .create_window(&registration, all, access)()?;
        let (window, remote) = self.target.poll_group.add_window(qp.id, created);
        self.target.run(qp, [SendOp::Bind(window)]).unwrap();
        Ok(remote)
    }
}

fn send(bytes: &[u8]) -> SendOp {
    SendOp::Send {
        head: Message::new(bytes),
        body: None,
    }
}

#[test]
fn the_devices_describe_themselves() {
    let found = verbs::devices();
    let cable = found.iter().find(|device| device.name == "rxe0").unwrap();
    let port = &cable.opened.as_ref().unwrap().ports[0];
    assert_eq!(
        (port.active, port.state, port.link_layer),
        (true, "active", "Ethernet")
    );
    assert_eq!(
        verbs::device_with_address(Transport::Rdma.address()).unwrap(),
        "rxe0"
    );
    assert_eq!(verbs::device_with_address([127, 0, 0, 1].into()), None);

    let pair = DevicePair::new(0);
    assert_eq!(
        [pair.target.device.name(), pair.host.device.name()],
        ["rxe0", "rxe1"]
    );
    let limits = pair.host.device.limits();
    assert!(
        limits.immediate && limits.atomics && limits.windows,
        "{limits:?}"
    );
    assert!(
        limits.shared_receives > 0 && limits.initiator_depth > 0,
        "{limits:?}"
    );
}

#[test]
fn an_address_that_cannot_be_bound_is_named() {
    let devices = Devices::default();
    // The kernel would take loopback for a wildcard.
    for address in ["127.0.0.1:0", "[::1]:0", "192.0.2.77:0"] {
        let error = devices
            .listen(address.parse().unwrap(), None)
            .err()
            .unwrap();
        assert_eq!(error.cause.kind(), ErrorKind::AddrNotAvailable, "{error}");
        assert!(
            error.to_string().contains("no RDMA device behind it"),
            "{error}"
        );
    }
    let first = devices
        .listen((Transport::Rdma.address(), 0).into(), None)
        .unwrap();
    let error = devices.listen(first.local(), None).err().unwrap();
    assert_eq!(error.cause.kind(), ErrorKind::AddrInUse, "{error}");
}

#[test]
fn a_peer_that_cannot_be_reached_is_named() {
    let (sandbox, devices) = (Sandbox::new(), Devices::default());
    sandbox.sh(
        "ip link add plain0 type veth peer name plain1; ip link set plain1 up
         ip link set plain0 up; ip address add 203.0.113.1/24 dev plain0",
    );
    let cases = [
        ([203, 0, 113, 1], "no RDMA device behind it"),
        ([127, 0, 0, 1], "no RDMA device behind it"),
        ([203, 0, 113, 2], "does not answer"),
    ];
    for (peer, words) in cases {
        let route = Route {
            peer: (peer, 4420).into(),
            source: None,
            tos: None,
        };
        let error = match devices.resolve_route(&route) {
            Ok(mut resolver) => {
                wait_for("the route resolution to fail", || resolver.advance().err())
            }
            Err(error) => error,
        };
        assert!(error.to_string().contains(words), "{error}");
    }
    sandbox.sh("ip link delete plain0");
}

#[test]
fn a_refusal_says_who_refused() {
    let mut pair = DevicePair::new(0);
    let qp = pair.start_connecting(pair.listener.local());
    let asked = accept_request(&pair.listener);
    assert_eq!(
        (asked.local(), asked.peer().ip()),
        (pair.listener.local(), lab_source())
    );
    assert!(asked.request().unwrap().private_data.starts_with(b"may I"));
    asked.reject(b"no");
    let answer = pair.host.established(qp);
    assert!(
        matches!(&answer, Err(DisconnectReason::Rejected(why)) if why.starts_with(b"no")),
        "{answer:?}"
    );
    pair.host.close(qp);

    let qp = pair.start_connecting(pair.listener.local());
    drop(accept_request(&pair.listener));
    assert!(matches!(
        pair.host.established(qp),
        Err(DisconnectReason::Rejected(_))
    ));

    let qp = pair.start_connecting((Transport::Rdma.address(), 1).into());
    assert!(matches!(
        pair.host.established(qp),
        Err(DisconnectReason::Refused)
    ));
}

#[test]
fn messages_arrive_whole_and_in_order_as_the_queue_wraps() {
    let mut pair = DevicePair::new(0);
    let (near, far) = pair.connect(WITH_RQ);
    for round in 0..20 {
        let (head, body) = (noise(round, 64), noise(round + 100, 5000));
        let receive = RecvWr {
            head: pair.target.buffer(&[0; 64]),
            body: Some(pair.target.buffer(&[0; 8192])),
        };
        pair.target
            .poll_group
            .post_receives(Some(far.id), &mut vec![receive])
            .unwrap();
        pair.target.post_receives(Some(far), 2, 64);
        let chain = [
            SendOp::Send {
                head: Message::new(&head),
                body: Some(pair.host.buffer(&body)),
            },
            KEEP_ALIVE,
            send(&head[..16]),
            SendOp::Write {
                from: None,
                to: NULL_ADDR,
                immediate: Some(0x0102_0304),
            },
        ];
        assert_eq!(pair.host.run(near, chain).unwrap(), 4 * (round + 1));
        assert_eq!(pair.host.pool.free(), pair.host.pool.size());
        assert_same(&pair.target.received(far).0, &[&head[..], &body].concat());
        assert_eq!(pair.target.received(far), (head[..16].to_vec(), None));
        assert_eq!(pair.target.received(far).1, Some(0x0102_0304));

        // Too long for a target to send inline.
        pair.host.post_receives(Some(near), 1, 64);
        pair.target.run(far, [send(&head)]).unwrap();
        assert_eq!(pair.host.received(near).0, head);
    }
    let request = |_| SendWr {
        work: KEEP_ALIVE,
        signaled: true,
    };
    let mut too_many = (0..=WITH_RQ.sends).map(request).collect();
    assert!(pair.host.poll_group.post(near.id, &mut too_many).is_err());
}

#[test]
fn a_window_carries_writes_reads_and_atomics() {
    let mut pair = DevicePair::new(0);
    let (near, far) = pair.connect(WITH_RQ);
    let region = Region::anonymous(1 << 16).unwrap();
    let at = pair.expose(far, &region, Access::all()).unwrap();

    let data = [&40u64.to_ne_bytes()[..], &noise(1, (1 << 16) - 8)].concat();
    pair.host.write(near, at, &data).unwrap();
    assert_same(&pair.host.read(near, at, data.len()).unwrap(), &data);

    let swap = |expected| Atomic::CompareAndSwap { expected, new: 7 };
    for (op, before) in [
        (Atomic::FetchAndAdd(2), 40u64),
        (swap(40), 42),
        (swap(42), 42),
    ] {
        assert_eq!(pair.host.atomic(near, at, op).unwrap(), before);
    }
    assert_eq!(region.span(0..8).to_vec(), 7u64.to_ne_bytes());
}

#[test]
fn an_rkey_fails_once_it_is_revoked_or_invalidated() {
    let mut pair = DevicePair::new(0);
    for revoke in [true, false] {
        let (near, far) = pair.connect(WITH_RQ);
        let span = pair.target.buffer(b"secret").span;
        let (window, at) = pair.target.expose(far, span, Access::READ);
        pair.target.run(far, [SendOp::Bind(window)]).unwrap();
        assert_eq!(pair.host.read(near, at, 6).unwrap(), b"secret");
        if revoke {
            pair.target.poll_group.revoke(far.id, window)().unwrap();
            assert_eq!(pair.target.pool.free(), pair.target.pool.size());
        } else {
            pair.target.post_receives(Some(far), 1, 16);
            let head = Message::new(b"done");
            pair.host
                .run(near, [SendOp::SendAndInvalidate { head, key: at.key }])
                .unwrap();
        }
        assert_denied(pair.host.read(near, at, 6));
    }
}

#[test]
fn a_window_exposes_only_its_span() {
    let mut pair = DevicePair::new(0);
    for offset in [-1, 1] {
        let (near, far) = pair.connect(WITH_RQ);
        let around = pair.target.buffer(b"[window]").span;
        let (window, mut at) = pair.target.expose(far, around.slice(1..7), Access::WRITE);
        pair.target.run(far, [SendOp::Bind(window)]).unwrap();
        pair.host.write(near, at, b"inside").unwrap();
        at.address = at.address.wrapping_add_signed(offset);
        assert_denied(pair.host.write(near, at, b"beside"));
        assert_eq!(around.to_vec(), b"[inside]");
    }
}

#[test]
fn a_read_only_file_takes_a_window_only_as_a_private_copy() {
    let sandbox = Sandbox::new();
    let data = noise(2, 1 << 16);
    fs::write(sandbox.path("image"), &data).unwrap();
    let file = File::open(sandbox.path("image")).unwrap();
    let mut pair = DevicePair::new(0);
    let (near, far) = pair.connect(WITH_RQ);

    let shared = Region::of_file(&file, data.len(), false).unwrap();
    let error = pair.expose(far, &shared, Access::READ).unwrap_err();
    // Soft-RoCE in Linux 6.1 cannot even register such a mapping.
    let is_fault = error.cause.raw_os_error() == Some(rustix::io::Errno::FAULT.raw_os_error());
    assert!(
        is_fault || error.cause.kind() == ErrorKind::Unsupported,
        "{error}"
    );
    let copy = Region::private_copy(&file, data.len()).unwrap();
    let error = pair.expose(far, &copy, Access::WRITE).unwrap_err();
    assert_eq!(error.cause.kind(), ErrorKind::PermissionDenied, "{error}");
    let at = pair.expose(far, &copy, Access::READ).unwrap();
    assert_same(&pair.host.read(near, at, data.len()).unwrap(), &data);
}

#[test]
fn closing_drains_a_blocked_qp_and_returns_its_memory() {
    let mut pair = DevicePair::new(0);
    let (near, far) = pair.connect(WITH_RQ);
    pair.host.post_receives(Some(near), 15, 16);
    // The target has posted no receive, so these fill the queue and wait for ever.
    let stuck = |_| SendOp::Send {
        head: Message::new(b"x"),
        body: Some(pair.host.buffer(b"y")),
    };
    let chain: Vec<_> = (0..WITH_RQ.sends).map(stuck).collect();
    pair.host.post(near, chain);
    assert!(pair.host.pool.free() < pair.host.pool.size());

    pair.host.close(near);
    assert_eq!(pair.host.pool.free(), pair.host.pool.size());
    assert!(pair.host.poll_group.post(near.id, &mut Vec::new()).is_err());
    assert!(matches!(
        pair.target.lost(far),
        DisconnectReason::Disconnected
    ));
    pair.target.close(far);
}

#[test]
fn an_srq_outlives_its_queue_pairs() {
    let mut pair = DevicePair::new(3);
    pair.target.post_receives(None, 3, 16);
    let (leaver, left) = pair.connect(WITH_SRQ);
    let (stayer, stayed) = pair.connect(WITH_SRQ);
    pair.host
        .run(leaver, [send(b"unread"), send(b"unread")])
        .unwrap();
    pair.target.close(left);
    assert_eq!(pair.target.returned.len(), 2);

    // The second SEND finds the SRQ empty, and is retried (RNR) until the SRQ is refilled.
    pair.host.post(stayer, [send(b"first"), send(b"second")]);
    assert_eq!(pair.target.received(stayed).0, b"first");
    let RdmaPeer {
        poll_group,
        returned,
        ..
    } = &mut pair.target;
    poll_group.post_receives(None, returned).unwrap();
    assert_eq!(pair.target.received(stayed).0, b"second");
}

#[test]
fn the_completion_queue_grows_past_the_device_s_largest_and_loses_nothing() {
    let mut pair = DevicePair::new(0);
    let sends = pair.target.device.limits().queue_entries;
    let mut qps = Vec::new();
    for caps in [WITH_RQ; 2]
        .into_iter()
        .chain([QpCaps { sends, ..WITH_RQ }; 4])
    {
        let (near, far) = pair.connect(caps);
        pair.target.post_receives(Some(far), 1, 16);
        pair.host
            .run(near, [send(&[qps.len().try_into().unwrap()])])
            .unwrap();
        qps.push(far);
    }
    for (number, qp) in (0..).zip(qps) {
        assert_eq!(pair.target.received(qp).0, [number]);
        pair.target.close(qp);
    }
}

#[test]
fn nothing_is_left_open() {
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    // librdmacm keeps each device that it has seen.
    drop(DevicePair::new(0));
    let before = descriptors();
    let mut pair = DevicePair::new(7);
    let (_, far) = pair.connect(WITH_SRQ);
    pair.expose(far, &Region::anonymous(4096).unwrap(), Access::READ)
        .unwrap();
    drop(pair);
    assert_eq!(descriptors(), before);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    assert!(
        status
            .split_whitespace()
            .skip_while(|&word| word != "VmPin:")
            .nth(1)
            == Some("0")
    );
}

#[test]
fn a_device_can_be_removed_and_come_back() {
    let address: IpAddr = [198, 51, 100, 1].into();
    let (sandbox, devices) = (Sandbox::new(), Devices::default());
    sandbox.sh(&format!(
        "ip link add spare0 type veth peer name spare1; ip link set spare1 up
         ip link set spare0 up; ip address add {address}/24 dev spare0"
    ));
    for _ in 0..2 {
        sandbox.sh("rdma link add spare type rxe netdev spare0");
        let listener = wait_for("the device", || {
            devices.listen((address, 0).into(), None).ok()
        });
        let route = Route {
            peer: listener.local(),
            source: Some(address),
            tos: None,
        };
        let mut resolver = devices.resolve_route(&route).unwrap();
        let mut rdma = RdmaPeer::new(listener.device().unwrap(), 0);
        let qp = rdma.attach(wait_for("a route", || resolver.advance().unwrap()), WITH_RQ);

        let mut removal = sandbox.spawn("rdma link delete spare");
        assert!(rdma.lost(qp).to_string().contains("went away"));
        assert!(rdma.device.is_gone());
        rdma.close(qp);
        wait_for("the listener to die", || listener.accept().err());
        drop((rdma, listener, resolver));
        removal.wait().succeeded();

        let error = devices.listen((address, 0).into(), None).err().unwrap();
        assert_eq!(error.cause.kind(), ErrorKind::AddrNotAvailable, "{error}");
    }
    sandbox.sh("ip link delete spare0");
}

#[test]
fn adjacent_writes_are_gathered_into_one_work_request() {
    let mut pair = DevicePair::new(0);
    let (near, far) = pair.connect(WITH_RQ);
    let region = Region::anonymous(8192).unwrap();
    let start = pair.expose(far, &region, Access::WRITE).unwrap();
    // Ten in a row, which are more than a request holds, and two after a gap.
    let offsets = (0..10).chain(11..13).map(|index| index * 512);
    let mut expected = vec![0; region.size()];
    let mut chain = Vec::new();
    for offset in offsets {
        let data = noise(offset as u64, 512);
        expected[offset..][..512].copy_from_slice(&data);
        let work = SendOp::Write {
            from: Some(pair.host.buffer(&data)),
            to: start.advanced(offset as u64),
            immediate: None,
        };
        let signaled = offset == 512;
        chain.push(SendWr { work, signaled });
    }
    assert_eq!(pair.host.poll_group.post(near.id, &mut chain).unwrap(), 3);
    // The signalled one completes with the last that is gathered with it.
    assert_eq!(pair.host.sends_completed(near).unwrap(), 8);
    assert_eq!(pair.host.run(near, [KEEP_ALIVE]).unwrap(), 13);
    assert_same(&region.span(0..region.size()).to_vec(), &expected);
}
