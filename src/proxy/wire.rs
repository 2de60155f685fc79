//! One direction of a connection.

use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{SpliceFlags, splice};

use crate::container::http::{self, Body, Stream};

/// Small, since content that is read ahead must be copied, and the rest need not.
const READ_AHEAD: usize = 1024;

pub struct Wire<'a> {
    pub from: BufReader<&'a UnixStream>,
    to: &'a UnixStream,
    /// What has been taken and not sent. It is sent before anything can block.
    unsent: Vec<u8>,
    /// Content moves through it without being copied.
    pipe: (PipeReader, PipeWriter),
}

impl<'a> Wire<'a> {
    pub fn new(from: &'a UnixStream, to: &'a UnixStream) -> io::Result<Self> {
        Ok(Self {
            from: BufReader::with_capacity(READ_AHEAD, from),
            to,
            unsent: Vec::new(),
            pipe: io::pipe()?,
        })
    }

    /// Sends `head`, and then passes on the body that follows it.
    pub fn pass_on(&mut self, head: &[u8], body: Body) -> io::Result<()> {
        self.unsent.extend(head);
        let walked = http::walk(body, self);
        self.flush().and(walked)
    }

    fn flush(&mut self) -> io::Result<()> {
        let sent = self.to.write_all(&self.unsent);
        self.unsent.clear();
        sent
    }

    /// Passes on that nothing more will come, and later that the sender has gone altogether. A
    /// client ends a container's input with the first, and still reads its output.
    pub fn close(self) {
        let from = self.from.into_inner();
        let _ = from.shutdown(Shutdown::Read);
        let _ = self.to.shutdown(Shutdown::Write);
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(from, PollFlags::empty())], None));
        let _ = self.to.shutdown(Shutdown::Both);
    }
}

impl Stream for Wire<'_> {
    fn line(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        if !self.from.buffer().contains(&b'\n') {
            self.flush()?;
        }
        let line = http::read_line(&mut self.from, limit)?;
        self.unsent.extend(&line);
        Ok(line)
    }

    fn content(&mut self, count: u64) -> io::Result<()> {
        let at_hand = count.min(self.from.buffer().len() as u64);
        self.unsent.extend(&self.from.buffer()[..at_hand as usize]);
        self.from.consume(at_hand as usize);
        let mut left = count - at_hand;
        if left > 0 || self.unsent.len() >= READ_AHEAD {
            self.flush()?;
        }
        let (from, flags) = (*self.from.get_ref(), SpliceFlags::empty());
        let (outlet, inlet) = &self.pipe;
        while left > 0 {
            let most = left.min(1 << 20) as usize;
            let mut in_pipe = retry_on_intr(|| splice(from, None, inlet, None, most, flags))?;
            if in_pipe == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            left -= in_pipe as u64;
            while in_pipe > 0 {
                in_pipe -= retry_on_intr(|| splice(outlet, None, self.to, None, in_pipe, flags))?;
            }
        }
        Ok(())
    }
}
