//! A counter in a volume's first 8 bytes, which processes on any number of machines share.
//!
//! ```text
//! farblock serve /dev/shm/shared.img --size 1M --shared --one-sided atomic \
//!     --listen rdma://ADDRESS --allow-any-host
//! counter rdma://ADDRESS/shared 10000    # adds 1 so many times, and prints the count
//! ```

use std::process::ExitCode;

use farblock_initiator::{Client, Options};

fn count(
    url: &str,
    times: &str,
    source: Option<&String>,
) -> Result<u64, Box<dyn std::error::Error>> {
    let mut options = Options::default();
    options.host_address = source.map(|address| address.parse()).transpose()?;
    (options.io_queues, options.buffer_memory) = (1, 4096);
    let mut client = Client::connect(&url.parse()?, &options)?;
    for _ in 0..times.parse::<u64>()? {
        // After `Error::OutcomeUnknown`, trying again could count twice.
        client.fetch_and_add(0, 1)?;
    }
    // Only another atomic is sure to see a whole word.
    let count = client.fetch_and_add(0, 0)?;
    client.close()?;
    Ok(count)
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ([url, times] | [url, times, _]) = &arguments[..] else {
        eprintln!("usage: counter URL TIMES [LOCAL-ADDRESS]");
        return ExitCode::from(2);
    };
    count(url, times, arguments.get(2)).map_or_else(
        |error| {
            eprintln!("counter: {error}");
            ExitCode::FAILURE
        },
        |count| {
            println!("{count}");
            ExitCode::SUCCESS
        },
    )
}
