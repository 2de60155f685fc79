//! Reading one key's value, with errors that name the key and its line.

use toml::{Spanned, Value};

use crate::error::{Error, Result};
use crate::text::{list, quoted};

/// A key's value and its place in the file, or `None` if the file leaves the key out.
pub type Setting = Option<Spanned<Value>>;

/// Turns offsets in the file into line numbers, without counting from the start each time.
pub struct Lines {
    newlines: Vec<usize>,
}

impl Lines {
    pub fn of(text: &str) -> Self {
        let newlines = text.match_indices('\n').map(|(offset, _)| offset);
        Self {
            newlines: newlines.collect(),
        }
    }

    /// Lines are counted from 1.
    pub fn number_at(&self, offset: usize) -> usize {
        1 + self.newlines.partition_point(|&newline| newline < offset)
    }

    /// Converts a setting, if the file has it.
    pub fn read<T>(
        &self,
        key: &str,
        setting: &Setting,
        convert: fn(&Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(value) = setting else {
            return Ok(None);
        };
        convert(value.get_ref()).map(Some).map_err(|error| {
            let line = self.number_at(value.span().start);
            error.context(format!("line {line}: {key}"))
        })
    }
}

fn wrong_type(value: &Value, wanted: &str) -> Error {
    Error::invalid(format!("expected {wanted}, found {}", value.type_str()))
}

pub fn boolean(value: &Value) -> Result<bool> {
    value
        .as_bool()
        .ok_or_else(|| wrong_type(value, "true or false without quotes"))
}

/// A string, or the digits of a whole number.
pub fn string(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        _ => Err(wrong_type(value, "a string in quotes")),
    }
}

/// An array of strings, or a single one.
pub fn strings(value: &Value) -> Result<Vec<String>> {
    match value {
        Value::Array(items) => items.iter().map(string).collect(),
        _ => Ok(vec![string(value)?]),
    }
}

/// The choice that a string names, in any letter case.
pub fn one_of<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Result<T> {
    let text = string(value)?;
    for (name, choice) in choices {
        if name.eq_ignore_ascii_case(&text) {
            return Ok(*choice);
        }
    }
    let names = list(choices.iter().map(|(name, _)| quoted(name)));
    Err(Error::invalid(format!("{} is not a choice", quoted(&text)))
        .fix(format!("the choices are {names}")))
}
