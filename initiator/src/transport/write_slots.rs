//! The write slots of one RDMA queue. A target has few, so a queue withdraws its slots when idle.

use std::time::{Duration, Instant};

use farblock_common::wire::extensions::{Access, Advertisement, Region};
use farblock_common::wire::{IoCommand, PAGE_SIZE, RemoteAddr, Status};

/// How long unused slots are kept, and how long to wait after a refused Advertise.
const SLOT_TIMEOUT: Duration = Duration::from_secs(2);
/// The wait after a refusal that is marked as permanent, of which the target logs a warning.
const FAILURE_DELAY: Duration = Duration::from_secs(300);
/// Packing saves little on each write, so it asks for slots only after this many within [`SLOT_TIMEOUT`].
const MIN_PACKABLE_WRITES: u32 = 64;

pub(super) struct WriteSlots {
    grant: Option<Grant>,
    /// Whether an Advertise or a Withdraw is outstanding.
    command_outstanding: bool,
    /// True if a write found no slots, so that an Advertise is due.
    wanted: bool,
    /// With a grant, when to withdraw it. Without one, when the next Advertise is allowed.
    until: Instant,
    /// How many writes could have been packed with a grant, and since when.
    packable: (u32, Instant),
}

struct Grant {
    start: RemoteAddr,
    size: u32,
    all: u64,
    free: u64,
    /// By slot, how many commands have their data there.
    users: [u16; u64::BITS as usize],
    /// The slot that small writes are being packed into, and its next page.
    packing: Option<(u32, u32)>,
}

impl Grant {
    fn take_free(&mut self) -> Option<u32> {
        let index = Some(self.free.trailing_zeros()).filter(|_| self.free != 0)?;
        self.free &= !(1 << index);
        Some(index)
    }

    /// Counts one more user of a slot, and returns the address of one of its pages.
    fn occupy(&mut self, index: u32, page: u32) -> RemoteAddr {
        self.users[index as usize] += 1;
        let offset = u64::from(index) * u64::from(self.size) + u64::from(page * PAGE_SIZE);
        self.start.advanced(offset)
    }
}

impl WriteSlots {
    pub fn new(now: Instant) -> Self {
        Self {
            grant: None,
            command_outstanding: false,
            wanted: false,
            until: now,
            packable: (0, now),
        }
    }

    /// The index and address of a free slot of at least `length` bytes.
    pub fn take(&mut self, length: u32, now: Instant) -> Option<(u32, RemoteAddr)> {
        self.wanted |= self.grant.is_none() && now >= self.until;
        let grant = self.grant_for(length, now)?;
        let index = grant.take_free()?;
        Some((index, grant.occupy(index, 0)))
    }

    /// The indexes of a slot and of a free page in it, and that page's address. It follows the last
    /// one if it can, so that their WRITEs can be gathered.
    pub fn take_page(&mut self, now: Instant) -> Option<(u32, u32, RemoteAddr)> {
        if self.grant.is_none() && now >= self.until {
            self.count_packable(now);
        }
        let grant = self.grant_for(PAGE_SIZE, now)?;
        let (index, page) = (grant.packing).or_else(|| Some((grant.take_free()?, 0)))?;
        grant.packing = (page + 1 < grant.size / PAGE_SIZE).then_some((index, page + 1));
        Some((index, page, grant.occupy(index, page)))
    }

    fn count_packable(&mut self, now: Instant) {
        let (count, since) = &mut self.packable;
        if now >= *since + SLOT_TIMEOUT {
            (*count, *since) = (0, now);
        }
        *count += 1;
        self.wanted |= *count >= MIN_PACKABLE_WRITES;
    }

    /// The slots, if they can take `length` bytes now.
    fn grant_for(&mut self, length: u32, now: Instant) -> Option<&mut Grant> {
        let grant = self.grant.as_mut()?;
        if self.command_outstanding || length > grant.size {
            return None;
        }
        self.until = now + SLOT_TIMEOUT;
        Some(grant)
    }

    /// Records the completion of a command that had its data in this slot.
    pub fn release(&mut self, index: u32) {
        let Some(grant) = &mut self.grant else {
            return;
        };
        grant.users[index as usize] -= 1;
        if grant.users[index as usize] == 0 {
            grant.free |= 1 << index;
            grant.packing.take_if(|(slot, _)| *slot == index);
        }
    }

    /// When to withdraw the slots, unless a write uses one before then.
    pub fn deadline(&self) -> Option<Instant> {
        let grant = self.grant.as_ref()?;
        (!self.command_outstanding && grant.free == grant.all).then_some(self.until)
    }

