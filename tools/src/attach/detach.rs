//! `farblock detach`: removes a device, and waits for the result of its last flush.

use std::path::Path;
use std::thread;
use std::time::Duration;

use farblock_initiator::Url;
use farblock_initiator::ublk::{DeviceId, DeviceInfo, DeviceState, Driver};

use super::record::{self, Record};
use super::service::DeviceRequest;
use super::wording::{device_failure, no_such_device};
use super::{status, users};
use crate::failure::{ErrorKind, Failure, Outcome};
use crate::{control, output};

/// After this long, the user is told what the wait is for.
const NOTICE_DELAY: Duration = Duration::from_secs(5);

const DIED: &str = "the device's process had died; writes since the last flush may not be durable";

#[derive(Debug, clap::Args)]
pub struct DetachArgs {
    /// The device, a link to it, or the URL that it was attached with.
    device: String,

    /// Fail all I/O that is waiting, and detach even if the device is in use or the target is away.
    #[arg(short, long)]
    force: bool,
}

impl DetachArgs {
    pub fn run(self) -> Outcome {
        let mut driver = Driver::open().map_err(device_failure)?;
        let (info, record) = self.find(&mut driver)?;
        let warning = match record {
            Some(record) if status::ask(&record)?.is_some() => self.detach_served(&record)?,
            record => self.detach_unserved(&mut driver, &info, record)?,
        };
        warning.iter().for_each(output::note);
        let (device, warnings) = (info.id().to_string(), warning.as_slice());
        output::report_json(&serde_json::json!({"block_device": device, "warnings": warnings}))
    }

    /// One of farblock's devices, with its record unless that has been lost.
    fn find(&self, driver: &mut Driver) -> Outcome<(DeviceInfo, Option<Record>)> {
        let found = if self.device.contains("://") {
            let url: Url = self.device.parse().map_err(Failure::usage)?;
            Record::find(&url, driver)?.map(|(record, info)| (info, Some(record)))
        } else {
            let id = status::device_at(Path::new(&self.device));
            let info = id.map(|id| driver.info(id)).transpose();
            let info = info.map_err(device_failure)?.flatten();
            (info.filter(record::is_ours)).map(|info| (info, Record::of_device(&info)))
        };
        found.ok_or_else(|| no_such_device(&self.device))
    }

    /// Returns a warning, if there is one.
    fn detach_served(&self, record: &Record) -> Outcome<Option<String>> {
        let (socket, force) = (record.socket()?, self.force);
        let detach = || control::call(&socket, &DeviceRequest::Detach { force }, None);
        if force {
            return detach();
        }
        let claim = users::claim(record.device)?;
        let _ = thread::Builder::new().spawn(|| {
            thread::sleep(NOTICE_DELAY);
            output::note("waiting for the target to flush; `farblock detach --force` gives up");
        });
        // Removing the disk would drop what the kernel has cached of it.
        let synced = claim.sync_all();
        let warning = detach()?;
        synced.map(|()| warning).map_err(|error| {
            let message = format!("detached, but the last writes may not be durable: {error}");
            Failure::new(message).with_kind(ErrorKind::Io)
        })
    }

    fn detach_unserved(
        &self,
        driver: &mut Driver,
        info: &DeviceInfo,
        record: Option<Record>,
    ) -> Outcome<Option<String>> {
        let has_disk = info.state() != DeviceState::Dead;
        if has_disk && !self.force {
            return Err(cannot_flush(info.id()));
        }
        match record {
            Some(record) => record.remove()?,
            None => driver.delete(info.id()).map_err(device_failure)?,
        }
        Ok(has_disk.then(|| DIED.into()))
    }
}

fn cannot_flush(device: DeviceId) -> Failure {
    Failure::new(format_args!(
        "no process of yours serves {device}, so it cannot be flushed; attach its volume again \
         first, or add --force"
    ))
    .with_kind(ErrorKind::NotRunning)
}
