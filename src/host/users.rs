//! Users and groups. Whatever goes through NSS can be slow, and is never asked under the lock.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::unistd::{Group, Uid, User, getgrouplist};

use super::directory::{self, Directory, parse_passwd};
use super::read_lossy;
use crate::error::{Cannot, Error, Kind, Result};
use crate::policy::records::Account;
use crate::policy::subuids::Subuids;
use crate::text::{nearest, quoted};

const MAX_NAME_BYTES: usize = 256;
const FIRST_REGULAR_GID: u32 = 1000;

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

/// The accounts in `/etc/passwd`, for advice. Directories are too large to list.
pub fn local() -> Vec<Account> {
    let users = parse_passwd(&read_lossy("/etc/passwd").unwrap_or_default());
    users.into_iter().map(|user| user.account).collect()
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

/// The groups that say who someone works with: their primary group and any others from gid 1000 up,
/// but not one that only bears their own name.
pub fn people_groups_of(account: &Account) -> Result<Vec<String>> {
    let user = Nss.user(&account.name)?;
    let Some(user) = user.filter(|user| user.account == *account) else {
        return Ok(Vec::new());
    };
    let mut names = Vec::new();
    for gid in BTreeSet::from_iter(Nss.gids_of(&user)?) {
        if gid >= FIRST_REGULAR_GID || gid == user.primary_gid {
            let group = answer(Group::from_gid(gid.into()), &gid.to_string())?;
            names.push(group.map_or_else(|| gid.to_string(), |group| group.name));
        }
    }
    names.retain(|name| *name != account.name);
    Ok(names)
}

/// The host's own name service.
pub struct Nss;

fn with_gid(user: User) -> directory::User {
    directory::User {
        primary_gid: user.gid.as_raw(),
        account: account(user),
    }
}

impl Directory for Nss {
    fn user(&self, name: &str) -> Result<Option<directory::User>> {
        Ok(user(name)?.map(with_gid))
    }

    fn user_with_uid(&self, uid: u32) -> Result<Option<directory::User>> {
        Ok(answer(User::from_uid(Uid::from_raw(uid)), &uid.to_string())?.map(with_gid))
    }

    fn group(&self, name: &str) -> Result<Option<directory::Group>> {
        Ok(group(name)?.map(|(gid, members)| directory::Group { gid, members }))
    }

    fn gids_of(&self, user: &directory::User) -> Result<Vec<u32>> {
        let name = &user.account.name;
        let describe = || format!("list the groups of {}", quoted(name));
        let c_name = CString::new(name.as_str()).cannot(describe)?;
        let groups = getgrouplist(&c_name, user.primary_gid.into()).cannot(describe)?;
        Ok(groups.into_iter().map(|gid| gid.as_raw()).collect())
    }
}

/// `UID_MIN` in the text of login.defs.
pub fn parse_uid_min(text: &str) -> Option<u32> {
    text.lines().rev().find_map(
        |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["UID_MIN", value, ..] => value.parse().ok(),
            _ => None,
        },
    )
}

/// The lines in the text of `/etc/subuid`.
pub fn parse_subuids(text: &str) -> Vec<Subuids> {
    text.lines().filter_map(parse_subuid_line).collect()
}

fn parse_subuid_line(line: &str) -> Option<Subuids> {
    let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let first: u32 = first.parse().ok()?;
    let last = first.checked_add(count.parse::<u32>().ok()?.checked_sub(1)?)?;
    Some(Subuids {
        owner: owner.to_owned(),
        range: first..=last,
    })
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
