//! Builds the log pages (NVMe Base 2.0, section 5.16).

use std::ops::Range;

use farblock_common::wire::{
    AdminOpcode, CriticalWarning, Effects, EffectsLog, IoOpcode, LogId, NamespaceList, SmartLog,
    Status, Text,
};
use zerocopy::IntoBytes;

use super::identify::FIRMWARE;
use super::{ana, discovery, events};
use crate::queue::command::INVALID_FIELD;
use crate::queue::context::Context;
use crate::queue::state::QueueState;
use crate::registry::report;
use crate::subsystem::Subsystem;

/// A volume has no temperature, but tools expect a plausible one.
const ROOM_TEMPERATURE_KELVIN: u16 = 293;
const ERROR_ENTRY_SIZE: usize = 64;
const FIRMWARE_LOG_SIZE: usize = 512;

/// A log page from the start of `bytes` on, at least as far as their end or its own.
/// `retain` is the command's RAE bit.
pub(super) fn page(
    cx: &Context,
    state: &QueueState,
    log: LogId,
    bytes: Range<usize>,
    retain: bool,
) -> Result<Vec<u8>, Status> {
    // Before the page is built, so that a change in between is reported again.
    let has_changed = events::clear(cx, state, log, retain);
    let whole: Vec<u8> = match (log, &state.subsystem) {
        (LogId::DISCOVERY, None) => {
            return discovery::log_page(cx, state, bytes).ok_or(INVALID_FIELD);
        }
        (LogId::SMART, Some(subsystem)) => smart(cx, subsystem).as_bytes().into(),
        (LogId::ANA, Some(subsystem)) if subsystem.gateway.is_some() => {
            ana::log_page(cx, subsystem)
        }
        (LogId::EFFECTS, Some(_)) => effects().as_bytes().into(),
        (LogId::ERROR, Some(_)) => vec![0; ERROR_ENTRY_SIZE],
        (LogId::FIRMWARE_SLOTS, Some(_)) => firmware(),
        (LogId::CHANGED_NAMESPACES, Some(subsystem)) => {
            let ids = has_changed.then_some(subsystem.namespace.id).into_iter();
            ids.collect::<NamespaceList>().as_bytes().into()
        }
        _ => return Err(Status::INVALID_LOG_PAGE.permanent()),
    };
    Ok(whole.get(bytes.start..).ok_or(INVALID_FIELD)?.into())
}

fn smart(cx: &Context, subsystem: &Subsystem) -> SmartLog {
    let stats = (cx.shared).with_registry(|it| report::subsystem_stats(it, &subsystem.nqn));
    let (counters, fault) = (stats.counters, subsystem.namespace.backend.fault());
    let mut log = SmartLog::default();
    (log.critical_warning).set(CriticalWarning::DEGRADED, fault.is_some());
    log.temperature.set(ROOM_TEMPERATURE_KELVIN);
    log.available_spare = 100;
    log.data_units_read = SmartLog::data_units(counters.bytes_read);
    log.data_units_written = SmartLog::data_units(counters.bytes_written);
    log.host_reads.set(counters.reads.into());
    log.host_writes.set(counters.writes.into());
    log
}

fn effects() -> EffectsLog {
    let mut log = EffectsLog::default();
    for opcode in [
        AdminOpcode::GET_LOG_PAGE,
        AdminOpcode::IDENTIFY,
        AdminOpcode::ABORT,
        AdminOpcode::SET_FEATURES,
        AdminOpcode::GET_FEATURES,
        AdminOpcode::ASYNC_EVENT_REQUEST,
        AdminOpcode::KEEP_ALIVE,
    ] {
        log.admin[usize::from(opcode.0)] = Effects::SUPPORTED;
    }
    let changes = Effects::SUPPORTED | Effects::CHANGES_BLOCKS;
    for (opcode, effects) in [
        (IoOpcode::FLUSH, Effects::SUPPORTED),
        (IoOpcode::READ, Effects::SUPPORTED),
        (IoOpcode::WRITE, changes),
        (IoOpcode::WRITE_ZEROES, changes),
        (IoOpcode::DATASET_MANAGEMENT, changes),
    ] {
        log.io[usize::from(opcode.0)] = effects;
    }
    log
}

/// The first slot is active, and holds farblock's version.
fn firmware() -> Vec<u8> {
    let mut page = [1_u64.as_bytes(), Text::<8>::spaced(FIRMWARE).as_bytes()].concat();
    page.resize(FIRMWARE_LOG_SIZE, 0);
    page
}
