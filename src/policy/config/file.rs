//! The config file's tables and keys, as serde reads them. `value` then reads each key's value.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::{DeArray, DeString, DeTable, DeValue};

use super::value::{Lines, Setting};
use crate::error::{Error, Result};
use crate::text::{list, nearest, printable, quoted, shorten};

const RULE_LISTS: [&str; 2] = ["access", "borrow"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub mode: Setting,
    pub allow_system_users: Setting,
    pub gate_amd_gpus: Setting,
    pub access: Vec<Spanned<Table<AccessKeys>>>,
    pub borrow: Vec<Spanned<Table<BorrowKeys>>>,
    pub idle: Table<IdleKeys>,
    pub notify: Table<NotifyKeys>,
    pub jobs: Table<JobsKeys>,
    pub logins: Table<LoginsKeys>,
    pub grants: Table<GrantsKeys>,
    pub docker: Table<DockerKeys>,
    pub slurm: Table<SlurmKeys>,
    pub htcondor: Table<SchedulerKeys>,
    pub pbs: Table<SchedulerKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccessKeys {
    pub users: Setting,
    pub groups: Setting,
    pub cgroups: Setting,
    pub containers: Setting,
    pub gpus: Setting,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BorrowKeys {
    pub users: Setting,
    pub groups: Setting,
    pub gpus: Setting,
    pub max_gpus: Setting,
    pub max_duration: Setting,
    pub hours_per_week: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdleKeys {
    pub release_unused_after: Setting,
    pub warn_after: Setting,
    pub end_after: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NotifyKeys {
    pub command: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobsKeys {
    pub visible_devices: Setting,
    pub on_conflict: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoginsKeys {
    pub share_job_gpus: Setting,
    pub message: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantsKeys {
    pub max_duration: Setting,
    pub on_expiry: Setting,
    pub grace: Setting,
    pub open_counts_as_use: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DockerKeys {
    pub follow_caller: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlurmKeys {
    pub enforced_by: Setting,
    pub conf: Setting,
    pub reserve_options: Setting,
    pub wired_by_site: Setting,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SchedulerKeys {
    pub enforced_by: Setting,
}

/// A struct that must be written as a table. On its own, serde would also fill one from an array.
#[derive(Default)]
pub struct Table<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TableVisitor<T> {
    type Value = Table<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(Table)
    }
}

impl File {
    pub fn parse(text: &str, lines: &Lines) -> Result<Self> {
        let mut document =
            DeTable::parse(text).map_err(|error| syntax_error(&error, text, lines))?;
        normalize_table(document.get_mut(), lines)?;
        for name in RULE_LISTS {
            if let Some(rules) = document.get_mut().get_mut(name) {
                wrap_in_array(rules);
            }
        }
        let mut file = Self::deserialize(toml::Deserializer::from(document))
            .map_err(|error| shape_error(&error, lines))?;
        file.access.sort_by_key(|rule| rule.span().start);
        file.borrow.sort_by_key(|rule| rule.span().start);
        Ok(file)
    }
}

/// Puts every key in lower case, since serde compares keys exactly.
fn normalize_table(table: &mut DeTable, lines: &Lines) -> Result<()> {
    for (key, mut value) in std::mem::take(table) {
        normalize_value(&mut value, lines)?;
        let name = key.get_ref().to_lowercase();
        let Some(earlier) = table.get_mut(name.as_str()) else {
            table.insert(Spanned::new(key.span(), DeString::Owned(name)), value);
            continue;
        };
        match (earlier.get_mut(), value.into_inner()) {
            // `[[access]]` and `[[Access]]` are one list of rules.
            (DeValue::Array(rules), DeValue::Array(more))
                if RULE_LISTS.contains(&name.as_str()) =>
            {
                for rule in more {
                    rules.push(rule);
                }
            }
            _ => {
                let line = lines.number_at(key.span().start);
                let message = format!("line {line}: repeated key {}", quoted(key.get_ref()));
                return Err(Error::invalid(message).fix("keep one of the two"));
            }
        }
    }
    Ok(())
}

fn normalize_value(value: &mut Spanned<DeValue>, lines: &Lines) -> Result<()> {
    let start = value.span().start;
    match value.get_mut() {
        DeValue::Table(table) => normalize_table(table, lines)?,
        DeValue::Array(items) => {
            for item in items.iter_mut() {
                normalize_value(item, lines)?;
            }
        }
        // serde would read `gpus = 0b11`, which looks like a mask, as GPU 3.
        DeValue::Integer(number) if number.radix() != 10 => {
            let line = lines.number_at(start);
            return Err(
                Error::invalid(format!("line {line}: {number} is not decimal"))
                    .fix("write a decimal number, or a string in quotes"),
            );
        }
        _ => {}
    }
    Ok(())
}

/// Makes a lone `[access]` a list of one rule.
fn wrap_in_array(value: &mut Spanned<DeValue>) {
    if !value.get_ref().is_array() {
        let mut array = DeArray::new();
        array.push(value.clone());
        *value.get_mut() = DeValue::Array(array);
    }
}

fn line_of(error: &toml::de::Error, lines: &Lines) -> usize {
    lines.number_at(error.span().map_or(0, |span| span.start))
}

/// For text that is not TOML.
fn syntax_error(error: &toml::de::Error, text: &str, lines: &Lines) -> Error {
    let line = line_of(error, lines);
    let found = text.lines().nth(line - 1).unwrap_or_default().trim();
    let fix = if found.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones".to_owned()
    } else if found.contains('\u{a0}') {
        "replace the no-break space in this line with a plain one".to_owned()
    } else {
        format!("this is not TOML: {}", shorten(&printable(found), 80))
    };
    let message = printable(error.message().trim());
    Error::invalid(format!("line {line}: {message}")).fix(fix)
}

/// For TOML whose tables and keys are not those of [`File`].
fn shape_error(error: &toml::de::Error, lines: &Lines) -> Error {
    let line = line_of(error, lines);
    let Some((key, known)) = unknown_key(error.message()) else {
        let message = shorten(&printable(error.message().trim()), 200);
        return Error::invalid(format!("line {line}: {message}"))
            .fix("compare it with /usr/share/gpu-gate/config.toml");
    };
    let fix = match nearest(key, known.iter().copied()) {
        Some(meant) => format!("did you mean \"{meant}\"?"),
        None => format!("the keys at this place are {}", list(known)),
    };
    Error::invalid(format!("line {line}: unknown key {}", quoted(key))).fix(fix)
}

/// An unknown key and the known ones. serde gives them only as text, in the form
/// ``unknown field `a`, expected `b` or `c` ``.
fn unknown_key(message: &str) -> Option<(&str, Vec<&str>)> {
    let (key, expected) = message
        .strip_prefix("unknown field `")?
        .rsplit_once("`, expected ")?;
    Some((key, expected.split('`').skip(1).step_by(2).collect()))
}
