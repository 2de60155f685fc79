//! One record file: JSON with a format number, replaced whole and durably.

use std::fs;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Stamp, Store};
use crate::error::{Cannot, Error, Result};

pub(super) const FORMAT: u32 = 1;
pub(super) const DAMAGED: &str = ".damaged-";

#[derive(Serialize)]
pub(super) struct Envelope<T> {
    pub format: u32,
    #[serde(flatten)]
    pub content: T,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

/// What a file that could be read turned out to hold.
pub enum Content<T> {
    Valid(T),
    Absent,
    Damaged(serde_json::Error),
    /// It has this later format.
    Newer(u32),
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Content<T> {
    match serde_json::from_slice(bytes) {
        Ok(Header { format }) if format > FORMAT => Content::Newer(format),
        Ok(_) => serde_json::from_slice(bytes).map_or_else(Content::Damaged, Content::Valid),
        Err(error) => Content::Damaged(error),
    }
}

impl<T> Content<T> {
    pub fn into_valid(self) -> Option<T> {
        match self {
            Self::Valid(content) => Some(content),
            _ => None,
        }
    }
}

/// A file that holds a `T`. It has a second place on another file system, for when its own is full.
/// While there is a file in that place, it is the one that counts.
pub struct Stored<'a, T> {
    store: &'a Store,
    path: PathBuf,
    fallback: PathBuf,
    content: PhantomData<T>,
}

impl<'a, T> Stored<'a, T> {
    pub(super) fn new(store: &'a Store, path: PathBuf, fallback: PathBuf) -> Self {
        Self {
            store,
            path,
            fallback,
            content: PhantomData,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_in_fallback(&self) -> Result<bool> {
        Ok(self.store.stamp(&self.fallback)?.is_some())
    }

    /// The stamp of the file that counts.
    pub fn stamp(&self) -> Result<Option<Stamp>> {
        match self.store.stamp(&self.fallback)? {
            None => self.store.stamp(&self.path),
            stamp => Ok(stamp),
        }
    }

    pub fn remove(&self) -> Result<()> {
        self.store.remove(&self.path)?;
        self.store.remove(&self.fallback)
    }
}

impl<T: Serialize + DeserializeOwned> Stored<'_, T> {
    /// An error says nothing about what the file holds.
    pub fn read(&self) -> Result<Content<T>> {
        let bytes = match self.store.read(&self.fallback)? {
            None => self.store.read(&self.path)?,
            bytes => bytes,
        };
        Ok(bytes.map_or(Content::Absent, |bytes| decode(&bytes)))
    }

    /// `None` also for a file that is damaged or newer.
    pub fn load_if_valid(&self) -> Result<Option<T>> {
        Ok(self.read()?.into_valid())
    }

    /// The default if there is no file. One that is damaged or newer is an error.
    pub fn load(&self) -> Result<T>
    where
        T: Default,
    {
        match self.read()? {
            Content::Valid(content) => Ok(content),
            Content::Absent => Ok(T::default()),
            Content::Damaged(error) => {
                let message = format!("{} is damaged: {error}", self.path.display());
                Err(Error::failed(message).fix("`systemctl restart gpu-gate` sets it aside"))
            }
            Content::Newer(format) => Err(self.too_new(format)),
        }
    }

    fn too_new(&self, format: u32) -> Error {
        let path = self.path.display();
        Error::failed(format!(
            "{path} has format {format}, and this gpu-gate reads up to {FORMAT}"
        ))
        .fix("install the newer gpu-gate again, or move the file away to start afresh")
    }

    /// Renames a damaged file, so that nothing overwrites it. One of a newer format is an error.
    pub fn set_aside_if_damaged(&self) -> Result<()> {
        let Some(bytes) = self.store.read(&self.path)? else {
            return Ok(());
        };
        let error = match decode::<T>(&bytes) {
            Content::Damaged(error) => error,
            Content::Newer(format) => return Err(self.too_new(format)),
            Content::Valid(_) | Content::Absent => return Ok(()),
        };
        let path = self.path.display();
        let aside = format!("{path}{DAMAGED}{}", jiff::Timestamp::now().as_nanosecond());
        self.store.writing(&self.path, || {
            fs::rename(&self.path, &aside).cannot(|| format!("set the damaged {path} aside"))
        })?;
        tracing::error!(
            event = "damaged",
            "{path} was damaged ({error}), and is now {aside}"
        );
        Ok(())
    }

    pub(super) fn encode(&self, content: &T) -> Result<Vec<u8>> {
        let envelope = Envelope {
            format: FORMAT,
            content,
        };
        let mut bytes = serde_json::to_vec_pretty(&envelope)
            .cannot(|| format!("write {}", self.path.display()))?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    /// Writes it to its own place, or fails.
    pub fn save(&self, content: &T) -> Result<()> {
        self.set_aside_if_damaged()?;
        self.store.replace(&self.path, &self.encode(content)?)?;
        self.store.remove(&self.fallback)
    }

    /// As [`Stored::save`], but uses the second place if the first has no room.
    pub fn save_anywhere(&self, content: &T) -> Result<()> {
        self.set_aside_if_damaged()?;
        self.overwrite(content)
    }

    /// As [`Stored::save_anywhere`], where the old file is not worth keeping even if it is damaged.
    pub fn overwrite(&self, content: &T) -> Result<()> {
        let bytes = self.encode(content)?;
        match self.store.replace(&self.path, &bytes) {
            Ok(()) => self.store.remove(&self.fallback),
            Err(error) => self
                .store
                .replace(&self.fallback, &bytes)
                .map_err(|_| error),
        }
    }

    /// Moves it from the second place to its own, if it is there.
    pub fn flush(&self) -> Result<()> {
        let Some(bytes) = self.store.read(&self.fallback)? else {
            return Ok(());
        };
        self.store.replace(&self.path, &bytes)?;
        self.store.remove(&self.fallback)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::records::Grants;

    fn store_with_grants(content: &str) -> (tempfile::TempDir, Store) {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(root.path(), "boot");
        store
            .replace(store.grants().path(), content.as_bytes())
            .unwrap();
        (root, store)
    }

    #[test]
    fn a_damaged_file_is_set_aside_and_never_overwritten() {
        let (_root, store) = store_with_grants("{\"format\": 1, \"last_");
        assert!(
            store
                .grants()
                .load()
                .unwrap_err()
                .message
                .contains("damaged")
        );
        store
            .grants()
            .save(&Grants {
                last_id: 3,
                ..Grants::default()
            })
            .unwrap();
        assert_eq!(store.grants().load().unwrap().last_id, 3);
        let aside = &store.damaged_files().unwrap()[0];
        assert!(fs::read_to_string(aside).unwrap().ends_with("\"last_"));
    }

    #[test]
    fn a_file_that_cannot_be_read_is_not_taken_for_a_damaged_one() {
        let (_root, store) = store_with_grants("{");
        let grants = store.grants();
        assert_eq!(grants.load_if_valid(), Ok(None));
        fs::remove_file(grants.path()).unwrap();
        fs::create_dir(grants.path()).unwrap();
        assert!(
            grants
                .load_if_valid()
                .unwrap_err()
                .message
                .contains("cannot read")
        );
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        for newer in [
            "{\"format\": 2}",
            "{\"format\": 2, \"last_id\": 1, \"grants\": []}",
        ] {
            let (_root, store) = store_with_grants(newer);
            let grants = store.grants();
            assert!(grants.load().unwrap_err().message.contains("has format 2"));
            assert!(grants.save(&Grants::default()).is_err());
            assert!(grants.save_anywhere(&Grants::default()).is_err());
            assert_eq!(fs::read_to_string(grants.path()).unwrap(), newer);
        }
    }
}
