use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;

use super::connection::{self, Answer, Clerk};
use super::route::{Route, StartCall};
use crate::container::http::{self, Request};
use crate::error::Error;
use crate::policy::fixtures::seeded;

const START: &str = "POST /v1.45/containers/web/start HTTP/1.1\r\nContent-Length: 0\r\n\r\n";
const BOUND_START: &str = "POST /v1.45/containers/ID/start HTTP/1.1\r\nContent-Length: 0\r\n\r\n";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\n\r\n";

/// It refuses the container `refused`, and notes Docker's status for the others.
#[derive(Clone, Default)]
struct FakeClerk(Arc<Mutex<Vec<Option<u16>>>>);

impl Clerk for FakeClerk {
    fn amend(&self, body: &[u8]) -> Option<Vec<u8>> {
        Some(body.to_ascii_uppercase())
    }

    fn start(&self, call: &StartCall, ask: &mut dyn FnMut(&str) -> Option<u16>) -> Option<Answer> {
        if call.name == "refused" {
            return Some(Answer::refusal(403, &Error::failed("no")));
        }
        let mut statuses = self.0.lock().unwrap();
        statuses.push(ask("ID"));
        None
    }

    fn is_outdated(&self) -> bool {
        false
    }

    fn hand_over(&self) -> io::Error {
        unreachable!()
    }
}

/// The client's end and Docker's, with a proxy between them.
fn connect(clerk: &FakeClerk) -> [UnixStream; 2] {
    let (client, near) = UnixStream::pair().unwrap();
    let (docker, far) = UnixStream::pair().unwrap();
    let clerk = clerk.clone();
    thread::spawn(move || connection::serve(&near, &far, &clerk));
    [client, docker].map(|end| {
        end.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        end
    })
}

fn send(mut from: &UnixStream, text: &str) {
    from.write_all(text.as_bytes()).unwrap();
}

#[track_caller]
fn expect(mut at: &UnixStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    at.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), text);
}

#[track_caller]
fn passes(from: &UnixStream, to: &UnixStream, text: &str) {
    send(from, text);
    expect(to, text);
}

fn rest(at: &UnixStream) -> String {
    io::read_to_string(at).unwrap()
}

#[test]
fn a_start_is_seen_after_any_exchange_that_leaves_the_connection_usable() {
    let chunked = "Transfer-Encoding: chunked\r\n\r\n3;x\r\nabc\r\n0\r\nA: b\r\n\r\n";
    let looks_like_a_start = format!("Content-Length: {}\r\n\r\n{START}", START.len());
    let clerk = FakeClerk::default();
    let [client, docker] = connect(&clerk);
    let exchanges = [
        ("HEAD /_ping", "\r\n", "200 OK", "Content-Length: 2\r\n\r\n"),
        ("PUT /containers/a/archive", chunked, "200 OK", chunked),
        ("POST /build", &looks_like_a_start, "200 OK", chunked),
        (
            "POST /exec/1/start",
            "\r\n",
            "200 OK",
            "Content-Length: 0\r\n\r\n",
        ),
        (
            "POST /containers/a/attach",
            "Upgrade: tcp\r\n\r\n",
            "404 No",
            chunked,
        ),
        (
            "GET /a",
            "\r\n",
            "100 Continue\r\n\r\nHTTP/1.1 304 Same",
            "\r\n",
        ),
    ];
    for (call, request, status, response) in exchanges {
        passes(&client, &docker, &format!("{call} HTTP/1.1\r\n{request}"));
        passes(
            &docker,
            &client,
            &format!("HTTP/1.1 {status}\r\n{response}"),
        );
        send(&client, START);
        expect(&docker, BOUND_START);
        passes(&docker, &client, NO_CONTENT);
    }
    assert_eq!(*clerk.0.lock().unwrap(), [Some(204); 6]);
}

#[test]
fn a_stream_passes_both_ways_and_its_output_outlasts_the_end_of_its_input() {
    for (request, response) in [
        (
            "POST /session HTTP/1.1\r\nUpgrade: h2c\r\n\r\n",
            "HTTP/1.1 101 Up\r\n\r\n",
        ),
        (
            "POST /containers/a/attach HTTP/1.1\r\n\r\n",
            "HTTP/1.1 200 OK\r\n\r\n",
        ),
        ("PRI * HTTP/2.0\r\n\r\n", "\0\0\0\x04"),
    ] {
        let [client, docker] = connect(&FakeClerk::default());
        send(&client, &format!("{request}early"));
        expect(&docker, request);
        passes(&docker, &client, response);
        send(&client, START);
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(rest(&docker), format!("early{START}"));
        send(&docker, "late");
        drop(docker);
        assert_eq!(rest(&client), "late");
    }
}

