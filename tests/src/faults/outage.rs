//! A dead peer is noticed, and the mount rides through its absence.

use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::Signal;

use super::{
    BRIEF, Holdings, NOTICE, Path, assert_fails, load, pair, stuck_dd, wait_until_deserted,
};
use crate::{KIB, Mount, Sandbox, Transport, assert_same, noise, read_at, wait_until};

#[track_caller]
fn assert_noticed(fault: impl FnOnce(), notice: impl FnOnce()) {
    fault();
    let start = Instant::now();
    notice();
    assert!(start.elapsed() < NOTICE, "it took {:?}", start.elapsed());
}

/// Idle or busy, each end notices that the other is frozen or cut off, and the application sees
/// nothing of it. The target gives back all that the host had.
pub fn a_silent_peer_is_noticed_and_outlasted(transport: Transport) {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(transport, "disk.img --size 4M");
    let path = Path::to(&sandbox, &target);
    // What a target keeps for a device or a thread is set up for its first host.
    sandbox.bench(&target.url(), "--runtime 50ms");
    wait_until_deserted(&target);
    let deserted = Holdings::of(&target);
    let mount = sandbox.mount(path.url(), BRIEF);
    let lost = || mount.wait_for_state("reconnecting");

    let mut fio = None;
    for busy in [false, true] {
        fio = busy.then(|| load(&sandbox, &mount));
        assert_noticed(|| target.freeze(), lost);
        target.thaw();
        mount.wait_for_state("connected");

        assert_noticed(|| mount.freeze(), || wait_until_deserted(&target));
        deserted.wait_for_return(&target);
        mount.thaw();
        wait_until("the host's return", || target.status()["connections"] != 0);
        mount.wait_for_state("connected");
    }

    assert_noticed(
        || path.cut(),
        || {
            lost();
            let hosts = || target.status()["volumes"][0]["hosts"].clone();
            wait_until("the host to be dropped", || hosts()[0].is_null());
        },
    );
    path.mend();
    fio.unwrap().finish();
    let counters = mount.counters();
    assert!(counters.get("reconnects") >= 5, "{counters:?}");
    assert_eq!(counters.get("errors"), 0);
    mount.unmount();
    deserted.wait_for_return(&target);
}

/// The busy target takes one SIGTERM well, and then twenty SIGKILLs. fio sees no error, and the
/// mount ends up holding what it held at first.
pub fn the_target_is_killed_twenty_times(transport: Transport) {
    let (sandbox, mut target, mount) = pair(transport, "");
    let fio = load(&sandbox, &mount);
    let before = Holdings::of(&mount);
    target.stop();
    for _ in 0..=20 {
        target.restart();
        wait_until("I/O on the new target", || {
            target.counters().get("writes") > 0
        });
    }
    fio.finish();
    before.wait_for_return(&mount);
    let counters = mount.counters();
    assert!(counters.get("reconnects") > 20, "{counters:?}");
    assert_eq!(counters.get("errors"), 0);
    mount.unmount();
}

/// After `--ctrl-loss-tmo`, I/O fails. It works again when the target returns.
pub fn io_fails_once_the_target_is_given_up(transport: Transport) {
    let (sandbox, mut target, patient) = pair(transport, "--ctrl-loss-tmo never");
    let mounts =
        ["0", "1"].map(|time| sandbox.mount(&target.url(), &format!("-o ctrl_loss_tmo={time}")));
    target.kill();
    let mut waiting = stuck_dd(&sandbox, &format!("if={} of=copy count=1", patient.file()));
    for mount in &mounts {
        mount.with_file(|file| {
            assert_fails(file.write_at(b"lost", 0), Errno::IO);
            assert_fails(file.read_at(&mut [0], 0), Errno::IO);
            assert_fails(file.sync_all(), Errno::IO);
        });
        mount.wait_for_state("failed");
    }
    assert!(waiting.is_running());

    target.restart();
    waiting.wait().succeeded();
    for mount in mounts {
        mount.wait_for_state("connected");
        assert_same(&mount.with_file(|file| read_at(file, 0, 4)), &[0; 4]);
        mount.unmount();
    }
}

/// Starts more asynchronous I/O than the mount has buffers for.
fn flood(sandbox: &Sandbox, mount: &Mount) -> crate::Process {
    let fio = sandbox.spawn(&format!(
        "fio --name=flood --filename={} --thread --clocksource=clock_gettime --direct=1 \
         --ioengine=libaio --rw=randread --bs=1M --iodepth=4 --numjobs=5",
        mount.file()
    ));
    wait_until("the buffers to run out", || {
        mount.counters().get("buffer_stalls") > 0
    });
    fio
}

/// A signal to end a waiting process does so, even with every buffer taken. No other fails its I/O.
pub fn a_waiting_process_can_be_killed(transport: Transport) {
    let (sandbox, mut target, mount) = pair(transport, "");
    let file = mount.file();
    std::fs::write(sandbox.path("data"), noise(1, 4 * KIB)).unwrap();
    // Its exit will close a descriptor that has written.
    let mut idle = sandbox.spawn(&format!(
        "sh -c 'exec 1<>{file}; printf x; exec sleep 1000'"
    ));
    wait_until("the write", || mount.counters().get("writes") == 1);
    target.kill();

    let mut survivor = stuck_dd(&sandbox, &format!("if={file} of=copy count=1"));
    survivor.signal(Signal::USR1);
    idle.kill();
    let end_a_reader_and_a_writer = |signal| {
        for operands in [
            format!("if={file} of=/dev/null"),
            format!("if=data of={file} bs=4k"),
        ] {
            let mut dd = stuck_dd(&sandbox, &operands);
            dd.signal(signal);
            assert_ne!(dd.wait().code, Some(0));
        }
    };
    end_a_reader_and_a_writer(Signal::INT);
    let mut fio = flood(&sandbox, &mount);
    end_a_reader_and_a_writer(Signal::KILL);
    assert!(
        !survivor.stderr().contains("records"),
        "its read has returned"
    );

    target.restart();
    survivor.wait().succeeded();
    fio.wait().succeeded();
    mount.unmount();
    // A write that was given up is never sent again.
    sandbox.sh("cmp -i 1 -n 4095 disk.img /dev/zero");
}

/// The kernel does not interrupt asynchronous I/O, but `unmount --force` fails it.
pub fn a_forced_unmount_fails_what_waits(transport: Transport) {
    let (sandbox, target, mut mount) = pair(transport, "--keep-alive-tmo 3600");
    target.freeze();
    let mut fio = flood(&sandbox, &mount);
    let mut dd = stuck_dd(&sandbox, &format!("if=/dev/zero of={}", mount.file()));
    sandbox.sh(&format!("farblock unmount --force {}", mount.dir()));
    assert!(!sandbox.is_mounted(mount.dir()));
    for outcome in [fio.wait(), dd.wait()] {
        assert!(outcome.stderr.contains("Input/output error"), "{outcome:?}");
    }
    mount.wait();
}
