//! Typed access to a TOML document, with errors that carry their line.
//!
//! serde's derive would do, but it can neither ignore letter case nor take its keys at run time.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};
use crate::text::{list, nearest, printable, quoted};

fn line_at(text: &str, offset: usize) -> usize {
    1 + text
        .bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
}

pub fn parse(text: &str) -> Result<DeTable<'_>> {
    DeTable::parse(text)
        .map(Spanned::into_inner)
        .map_err(|error| {
            let line = line_at(text, error.span().map_or(0, |span| span.start));
            let found = text.lines().nth(line - 1).unwrap_or_default().trim();
            let fix = if found.contains(['“', '”', '‘', '’']) {
                "replace the curly quotes with straight ones".to_owned()
            } else if found.contains('\u{a0}') {
                "replace the no-break space in this line with a plain one".to_owned()
            } else {
                format!(
                    "this is not TOML: {}",
                    crate::text::shorten(&printable(found), 80)
                )
            };
            Error::invalid(format!(
                "line {line}: {}",
                printable(error.message().trim())
            ))
            .fix(fix)
        })
}

#[derive(Clone, Copy)]
pub struct Value<'a>(&'a DeValue<'a>);

impl Value<'_> {
    fn mismatch(self, wanted: &str) -> Error {
        Error::invalid(format!("expected {wanted}, found {}", self.0.type_str()))
    }

    pub fn boolean(self) -> Result<bool> {
        self.0
            .as_bool()
            .ok_or_else(|| self.mismatch("true or false without quotes"))
    }

    /// A string, or a number as it was written.
    pub fn text(self) -> Result<String> {
        match self.0 {
            DeValue::String(text) => Ok(text.trim().to_owned()),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str().to_owned()),
            _ => Err(self.mismatch("a string in quotes")),
        }
    }

    /// An array of strings, or a single one.
    pub fn texts(self) -> Result<Vec<String>> {
        match self.0 {
            DeValue::Array(items) => items
                .iter()
                .map(|item| Value(item.get_ref()).text())
                .collect(),
            _ => Ok(vec![self.text()?]),
        }
    }

    pub fn one_of<T, const N: usize>(self, choices: [(&str, T); N]) -> Result<T> {
        let text = self.text()?;
        let fix = format!(
            "the choices are {}",
            list(choices.iter().map(|(name, _)| quoted(name)))
        );
        let chosen = choices
            .into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&text));
        chosen
            .map(|(_, choice)| choice)
            .ok_or_else(|| Error::invalid(format!("{} is not a choice", quoted(&text))).fix(fix))
    }
}

/// A table whose keys are all known.
pub struct Table<'a> {
    pub line: usize,
    text: &'a str,
    entries: Vec<(String, &'a Spanned<DeValue<'a>>)>,
}

impl<'a> Table<'a> {
    pub fn top(document: &'a DeTable<'a>, text: &'a str, keys: &[&str]) -> Result<Self> {
        let mut table = Self {
            line: 1,
            text,
            entries: Vec::new(),
        };
        for (key, value) in document {
            let name = key.get_ref().to_lowercase();
            let refuse = |why| {
                Error::invalid(format!(
                    "line {}: {why} key {}",
                    line_at(text, key.span().start),
                    quoted(key.get_ref())
                ))
            };
            if !keys.contains(&name.as_str()) {
                let fix = match nearest(&name, keys.iter().copied()) {
                    Some(meant) => format!("did you mean \"{meant}\"?"),
                    None => format!("the keys at this place are {}", list(keys)),
                };
                return Err(refuse("unknown").fix(fix));
            }
            // Arrays of tables that differ in case alone are one array.
            if table.all(&name).any(|other| {
                !(other.get_ref().is_array() && value.get_ref().is_array() && name == "access")
            }) {
                return Err(refuse("repeated").fix("keep one of the two"));
            }
            table.entries.push((name, value));
        }
        Ok(table)
    }

    fn all(&self, key: &str) -> impl Iterator<Item = &'a Spanned<DeValue<'a>>> {
        self.entries
            .iter()
            .filter(move |(name, _)| name == key)
            .map(|(_, value)| *value)
    }

    fn at(&self, key: &str, value: &Spanned<DeValue>, error: Error) -> Error {
        error.context(format!(
            "line {}: {key}",
            line_at(self.text, value.span().start)
        ))
    }

    /// Overwrites `target` if `key` is present.
    pub fn read<T>(
        &self,
        key: &str,
        target: &mut T,
        convert: impl FnOnce(Value<'a>) -> Result<T>,
    ) -> Result<()> {
        if let Some(value) = self.all(key).next() {
            *target =
                convert(Value(value.get_ref())).map_err(|error| self.at(key, value, error))?;
        }
        Ok(())
    }

    fn nested(&self, key: &str, value: &'a Spanned<DeValue<'a>>, keys: &[&str]) -> Result<Self> {
        let Some(table) = value.get_ref().as_table() else {
            return Err(self.at(key, value, Value(value.get_ref()).mismatch("a table")));
        };
        Ok(Self {
            line: line_at(self.text, value.span().start),
            ..Self::top(table, self.text, keys)?
        })
    }

    /// `[key]`, which is empty if it is absent.
    pub fn table(&self, key: &str, keys: &[&str]) -> Result<Self> {
        match self.all(key).next() {
            Some(value) => self.nested(key, value, keys),
            None => Ok(Self {
                entries: Vec::new(),
                ..*self
            }),
        }
    }

    /// Each `[[key]]`, in the order of the file.
    pub fn tables(&self, key: &str, keys: &[&str]) -> Result<Vec<Self>> {
        let items = self.all(key).flat_map(|value| match value.get_ref() {
            DeValue::Array(items) => items.iter().collect(),
            _ => vec![value],
        });
        let mut tables = items
            .map(|item| self.nested(key, item, keys))
            .collect::<Result<Vec<_>>>()?;
        tables.sort_by_key(|table| table.line);
        Ok(tables)
    }
}
