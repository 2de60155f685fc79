//! One record file: JSON with a format number, replaced whole and durably.

use std::fs;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::spill;
use crate::error::{Cannot, Error, Result};

const FORMAT: u32 = 1;
pub const DAMAGED: &str = ".damaged-";

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

enum Found<T> {
    Good(T),
    Absent,
    Damaged(serde_json::Error),
    Newer(u32),
}

fn find<T: DeserializeOwned>(path: &Path) -> Result<Found<T>> {
    let bytes = match spill::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Found::Absent),
        other => other.cannot(|| format!("read {}", path.display()))?,
    };
    Ok(match serde_json::from_slice::<Envelope<T>>(&bytes) {
        Ok(Envelope {
            format: ..=FORMAT,
            content,
        }) => Found::Good(content),
        Ok(Envelope { format, .. }) => Found::Newer(format),
        Err(error) => match serde_json::from_slice::<Header>(&bytes) {
            Ok(Header { format }) if format > FORMAT => Found::Newer(format),
            _ => Found::Damaged(error),
        },
    })
}

impl<T> Found<T> {
    fn require_sound(self, path: &Path) -> Result<Option<T>> {
        let path = path.display();
        match self {
            Self::Good(content) => Ok(Some(content)),
            Self::Absent => Ok(None),
            Self::Damaged(error) => Err(Error::failed(format!("{path} is damaged: {error}"))
                .fix("`systemctl restart gpu-gate` sets it aside")),
            Self::Newer(format) => Err(Error::failed(format!(
                "{path} has format {format}, and this gpu-gate reads up to {FORMAT}"
            ))
            .fix("install the newer gpu-gate again, or move the file away to start afresh")),
        }
    }
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    find(path)?.require_sound(path)
}

/// `None` also for a file that is damaged or newer. An error says nothing about what the file holds.
pub fn load_if_sound<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(find(path)?.require_sound(path).unwrap_or(None))
}

pub fn write<T: Serialize>(path: &Path, content: &T) -> Result<()> {
    spill::replace(path, &encode(path, content)?)
}

pub fn encode<T: Serialize>(path: &Path, content: &T) -> Result<Vec<u8>> {
    let envelope = Envelope {
        format: FORMAT,
        content,
    };
    let mut bytes =
        serde_json::to_vec_pretty(&envelope).cannot(|| format!("write {}", path.display()))?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Renames a damaged file, so that nothing overwrites it. One of a newer format is an error.
fn set_aside_if_damaged<T: DeserializeOwned>(path: &Path) -> Result<()> {
    let error = match find::<T>(path)? {
        Found::Damaged(error) => error,
        other => return other.require_sound(path).map(drop),
    };
    let aside = format!(
        "{}{DAMAGED}{}",
        path.display(),
        jiff::Timestamp::now().as_nanosecond()
    );
    fs::rename(path, &aside).cannot(|| format!("set the damaged {} aside", path.display()))?;
    tracing::error!(
        event = "damaged",
        "{} was damaged ({error}), and is now {aside}",
        path.display()
    );
    Ok(())
}

/// The file at a fixed path that holds a `T`.
pub struct Stored<T>(&'static str, PhantomData<T>);

impl<T: Serialize + DeserializeOwned + Default> Stored<T> {
    pub const fn at(path: &'static str) -> Self {
        Self(path, PhantomData)
    }

    pub fn path(&self) -> &'static Path {
        Path::new(self.0)
    }

    /// The default if there is no file.
    pub fn load(&self) -> Result<T> {
        Ok(load(self.path())?.unwrap_or_default())
    }

    /// See [`load_if_sound`].
    pub fn load_if_sound(&self) -> Result<Option<T>> {
        load_if_sound(self.path())
    }

    /// A damaged file is set aside and counts as none.
    pub fn load_or_set_aside(&self) -> Result<Option<T>> {
        load(self.path())
            .or_else(|_| set_aside_if_damaged::<T>(self.path()).and_then(|()| load(self.path())))
    }

    pub fn save(&self, content: &T) -> Result<()> {
        set_aside_if_damaged::<T>(self.path())?;
        write(self.path(), content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::records::Grants;

    fn stored(content: &str) -> (tempfile::TempDir, Stored<Grants>) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("grants.json");
        fs::write(&path, content).unwrap();
        (directory, Stored::at(path.display().to_string().leak()))
    }

    #[test]
    fn a_damaged_file_is_set_aside_and_never_overwritten() {
        let (directory, grants) = stored("{\"format\": 1, \"last_");
        assert!(grants.load().unwrap_err().message.contains("damaged"));
        grants
            .save(&Grants {
                last_id: 3,
                grants: Vec::new(),
            })
            .unwrap();
        assert_eq!(grants.load().unwrap().last_id, 3);
        let files = fs::read_dir(directory.path())
            .unwrap()
            .map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
        assert!(
            files
                .into_iter()
                .any(|content| content.ends_with("\"last_"))
        );
    }

    #[test]
    fn a_file_that_cannot_be_read_is_not_taken_for_a_damaged_one() {
        let (_directory, grants) = stored("{");
        assert_eq!(grants.load_if_sound(), Ok(None));
        fs::remove_file(grants.path())
            .and_then(|()| fs::create_dir(grants.path()))
            .unwrap();
        assert!(
            grants
                .load_if_sound()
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
            let (_directory, grants) = stored(newer);
            assert!(
                grants
                    .load_or_set_aside()
                    .unwrap_err()
                    .message
                    .contains("has format 2")
            );
            assert!(grants.save(&Grants::default()).is_err());
            assert_eq!(fs::read_to_string(grants.path()).unwrap(), newer);
        }
    }
}
