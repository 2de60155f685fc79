//! Reading a config file.

use std::path::Path;

use crate::error::{Error, Result};
use crate::policy::config::{self, Config};
use crate::policy::world::World;
use crate::store::{CONFIG, Store};

/// A config file that has been read and is valid.
pub struct ConfigFile {
    pub text: String,
    pub config: Config,
}

impl ConfigFile {
    pub fn from_text(text: String) -> Result<Self> {
        Ok(Self {
            config: Config::parse(&text)?,
            text,
        })
    }

    fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() > config::MAX_BYTES {
            return Err(Error::invalid("the file is larger than 1 MiB"));
        }
        match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => Self::from_text(text),
            _ => Err(Error::invalid("the file is not UTF-8 text").fix("save it as UTF-8")),
        }
    }

    /// Only the host's own file may be absent. The defaults then apply.
    pub fn read(path: &Path, store: &Store) -> Result<Self> {
        let bytes = match store.read_at_most(path, config::MAX_BYTES + 1)? {
            Some(bytes) => bytes,
            None if path == store.path(CONFIG) => Vec::new(),
            None => {
                return Err(Error::failed(format!(
                    "cannot read {}: No such file or directory",
                    path.display()
                )));
            }
        };
        Self::from_bytes(bytes).map_err(|error| error.context(path.display()))
    }

    pub fn of_host(store: &Store) -> Result<Self> {
        Self::read(&store.path(CONFIG), store)
    }

    pub fn is_in_force(&self, world: &World) -> bool {
        Config::parse(&world.resolved.config).as_ref() == Ok(&self.config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_off_inside_a_character_is_called_too_large() {
        let mut bytes = format!("{}é", "#".repeat(config::MAX_BYTES)).into_bytes();
        bytes.truncate(config::MAX_BYTES + 1);
        let refusal = ConfigFile::from_bytes(bytes).err().unwrap();
        assert_eq!(refusal.message, "the file is larger than 1 MiB");
    }
}
