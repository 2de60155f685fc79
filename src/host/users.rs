//! Users and groups. Whatever goes through NSS can be slow, and is never asked under the lock.

use std::ffi::CString;
use std::fs;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::unistd::{Group, Uid, User, getgrouplist};

use super::read_lossy;
use crate::error::{Cannot, Error, Kind, Result};
use crate::policy::records::Account;
use crate::policy::subuids::Subuids;
use crate::text::{nearest, quoted};

/// An unprivileged uid, with no right to any GPU.
pub const NOBODY: u32 = 65_534;

const MAX_NAME_BYTES: usize = 256;

/// Some NSS modules report "no such name" as an error.
fn answer<T>(result: nix::Result<Option<T>>, name: &str) -> Result<Option<T>> {
    match result {
        Err(Errno::ENOENT | Errno::ESRCH) => Ok(None),
        other => other.cannot(|| format!("look up {}", quoted(name))),
    }
}

fn user(name: &str) -> Result<Option<User>> {
    if name.len() > MAX_NAME_BYTES {
        Ok(None)
    } else {
        answer(User::from_name(name), name)
    }
}

fn account(user: User) -> Account {
    Account {
        uid: user.uid.as_raw(),
        name: user.name,
    }
}

/// `None` if NSS knows no such user, and an error if it could not say.
pub fn find(name: &str) -> Result<Option<Account>> {
    Ok(user(name)?.map(account))
}

/// The user that a person named, or a refusal with a suggestion.
pub fn require(name: &str) -> Result<Account> {
    let by_number = || {
        name.parse()
            .ok()
            .and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?)
            .map(account)
    };
    find(name)?.or_else(by_number).ok_or_else(|| {
        let fix = match nearest(name, local().iter().map(|account| account.name.as_str())) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "use a name that `getent passwd NAME` finds".to_owned(),
        };
        Error::new(
            Kind::UnknownUser,
            format!("there is no user {}", quoted(name)),
        )
        .fix(fix)
    })
}

/// Named by its number if NSS does not know it.
pub fn by_uid(uid: u32) -> Account {
    User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten()
        .map_or_else(
            || Account {
                uid,
                name: uid.to_string(),
            },
            account,
        )
}

/// Whether an account still exists. A right belongs to a uid and a name together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Present,
    /// Its uid is someone else's now.
    Replaced,
    /// It has been deleted, or its directory is down.
    Unknown,
}

pub fn presence(account: &Account) -> Result<Presence> {
    if find(&account.name)?.is_some_and(|found| found.uid == account.uid) {
        return Ok(Presence::Present);
    }
    Ok(
        match answer(User::from_uid(Uid::from_raw(account.uid)), &account.name)? {
            Some(user) if user.name == account.name => Presence::Present,
            Some(_) => Presence::Replaced,
            None => Presence::Unknown,
        },
    )
}

/// The accounts in `/etc/passwd`. Directories are too large to list.
pub fn local() -> Vec<Account> {
    let parse = |line: &str| {
        let [name, _, uid, ..] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Account {
            uid: uid.parse().ok()?,
            name: name.to_owned(),
        })
    };
    read_lossy("/etc/passwd")
        .unwrap_or_default()
        .lines()
        .filter_map(parse)
        .collect()
}

/// An account's shell and home directory.
pub fn shell_and_home(uid: u32) -> Option<(PathBuf, PathBuf)> {
    User::from_uid(Uid::from_raw(uid))
        .ok()?
        .map(|user| (user.shell, user.dir))
}

pub fn primary_gid(name: &str) -> Result<Option<u32>> {
    Ok(user(name)?.map(|user| user.gid.as_raw()))
}

/// A group's id and the members that it lists. Directories often list none.
pub fn group(name: &str) -> Result<Option<(u32, Vec<String>)>> {
    Ok(answer(Group::from_name(name), name)?.map(|group| (group.gid.as_raw(), group.mem)))
}

/// A user and the ids of all of their groups.
pub fn with_groups(name: &str) -> Result<Option<(Account, Vec<u32>)>> {
    let Some(user) = user(name)? else {
        return Ok(None);
    };
    let describe = || format!("list the groups of {}", quoted(name));
    let groups = getgrouplist(
        &CString::new(user.name.as_str()).cannot(describe)?,
        user.gid,
    )
    .cannot(describe)?;
    Ok(Some((
        account(user),
        groups.into_iter().map(|gid| gid.as_raw()).collect(),
    )))
}

pub fn uid_min() -> Option<u32> {
    let text = ["/etc/login.defs", "/usr/etc/login.defs"]
        .into_iter()
        .find_map(|path| read_lossy(path).ok())?;
    text.lines().rev().find_map(
        |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["UID_MIN", value, ..] => value.parse().ok(),
            _ => None,
        },
    )
}

pub fn subuids() -> Vec<Subuids> {
    let parse = |line: &str| {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (first, count): (u32, u32) = (first.parse().ok()?, count.parse().ok()?);
        Some(Subuids {
            owner: owner.to_owned(),
            range: first..=first.checked_add(count.checked_sub(1)?)?,
        })
    };
    read_lossy("/etc/subuid")
        .unwrap_or_default()
        .lines()
        .filter_map(parse)
        .collect()
}

/// Who is at the keyboard: the user who logged in, even under sudo or su.
pub fn operator() -> Account {
    by_uid(login_uid(std::process::id()).unwrap_or_else(|| rustix::process::getuid().as_raw()))
}

/// The uid that a process's session logged in with. Only root can change it.
pub fn login_uid(pid: u32) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/loginuid"))
        .ok()?
        .trim()
        .parse()
        .ok()
        .filter(|&uid| uid != u32::MAX)
}
