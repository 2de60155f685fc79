//! Following the requests and responses of one connection, each direction in a thread of its own.

use std::io::{self, BufRead, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::net::{RecvFlags, recv};

use super::route::{Route, StartCall};
use super::wire::Wire;
use crate::container::http::{self, Body, HTTP_2_PREFACE, Request, Response};
use crate::error::Error;

/// Makes the proxy's decisions. Unit tests give it another.
pub trait Clerk {
    /// A new body for a request to create a container, if it needs one.
    fn amend(&self, body: &[u8]) -> Option<Vec<u8>>;

    /// Either answers in Docker's place, or calls `ask_docker` with the name to use. That returns
    /// Docker's status, if one came.
    fn start(
        &self,
        call: &StartCall,
        ask_docker: &mut dyn FnMut(&str) -> Option<u16>,
    ) -> Option<Answer>;

    /// Whether this program has been upgraded since it was started.
    fn is_outdated(&self) -> bool;

    /// Has the new program take over. It returns only on failure.
    fn hand_over(&self) -> io::Error;
}

/// A response of our own.
pub struct Answer {
    status: u16,
    body: String,
}

impl Answer {
    pub const NOT_MODIFIED: Self = Self {
        status: 304,
        body: String::new(),
    };

    /// In the form that Docker's clients show.
    pub fn refusal(status: u16, error: &Error) -> Self {
        let message = format!("gpu-gate: {error}");
        let body = format!("{}\n", serde_json::json!({ "message": message }));
        Self { status, body }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { status, body } = self;
        if body.is_empty() {
            return format!("HTTP/1.1 {status} Not Modified\r\n\r\n").into_bytes();
        }
        let length = body.len();
        format!(
            "HTTP/1.1 {status} Refused\r\nContent-Type: application/json\r\n\
             Content-Length: {length}\r\n\r\n{body}"
        )
        .into_bytes()
    }
}

/// Returns when both sides have finished.
pub fn serve(client: &UnixStream, docker: &UnixStream, clerk: &impl Clerk) -> io::Result<()> {
    let (announce, announced) = mpsc::channel();
    let (report, responses) = mpsc::channel();
    let mut downward = Wire::new(docker, client)?;
    let mut requests = Requests {
        client,
        wire: Wire::new(client, docker)?,
        announce,
        responses,
        unanswered: 0,
    };
    std::thread::scope(|scope| {
        scope.spawn(move || {
            // Every way in which this can end is one side going away.
            let _ = pass_responses(&mut downward, &announced, report);
            downward.close();
        });
        if let Err(error) = requests.pass_all(clerk)
            && error.kind() == ErrorKind::InvalidData
        {
            let error = Error::invalid(format!("cannot pass a request on to Docker: {error}"));
            let _ = requests.answer(&Answer::refusal(400, &error));
        }
        requests.wire.close();
    });
    Ok(())
}

/// `announced` says of each request whether its method is HEAD. Each response is reported once it
/// has been passed on, or as soon as it turns out to be a stream.
fn pass_responses(
    wire: &mut Wire,
    announced: &Receiver<bool>,
    report: Sender<Response>,
) -> io::Result<()> {
    while !wire.from.fill_buf()?.is_empty() {
        let Ok(is_head) = announced.try_recv() else {
            // It answers no request that we know of, as under HTTP/2.
            return wire.pass_on(b"", Body::Rest);
        };
        loop {
            let head = http::read_head(&mut wire.from)?;
            let response = Response::parse(&head, is_head)?;
            if response.body == Body::Rest {
                let _ = report.send(response);
                return wire.pass_on(&head, Body::Rest);
            }
            let passed = wire.pass_on(&head, response.body);
            if response.is_interim() {
                passed?;
                continue;
            }
            // Docker's status counts even if the client has gone.
            let _ = report.send(response);
            passed?;
            break;
        }
    }
    Ok(())
}

struct Requests<'a> {
    client: &'a UnixStream,
    wire: Wire<'a>,
    announce: Sender<bool>,
    responses: Receiver<Response>,
    unanswered: usize,
}

impl Requests<'_> {
    fn pass_all(&mut self, clerk: &impl Clerk) -> io::Result<()> {
        loop {
            if self.wire.from.buffer().is_empty() {
                if recv(self.client, &mut [0], RecvFlags::PEEK)?.0 == 0 {
                    return Ok(());
                }
                // An old program must not write the maps, since it would bring its own filter back.
                if clerk.is_outdated() {
                    self.await_responses();
                    return Err(clerk.hand_over());
                }
            }
            let head = http::read_head(&mut self.wire.from)?;
            if head == HTTP_2_PREFACE {
                return self.wire.pass_on(&head, Body::Rest);
            }
            self.unanswered -= self.responses.try_iter().count();
            if !self.pass_one(&head, clerk)? {
                return Ok(());
            }
        }
    }

    /// Returns whether another request may follow.
    fn pass_one(&mut self, head: &[u8], clerk: &impl Clerk) -> io::Result<bool> {
        let mut request = Request::parse(head)?;
        match Route::of(&request) {
            Route::Other => self.send(&request, head, request.body)?,
            Route::MayStream => {
                self.send(&request, head, request.body)?;
                if self
                    .await_responses()
                    .is_none_or(|last| last.body == Body::Rest)
                {
                    self.wire.pass_on(b"", Body::Rest)?;
                }
            }
            Route::Create => {
                let body = self.collect(&request)?;
                let body = clerk.amend(&body).unwrap_or(body);
                self.send(&request, &request.with_body(&body), Body::Length(0))?;
            }
            Route::Start(call) => {
                let body = self.collect(&request)?;
                // The request that creates the container may still be under way.
                self.await_responses();
                let own_answer = clerk.start(&call, &mut |id| {
                    request.target = call.target_for(id);
                    let whole = request.with_body(&body);
                    self.send(&request, &whole, Body::Length(0)).ok()?;
                    Some(self.await_responses()?.status)
                });
                if let Some(answer) = own_answer {
                    self.answer(&answer)?;
                    return Ok(!request.is_last());
                }
            }
        }
        Ok(true)
    }

    /// Sends `bytes`, and then `rest` as it comes.
    fn send(&mut self, request: &Request, bytes: &[u8], rest: Body) -> io::Result<()> {
        let _ = self.announce.send(request.method == "HEAD");
        self.unanswered += 1;
        // Docker has a part of this request, so any answer to it must be Docker's.
        self.wire.pass_on(bytes, rest).map_err(io::Error::other)
    }

    fn collect(&mut self, request: &Request) -> io::Result<Vec<u8>> {
        if request.has_header("expect") {
            self.await_responses();
            self.client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        http::collect(request.body, &mut self.wire.from)
    }

    /// Returns the last, or `None` if none was due or Docker has gone.
    fn await_responses(&mut self) -> Option<Response> {
        let mut last = None;
        while self.unanswered > 0 {
            last = Some(self.responses.recv().ok()?);
            self.unanswered -= 1;
        }
        last
    }

    fn answer(&mut self, answer: &Answer) -> io::Result<()> {
        self.await_responses();
        self.client.write_all(&answer.to_bytes())
    }
}