    /// The Advertise or Withdraw that is due, if any.
    pub fn pending_command(&self, now: Instant) -> Option<IoCommand> {
        if self.wanted && !self.command_outstanding && self.grant.is_none() {
            Some(IoCommand::Advertise(Region::WriteSlots))
        } else {
            (self.deadline()? <= now).then_some(IoCommand::Withdraw(Region::WriteSlots))
        }
    }

    pub fn command_submitted(&mut self) {
        self.command_outstanding = true;
    }

    /// Records the completion of an Advertise, which has data, or of a Withdraw, which has none.
    pub fn command_completed(&mut self, status: Status, data: Option<Advertisement>, now: Instant) {
        (self.command_outstanding, self.wanted) = (false, false);
        self.until = now + SLOT_TIMEOUT;
        if !status.is_success() {
            if status.is_permanent() && self.grant.is_none() {
                self.until = now + FAILURE_DELAY;
            }
            return;
        }
        let Some(granted) = data else {
            (self.grant, self.until) = (None, now);
            return;
        };
        let count = granted.slot_count.get().min(u64::BITS);
        let all = u64::MAX.checked_shr(u64::BITS - count).unwrap_or(0);
        self.grant = granted.access.contains(Access::WRITE).then(|| Grant {
            start: granted.remote(),
            size: granted.slot_size.get(),
            all,
            free: all,
            users: [0; _],
            packing: None,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADVERTISE: Option<IoCommand> = Some(IoCommand::Advertise(Region::WriteSlots));
    const WITHDRAW: Option<IoCommand> = Some(IoCommand::Withdraw(Region::WriteSlots));

    #[test]
    fn slots_are_requested_on_demand_and_withdrawn_when_idle() {
        let now = Instant::now();
        let mut slots = WriteSlots::new(now);
        assert_eq!(slots.pending_command(now), None);
        assert_eq!(slots.take(8192, now), None);
        assert_eq!(slots.pending_command(now), ADVERTISE);
        slots.command_submitted();
        let granted = Advertisement::slots(RemoteAddr::default(), 8192, 2);
        slots.command_completed(Status::SUCCESS, Some(granted), now);

        assert_eq!(slots.take(8193, now), None);
        let mut address = || slots.take(8192, now).map(|(_, at)| at.address);
        assert_eq!(
            [address(), address(), address()],
            [Some(0), Some(8192), None]
        );
        slots.release(0);
        assert_eq!(slots.pending_command(now + SLOT_TIMEOUT), None);
        slots.release(1);
        assert_eq!(slots.pending_command(now + SLOT_TIMEOUT), WITHDRAW);
        slots.command_submitted();
        assert_eq!(slots.take(8192, now + SLOT_TIMEOUT), None);
    }

    #[test]
    fn a_packed_slot_is_free_only_when_all_its_writes_have_completed() {
        let now = Instant::now();
        let mut slots = WriteSlots::new(now);
        let granted = Advertisement::slots(RemoteAddr::default(), 8192, 2);
        slots.command_completed(Status::SUCCESS, Some(granted), now);
        let page = |slots: &mut WriteSlots| slots.take_page(now).map(|(.., at)| at.address);
        assert_eq!(
            [(); 3].map(|()| page(&mut slots)),
            [0, 4096, 8192].map(Some)
        );

        slots.release(0);
        assert_eq!(slots.take(8192, now), None);
        // A slot that was being filled goes to a large write, and no page of it to a small one.
        slots.release(1);
        assert_eq!(slots.take(8192, now).map(|(index, _)| index), Some(1));
        assert_eq!(page(&mut slots), None);
        slots.release(0);
        assert_eq!(page(&mut slots), Some(0));
    }

    #[test]
    fn a_refused_advertise_is_repeated_only_after_the_timeout() {
        let (now, failure) = (Instant::now(), Status::INTERNAL_ERROR.permanent());
        for (status, delay) in [
            (Status::INTERRUPTED, SLOT_TIMEOUT),
            (failure, FAILURE_DELAY),
        ] {
            let mut slots = WriteSlots::new(now);
            slots.command_completed(status, None, now);
            for (time, pending_command) in [(now + delay / 2, None), (now + delay, ADVERTISE)] {
                assert_eq!(slots.take(8192, time), None);
                assert_eq!(slots.pending_command(time), pending_command);
            }
        }
    }

    #[test]
    fn small_writes_ask_for_slots_only_under_load() {
        let mut now = Instant::now();
        let mut slots = WriteSlots::new(now);
        for _ in 0..3 {
            now += SLOT_TIMEOUT;
            (1..MIN_PACKABLE_WRITES).for_each(|_| assert_eq!(slots.take_page(now), None));
            assert_eq!(slots.pending_command(now), None);
        }
        assert_eq!(slots.take_page(now), None);
        assert_eq!(slots.pending_command(now), ADVERTISE);
    }
}