#[test]
fn each_event_arrives_at_once_and_the_end_of_either_side_reaches_the_other() {
    for is_client_leaving in [true, false] {
        let [client, docker] = connect(&FakeClerk::default());
        passes(&client, &docker, "GET /events HTTP/1.1\r\n\r\n");
        for part in [
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            "2\r\nab\r\n",
            "2\r\na",
        ] {
            passes(&docker, &client, part);
        }
        let (leaving, staying) = if is_client_leaving {
            (client, docker)
        } else {
            (docker, client)
        };
        drop(leaving);
        assert_eq!(rest(&staying), "");
    }
}

#[test]
fn our_own_answer_keeps_its_place_among_requests_that_were_sent_at_once() {
    let [client, docker] = connect(&FakeClerk::default());
    let create = "POST /containers/create?name=a HTTP/1.1\r\n";
    let refused = START.replace("web", "refused");
    send(
        &client,
        &format!(
            "{create}Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n{refused}{START}"
        ),
    );
    expect(&docker, &format!("{create}Content-Length: 2\r\n\r\nAB"));
    passes(&docker, &client, NO_CONTENT);
    expect(&docker, BOUND_START);
    drop(docker);
    let refusal = rest(&client);
    assert!(refusal.starts_with("HTTP/1.1 403") && refusal.ends_with("\"gpu-gate: no\"}\n"));
}

#[test]
fn a_request_that_cannot_be_followed_never_reaches_docker() {
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(http::MAX_HEAD_BYTES));
    let many = format!(
        "GET / HTTP/1.1\r\n{}\r\n",
        "A: b\r\n".repeat(http::MAX_HEADERS + 1)
    );
    for request in [
        "nonsense\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: +1\r\n\r\n",
        "POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n",
        "POST /containers/create HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n",
        &long,
        &many,
    ] {
        let [mut client, docker] = connect(&FakeClerk::default());
        let _ = client.write_all(request.as_bytes());
        let status = BufReader::new(&client).lines().next().unwrap().unwrap();
        assert_eq!(
            (status.as_str(), rest(&docker).as_str()),
            ("HTTP/1.1 400 Refused", "")
        );
    }
}

#[test]
fn a_start_is_known_in_every_spelling() {
    let route = |target: &str| {
        let head = format!("POST {target} HTTP/1.1\r\n\r\n");
        match Route::of(&Request::parse(head.as_bytes()).unwrap()) {
            Route::Start(call) => Some(call.target_for("ID")),
            _ => None,
        }
    };
    for target in [
        "/containers/NAME/start",
        "/v1.24/containers/NAME/restart?t=1&a=/start",
        "http://docker/v1.45/containers/NAME/start?",
    ] {
        for name in ["web", "a/start", "%2Fweb"] {
            assert_eq!(
                route(&target.replace("NAME", name)),
                Some(target.replace("NAME", "ID"))
            );
        }
    }
    for target in [
        "/exec/a/start",
        "/containers/start",
        "/volumes?/containers/a/start",
    ] {
        assert_eq!(route(target), None);
    }
}

/// A request, with its content in one piece or in chunks.
fn request() -> impl Strategy<Value = Vec<u8>> {
    let part = prop::collection::vec(select(b"0a\r\n".to_vec()), 1..3000);
    (prop::collection::vec(part, 0..4), any::<bool>()).prop_map(|(parts, is_chunked)| {
        let mut bytes = b"PUT /a HTTP/1.1\r\n".to_vec();
        if !is_chunked {
            bytes.extend(format!("content-length: {}\r\n\r\n", parts.concat().len()).bytes());
            return [bytes, parts.concat()].concat();
        }
        bytes.extend(b"Transfer-Encoding: Chunked\r\n\r\n");
        for part in parts.iter().chain([&Vec::new()]) {
            bytes.extend([format!("{:X}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat());
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn requests_pass_byte_for_byte_however_they_are_split(
        requests in prop::collection::vec(request(), 1..4),
        piece in 1..5000usize,
    ) {
        let [mut client, docker] = connect(&FakeClerk::default());
        let bytes = requests.concat();
        thread::scope(|scope| {
            scope.spawn(|| {
                bytes.chunks(piece).for_each(|piece| client.write_all(piece).unwrap());
                send(&client, START);
            });
            for request in &requests {
                expect(&docker, str::from_utf8(request).unwrap());
                send(&docker, NO_CONTENT);
            }
            expect(&docker, BOUND_START);
        });
    }

    #[test]
    fn a_damaged_request_is_refused_or_read_the_same_once_written_anew(
        mut bytes in request(),
        damage in prop::collection::vec((0..70usize, any::<u8>()), 0..3),
    ) {
        let is_whole = damage.is_empty();
        for (at, byte) in damage {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        let end = http::check_round_trip(&bytes).unwrap_err().kind();
        prop_assert!(!is_whole || end == io::ErrorKind::UnexpectedEof);
    }
}
