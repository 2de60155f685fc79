//! Which of Docker's calls a request is.

use crate::container::http::Request;

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Create,
    Start(StartCall),
    /// Docker may answer by taking the connection over for a stream.
    MayStream,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct StartCall {
    /// As it stands in the URL.
    pub name: String,
    pub is_restart: bool,
    /// The parts of the target before and after the name.
    around: [String; 2],
}

impl StartCall {
    pub fn target_for(&self, id: &str) -> String {
        self.around.join(id)
    }
}

/// The path without a host and a version in front, or a query behind.
fn path_of(target: &str) -> &str {
    let mut path = target.split('?').next().unwrap_or_default();
    if !path.starts_with('/')
        && let Some((_, rest)) = path.split_once("://")
    {
        path = rest.find('/').map_or("", |at| &rest[at..]);
    }
    if let Some(rest) = path.strip_prefix("/v") {
        let after = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        if after.starts_with('/') {
            path = after;
        }
    }
    path
}

impl Route {
    pub fn of(request: &Request) -> Self {
        let target = request.target.as_str();
        let path = path_of(target);
        let call = path.strip_prefix("/containers/");
        if request.method == "POST" {
            if call == Some("create") {
                return Self::Create;
            }
            if let Some((name, verb @ ("start" | "restart"))) =
                call.and_then(|call| call.rsplit_once('/'))
            {
                let end = target.find('?').unwrap_or(target.len()) - verb.len() - "/".len();
                return Self::Start(StartCall {
                    name: name.to_owned(),
                    is_restart: verb == "restart",
                    around: [&target[..end - name.len()], &target[end..]].map(str::to_owned),
                });
            }
        }
        // Without an Upgrade header, Docker answers these two with 200 and streams all the same.
        let is_exec = path.starts_with("/exec/") && path.ends_with("/start");
        if request.has_header("upgrade") || path.ends_with("/attach") || is_exec {
            Self::MayStream
        } else {
            Self::Other
        }
    }
}
