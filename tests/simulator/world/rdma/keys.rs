//! Memory regions and windows: what each key opens, to whom, and for how long.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use farblock_common::memory::{Region, Span};
use farblock_common::platform::Fd;
use farblock_common::platform::rdma::{Access, LocalKey, MemoryRegion, Sge};
use farblock_common::wire::{RemoteAddr, RemoteKey};

use crate::world::{Machine, World};

#[derive(Default)]
pub struct Table {
    regions: BTreeMap<u32, Registered>,
    windows: BTreeMap<u32, Window>,
}

struct Registered {
    machine: Machine,
    region: Region,
    access: Access,
    handle: Weak<dyn Any + Send + Sync>,
}

struct Window {
    link: Fd,
    access: Access,
    bound: bool,
    /// None once it is revoked.
    memory: Option<(MemoryRegion, Span)>,
}

impl World {
    /// How many registrations and windows are alive.
    pub fn live_keys(&self) -> usize {
        let Table { regions, windows } = &self.rdma.keys;
        let regions = regions.values().filter(|it| it.handle.strong_count() > 0);
        regions.count() + windows.len()
    }

    pub(super) fn register(
        &mut self,
        machine: Machine,
        region: &Region,
        access: Access,
    ) -> MemoryRegion {
        let is_sink = access == Access::WRITE && self.limits(machine).reads_disclose_sink();
        assert!(
            !machine.is_target() || access.is_empty() || is_sink,
            "the target opened memory to all its peers: {access:?}"
        );
        let key = self.name().0.unsigned_abs();
        let handle: Arc<dyn Any + Send + Sync> = Arc::new(());
        let registered = Registered {
            machine,
            region: region.clone(),
            access,
            handle: Arc::downgrade(&handle),
        };
        self.rdma.keys.regions.insert(key, registered);
        MemoryRegion {
            region: region.clone(),
            local_key: LocalKey(key),
            remote_key: RemoteKey(key),
            handle,
        }
    }

    /// On iWARP, the answer to an RDMA READ is a remote write.
    pub(super) fn check_sink(&self, machine: Machine, sink: &Sge) {
        let registered = self.rdma.keys.region(machine, sink.key.0);
        assert!(
            !self.limits(machine).reads_disclose_sink()
                || registered.is_some_and(|it| it.access.contains(Access::WRITE)),
            "an RDMA READ into memory that the peer may not write"
        );
    }

    pub(super) fn check_local(&self, machine: Machine, Sge { span, key }: &Sge) {
        assert!(!span.is_empty(), "an empty scatter entry can mean 2 GiB");
        let registered = self.rdma.keys.region(machine, key.0);
        assert!(
            registered.is_some_and(|it| it.region.id() == span.region_id()),
            "{key:?} is dead, or is not that of {span:?}"
        );
    }

    pub(super) fn expose(
        &mut self,
        link: Fd,
        registration: &MemoryRegion,
        span: Span,
        access: Access,
    ) -> RemoteAddr {
        let machine = self.link(link).machine;
        assert!(self.limits(machine).windows, "the device has no windows");
        self.check_local(machine, &registration.local(span.clone()));
        let remote = RemoteAddr {
            address: span.address(),
            key: RemoteKey(self.name().0.unsigned_abs()),
        };
        let window = Window {
            link,
            access,
            bound: false,
            memory: Some((registration.clone(), span)),
        };
        self.rdma.keys.windows.insert(remote.key.0, window);
        remote
    }

    /// The memory that a request on `link` names. None if the key has died, which a peer cannot
    /// always know. Any other misuse of a key is a mistake.
    pub(super) fn reach(
        &mut self,
        link: Fd,
        RemoteAddr { address, key }: RemoteAddr,
        len: usize,
        access: Access,
    ) -> Option<Span> {
        let machine = self.link(link).machine;
        let within = |start: u64, size: usize| {
            let offset = usize::try_from(address.wrapping_sub(start)).unwrap_or(usize::MAX);
            assert!(
                offset.saturating_add(len) <= size,
                "{len} bytes are out of the bounds of {key:?}"
            );
            offset..offset + len
        };
        let keys = &self.rdma.keys;
        if let Some(window) = keys.windows.get(&key.0) {
            assert!(window.link == link, "{key:?} is another connection's");
            assert!(window.bound, "{key:?} was used before it was bound");
            assert!(window.access.contains(access), "{key:?} denies {access:?}");
            let (_, span) = window.memory.as_ref()?;
            return Some(span.slice(within(span.address(), span.len())));
        }
        let Some(registered) = keys.region(machine, key.0) else {
            panic!("{key:?} has died while a connection could still use it, or never lived");
        };
        let Registered { region, .. } = registered;
        assert!(
            registered.access.contains(access),
            "{key:?} denies {access:?}"
        );
        let span = region.reach(within(region.address(), region.size()));
        Some(span.expect("memory was reused while posted: a peer reached a buffer that is free"))
    }
}

impl Table {
    fn region(&self, machine: Machine, key: u32) -> Option<&Registered> {
        let registered = self.regions.get(&key);
        registered.filter(|it| it.machine == machine && it.handle.strong_count() > 0)
    }

    fn window(&mut self, link: Fd, key: u32) -> &mut Window {
        let window = self.windows.get_mut(&key).filter(|it| it.link == link);
        window.expect("a window of this link")
    }

    pub fn bind(&mut self, link: Fd, key: u32) {
        let window = self.window(link, key);
        assert!(!window.bound, "a window was bound twice");
        window.bound = true;
    }

    pub fn revoke(&mut self, link: Fd, key: u32) {
        let window = self.window(link, key);
        assert!(window.bound, "a window was revoked before it was bound");
        window.memory.take().expect("a window is revoked once");
    }

    pub fn close_windows(&mut self, is_gone: impl Fn(Fd) -> bool) {
        self.windows.retain(|_, window| !is_gone(window.link));
    }
}
