//! `farblock serve --check`: finds what starting the target would refuse, and starts nothing.

use std::net::SocketAddr;

use farblock_target::manager::Finding;
use farblock_target::{Error, Manager, server};
use serde_json::json;

use super::args::ServeArgs;
use super::settings;
use crate::failure::Outcome;
use crate::protocol::query_status;
use crate::wording::error::explain;
use crate::{control, manage, metrics, output, wording};

/// The images, ports and sockets of the user's running targets count as free, since the check may be
/// of the settings that one of them is to be restarted with.
pub fn run(args: &ServeArgs) -> Outcome {
    let sockets = manage::target_sockets()
        .into_iter()
        .chain(args.control.clone());
    let statuses = sockets.filter_map(|it| query_status(&it).ok());
    let (running, their_metrics): (Vec<_>, Vec<_>) =
        statuses.map(|it| (it.target, it.metrics)).unzip();
    let mut awaited = Vec::new();
    let config = settings::load(args, |config| {
        awaited = Manager::check_images(&config.settings, &config.volumes, Some(&running))?;
        Ok(())
    })?;
    (server::check(&config.settings, &running).map_err(Error::from))
        .and_then(|()| Manager::check_pool(&config.settings))
        .map_err(|error| explain(&error, settings::syntax(args)))?;
    if let Some(address) = config.metrics {
        let is_our_port =
            |theirs: Option<SocketAddr>| theirs.is_some_and(|it| it.port() == address.port());
        let may_be_taken = their_metrics.iter().any(|it| it.is_none_or(is_our_port));
        metrics::check(address, config.settings.wait_for_address, may_be_taken)?;
    }
    if let Some(socket) = &args.control {
        control::check_socket_path(socket)?;
    }
    let name = |index: usize| &config.volumes[index].name;
    let waiting =
        |(index, error): &Finding| json!({"name": name(*index), "message": error.to_string()});
    let result = json!({
        "volumes": config.volumes.iter().map(|it| json!({"name": it.name})).collect::<Vec<_>>(),
        "waiting": awaited.iter().map(waiting).collect::<Vec<_>>(),
    });
    output::report(&result, || wording::volume::check_report(&config, &awaited))
}
