//! A mount's options, which come as flags or in the form of /etc/fstab.

use std::process::Command;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Args, FromArgMatches};
use farblock_common::units::parse_duration;
use farblock_initiator::fuse::{MountOptions, ThreadedSession, is_uring_enabled};
use farblock_initiator::{ConnectError, Options, Url, Uuid};

use crate::cli;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome};
use crate::threads::Threads;

/// Options for mount(8) itself, or that can change nothing about a disk's file.
const IGNORED_OPTIONS: &str = "defaults auto noauto nofail _netdev comment user users nouser owner noowner \
    group nogroup async dirsync atime noatime diratime nodiratime relatime norelatime strictatime \
    nostrictatime lazytime nolazytime dev nodev exec noexec suid nosuid silent loud \
    default_permissions";

#[derive(Debug, Default, Args)]
pub struct MountSettings {
    /// Refuse all writes.
    #[arg(long)]
    read_only: bool,

    /// Refuse any volume but the one with this UUID.
    #[arg(long)]
    uuid: Option<Uuid>,

    /// Make every write durable before it returns.
    #[arg(long)]
    sync: bool,

    /// Keep buffered reads in the page cache, and read ahead. No other host may write the volume.
    #[arg(long)]
    cache: bool,

    #[command(flatten)]
    threads: Threads,

    /// Take requests from /dev/fuse even if the kernel has FUSE over io_uring switched on.
    #[arg(long)]
    no_fuse_uring: bool,

    /// Let other users in, as far as --uid, --gid and --mode allow.
    #[arg(long)]
    allow_other: bool,

    /// The file's owner, by name or number [default: you]
    #[arg(long, value_name = "USER", value_parser = |text: &str| lookup_id("passwd", text))]
    uid: Option<u32>,

    /// The file's group [default: yours]
    #[arg(long, value_name = "GROUP", value_parser = |text: &str| lookup_id("group", text))]
    gid: Option<u32>,

    /// The file's permissions, in octal [default: 600]
    #[arg(long, value_parser = permissions)]
    mode: Option<u16>,

    /// Keep trying for this long while the target is not up, or is busy [default: 0]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retry: Option<Duration>,

    #[command(flatten)]
    connection: Connection,
}

/// What to do about an option that is not ours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnknownOptions {
    Refuse,
    Ignore,
}

impl MountSettings {
    /// Takes in the words of `-o`. A later one overrides an earlier one, and a flag, but paths add up.
    pub fn apply(&mut self, options: &[String], unknown: UnknownOptions) -> Outcome {
        let flags = Self::augment_args(clap::Command::new("farblock")).disable_help_flag(true);
        let names: Vec<&str> = flags
            .get_arguments()
            .filter_map(clap::Arg::get_long)
            .collect();
        let read_only = self.read_only;
        for option in options {
            let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            let flag = name.replace('_', "-");
            match name {
                "ro" | "rw" if value.is_empty() => self.read_only = read_only || name == "ro",
                _ if names.contains(&&*flag) => self.set(&flags, &format!("--{flag}{value}"))?,
                "remount" => {
                    return Err(Failure::usage("cannot remount; unmount, and mount again"));
                }
                _ if is_ignored(name) || unknown == UnknownOptions::Ignore => {}
                _ => return Err(no_such_option(name, &flag, &names)),
            }
        }
        Ok(())
    }

    fn set(&mut self, flags: &clap::Command, word: &str) -> Outcome {
        let update = |this: &mut Self| {
            let mut found = flags.clone().try_get_matches_from(["farblock", word])?;
            // Clap sets every absent switch to false, which would undo what came before.
            for id in flags.get_arguments().map(|flag| flag.get_id().as_str()) {
                if found.value_source(id) == Some(ValueSource::DefaultValue) {
                    let _ = found.try_clear_id(id);
                }
            }
            let earlier = std::mem::take(&mut this.connection.path);
            let updated = this.update_from_arg_matches(&found);
            this.connection.path.splice(..0, earlier);
            updated
        };
        update(self)
            .map_err(|error| Failure::usage(format_args!("-o: {}", cli::one_line_message(&error))))
    }

    pub fn session_options(&self) -> Outcome<Options> {
        let mut options = self.connection.options()?;
        (options.read_only, options.uuid) = (self.read_only, self.uuid);
        options.mappable_buffers = !self.no_fuse_uring && is_uring_enabled() == Some(true);
        Ok(options)
    }

    pub fn connect(&self, url: &Url, options: &Options) -> Result<ThreadedSession, ConnectError> {
        let attempt = |threads| ThreadedSession::connect(url, options, threads);
        self.threads.connect(self.connection.nr_io_queues, attempt)
    }

