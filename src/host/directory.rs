//! The questions that the gate asks about accounts, and who answers them.

use std::collections::HashMap;

use crate::error::Result;
use crate::policy::records::Account;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub account: Account,
    pub primary_gid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub gid: u32,
    /// Directories often list none.
    pub members: Vec<String>,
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

/// `None` means that no such name is known, and an error that there was no answer.
pub trait Directory {
    fn user(&self, name: &str) -> Result<Option<User>>;

    fn user_with_uid(&self, uid: u32) -> Result<Option<User>>;

    fn group(&self, name: &str) -> Result<Option<Group>>;

    fn gids_of(&self, user: &User) -> Result<Vec<u32>>;

    fn presence(&self, account: &Account) -> Result<Presence> {
        if self
            .user(&account.name)?
            .is_some_and(|found| found.account.uid == account.uid)
        {
            return Ok(Presence::Present);
        }
        Ok(match self.user_with_uid(account.uid)? {
            Some(user) if user.account.name == account.name => Presence::Present,
            Some(_) => Presence::Replaced,
            None => Presence::Unknown,
        })
    }
}

/// The accounts in the text of `/etc/passwd`.
pub fn parse_passwd(text: &str) -> Vec<User> {
    text.lines().filter_map(parse_user).collect()
}

fn parse_user(line: &str) -> Option<User> {
    let [name, _, uid, gid, ..] = fields(line)?[..] else {
        return None;
    };
    Some(User {
        account: Account {
            uid: uid.parse().ok()?,
            name: name.to_owned(),
        },
        primary_gid: gid.parse().ok()?,
    })
}

fn parse_group(line: &str) -> Option<(String, Group)> {
    let [name, _, gid, members] = fields(line)?[..] else {
        return None;
    };
    let members = members
        .split(',')
        .map(str::trim_start)
        .filter(|name| !name.is_empty());
    Some((
        name.to_owned(),
        Group {
            gid: gid.parse().ok()?,
            members: members.map(str::to_owned).collect(),
        },
    ))
}

/// `None` for a line that the C library would pass over.
fn fields(line: &str) -> Option<Vec<&str>> {
    let line = line.trim_start();
    if line.starts_with(['#', '+', '-']) {
        return None;
    }
    Some(line.split(':').collect())
}

/// Answers from one read of `/etc/passwd` and `/etc/group` where NSS would have answered from them.
///
/// The C library searches those files from the start for each name, so looking up every member of
/// every group through it takes time that grows with the square of their number.
pub struct LocalFirst<'a> {
    users: HashMap<String, User>,
    groups: HashMap<String, Group>,
    rest: &'a dyn Directory,
}

impl<'a> LocalFirst<'a> {
    pub fn new(nsswitch: &str, passwd: &str, group: &str, rest: &'a dyn Directory) -> Self {
        let mut local = Self {
            users: HashMap::new(),
            groups: HashMap::new(),
            rest,
        };
        if files_decide("passwd", nsswitch) {
            for user in parse_passwd(passwd) {
                local.users.entry(user.account.name.clone()).or_insert(user);
            }
        }
        if files_decide("group", nsswitch) {
            for (name, group) in group.lines().filter_map(parse_group) {
                local.groups.entry(name).or_insert(group);
            }
        }
        local
    }
}

/// A database's sources and actions, if exactly one line gives them.
fn sources<'a>(database: &str, nsswitch: &'a str) -> Option<Vec<&'a str>> {
    let mut lines = nsswitch
        .lines()
        .filter_map(|line| line.trim_start().strip_prefix(database)?.strip_prefix(':'));
    let (Some(sources), None) = (lines.next(), lines.next()) else {
        return None;
    };
    Some(sources.split_whitespace().collect())
}

/// Whether `files` is a database's first source, with no action such as `[SUCCESS=merge]` after it.
fn files_decide(database: &str, nsswitch: &str) -> bool {
    match sources(database, nsswitch).as_deref() {
        Some(["files"]) => true,
        Some(["files", next, ..]) => !next.starts_with('['),
        _ => false,
    }
}

/// Whether users may come from somewhere other than `/etc/passwd` and systemd.
pub fn has_remote_users(nsswitch: &str) -> bool {
    let sources = sources("passwd", nsswitch);
    !matches!(sources.as_deref(), Some(["files"] | ["files", "systemd"]))
}

impl Directory for LocalFirst<'_> {
    fn user(&self, name: &str) -> Result<Option<User>> {
        match self.users.get(name) {
            Some(user) => Ok(Some(user.clone())),
            None => self.rest.user(name),
        }
    }

    fn user_with_uid(&self, uid: u32) -> Result<Option<User>> {
        self.rest.user_with_uid(uid)
    }

    fn group(&self, name: &str) -> Result<Option<Group>> {
        match self.groups.get(name) {
            Some(group) => Ok(Some(group.clone())),
            None => self.rest.group(name),
        }
    }

    fn gids_of(&self, user: &User) -> Result<Vec<u32>> {
        self.rest.gids_of(user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::users::Nss;

    #[test]
    fn any_source_that_is_not_known_to_be_local_may_have_more_users() {
        assert!(!has_remote_users("passwd: files systemd\ngroup: files sss"));
        for nsswitch in ["passwd: files systemd sss", "passwd: compat", ""] {
            assert!(has_remote_users(nsswitch), "{nsswitch}");
        }
    }

    #[test]
    fn the_files_answer_only_where_nss_would_ask_them_first_and_stop_there() {
        let passwd = "#root:x:5:5:::\nroot:x:7:7:::\nroot:x:8:8:::\n";
        for (nsswitch, uid) in [
            ("passwd: files sss", 7),
            ("passwd: sss files", 0),
            ("passwd: compat", 0),
            ("passwd: files [SUCCESS=continue] ldap", 0),
            ("#passwd: files", 0),
        ] {
            let root = LocalFirst::new(nsswitch, passwd, "", &Nss).user("root");
            assert_eq!(root.unwrap().unwrap().account.uid, uid, "{nsswitch}");
        }
        let groups = LocalFirst::new("group:\tfiles", "", "lab:x:9:alice,bob\n", &Nss);
        assert_eq!(
            groups.group("lab").unwrap().unwrap().members,
            ["alice", "bob"]
        );
    }
}
