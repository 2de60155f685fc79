//! One D-Bus call over a blocking socket.
//!
//! zbus builds and reads the messages, but its connection is not used: that needs a runtime, which
//! would leave descriptors and perhaps a thread in sshd. This leaves nothing, and since it sends
//! the handshake and the call together, it costs one round trip.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use zbus::Message;
use zbus::message::{PrimaryHeader, Type};

/// The bus takes our identity from the socket.
const HANDSHAKE: &[u8] = b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n";
/// The most that is read from the bus, which is far more than any real reply.
const MAX_BYTES: u64 = 1 << 16;

/// Returns the daemon's notice, or fails once `timeout` has passed.
pub fn login(bus: &Path, user: &str, terminal: bool, timeout: Duration) -> io::Result<String> {
    let socket = Socket::connect(bus, Instant::now() + timeout)?;
    let hello = Message::method_call("/org/freedesktop/DBus", "Hello")
        .destination("org.freedesktop.DBus")
        .interface("org.freedesktop.DBus")
        .build(&())
        .map_err(io::Error::other)?;
    let login = Message::method_call("/org/gpugate/Gate1", "Login")
        .destination("org.gpugate.Gate1")
        .interface("org.gpugate.Gate1.Internal")
        .build(&(user, terminal))
        .map_err(io::Error::other)?;
    socket.send(&[HANDSHAKE, hello.data().bytes(), login.data().bytes()].concat())?;

    let mut incoming = BufReader::new(socket.take(MAX_BYTES));
    for expected in ["DATA", "OK "] {
        let mut line = String::new();
        incoming.read_line(&mut line)?;
        if !line.starts_with(expected) {
            return Err(ErrorKind::PermissionDenied.into());
        }
    }
    loop {
        let message = read_message(&mut incoming)?;
        // The bus lets through no reply but that of the one who was called.
        let answers_us =
            message.header().reply_serial() == Some(login.primary_header().serial_num());
        match message.message_type() {
            Type::MethodReturn if answers_us => {
                return message.body().deserialize().map_err(io::Error::other);
            }
            Type::Error if answers_us => return Err(ErrorKind::ConnectionRefused.into()),
            _ => {}
        }
    }
}

fn read_message(incoming: &mut impl Read) -> io::Result<Message> {
    let mut bytes = vec![0; 16];
    incoming.read_exact(&mut bytes)?;
    let (_, length) = PrimaryHeader::parse_with_len(&bytes).map_err(io::Error::other)?;
    incoming.take(length as u64 - 16).read_to_end(&mut bytes)?;
    Message::from_parts(bytes, &mut Vec::new()).map_err(io::Error::other)
}

/// A socket on which nothing waits beyond one deadline.
struct Socket {
    fd: OwnedFd,
    deadline: Instant,
}

impl Socket {
    fn connect(path: &Path, deadline: Instant) -> io::Result<Self> {
        let socket = Self {
            fd: net::socket_with(
                AddressFamily::UNIX,
                SocketType::STREAM,
                SocketFlags::CLOEXEC,
                None,
            )?,
            deadline,
        };
        let address = SocketAddrUnix::new(path)?;
        // Once the queue of a frozen bus is full, even this waits.
        socket.before_deadline(Timeout::Send, || net::connect(&socket.fd, &address))?;
        Ok(socket)
    }

    fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            // SIGPIPE would kill the program that we are a guest in.
            let sent = self.before_deadline(Timeout::Send, || {
                net::send(&self.fd, bytes, SendFlags::NOSIGNAL)
            })?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    fn before_deadline<T>(
        &self,
        kind: Timeout,
        mut operation: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(ErrorKind::TimedOut.into());
            }
            set_socket_timeout(&self.fd, kind, Some(left))?;
            match operation() {
                Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.before_deadline(Timeout::Recv, || rustix::io::read(&self.fd, &mut *buffer))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixListener;

    use super::*;

    fn bus() -> (tempfile::TempDir, std::path::PathBuf, UnixListener) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("bus");
        let listener = UnixListener::bind(&path).unwrap();
        (directory, path, listener)
    }

    #[test]
    fn the_notice_is_the_reply_to_the_login_and_no_other_message() {
        let (_directory, path, listener) = bus();
        std::thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            client.read_exact(&mut [0; HANDSHAKE.len()]).unwrap();
            client.write_all(b"DATA\r\nOK 1234\r\n").unwrap();
            for _ in ["Hello", "Login"] {
                let call = read_message(&mut client).unwrap();
                let text = format!("{:?}", call.body().deserialize::<(String, bool)>().ok());
                client
                    .write_all(
                        Message::method_return(&call.header())
                            .build(&text)
                            .unwrap()
                            .data()
                            .bytes(),
                    )
                    .unwrap();
            }
        });
        assert_eq!(
            login(&path, "alice", true, Duration::from_secs(60)).unwrap(),
            "Some((\"alice\", true))"
        );
    }

    #[test]
    fn no_cut_or_changed_byte_makes_the_reader_panic() {
        let call = Message::method_call("/a", "B")
            .build(&("alice", true))
            .unwrap();
        let bytes = call.data().bytes();
        for at in 0..bytes.len() {
            assert!(read_message(&mut &bytes[..at]).is_err(), "cut at {at}");
            for value in 0..=255 {
                let changed = [&bytes[..at], &[value], &bytes[at + 1..]].concat();
                assert!(read_message(&mut &changed[..]).is_ok() || value != bytes[at]);
            }
        }
    }

    #[test]
    fn a_bus_that_never_answers_is_given_up() {
        let (_directory, path, _listener) = bus();
        assert_eq!(
            login(&path, "alice", true, Duration::from_millis(20))
                .unwrap_err()
                .kind(),
            ErrorKind::TimedOut
        );
    }
}
