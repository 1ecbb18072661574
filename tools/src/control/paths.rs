//! Where control sockets live, and how to find them again.

use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::{env, io, process};

use farblock_common::proc;
use rustix::io::Errno;
use rustix::process::geteuid;
use uuid::Uuid;

use super::is_stale;
use crate::failure::{ErrorKind, Failure, Outcome};

/// As many as Linux follows in one path.
const MAX_SYMLINKS: u32 = 40;

/// What is behind a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessKind {
    Target,
    Mount,
    Device,
}

impl ProcessKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Target => "target-",
            Self::Mount => "mount-",
            Self::Device => "device-",
        }
    }
}

/// Where this process, as a target, is to listen.
pub fn new_target_socket() -> Outcome<PathBuf> {
    let (directory, prefix, pid) = (
        make_directory()?,
        ProcessKind::Target.prefix(),
        process::id(),
    );
    let socket = directory.join(format!("{prefix}{pid}.sock"));
    // A target in another PID namespace may have the same id.
    if socket.symlink_metadata().is_ok() {
        return Ok(directory.join(format!("{prefix}{pid}-{:08x}.sock", fastrand::u32(..))));
    }
    Ok(socket)
}

/// Where the mount on `directory` is to listen.
pub fn new_mount_socket(directory: &Path) -> Outcome<PathBuf> {
    Ok(make_directory()?.join(mount_socket_name(&mount_point(directory)?)))
}

/// The path, without an extension, of the socket and the records of the device that has this URL.
pub fn device_file(url: &str) -> Outcome<PathBuf> {
    Ok(make_directory()?.join(hashed_name(ProcessKind::Device, url.as_bytes())))
}

/// The socket of the live mount on `directory`. Root finds other users' too.
pub fn find_mount(directory: &Path) -> Outcome<PathBuf> {
    let directory = mount_point(directory)?;
    let name = mount_socket_name(&directory);
    let users = std::iter::once(geteuid().as_raw()).chain(users_with_mounts());
    let mut sockets = users.flat_map(|user| {
        let candidates = xdg_directory(user)
            .into_iter()
            .chain(default_directories(user));
        candidates
            .filter(move |directory| is_private(directory, user))
            .map(|directory| directory.join(&name))
    });
    sockets
        .find(|socket| socket.exists() && !is_stale(socket))
        .ok_or_else(|| {
            Failure::new(format_args!(
                "no farblock mount of yours runs on {}; `farblock status` lists those that do",
                directory.display()
            ))
            .with_kind(ErrorKind::NotRunning)
        })
}

/// The user's files that belong to this kind of process.
pub fn files(kind: ProcessKind) -> Vec<PathBuf> {
    let user = geteuid().as_raw();
    let candidates = directories(user)
        .into_iter()
        .filter(|directory| is_private(directory, user));
    let entries = candidates
        .filter_map(|directory| fs::read_dir(directory).ok())
        .flatten()
        .flatten();
    let mut files: Vec<PathBuf> = entries
        .filter(|entry| {
            entry
                .file_name()
                .as_bytes()
                .starts_with(kind.prefix().as_bytes())
        })
        .map(|entry| entry.path())
        .collect();
    files.sort();
    files
}

/// The sockets of the user's live targets or mounts. Those of dead ones are removed on the way.
pub fn live_sockets(kind: ProcessKind) -> Vec<PathBuf> {
    let mut sockets = files(kind);
    sockets.retain(|socket| {
        let is_dead = !socket.exists() || is_stale(socket);
        if is_dead {
            let _ = fs::remove_file(socket);
        }
        !is_dead
    });
    sockets
}

/// The canonical path of `directory`, found without asking anything of a file system mounted on
/// it, whose process may be dead or stopped.
pub fn mount_point(directory: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    resolve(&mut resolved, &std::path::absolute(directory)?, &mut 0)?;
    Ok(resolved)
}

fn resolve(resolved: &mut PathBuf, path: &Path, links: &mut u32) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            _ => match fs::read_link(resolved.join(component)) {
                Ok(_) if *links == MAX_SYMLINKS => return Err(Errno::LOOP.into()),
                Ok(destination) => {
                    *links += 1;
                    resolve(resolved, &destination, links)?;
                }
                Err(_) => resolved.push(component),
            },
        }
    }
    Ok(())
}

fn mount_socket_name(mount_point: &Path) -> String {
    hashed_name(ProcessKind::Mount, mount_point.as_os_str().as_bytes()) + ".sock"
}

fn hashed_name(kind: ProcessKind, key: &[u8]) -> String {
    let digest = Uuid::new_v5(&Uuid::NAMESPACE_URL, key);
    format!("{}{:016x}", kind.prefix(), digest.as_u64_pair().0)
}

fn users_with_mounts() -> Vec<u32> {
    let owner = |mount: proc::MountInfo| mount.super_options.get("user_id")?.as_ref()?.parse().ok();
    proc::mounts().into_iter().filter_map(owner).collect()
}

/// Where a user's sockets may be, best first.
fn directories(user: u32) -> Vec<PathBuf> {
    xdg_directory(user).map_or_else(|| default_directories(user), |chosen| vec![chosen])
}

/// What `XDG_RUNTIME_DIR` asks for. A login's own value is no choice: it must lead to the same
/// sockets as cron, sudo and systemd do, which set none.
fn xdg_directory(user: u32) -> Option<PathBuf> {
    let base = PathBuf::from(env::var_os("XDG_RUNTIME_DIR")?);
    let is_override = base.is_absolute() && base != login_directory(user);
    let is_owned = base.metadata().is_ok_and(|found| found.uid() == user);
    (is_override && is_owned).then(|| base.join("farblock"))
}

fn default_directories(user: u32) -> Vec<PathBuf> {
    let best = match user {
        0 => PathBuf::from("/run/farblock"),
        _ => login_directory(user).join("farblock"),
    };
    vec![best, format!("/tmp/farblock-{user}").into()]
}

fn login_directory(user: u32) -> PathBuf {
    format!("/run/user/{user}").into()
}

/// Whether nobody but `user` can have put anything there.
fn is_private(directory: &Path, user: u32) -> bool {
    let found = directory.symlink_metadata();
    found.is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0)
}

fn make_directory() -> Outcome<PathBuf> {
    let user = geteuid().as_raw();
    let candidates = directories(user);
    let usable = candidates.iter().find(|directory| {
        let _ = DirBuilder::new().mode(0o700).create(directory);
        is_private(directory, user)
    });
    usable.cloned().ok_or_else(|| {
        Failure::new(format_args!(
            "{} cannot be made a private directory for the control socket; \
             set XDG_RUNTIME_DIR to a directory of your own",
            candidates[candidates.len() - 1].display()
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn every_spelling_of_a_directory_gives_one_mount_point() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("a/b", root.join("link")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        for spelling in ["a/b", "a//b/", "a/b/.", "link", "link/../b"] {
            assert_eq!(mount_point(&root.join(spelling)).unwrap(), root.join("a/b"));
        }
        assert!(mount_point(&root.join("loop")).is_err());
    }

    #[test]
    fn a_directory_that_others_can_write_is_not_private() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, user) = (scratch.path(), geteuid().as_raw());
        fs::set_permissions(path, PermissionsExt::from_mode(0o700)).unwrap();
        symlink(path, path.join("link")).unwrap();
        assert!(is_private(path, user));
        assert!(!is_private(path, user + 1));
        assert!(!is_private(&path.join("link"), user));
        fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(!is_private(path, user));
    }
}
