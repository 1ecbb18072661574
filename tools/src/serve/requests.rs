//! Turns the control socket's requests into calls of the target's manager.

use std::path::PathBuf;
use std::sync::Arc;

use farblock_common::nqn::Nqn;
use farblock_target::manager::Update;
use farblock_target::{Error, Manager, VolumeSpec, VolumeStatus};

use crate::failure::Outcome;
use crate::protocol::{Hosts, NewVolume, Request, Response};
use crate::wording::error::{Syntax, explain};

pub struct Handler<'a> {
    pub manager: &'a Arc<Manager>,
    /// For a new volume that names none.
    pub default_hosts: Hosts,
    /// The target's configuration file.
    pub config: Option<PathBuf>,
}

impl Handler<'_> {
    /// Executes any request but a reload.
    pub fn execute(self, request: Request) -> Outcome<Response> {
        let manager = self.manager;
        let response = match request {
            Request::AddVolume { volume } => {
                let spec = self.spec(*volume)?;
                (manager.add(&spec)).and_then(|()| self.added(&spec.name, true))
            }
            Request::CreateVolume { volume, content } => {
                let spec = self.spec(*volume)?;
                (manager.create(&spec, &content)).and_then(|is_new| self.added(&spec.name, is_new))
            }
            Request::RemoveVolume { name, force } => {
                let (removed, config) = (manager.remove(&name, force), self.config);
                removed.map(|(origin, trouble)| Response::Removed {
                    name,
                    trouble,
                    origin,
                    config,
                })
            }
            Request::DeleteVolume { name, snapshots } => (manager.delete(&name, snapshots))
                .map(|kept_image| Response::Deleted { name, kept_image }),
            Request::ResizeVolume { name, size } => (manager.resize(&name, size))
                .and_then(|()| self.status(&name))
                .map(|volume| Response::Resized { volume }),
            Request::ClearFailedSync { name } => {
                (manager.clear(&name)).map(|trouble| Response::Cleared { name, trouble })
            }
            Request::ListVolumes => Ok(Response::Volumes {
                volumes: manager.list(),
            }),
            Request::SetVolume { name, update } => self.set(&name, &update.into_update()?),
            Request::EvictHost { name, host } => self.evict(&name, host),
            Request::CreateSnapshot { name, max_pause } => {
                manager.snapshot(&name, max_pause).map(Response::Taken)
            }
            Request::DeleteSnapshot { name } => {
                (manager.delete_snapshot(&name)).map(|()| Response::Deleted {
                    name: name.into(),
                    kept_image: None,
                })
            }
            Request::RollBack { name } => (manager.roll_back(&name))
                .and_then(|()| self.status(name.volume.as_str()))
                .map(|volume| Response::RolledBack {
                    volume,
                    snapshot: name,
                }),
            Request::ListSnapshots { volume } => {
                manager
                    .snapshots(volume.as_deref())
                    .map(|(snapshots, errors)| {
                        let errors = errors.iter().map(Error::to_string).collect();
                        Response::Snapshots { snapshots, errors }
                    })
            }
            Request::Reload => unreachable!("the service reloads itself"),
        };
        response.map_err(|error| explain(&error, Syntax::Options))
    }

    fn spec(&self, mut volume: NewVolume) -> Outcome<VolumeSpec> {
        if volume.hosts == Hosts::default() {
            volume.hosts = self.default_hosts.clone();
        }
        volume.into_spec()
    }

    fn status(&self, name: &str) -> Result<Box<VolumeStatus>, Error> {
        Ok(Box::new(self.manager.describe(name)?.0))
    }

    fn added(self, name: &str, changed: bool) -> Result<Response, Error> {
        let (volume, policy) = self.manager.describe(name)?;
        Ok(Response::Added {
            volume: Box::new(volume),
            listeners: self.manager.listeners(),
            hosts: (&policy).into(),
            config: self.config,
            changed,
        })
    }

    fn set(self, name: &str, update: &Update) -> Result<Response, Error> {
        self.manager.set(name, update)?;
        let (volume, policy) = self.manager.describe(name)?;
        Ok(Response::Changed {
            volume: Box::new(volume),
            hosts: (&policy).into(),
            config: self.config,
        })
    }

    fn evict(&self, name: &str, host: Nqn) -> Result<Response, Error> {
        let was_connected = self.status(name)?.hosts.iter().any(|it| it.nqn == host);
        let update = Update {
            evict: vec![host.clone()],
            ..Update::default()
        };
        self.manager.set(name, &update)?;
        Ok(Response::Evicted {
            volume: self.status(name)?,
            host,
            was_connected,
        })
    }
}