    pub fn retry(&self) -> Duration {
        self.retry.unwrap_or_default()
    }

    pub fn fuse_options(&self, source: &str) -> MountOptions {
        let mut options = MountOptions::default();
        options.source = Some(source.to_owned());
        (options.allow_other, options.sync) = (self.allow_other, self.sync);
        (options.cache, options.cpus) = (self.cache, self.threads.cpus().to_vec());
        options.uid = self.uid.unwrap_or(options.uid);
        options.gid = self.gid.unwrap_or(options.gid);
        options.mode = self.mode.unwrap_or(options.mode);
        options
    }
}

fn is_ignored(name: &str) -> bool {
    let is_extension = name.starts_with("x-") || name.starts_with("X-");
    name.is_empty()
        || is_extension
        || IGNORED_OPTIONS
            .split_whitespace()
            .any(|ignored| ignored == name)
}

fn no_such_option(name: &str, flag: &str, names: &[&str]) -> Failure {
    let distances = names
        .iter()
        .map(|known| (strsim::damerau_levenshtein(flag, known), known));
    let hint = match distances.min() {
        Some((..=2, nearest)) => format!("did you mean {}?", nearest.replace('-', "_")),
        _ => "see `farblock mount --help`".into(),
    };
    Failure::usage(format_args!("there is no mount option {name}; {hint}"))
}

fn permissions(text: &str) -> Result<u16, &'static str> {
    let mode = u16::from_str_radix(text, 8)
        .ok()
        .filter(|mode| *mode <= 0o777);
    mode.ok_or("give three octal digits, such as 660")
}

/// A number, or the number of a name in the system's `passwd` or `group` database.
fn lookup_id(database: &str, text: &str) -> Result<u32, &'static str> {
    let look_up = || {
        let entry = Command::new("getent")
            .args([database, "--", text])
            .output()
            .ok()?;
        String::from_utf8_lossy(&entry.stdout)
            .split(':')
            .nth(2)?
            .parse()
            .ok()
    };
    let id = text
        .parse()
        .ok()
        .or_else(look_up)
        .filter(|id| *id != u32::MAX);
    id.ok_or("this system knows no such name; give a number")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn settings(
        flags: &str,
        options: &str,
        unknown: UnknownOptions,
    ) -> Result<MountSettings, String> {
        let command = MountSettings::augment_args(clap::Command::new("mount")).no_binary_name(true);
        let found = command.get_matches_from(flags.split_whitespace());
        let mut settings = MountSettings::from_arg_matches(&found).unwrap();
        let options: Vec<String> = options.split(',').map(String::from).collect();
        settings
            .apply(&options, unknown)
            .map_err(|failure| failure.to_string())?;
        Ok(settings)
    }

    #[test]
    fn options_add_to_flags() {
        let options = "rw,_netdev,x-systemd.automount,allow_other,uid=root,mode=0640,\
                       keep-alive-tmo=9,ctrl_loss_tmo=-1,queue_size=8,,ro";
        let settings = settings(
            "--checksums --queue-size 4 --tos 3",
            options,
            UnknownOptions::Refuse,
        )
        .unwrap();
        let (session, fuse) = (
            settings.session_options().unwrap(),
            settings.fuse_options(""),
        );
        assert!(session.checksums && session.read_only && fuse.allow_other);
        assert_eq!((session.queue_size, session.tos), (8, Some(3)));
        assert_eq!(
            (session.keep_alive, session.loss_timeout),
            (Duration::from_secs(9), None)
        );
        assert_eq!((fuse.uid, fuse.mode), (0, 0o640));
    }

    #[test]
    fn paths_add_up_in_their_order() {
        let options = "path=tcp://b,path_policy=queue-depth,path=rdma://c";
        let settings = settings("--path tcp://a", options, UnknownOptions::Refuse).unwrap();
        let session = settings.session_options().unwrap();
        let hosts: Vec<_> = session.paths.iter().map(|url| &url.host).collect();
        assert_eq!(hosts, ["a", "b", "c"]);
        assert_eq!(
            session.path_policy,
            farblock_initiator::PathPolicy::QueueDepth
        );
    }

    #[test]
    fn a_wrong_option_is_named() {
        for (options, words) in [
            ("alow_other", "alow_other; did you mean allow_other?"),
            ("mode=999", "octal"),
            ("tos", "--tos"),
            ("checksums=no", "--checksums"),
            ("ro=0", "no mount option ro"),
            ("help", "no mount option help"),
        ] {
            let message = settings("", options, UnknownOptions::Refuse).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
        settings("", "alow_other", UnknownOptions::Ignore).unwrap();
    }
}
