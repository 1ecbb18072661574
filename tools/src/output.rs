//! Writes to the terminal without panicking, and without letting a peer's text steer it.

use std::fmt::{self, Display, Write as _};
use std::io::{self, ErrorKind, Write as _};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farblock_common::counters::{Counters, Histogram};
use farblock_common::negotiated::DeviceInUse;
use farblock_common::units::{format_duration, format_size};
use serde::Serialize;

use crate::failure::{Context, Outcome};

/// True if the command line has `--json`.
static IS_JSON: AtomicBool = AtomicBool::new(false);
/// True once standard output has had its one JSON value.
static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

pub fn set_json(is_json: bool) {
    IS_JSON.store(is_json, Relaxed);
}

pub fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// Prints text and a newline. A reader that has left, as `head` does, is no failure.
pub fn print(text: impl Display) -> Outcome {
    try_print(text).map(drop)
}

/// The same, but returns false if the reader has left.
pub fn try_print(text: impl Display) -> Outcome<bool> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result
            .map(|()| true)
            .context("cannot write to standard output"),
    }
}

/// Prints text that `--json` leaves out.
pub fn print_for_people(text: impl Display) -> Outcome {
    if is_json() { Ok(()) } else { print(text) }
}

/// Prints a command's result: with `--json` the value, and otherwise the text, unless that is empty.
pub fn report(value: &impl Serialize, text: impl FnOnce() -> String) -> Outcome {
    if !is_json() {
        return Some(text())
            .filter(|text| !text.is_empty())
            .map_or(Ok(()), print);
    }
    let json = serde_json::to_string_pretty(value)?;
    let lines: Vec<String> = json.lines().map(|line| Escaped(line).to_string()).collect();
    HAS_REPORTED.store(true, Relaxed);
    print(lines.join("\n"))
}

/// Prints the result of a command that has nothing to tell people.
pub fn report_json(value: &impl Serialize) -> Outcome {
    report(value, String::new)
}

/// With `--json`, prints an error in the place of a result that has not been printed.
pub fn report_error(error: &impl Serialize) {
    if !HAS_REPORTED.load(Relaxed) {
        let _ = report_json(error);
    }
}

/// A count in an interval, as a rate.
pub fn per_second(count: u64, interval: Duration) -> u64 {
    let rate = (u128::from(count) * 1_000_000).checked_div(interval.as_micros());
    rate.and_then(|rate| rate.try_into().ok()).unwrap_or(0)
}

/// Tells the user something on one line of standard error.
pub fn note(text: impl Display) {
    // With standard error gone, there is nobody left to tell.
    let _ = io::stderr().write_all(format!("farblock: {}\n", Escaped(text)).as_bytes());
}

/// Joins items with commas, or says that there are none.
pub fn list(items: impl Iterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}

/// An RDMA device, and what it is used with.
pub fn device(device: &DeviceInUse) -> String {
    format!("{}, with {}", device.name, list(device.features.iter()))
}

/// An uptime, in whole seconds.
pub fn uptime(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds.trunc()).unwrap_or_default())
}

/// The rows of a status that tell of the work done.
pub fn io_rows(counters: &Counters, latency: &Histogram) -> [(&'static str, String); 6] {
    let count_and_bytes = |count, bytes| format!("{count}, {}", format_size(bytes));
    let percentile = |percent: u8| {
        latency
            .percentile(f64::from(percent))
            .map_or("-".into(), format_duration)
    };
    let (errors, checksum_errors) = (counters.errors, counters.checksum_errors);
    [
        (
            "  reads",
            count_and_bytes(counters.reads, counters.bytes_read),
        ),
        (
            "  writes",
            count_and_bytes(counters.writes, counters.bytes_written),
        ),
        ("  flushes", counters.flushes.to_string()),
        (
            "  latency",
            format!("p50 under {}, p99 under {}", percentile(50), percentile(99)),
        ),
        (
            "  errors",
            format!("{errors}, and {checksum_errors} damaged payloads"),
        ),
        ("  reconnects", counters.reconnects.to_string()),
    ]
}

/// A [`table`] with a row of headings.
pub fn headed_table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    table(std::iter::once(heading.map(String::from)).chain(rows))
}

/// Lays rows out in left-aligned columns. Cells are made inert.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let escape = |row: [String; N]| row.map(|cell| Escaped(cell).to_string());
    let rows: Vec<_> = rows.into_iter().map(escape).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            line += cell;
            // One long cell in the last column must not make every line that long.
            if column + 1 < N {
                line += &" ".repeat(widths[column] + 2 - cell.chars().count());
            }
        }
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Displays text with every character that could break a line, move the cursor or reorder the
/// screen spelled as `\u001b`, which means the same inside a JSON string.
pub struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| {
            let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders {
                write!(f, "\\u{:04x}", u32::from(c))
            } else {
                f.write_char(c)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_is_one_line_and_valid_in_json() {
        let untrusted = "a\n\u{1b}[2J\u{9b}\u{202e}é";
        let shown = Escaped(untrusted).to_string();
        assert_eq!(shown, r"a\u000a\u001b[2J\u009b\u202eé");
        assert_eq!(
            serde_json::from_str::<String>(&format!("\"{shown}\"")).unwrap(),
            untrusted
        );
    }

    #[test]
    fn columns_line_up() {
        let rows = [["NAME", "SIZE"], ["é", ""], ["longer", "1"]];
        assert_eq!(
            table(rows.map(|row| row.map(String::from))),
            "NAME    SIZE\né\nlonger  1"
        );
    }
}
