//! Where each HTTP/1 message begins and ends. Any user of Docker chooses these bytes.
//!
//! The fuzz target compiles this file on its own, so it imports nothing of ours.

use std::io::{self, BufRead, ErrorKind, Read};

/// As in Docker itself.
pub const MAX_HEAD_BYTES: usize = 1 << 20;
pub const MAX_HEADERS: usize = 256;
/// For the line that gives a chunk's size, and for each line of a trailer.
const MAX_LINE_BYTES: usize = 4096;
/// For the bodies that are read whole. The others pass through, and may have any size.
pub const MAX_COLLECTED_BYTES: u64 = 16 << 20;

/// How a client says that it speaks HTTP/2.
pub const HTTP_2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
    /// All that follows on the connection, which from here on is no longer HTTP.
    Rest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub body: Body,
    is_http_1_0: bool,
    headers: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Response {
    pub status: u16,
    pub body: Body,
}

fn bad(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}

fn is_blank(line: &[u8]) -> bool {
    line == b"\r\n" || line == b"\n"
}

pub fn read_line(from: &mut impl BufRead, limit: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(limit as u64).read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") {
        Ok(line)
    } else if line.len() == limit {
        Err(bad("its head, or a line in it, is too long"))
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

/// Reads up to the blank line after the headers, and no further.
pub fn read_head(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let mut has_begun = false;
    loop {
        let line = read_line(from, MAX_HEAD_BYTES - head.len())?;
        head.extend(&line);
        if has_begun && is_blank(&line) {
            return Ok(head);
        }
        has_begun |= !is_blank(&line);
    }
}

/// `None` if the headers do not say.
fn framing(headers: &[httparse::Header]) -> io::Result<Option<Body>> {
    let values = |name: &str| -> Vec<&[u8]> {
        let named = headers
            .iter()
            .filter(|it| it.name.eq_ignore_ascii_case(name));
        named.map(|header| header.value).collect()
    };
    match (
        &values("transfer-encoding")[..],
        &values("content-length")[..],
    ) {
        ([], []) => Ok(None),
        ([coding], _) if coding.eq_ignore_ascii_case(b"chunked") => Ok(Some(Body::Chunked)),
        ([], [length, others @ ..]) if others.iter().all(|other| other == length) => {
            let digits = str::from_utf8(length).ok();
            let digits = digits.filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
            match digits.and_then(|digits| digits.parse().ok()) {
                Some(length) => Ok(Some(Body::Length(length))),
                None => Err(bad("its Content-Length is no number")),
            }
        }
        _ => Err(bad("the length of its body is unclear")),
    }
}

impl Request {
    pub fn parse(head: &[u8]) -> io::Result<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        if parsed.parse(head).map_err(bad)? != httparse::Status::Complete(head.len()) {
            return Err(bad("its head is malformed"));
        }
        let body = framing(parsed.headers)?.unwrap_or(Body::Length(0));
        let is_http_1_0 = parsed.version == Some(0);
        if is_http_1_0 && body == Body::Chunked {
            return Err(bad("HTTP/1.0 has no chunks"));
        }
        let owned = |header: &httparse::Header| (header.name.to_owned(), header.value.to_vec());
        Ok(Self {
            method: parsed.method.unwrap_or_default().to_owned(),
            target: parsed.path.unwrap_or_default().to_owned(),
            body,
            is_http_1_0,
            headers: parsed.headers.iter().map(owned).collect(),
        })
    }

    pub fn has_header(&self, wanted: &str) -> bool {
        let mut names = self.headers.iter().map(|(name, _)| name);
        names.any(|name| name.eq_ignore_ascii_case(wanted))
    }

    /// Whether its client expects the connection to end after the response.
    pub fn is_last(&self) -> bool {
        let says_close = |(name, value): &(String, Vec<u8>)| {
            name.eq_ignore_ascii_case("connection") && value.eq_ignore_ascii_case(b"close")
        };
        self.is_http_1_0 || self.headers.iter().any(says_close)
    }

    /// The whole message, with this body.
    pub fn with_body(&self, body: &[u8]) -> Vec<u8> {
        const REPLACED: [&str; 4] = ["content-length", "transfer-encoding", "trailer", "expect"];
        let minor = u8::from(!self.is_http_1_0);
        let mut bytes = format!("{} {} HTTP/1.{minor}\r\n", self.method, self.target).into_bytes();
        for (name, value) in &self.headers {
            if !REPLACED.contains(&name.to_ascii_lowercase().as_str()) {
                bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
            }
        }
        bytes.extend(format!("Content-Length: {}\r\n\r\n", body.len()).bytes());
        bytes.extend(body);
        bytes
    }
}

