//! Images on a disk and on tmpfs. The end-to-end tests cover block devices.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::thread;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use tempfile::TempDir;
use uuid::Uuid;

use super::*;

const MIB: u64 = 1 << 20;

struct Folder(TempDir);

impl Folder {
    /// /tmp may be in memory, and the build directory may belong to somebody else.
    fn on_disk() -> Self {
        Self(tempfile::tempdir_in("/var/tmp").unwrap())
    }

    fn in_memory() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn spec(&self, size: Option<u64>) -> ImageSpec {
        ImageSpec {
            path: self.path("disk.img"),
            size,
            ..ImageSpec::default()
        }
    }

    fn open(&self, spec: &ImageSpec) -> Result<Image, ImageError> {
        let context = Context {
            state_directory: &self.path("state"),
            lockable: 4 << 20,
            exposed: false,
        };
        Image::open(spec, &context)
    }

    fn image(&self, size: u64) -> Image {
        self.open(&self.spec(Some(size))).unwrap()
    }

    fn set_len(&self, len: u64) {
        let file = File::options()
            .append(true)
            .create(true)
            .open(self.path("disk.img"));
        file.unwrap().set_len(len).unwrap();
    }

    fn stat(&self) -> fs::Metadata {
        self.path("disk.img").metadata().unwrap()
    }
}

macro_rules! assert_problem {
    ($outcome:expr, $problem:pat) => {
        let error = $outcome.unwrap_err();
        assert!(matches!(error.problem, $problem), "{error}");
    };
}

fn changed(mut spec: ImageSpec, change: impl FnOnce(&mut ImageSpec)) -> ImageSpec {
    change(&mut spec);
    spec
}

fn is_direct(image: &Image) -> bool {
    let flags = fcntl_getfl(&image.backing.file).unwrap();
    flags.contains(OFlags::DIRECT)
}

#[test]
fn a_new_image_is_sparse_and_private_and_only_it_is_abandoned() {
    let folder = Folder::on_disk();
    drop(folder.image(MIB));
    let stat = folder.stat();
    assert_eq!((stat.len(), stat.mode() & 0o777), (MIB, 0o600));
    assert!(stat.blocks() < 8);

    folder.image(MIB).abandon();
    fs::remove_file(folder.path("disk.img")).unwrap();
    folder.image(MIB).abandon();
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
}

#[test]
fn a_refusal_leaves_nothing_behind() {
    let folder = Folder::on_disk();
    let open = |size, change: fn(&mut ImageSpec)| folder.open(&changed(folder.spec(size), change));
    assert_problem!(open(None, |_| ()), Problem::Missing);
    assert_problem!(open(Some(MIB), |it| it.read_only = true), Problem::Missing);
    assert_problem!(open(Some(0), |_| ()), Problem::UnevenRequest { .. });
    assert_problem!(open(Some(1000), |_| ()), Problem::UnevenRequest { .. });
    assert_problem!(open(Some(1 << 63), |_| ()), Problem::TooLarge(_));
    assert_problem!(
        open(Some(MIB), |it| it.path.push("deeper")),
        Problem::NoDirectory
    );
    assert_problem!(open(None, |it| it.path = "/".into()), Problem::WrongKind(_));
    assert_problem!(
        open(Some(MIB), |it| it.backend = Some(Backend::Mmap)),
        Problem::NotMappable
    );
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);

    let memory = Folder::in_memory();
    let huge = changed(memory.spec(Some(1 << 50)), |it| it.preallocate = true);
    assert_problem!(memory.open(&huge), Problem::NoSpace(_));
    assert!(!huge.path.exists());

    symlink("nowhere", folder.path("disk.img")).unwrap();
    assert_problem!(open(Some(MIB), |_| ()), Problem::DanglingLink);
}

#[test]
fn only_a_read_only_image_may_end_in_mid_block() {
    let folder = Folder::on_disk();
    folder.set_len(0);
    assert_problem!(folder.open(&folder.spec(None)), Problem::Empty);
    folder.set_len(1000);
    assert_problem!(folder.open(&folder.spec(None)), Problem::Uneven { .. });
    assert_problem!(
        folder.open(&folder.spec(Some(1024))),
        Problem::OtherSize { .. }
    );

    let spec = changed(folder.spec(None), |it| it.read_only = true);
    let image = folder.open(&spec).unwrap();
    assert_eq!((image.extent().size, image.extent().stored), (1024, 1000));
    assert!(!is_direct(&image));
}

#[test]
fn readers_share_and_a_writer_waits_a_while() {
    let folder = Folder::on_disk();
    folder.set_len(MIB);
    let reader = changed(folder.spec(None), |it| it.read_only = true);
    let readers = [(); 2].map(|()| folder.open(&reader).unwrap());
    assert_problem!(folder.open(&folder.spec(None)), Problem::Locked);
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        drop(readers);
    });
    folder.image(MIB);
}

