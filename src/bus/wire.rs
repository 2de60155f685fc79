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
        pub fn kind_named(name: &str) -> Option<Kind> {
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
    let own = |(key, value): (String, Variant)| {
        Ok((key, value.try_into_owned().cannot(|| "encode a listing")?))
    };
    items
        .iter()
        .map(|item| {
            dictionary(serde_json::to_value(item).cannot(|| "encode a listing")?)
                .into_iter()
                .map(own)
                .collect()
        })
        .collect()
}

fn dictionary(object: Value) -> HashMap<String, Variant<'static>> {
    let Value::Object(fields) = object else {
        return HashMap::new();
    };
    let convert = |value| match value {
        Value::Null => None,
        Value::Bool(flag) => Some(Variant::from(flag)),
        Value::Number(number) => number.as_u64().map(Variant::from),
        Value::String(text) => Some(Variant::from(text)),
        Value::Array(items) => Some(Variant::from(
            items.into_iter().map(dictionary).collect::<Vec<_>>(),
        )),
        object => Some(Variant::from(dictionary(object))),
    };
    fields
        .into_iter()
        .filter_map(|(key, value)| Some((key, convert(value)?)))
        .collect()
}
