//! Creates and enables a controller, sends it admin commands, and shuts it down.

use std::time::Duration;

use farblock_common::wire::{
    AdminCommand, Cap, Cc, Cns, ControllerId, Csts, FabricsCommand, FeatureId, IDENTIFY_SIZE,
    IdentifyController, LogId, MultipathFlags, NamespaceId, Notices, Property, QueueId, Status,
    Version,
};
use tracing::{Span, debug, debug_span};
use zerocopy::FromBytes;

use super::AdminQueue;
use crate::ConnectErrorKind::Protocol;
use crate::Options;
use crate::fabrics::{
    AwaitedCommand, CommandClient, CommandData, QueueAddress, Response, Result, TransportId,
    connect_queue,
};
use crate::transport::{Payload, QueueIndex};

const ADMIN_QUEUE_ENTRIES: u16 = 32;
/// How often CSTS is read while the controller gets ready or shuts down.
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long closing waits for the response to each command of a shutdown.
const SHUTDOWN_COMMAND_TIMEOUT: Duration = Duration::from_secs(1);
/// How long closing waits for a shutdown to complete, like Linux's `nvme_core.shutdown_timeout`.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// The delays before an Identify that has failed is sent again.
const IDENTIFY_RETRY_MS: [u64; 3] = [20, 100, 500];

/// A controller whose admin queue is connected and whose CSTS.RDY is set.
pub(crate) struct EnabledController {
    admin: AdminQueue,
    queue: QueueIndex,
    pub transport_id: TransportId,
    pub span: Span,
    pub(super) id: ControllerId,
    pub(super) cap: Cap,
    pub(super) version: Version,
    pub(super) identify: Box<IdentifyController>,
}

impl EnabledController {
    /// Closes the admin queue's earlier connection, and initializes a new controller
    /// (NVMe Base 2.0, section 3.5.2).
    pub async fn connect(admin: &AdminQueue, transport_id: &TransportId) -> Result<Self> {
        admin.disconnect().await;
        let TransportId { peer, subsystem } = transport_id;
        let span = debug_span!("connection", %peer, %subsystem);
        let address = QueueAddress {
            transport_id,
            controller: ControllerId::DYNAMIC,
            queue_id: QueueId::ADMIN,
            device: None,
            is_one_sided: false,
            span: &span,
        };
        let (queue, id) = connect_queue(&admin.client, address, ADMIN_QUEUE_ENTRIES).await?;
        let mut controller = Self {
            admin: admin.clone(),
            queue,
            transport_id: transport_id.clone(),
            span,
            id,
            cap: Cap(0),
            version: Version(0),
            identify: Box::default(),
        };
        controller.cap = Cap(controller.get_property(Property::CAP).await?.result);
        controller.enable().await?;
        if !subsystem.is_discovery() {
            admin.start_keep_alive(queue);
        }
        controller.version = Version(controller.get_property(Property::VERSION).await?.dw0());
        let identify = controller.try_identify(Cns::CONTROLLER, NamespaceId::NONE);
        let identify = identify.await?;
        *controller.identify =
            identify.ok_or_else(|| Protocol.because("the NVMe target does not identify itself"))?;
        debug!(parent: &controller.span, cntlid = id.0, "controller enabled");
        Ok(controller)
    }

    pub fn client(&self) -> &CommandClient {
        &self.admin.client
    }

    pub fn options(&self) -> &Options {
        &self.client().params().options
    }

    pub fn is_farblock(&self) -> bool {
        self.identify.offer.extensions().is_some()
    }

    pub fn reports_ana(&self) -> bool {
        self.identify.cmic.contains(MultipathFlags::ANA)
    }

    pub fn has_ana_notices(&self) -> bool {
        self.identify.oaes.contains(Notices::ANA_CHANGED)
    }

    async fn get_property(&self, property: Property) -> Result<Response> {
        let sqe = FabricsCommand::get(property).encode();
        let response = self.client().execute(self.queue, sqe, CommandData::None);
        response.await?.require_success("NVMe's Property Get")
    }

    /// Sets CC.EN, and waits for CSTS.RDY.
    async fn enable(&self) -> Result<()> {
        let client = self.client();
        let sqe = FabricsCommand::set(Property::CC, Cc::ENABLED.0.into()).encode();
        let response = client.execute(self.queue, sqe, CommandData::None).await?;
        response.require_success("NVMe's Property Set")?;
        let deadline = client.now() + self.cap.timeout().max(self.options().connect_timeout);
        loop {
            let status = Csts::decode(self.get_property(Property::CSTS).await?.dw0());
            if status.fatal || (!status.ready && client.now() >= deadline) {
                return Err(Protocol.because("the target's NVMe controller did not get ready"));
            } else if status.ready {
                return Ok(());
            }
            let next_poll = client.now() + STATUS_POLL_INTERVAL;
            client.sleep_until(next_poll).await?;
        }
    }

