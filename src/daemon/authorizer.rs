//! Who is calling, whether they may, and keeping any one user from taking up the daemon.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use zbus::Connection;
use zbus::fdo::{self, ConnectionCredentials};
use zbus::message::{Flags, Header};
use zbus_polkit::policykit1::{AuthorityProxy, CheckAuthorizationFlags, Subject};

use crate::bus::TOO_MANY_CALLS;
use crate::error::{Cannot, Error, Kind, Result};
use crate::host::lock;

const MANAGE: &str = "org.gpugate.Gate1.manage";
const BORROW: &str = "org.gpugate.Gate1.borrow";
/// Calls in progress. root has no limit.
const CALLS_PER_USER: usize = 64;
const CALLS_IN_ALL: usize = 256;
const REMEMBERED: usize = 64;

#[derive(Clone, Copy)]
struct Peer {
    uid: u32,
    pid: u32,
}

#[derive(Default)]
pub struct Authorizer {
    /// The bus never reuses a name, so this cannot go stale. It makes a flood cheap to refuse.
    known: Mutex<VecDeque<(String, Peer)>>,
    in_progress: Mutex<HashMap<u32, usize>>,
}

/// A call in progress.
pub struct Call<'a> {
    pub uid: u32,
    pub pid: u32,
    authorizer: &'a Authorizer,
}

impl Authorizer {
    async fn identify(&self, bus: &Connection, header: &Header<'_>) -> Result<Peer> {
        let sender = header
            .sender()
            .ok_or_else(|| Error::failed("the call has no sender"))?
            .as_str();
        if let Some((_, peer)) = lock(&self.known).iter().find(|(name, _)| name == sender) {
            return Ok(*peer);
        }
        let driver = Some("org.freedesktop.DBus");
        let reply = bus
            .call_method(
                driver,
                "/org/freedesktop/DBus",
                driver,
                "GetConnectionCredentials",
                &sender,
            )
            .await;
        let credentials: ConnectionCredentials = reply
            .and_then(|reply| reply.body().deserialize())
            .cannot(|| "identify the caller")?;
        let (uid, pid) = credentials
            .unix_user_id()
            .zip(credentials.process_id())
            .ok_or_else(|| Error::failed("the bus does not know the caller"))?;
        let mut known = lock(&self.known);
        known.push_front((sender.to_owned(), Peer { uid, pid }));
        known.truncate(REMEMBERED);
        Ok(Peer { uid, pid })
    }

    pub async fn anyone(&self, bus: &Connection, header: &Header<'_>) -> Result<Call<'_>> {
        let Peer { uid, pid } = self.identify(bus, header).await?;
        let mut in_progress = lock(&self.in_progress);
        let others: usize = in_progress
            .iter()
            .filter(|(uid, _)| **uid != 0)
            .map(|(_, count)| count)
            .sum();
        if uid != 0
            && (others >= CALLS_IN_ALL
                || in_progress
                    .get(&uid)
                    .is_some_and(|&count| count >= CALLS_PER_USER))
        {
            return Err(Error::new(Kind::LimitExceeded, TOO_MANY_CALLS)
                .fix("wait for the earlier ones to return"));
        }
        *in_progress.entry(uid).or_default() += 1;
        Ok(Call {
            uid,
            pid,
            authorizer: self,
        })
    }

    pub async fn root(&self, bus: &Connection, header: &Header<'_>) -> Result<Call<'_>> {
        let call = self.anyone(bus, header).await?;
        if call.uid != 0 {
            return Err(Error::new(Kind::NotAuthorized, "only root may call this"));
        }
        Ok(call)
    }

    /// root is decided here, since a server may have no polkit.
    pub async fn admin(&self, bus: &Connection, header: &Header<'_>) -> Result<Call<'_>> {
        let call = self.anyone(bus, header).await?;
        if call.uid == 0 {
            return Ok(call);
        }
        let refuse = |why: String| {
            Error::new(Kind::NotAuthorized, why)
                .fix("use sudo, or ask an admin to add you to the group gpu-admins")
        };
        match ask_polkit(bus, header, MANAGE, &HashMap::new()).await {
            Ok(true) => Ok(call),
            Ok(false) => Err(refuse(
                "not authorized: only root and members of gpu-admins may grant, drain or reclaim GPUs"
                    .to_owned(),
            )),
            Err(error) => Err(refuse(format!(
                "not authorized: polkit did not answer ({error})"
            ))),
        }
    }

    /// The config says who may borrow. polkit, where there is one, may narrow that.
    pub async fn borrower(
        &self,
        bus: &Connection,
        header: &Header<'_>,
        details: &[(&str, String)],
    ) -> Result<Call<'_>> {
        let call = self.anyone(bus, header).await?;
        let details = details
            .iter()
            .map(|(key, value)| (*key, value.as_str()))
            .collect();
        match ask_polkit(bus, header, BORROW, &details).await {
            Ok(true) => Ok(call),
            Err(zbus::Error::FDO(error)) if matches!(*error, fdo::Error::ServiceUnknown(_)) => {
                Ok(call)
            }
            Ok(false) => Err(Error::new(
                Kind::NotAuthorized,
                "not authorized: a polkit rule of this site refuses that request",
            )
            .fix("ask an admin")),
            Err(error) => Err(Error::failed(format!("polkit did not answer ({error})"))
                .fix("ask an admin to see `systemctl status polkit`")),
        }
    }
}

async fn ask_polkit(
    bus: &Connection,
    header: &Header<'_>,
    action: &str,
    details: &HashMap<&str, &str>,
) -> zbus::Result<bool> {
    let subject = Subject::new_for_message_header(header)
        .map_err(|error| zbus::Error::Failure(error.to_string()))?;
    let may_ask = header
        .primary()
        .flags()
        .contains(Flags::ALLOW_INTERACTIVE_AUTH);
    let flags = if may_ask {
        CheckAuthorizationFlags::ALLOW_USER_INTERACTION
    } else {
        CheckAuthorizationFlags::empty()
    };
    let authority = AuthorityProxy::new(bus).await?;
    let answer = authority
        .check_authorization(&subject, action, details, flags, "")
        .await?;
    Ok(answer.is_authorized)
}

impl Call<'_> {
    /// The person behind the call: under sudo, the one who logged in.
    pub fn person(&self) -> u32 {
        if self.uid == 0 {
            crate::host::users::login_uid(self.pid).unwrap_or(0)
        } else {
            self.uid
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        lock(&self.authorizer.in_progress).retain(|&uid, count| {
            *count -= usize::from(uid == self.uid);
            *count > 0
        });
    }
}