impl Response {
    pub fn parse(head: &[u8], is_for_head_request: bool) -> io::Result<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        parsed.parse(head).map_err(bad)?;
        let status = parsed.code.ok_or_else(|| bad("it has no status"))?;
        let body = match status {
            101 => Body::Rest,
            ..200 | 204 | 304 => Body::Length(0),
            _ if is_for_head_request => Body::Length(0),
            _ => framing(parsed.headers)?.unwrap_or(Body::Rest),
        };
        Ok(Self { status, body })
    }

    /// Whether another response to the same request follows.
    pub fn is_interim(self) -> bool {
        self.status < 200 && self.body != Body::Rest
    }
}

/// What [`walk`] takes a body from.
pub trait Stream {
    fn line(&mut self, limit: usize) -> io::Result<Vec<u8>>;

    /// Takes exactly this many bytes of content.
    fn content(&mut self, count: u64) -> io::Result<()>;
}

/// Takes one body, and nothing after it.
pub fn walk(body: Body, stream: &mut impl Stream) -> io::Result<()> {
    match body {
        Body::Length(count) => return stream.content(count),
        Body::Rest => return stream.content(u64::MAX),
        Body::Chunked => {}
    }
    loop {
        match httparse::parse_chunk_size(&stream.line(MAX_LINE_BYTES)?) {
            Ok(httparse::Status::Complete((_, 0))) => break,
            Ok(httparse::Status::Complete((_, size))) => stream.content(size)?,
            _ => return Err(bad("a chunk has no size")),
        }
        if !is_blank(&stream.line(MAX_LINE_BYTES)?) {
            return Err(bad("a chunk is longer than it says"));
        }
    }
    while !is_blank(&stream.line(MAX_LINE_BYTES)?) {}
    Ok(())
}

struct Collector<R> {
    from: R,
    content: Vec<u8>,
}

impl<R: BufRead> Stream for Collector<R> {
    fn line(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        read_line(&mut self.from, limit)
    }

    fn content(&mut self, count: u64) -> io::Result<()> {
        if count > MAX_COLLECTED_BYTES - self.content.len() as u64 {
            return Err(bad("its body is over 16 MiB"));
        }
        let mut part = (&mut self.from).take(count);
        if part.read_to_end(&mut self.content)? as u64 != count {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

/// The content of one body, without its framing.
pub fn collect(body: Body, from: impl BufRead) -> io::Result<Vec<u8>> {
    let content = Vec::new();
    let mut collector = Collector { from, content };
    walk(body, &mut collector)?;
    Ok(collector.content)
}

/// Reads requests from any bytes. It panics unless each is read the same after being written anew,
/// since Docker must see the request that we have judged.
#[cfg(any(test, fuzzing))]
pub fn check_round_trip(mut bytes: &[u8]) -> io::Result<()> {
    loop {
        let request = Request::parse(&read_head(&mut bytes)?)?;
        let content = collect(request.body, &mut bytes)?;
        let written = request.with_body(&content);
        let mut rest = written.as_slice();
        // Written anew, it may have one header more than the limit.
        if request.headers.len() < MAX_HEADERS {
            let again = Request::parse(&read_head(&mut rest).unwrap()).unwrap();
            assert_eq!(collect(again.body, &mut rest).unwrap(), content);
            assert_eq!(
                (again.method, again.target),
                (request.method, request.target)
            );
            assert!(rest.is_empty());
        }
    }
}