    pub(super) async fn execute(&self, command: AdminCommand) -> Result<Response> {
        let data = match command.data_length() {
            0 => CommandData::None,
            length => CommandData::Receive(length as usize),
        };
        let sqe = command.encode();
        self.client().execute(self.queue, sqe, data).await
    }

    /// Identify (NVMe Base 2.0, section 5.17). A failure is retried, unless it says that the target
    /// lacks the data structure or the namespace.
    async fn identify_with_retries(&self, cns: Cns, namespace: NamespaceId) -> Result<Response> {
        let mut delays = IDENTIFY_RETRY_MS.into_iter().map(Duration::from_millis);
        loop {
            let response = self.execute(AdminCommand::identify(cns, namespace)).await?;
            let is_final = response.status.is_success() || is_absent(response.status);
            match delays.next().filter(|_| !is_final) {
                Some(delay) => {
                    self.client()
                        .sleep_until(self.client().now() + delay)
                        .await?
                }
                None => return Ok(response),
            }
        }
    }

    /// A data structure that the host can do without. `None` after any failure.
    pub(super) async fn try_identify<T: FromBytes>(
        &self,
        cns: Cns,
        namespace: NamespaceId,
    ) -> Result<Option<T>> {
        const { assert!(size_of::<T>() == IDENTIFY_SIZE) };
        let response = self.identify_with_retries(cns, namespace).await?;
        Ok(response.status.is_success().then(|| response.parse()))
    }

    /// A data structure of a namespace, or `None` if there is none. A failure without DNR is an
    /// error, so that it is not taken for the namespace's removal.
    pub(super) async fn identify<T: FromBytes>(
        &self,
        cns: Cns,
        namespace: NamespaceId,
    ) -> Result<Option<T>> {
        const { assert!(size_of::<T>() == IDENTIFY_SIZE) };
        let response = self.identify_with_retries(cns, namespace).await?;
        if response.status.is_permanent() || is_absent(response.status) {
            return Ok(None);
        }
        Ok(Some(response.require_success("NVMe's Identify")?.parse()))
    }

    /// Set Features (NVMe Base 2.0, section 5.27).
    pub(super) async fn set_feature(&self, feature: FeatureId, value: u32) -> Result<Response> {
        let command = AdminCommand::SetFeatures {
            feature,
            value,
            save: false,
        };
        self.execute(command).await
    }

    /// Get Log Page (NVMe Base 2.0, section 5.16), for `len` bytes from `offset`.
    pub(super) async fn get_log_page(
        &self,
        log: LogId,
        offset: u64,
        len: usize,
    ) -> Result<Response> {
        let namespace = if self.transport_id.subsystem.is_discovery() {
            NamespaceId::NONE
        } else {
            NamespaceId::ALL
        };
        let command = AdminCommand::GetLogPage {
            log,
            namespace,
            offset,
            length: u32::try_from(len).expect("at most a page"),
            retain_event: false,
        };
        self.execute(command).await
    }

    /// Submits a command that has no data and no timeout.
    pub fn submit(&self, command: AdminCommand) -> AwaitedCommand {
        self.client()
            .submit(self.queue, command.encode(), Payload::None)
    }

    /// Sets CC.SHN, and waits for CSTS.SHST (NVMe Base 2.0, section 3.6.2). Errors are ignored, since
    /// the caller has flushed already and disconnects next.
    pub async fn shut_down(&self) {
        debug!(parent: &self.span, "shutting the controller down");
        // A controller that has shut down takes only Fabrics commands, and nvmet logs any other.
        self.admin.stop_keep_alive();
        let client = self.client();
        let execute = async |command: FabricsCommand| {
            let (sqe, data) = (command.encode(), CommandData::None);
            let response = client.execute_within(SHUTDOWN_COMMAND_TIMEOUT, self.queue, sqe, data);
            response.await?.require_success("to shut down")
        };
        let shut_down = async {
            let deadline = client.now() + SHUTDOWN_TIMEOUT;
            execute(FabricsCommand::set(Property::CC, Cc::SHUT_DOWN.0.into())).await?;
            while !Csts::decode(execute(FabricsCommand::get(Property::CSTS)).await?.dw0()).shut_down
                && client.now() < deadline
            {
                client
                    .sleep_until(client.now() + STATUS_POLL_INTERVAL)
                    .await?;
            }
            Result::Ok(())
        };
        if let Err(error) = shut_down.await {
            debug!(parent: &self.span, %error, "the shutdown did not complete");
        }
    }

    /// Shuts down and disconnects a controller that has no I/O queues.
    pub async fn close(self) {
        self.shut_down().await;
        self.admin.disconnect().await;
    }
}

/// True for the statuses of an Identify for something that the target does not have. SPDK sets no
/// DNR with them.
fn is_absent(status: Status) -> bool {
    matches!(
        status.code(),
        Status::INVALID_OPCODE | Status::INVALID_FIELD | Status::INVALID_NAMESPACE
    )
}
