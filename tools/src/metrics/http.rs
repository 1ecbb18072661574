//! The HTTP server of the metrics endpoint: one thread, and one request for each connection.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{AcquireError, Semaphore};
use tokio::task::JoinHandle;
use tokio::{runtime, time};

/// A further connection ends the oldest, so clients that say nothing cannot keep a scrape out.
const MAX_CONNECTIONS: usize = 64;
/// How many responses may be in memory at once.
const MAX_RESPONSES: usize = 4;
const MAX_REQUEST_BYTES: usize = 8192;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// For the request and the response together.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Answers `GET /metrics` with the result of `render`, until the process exits.
pub fn serve(
    listener: std::net::TcpListener,
    render: impl Fn() -> String + Send + Sync + 'static,
) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = {
        let _context = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let endpoint = Endpoint {
        render: Box::new(render),
        responses: Semaphore::new(MAX_RESPONSES),
    };
    thread::Builder::new()
        .name("metrics".into())
        .spawn(move || runtime.block_on(accept_loop(listener, Arc::new(endpoint))))
        .map(drop)
}

struct Endpoint {
    render: Box<dyn Fn() -> String + Send + Sync>,
    responses: Semaphore,
}

async fn accept_loop(listener: TcpListener, endpoint: Arc<Endpoint>) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // File descriptors have run out, and an immediate retry would spin.
            time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        connections.retain(|task| !task.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        let connection = serve_connection(stream, Arc::clone(&endpoint));
        connections.push_back(tokio::spawn(connection));
    }
}

async fn serve_connection(stream: TcpStream, endpoint: Arc<Endpoint>) {
    // Kept until the connection ends, and the response with it.
    let permit = OnceLock::new();
    let (endpoint, permit) = (&*endpoint, &permit);
    let service = service_fn(|request| async move {
        let _ = permit.set(endpoint.responses.acquire().await?);
        Ok::<_, AcquireError>(respond(&request, &endpoint.render))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        // A client such as `nc` shuts its side down after the request.
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service);
    // A client's error or time-out ends only its own connection.
    let _ = time::timeout(CONNECTION_TIMEOUT, connection).await;
}

fn respond<B>(request: &Request<B>, render: impl Fn() -> String) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, render()),
        (&Method::GET | &Method::HEAD, _) => (StatusCode::NOT_FOUND, "See /metrics\n".into()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, "Use GET /metrics\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(PROMETHEUS_TEXT));
    headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

    use super::*;

    fn start() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        serve(listener, || "up 1\n".into()).unwrap();
        address
    }

    fn connect(address: SocketAddr) -> TcpStream {
        let client = TcpStream::connect(address).unwrap();
        client
            .set_read_timeout(Some(6 * CONNECTION_TIMEOUT))
            .unwrap();
        client
    }

    fn fetch(address: SocketAddr, line: &str) -> String {
        let mut client = connect(address);
        write!(client, "{line} HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        io::read_to_string(client).unwrap()
    }

    #[test]
    fn an_idle_client_does_not_block_a_scrape() {
        let address = start();
        let _idle = connect(address);
        for (line, status, end) in [
            ("GET /metrics?x=1", "200", "\r\n\r\nup 1\n"),
            ("HEAD /metrics", "200", "\r\n\r\n"),
            ("GET /", "404", "/metrics\n"),
            ("PUT /metrics", "405", "/metrics\n"),
        ] {
            let response = fetch(address, line);
            assert!(
                response.starts_with(&format!("HTTP/1.1 {status} ")),
                "{response}"
            );
            assert!(response.contains(PROMETHEUS_TEXT), "{response}");
            assert!(response.ends_with(end), "{response}");
        }
    }

    #[test]
    fn silent_clients_make_room_for_a_scrape_and_time_out() {
        let address = start();
        // A busy kernel may finish handshakes out of order, so which clients are ended is not certain.
        let clients = [(); MAX_CONNECTIONS + 8].map(|()| connect(address));
        assert!(fetch(address, "GET /metrics").ends_with("up 1\n"));
        let is_open = |client: &&TcpStream| {
            client.set_nonblocking(true).unwrap();
            (client.peek(&mut [0])).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let open = loop {
            let open: Vec<_> = clients.iter().filter(is_open).collect();
            if open.len() <= MAX_CONNECTIONS {
                break open;
            }
            thread::yield_now();
        };
        let blocking = |client: &&TcpStream| client.set_nonblocking(false).unwrap();
        let mut newest_first = open.into_iter().rev().inspect(blocking);
        let silent = newest_first.next().unwrap();
        // The others have not timed out, though the scrape may have ended one more.
        let is_served = |client: &&TcpStream| {
            let mut client = *client;
            client.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").is_ok()
                && io::read_to_string(client).is_ok_and(|it| it.ends_with("up 1\n"))
        };
        assert!(newest_first.filter(is_served).count() >= MAX_CONNECTIONS - 2);
        io::read_to_string(silent).unwrap();
    }

    #[test]
    fn an_oversized_request_is_refused() {
        let mut client = connect(start());
        let mut request = b"GET /metrics HTTP/1.1\r\nPadding: ".to_vec();
        request.resize(MAX_REQUEST_BYTES, b'x');
        client.write_all(&request).unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 431");
    }
}
