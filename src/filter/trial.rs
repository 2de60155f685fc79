//! A filter that is pinned nowhere, and so ends with this process however that ends.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use aya::{Ebpf, EbpfError, EbpfLoader};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::{Maps, OBJECT, load_program, sys};
use crate::error::{Cannot, Error, Kind, Result};
use crate::policy::rules::Rules;

pub struct Trial {
    object: Ebpf,
    maps: Maps,
    link: Option<OwnedFd>,
}

impl Trial {
    /// Where this process may not use BPF at all, the error is [`Kind::NotAuthorized`].
    pub fn create_maps() -> Result<Self> {
        // Before Linux 5.11, maps count as locked memory.
        let _ = setrlimit(
            Resource::Memlock,
            Rlimit {
                current: None,
                maximum: None,
            },
        );
        let loaded = EbpfLoader::new().load(OBJECT);
        let is_forbidden = matches!(loaded, Err(EbpfError::MapError(_)));
        let mut object = loaded
            .cannot(|| "create the filter's maps")
            .map_err(|error| Error {
                kind: if is_forbidden {
                    Kind::NotAuthorized
                } else {
                    Kind::Failed
                },
                ..error
            })?;
        Ok(Self {
            maps: Maps::take_from(&mut object)?,
            object,
            link: None,
        })
    }

    pub fn attach(&mut self, cgroup: &Path) -> Result<()> {
        let describe = || format!("attach the filter to {}", cgroup.display());
        let program = load_program(&mut self.object)?.fd().cannot(describe)?;
        let cgroup = File::open(cgroup).cannot(describe)?;
        self.link = Some(sys::create_link(program.as_fd(), cgroup.as_fd()).cannot(describe)?);
        Ok(())
    }

    pub fn write(&mut self, rules: &Rules) -> Result<()> {
        let present = self.maps.read()?;
        self.maps.write(&present, rules)
    }
}
