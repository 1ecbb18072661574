//! Serves a device, and answers its control socket.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use farblock_initiator::Monitor;
use farblock_initiator::ublk::{DeviceHandle, DeviceState, Driver, disk_size};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::record::Record;
use super::status::ServedDevice;
use super::wording::device_failure;
use super::{Attachment, links};
use crate::control::{RemoteError, Server};
use crate::failure::{Context, Failure, Outcome};
use crate::mount::status::ThreadStatus;
use crate::notify::notify;
use crate::{daemon, logging, output};

/// What a device's control socket is asked.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum DeviceRequest {
    Status,
    Detach { force: bool },
}

#[derive(Serialize)]
#[serde(untagged)]
enum DeviceResponse {
    Status(Box<ServedDevice>),
    /// With what went wrong in spite of which it was forced.
    Detached(Option<String>),
}

struct DeviceService {
    record: Record,
    monitor: Monitor,
    handle: DeviceHandle,
    started: Instant,
    result: OnceLock<Outcome>,
}

/// Returns once the device has been detached, or cannot be served.
pub fn serve(attachment: Attachment, cpus: &[usize], is_foreground: bool) -> Outcome {
    let Attachment {
        device,
        record,
        recovery,
    } = attachment;
    let service = Arc::new(DeviceService {
        record,
        monitor: device.monitor(),
        handle: device.handle(),
        started: Instant::now(),
        result: OnceLock::new(),
    });
    let (handler, announcer) = (Arc::clone(&service), Arc::clone(&service));
    let answer = move |request| handler.handle(&request).map_err(RemoteError::typed);
    let server = Server::start(&service.record.socket()?, answer);
    let _server = server.inspect_err(|_| drop(service.remove_if_stopped()))?;
    if let Err(error) = links::describe_to_udev(&service.record) {
        warn!("cannot tell udev the volume's UUID: {error}");
    }
    let announce = move || {
        if let Err(failure) = announcer.announce(is_foreground) {
            warn!("{failure}");
        }
    };
    let outcome = device
        .run(&recovery, cpus, announce)
        .map_err(device_failure);
    let outcome = outcome.and(service.remove_if_stopped());
    service.result.get_or_init(|| outcome).clone()
}

impl DeviceService {
    /// Tells the user and the service manager that the device can be used.
    fn announce(&self, is_foreground: bool) -> Outcome {
        let (Record { url, device, .. }, status) = (&self.record, self.status());
        if let Err(error) = links::create(&self.record) {
            warn!("cannot make the device's link in /dev/disk/by-id: {error}");
        }
        if status.session.other_writer {
            warn!(
                "another mount or program with the host NQN {} can write this volume too; two file \
                 systems on it would destroy each other, so give each machine its own NQN",
                status.session.host_nqn
            );
        }
        // A closed standard output does not stop the device.
        let _ = output::report(&status, || device.to_string());
        notify("READY=1");
        if !is_foreground {
            daemon::detach()?;
        }
        logging::write_in_background().context("cannot start a thread")?;
        info!(%url, %device, "attached");
        Ok(())
    }

    /// A device that still has its disk is left for a successor.
    fn remove_if_stopped(&self) -> Outcome {
        let info = (self.record).info(&mut Driver::open().map_err(device_failure)?)?;
        match info.map(|info| info.state()) {
            None | Some(DeviceState::Dead) => self.record.remove(),
            Some(DeviceState::Live | DeviceState::Quiesced) => Ok(()),
        }
    }

    fn status(&self) -> ServedDevice {
        ServedDevice {
            block_device: self.record.device.to_string(),
            link: links::path(&self.record),
            size: disk_size(self.record.device).unwrap_or(0),
            pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs_f64(),
            session: self.monitor.status(),
            threads: ThreadStatus::all(&self.monitor),
        }
    }

    fn handle(&self, request: &DeviceRequest) -> Outcome<DeviceResponse> {
        let &DeviceRequest::Detach { force } = request else {
            return Ok(DeviceResponse::Status(Box::new(self.status())));
        };
        if force {
            self.handle.abort();
        }
        self.handle.stop().map_err(device_failure)?;
        match self.result.wait() {
            Err(failure) if !force => Err(failure.clone()),
            result => Ok(DeviceResponse::Detached(
                result.as_ref().err().map(Failure::to_string),
            )),
        }
    }
}
