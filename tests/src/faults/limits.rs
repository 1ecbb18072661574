//! Past a limit, a newcomer is refused and existing hosts are unharmed.

use super::{Holdings, load};
use crate::{Sandbox, Target};

/// Has `exhaust` use something of the target's up under a busy mount, and `relieve` give it back.
/// The mount notices nothing, and afterwards the target holds what it held and takes newcomers again.
#[track_caller]
pub fn assert_a_shortage_harms_nobody<T>(
    sandbox: &Sandbox,
    target: &Target,
    exhaust: impl FnOnce() -> T,
    relieve: impl FnOnce(T),
) {
    let mount = sandbox.mount(&target.url(), "");
    let fio = load(sandbox, &mount);
    let before = Holdings::of(target);

    let shortage = exhaust();
    fio.wait_for_progress();

    relieve(shortage);
    before.wait_for_return(target);
    sandbox.mount(&target.url(), "").unmount();
    fio.finish();
    assert_eq!(mount.counters().get("reconnects"), 0);
}
