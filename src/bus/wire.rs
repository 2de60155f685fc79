//! Between our types and the bus's: named errors, option dictionaries and listings.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::Value;
use zbus::{OwnedVariant, Variant};

use crate::error::{Cannot, Error, Kind, Result};
use crate::text::{list, quoted};

pub type Dictionary = HashMap<String, OwnedVariant>;

macro_rules! named_errors {
    ($($kind:ident),*) => {
        /// The message is the error's text, with its fix on further lines.
        #[derive(Debug, zbus::DBusError)]
        #[zbus(prefix = "org.gpugate.Gate1.Error")]
        pub enum BusError {
            $($kind(String)),*
        }

        impl From<Error> for BusError {
            fn from(error: Error) -> Self {
                match error.kind {
                    $(Kind::$kind => Self::$kind(error.to_string())),*
                }
            }
        }

        /// The kind that an error's name stands for, if it is one of ours.
        fn kind_named(name: &str) -> Option<Kind> {
            match name.strip_prefix("org.gpugate.Gate1.Error.")? {
                $(stringify!($kind) => Some(Kind::$kind),)*
                _ => None,
            }
        }
    };
}

named_errors!(
    InvalidArgument,
    UnknownUser,
    UnknownGpu,
    UnknownGrant,
    GpuBusy,
    NotAuthorized,
    LimitExceeded,
    Failed
);

/// One of our errors, as it arrives. Its text is the message, and then the fix on indented lines.
pub fn error_from_bus(name: &str, text: &str) -> Option<Error> {
    let mut lines = text.split("\n  ");
    let error = Error::new(kind_named(name)?, lines.next()?);
    Some(lines.fold(error, Error::add_hint))
}

/// An `a{sv}` of options. An unknown one is refused, since ignoring it could grant the wrong thing.
pub struct Options(Dictionary);

impl Options {
    pub fn new(options: Dictionary, known: &[&str]) -> Result<Self> {
        match options.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => Err(
                Error::invalid(format!("there is no option {}", quoted(key)))
                    .fix(format!("the options are {}", list(known))),
            ),
            None => Ok(Self(options)),
        }
    }

    fn get<T>(
        &self,
        key: &str,
        wanted: &str,
        convert: impl FnOnce(&Variant) -> Option<T>,
    ) -> Result<Option<T>> {
        self.0
            .get(key)
            .map(|value| {
                convert(value)
                    .ok_or_else(|| Error::invalid(format!("the option {key} must be {wanted}")))
            })
            .transpose()
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self
            .get(key, "a boolean", |value| value.try_into().ok())?
            .unwrap_or(false))
    }

    pub fn text(&self, key: &str) -> Result<String> {
        Ok(self
            .get(key, "a string", |value| value.try_into().ok())?
            .unwrap_or_default())
    }

    /// `None` also for an empty one.
    pub fn optional_text(&self, key: &str) -> Result<Option<String>> {
        Ok(Some(self.text(key)?).filter(|text| !text.is_empty()))
    }

    pub fn numbers(&self, key: &str) -> Result<Vec<u64>> {
        let numbers = self.get(key, "an array of the type at", |value| {
            value.try_clone().ok()?.try_into().ok()
        })?;
        Ok(numbers.unwrap_or_default())
    }

    /// Bindings differ in the type that they give a plain number.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a positive integer", |value| {
            match *value {
                Variant::U32(number) => number.try_into().ok(),
                Variant::I32(number) => number.try_into().ok(),
                Variant::U64(number) => number.try_into().ok(),
                Variant::I64(number) => number.try_into().ok(),
                _ => None,
            }
            .filter(|&count| count > 0)
        })
    }
}

/// `aa{sv}` with the keys of the JSON form. A null is left out.
pub fn dictionaries<T: Serialize>(items: &[T]) -> Result<Vec<Dictionary>> {
    let mut dictionaries = Vec::new();
    for item in items {
        let mut owned = Dictionary::new();
        for (key, value) in dictionary(serde_json::to_value(item).cannot(|| "encode a listing")?) {
            owned.insert(key, value.try_into_owned().cannot(|| "encode a listing")?);
        }
        dictionaries.push(owned);
    }
    Ok(dictionaries)
}

fn dictionary(object: Value) -> HashMap<String, Variant<'static>> {
    let Value::Object(fields) = object else {
        return HashMap::new();
    };
    fields
        .into_iter()
        .filter_map(|(key, value)| Some((key, variant(value)?)))
        .collect()
}

fn variant(value: Value) -> Option<Variant<'static>> {
    Some(match value {
        Value::Null => return None,
        Value::Bool(flag) => flag.into(),
        Value::Number(number) => match (number.as_u64(), number.as_i64()) {
            (Some(unsigned), _) => unsigned.into(),
            (None, Some(negative)) => negative.into(),
            (None, None) => number.as_f64()?.into(),
        },
        Value::String(text) => text.into(),
        // An empty list has no type in JSON. Every list that a listing has now is of objects.
        Value::Array(items) if items.iter().all(Value::is_object) => {
            items.into_iter().map(dictionary).collect::<Vec<_>>().into()
        }
        Value::Array(items) => items
            .into_iter()
            .filter_map(variant)
            .collect::<Vec<_>>()
            .into(),
        object => dictionary(object).into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_value_is_lost_on_its_way_to_the_bus() {
        let sent =
            dictionary(json!({ "names": ["a"], "negative": -1, "fraction": 0.5, "count": 1 }));
        assert_eq!(sent["names"], Variant::from(vec![Variant::from("a")]));
        assert_eq!(sent["negative"], Variant::from(-1_i64));
        assert_eq!(sent["fraction"], Variant::from(0.5));
        assert_eq!(sent["count"], Variant::from(1_u64));
    }

    #[test]
    fn an_error_arrives_as_it_was_sent() {
        let sent = Error::new(Kind::GpuBusy, "busy")
            .fix("wait")
            .add_hint("    or paste this");
        let arrived = error_from_bus("org.gpugate.Gate1.Error.GpuBusy", &sent.to_string());
        assert_eq!(arrived, Some(sent));
    }
}
