//! The manual's backup of a live database runs as it is written.

use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::pool::serve_pool;
use farblock_tests::{Sandbox, wait_until};

const RECIPES: &str = include_str!("../../../docs/recipes.md");

/// Each transaction moves money, and is reported once it is committed.
const TRANSFERS: &str = "yes 'begin; update account set balance = balance - 1 where id = 1;
    insert into transfer values (null, randomblob(9000)); update account set balance = balance + 1 where id = 2;
    commit; select max(id) from transfer;'";

#[test]
fn a_backup_of_a_live_database_is_consistent() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Tcp, "xfs");
    sandbox.sh("farblock volume create db --size 128M");
    let mount = sandbox.mount(&target.url_of("db"), "");
    sandbox.sh(&format!("mkfs.ext4 -q {}; mkfifo statements", mount.file()));
    let files = sandbox.mount_file_system(&format!("-o loop {}", mount.file()), "files");
    sandbox.sh("sqlite3 files/shop.db 'pragma journal_mode = wal; create table transfer (id integer primary key, note);
                create table account (id, balance); insert into account values (1, 0), (2, 0)'");
    let _feeder = sandbox.spawn(&format!("{TRANSFERS} >statements"));
    let mut database = sandbox.spawn("stdbuf -oL sqlite3 files/shop.db <statements");
    let committed = || database.stdout().matches('\n').count();
    wait_until("some transactions", || committed() > 50);

    let section = RECIPES
        .split("## A backup of a live database")
        .nth(1)
        .unwrap()
        .split("\n## ")
        .next()
        .unwrap();
    let blocks = section
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap());
    let script = (blocks.collect::<String>())
        .replace("rdma://storage/", &target.url_of(""))
        .replace("/mnt/restored", "restored");
    let before = committed();
    let output = sandbox.sh(&script);
    assert!(output.lines().any(|line| line == "ok"), "{output}");
    let after = committed();
    wait_until("the database to go on", || committed() > after);
    database.kill();
    files.unmount();

    let _restored = sandbox.mount_file_system("-o loop db-nightly.img", "restored");
    let found = sandbox.sh("sqlite3 restored/shop.db 'select count(*) from transfer; select abs(balance) from account'");
    let found: Vec<usize> = found.lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        found[0] >= before && found == [found[0]; 3],
        "{before}: {found:?}"
    );
}
