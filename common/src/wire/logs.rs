//! Log pages. The discovery log has a file of its own.

use zerocopy::little_endian::{U16, U32, U128};

codes! {
    /// Names a log page.
    pub struct LogId {
        /// Error information, in entries of 64 bytes. All zeros is no error.
        ERROR = 0x01,
        /// A [`SmartLog`].
        SMART = 0x02,
        /// Firmware slots, 512 bytes.
        FIRMWARE_SLOTS = 0x03,
        /// A [`NamespaceList`](super::NamespaceList) of those that changed since the last read.
        CHANGED_NAMESPACES = 0x04,
        /// An [`EffectsLog`].
        EFFECTS = 0x05,
        /// A [`DiscoveryHeader`](super::DiscoveryHeader) and its entries.
        DISCOVERY = 0x70,
    }
}

flags! {
    /// What is wrong with a controller.
    pub struct CriticalWarning: u8 {
        /// Media errors have made it unreliable.
        const DEGRADED = 1 << 2;
        /// Its media have become read-only.
        const READ_ONLY = 1 << 3;
    }

    /// What a command does.
    pub struct Effects: u32 {
        /// The controller has it.
        const SUPPORTED = 1 << 0;
        /// It may change the content of blocks.
        const CHANGES_BLOCKS = 1 << 1;
    }
}

layouts! {
    /// Health and lifetime counters.
    pub struct SmartLog {
        /// What is wrong.
        pub critical_warning: CriticalWarning,
        /// In kelvin.
        pub temperature: U16,
        /// In per cent.
        pub available_spare: u8,
        /// In per cent.
        pub spare_threshold: u8,
        /// Wear, in per cent.
        pub percentage_used: u8,
        reserved6: [u8; 26],
        /// See [`SmartLog::data_units`].
        pub data_units_read: U128,
        /// See [`SmartLog::data_units`].
        pub data_units_written: U128,
        /// Read commands completed.
        pub host_reads: U128,
        /// Write commands completed.
        pub host_writes: U128,
        /// In minutes.
        pub busy_time: U128,
        /// Starts.
        pub power_cycles: U128,
        /// Hours of service.
        pub power_on_hours: U128,
        /// Stops without a shutdown.
        pub unsafe_shutdowns: U128,
        /// Errors of the storage.
        pub media_errors: U128,
        /// Entries ever made in the error log.
        pub error_log_entries: U128,
        /// Minutes spent too hot.
        pub warning_temperature_time: U32,
        reserved196: [u8; 316],
    }

    /// The commands that a controller has, by opcode.
    pub struct EffectsLog {
        /// Admin commands.
        pub admin: [Effects; 256],
        /// I/O commands.
        pub io: [Effects; 256],
        reserved2048: [u8; 2048],
    }
}

impl SmartLog {
    /// Bytes as the log counts them: in thousands of 512, rounded up.
    pub fn data_units(bytes: u64) -> U128 {
        U128::new(bytes.div_ceil(512_000).into())
    }
}