#[test]
fn the_uuid_follows_the_file_and_a_copy_gets_its_own() {
    let folder = Folder::on_disk();
    let uuid = folder.image(MIB).facts().uuid;
    fs::rename(folder.path("disk.img"), folder.path("moved")).unwrap();
    fs::copy(folder.path("moved"), folder.path("disk.img")).unwrap();
    assert_ne!(folder.image(MIB).facts().uuid, uuid);
    fs::rename(folder.path("moved"), folder.path("disk.img")).unwrap();
    assert_eq!(folder.image(MIB).facts().uuid, uuid);
}

#[test]
fn only_what_is_in_memory_allocated_and_lockable_is_mapped_unasked() {
    let is_mapped = |folder: Folder, size, preallocate| {
        let spec = changed(folder.spec(Some(size)), |it| it.preallocate = preallocate);
        let image = folder.open(&spec).unwrap();
        assert_eq!(folder.stat().blocks() * 512 >= size, preallocate);
        image.extent().mapping.is_some()
    };
    assert!(is_mapped(Folder::in_memory(), MIB, true));
    assert!(!is_mapped(Folder::in_memory(), MIB, false));
    assert!(!is_mapped(Folder::in_memory(), 5 * MIB, true));
    assert!(!is_mapped(Folder::on_disk(), MIB, true));
}

#[test]
fn a_file_on_disk_gets_direct_io() {
    let folder = Folder::on_disk();
    let spec = changed(folder.spec(Some(MIB)), |it| {
        it.block_size = Some(BlockSize::B4096);
    });
    assert!(is_direct(&folder.open(&spec).unwrap()));
}

#[test]
fn an_image_grows_and_never_shrinks() {
    let folder = Folder::in_memory();
    let spec = changed(folder.spec(Some(MIB)), |it| {
        it.backend = Some(Backend::Mmap)
    });
    let image = folder.open(&spec).unwrap();
    let old = image.extent().mapping.unwrap();
    assert_eq!(image.grow(Some(2 * MIB)).unwrap(), 2 * MIB);
    assert_problem!(image.grow(Some(MIB)), Problem::Shrink { .. });
    assert_problem!(image.grow(Some(2 * MIB + 1)), Problem::UnevenRequest { .. });
    assert_problem!(image.grow(Some(1 << 50)), Problem::NoSpace(_));
    assert_eq!(image.grow(None).unwrap(), 2 * MIB);

    folder.set_len(3 * MIB);
    assert_eq!(image.grow(None).unwrap(), 3 * MIB);
    assert_eq!(folder.stat().blocks() * 512, 3 * MIB);
    old.span(0..4).fill(7);
    let new = image.extent().mapping.unwrap();
    assert_eq!((new.size(), new.span(3..5).to_vec()), (3 << 20, vec![7, 0]));
}

#[test]
fn what_was_cut_short_is_never_whole_again() {
    let folder = Folder::on_disk();
    let image = folder.image(MIB);
    assert!(image.is_whole());
    folder.set_len(MIB - 1);
    assert!(!image.is_whole());
    folder.set_len(MIB);
    assert!(!image.is_whole());
    assert_problem!(image.grow(Some(2 * MIB)), Problem::Truncated);
}

fn fail_a_sync(image: &Image) {
    let (noted, wait) = std::sync::mpsc::channel();
    image.note_failed_sync(std::sync::Arc::new(move || noted.send(()).unwrap()));
    wait.recv().unwrap();
}

#[test]
fn a_failed_sync_outlasts_restarts_until_it_is_cleared() {
    let folder = Folder::on_disk();
    let state = |image: Image| (image.has_failed_sync(), image.cache_epoch());
    let (_, first) = state(folder.image(MIB));
    assert_eq!(state(folder.image(MIB)), (false, first));
    assert!(!folder.path("state").exists());

    fail_a_sync(&folder.image(MIB));
    let renamed = changed(folder.spec(None), |it| it.uuid = Some(Uuid::max()));
    let (failed, second) = state(folder.open(&renamed).unwrap());
    assert!(failed && second != first);

    folder.image(MIB).clear_failed_sync().unwrap();
    let (failed, third) = state(folder.image(MIB));
    assert!(!failed && ![first, second].contains(&third));
    fail_a_sync(&folder.image(MIB));
    assert!(![first, second, third].contains(&folder.image(MIB).cache_epoch()));

    let record = fs::read_dir(folder.path("state")).unwrap().next().unwrap();
    fs::write(record.unwrap().path(), r#"{"format": 2}"#).unwrap();
    assert_problem!(folder.open(&renamed), Problem::UnreadableRecord { .. });
}

#[test]
fn a_failed_sync_that_cannot_be_written_down_still_counts() {
    let folder = Folder::on_disk();
    fs::write(folder.path("state"), "in the way").unwrap();
    let image = folder.image(MIB);
    fail_a_sync(&image);
    assert!(image.has_failed_sync());
    image.clear_failed_sync().unwrap();
    assert!(!image.has_failed_sync());
}
