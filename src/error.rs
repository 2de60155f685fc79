//! The one error type: what failed, on what, and what to do about it.

use std::fmt::{self, Display};

use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of a failure. Each is a named error on D-Bus, and has the same name in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    InvalidArgument,
    UnknownUser,
    UnknownGpu,
    UnknownGrant,
    GpuBusy,
    NotAuthorized,
    LimitExceeded,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    pub fix: Option<String>,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            fix: None,
        }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Kind::Failed, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::InvalidArgument, message)
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    /// Adds a line to the fix.
    pub fn add_hint(self, line: impl Into<String>) -> Self {
        let line = line.into();
        let fix = match &self.fix {
            Some(earlier) => format!("{earlier}\n{line}"),
            None => line,
        };
        self.fix(fix)
    }

    /// Puts the operation or the place in front of the message.
    pub fn context(self, operation: impl Display) -> Self {
        Self {
            message: format!("{operation}: {}", self.message),
            ..self
        }
    }
}

impl std::error::Error for Error {}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(fix) = &self.fix {
            for line in fix.lines() {
                write!(f, "\n  {line}")?;
            }
        }
        Ok(())
    }
}

/// Names the operation that met another crate's error: `read(path).cannot(|| "read the file")`.
pub trait Cannot<T> {
    fn cannot<S: Display>(self, operation: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: std::error::Error> Cannot<T> for std::result::Result<T, E> {
    fn cannot<S: Display>(self, operation: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| Error::failed(with_causes(format!("cannot {}", operation()), &error)))
    }
}

/// Appends an error and each of its sources. Many errors repeat their source, which is said once.
fn with_causes(mut message: String, error: &dyn std::error::Error) -> String {
    let mut next = Some(error);
    while let Some(cause) = next {
        let text = cause.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
        next = cause.source();
    }
    message
}
