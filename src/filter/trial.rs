//! A filter that is pinned nowhere, and so ends with this process however that ends.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use aya::{Ebpf, EbpfLoader};

use super::{Maps, OBJECT, load_program, sys};
use crate::error::{Cannot, Result};
use crate::policy::rules::Rules;

pub struct Trial {
    object: Ebpf,
    maps: Maps,
    link: Option<OwnedFd>,
}

impl Trial {
    /// Fails where this process may not use BPF at all.
    pub fn create_maps() -> Result<Self> {
        let mut object = EbpfLoader::new()
            .load(OBJECT)
            .cannot(|| "create the filter's maps")?;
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
