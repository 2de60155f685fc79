//! The eBPF filter: loading it, keeping its maps right, and attaching it. The only BPF code.
//!
//! Everything is pinned, so the filter does its work with no process behind it:
//!
//! ```text
//! /sys/fs/bpf/gpu-gate/link          attaches a program to the cgroup root
//! /sys/fs/bpf/gpu-gate/<version>/    that program and its maps
//! ```
//!
//! An upgrade fills the maps of the new version, and then swaps the link's program in one step.

mod denials;
mod layout;
mod maps;
pub mod support;
mod sys;
mod trial;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aya::EbpfLoader;
use aya::programs::CgroupDevice;

pub use self::denials::{Denial, Denials};
pub use self::maps::{Contents, Maps};
pub use self::trial::Trial;
use crate::error::{Cannot, Error, Result};
use crate::host;
use crate::host::disk;

const VERSION: &str = env!("FILTER_VERSION");
const PROGRAM: &str = "gpu_gate";
pub const PINS: &str = "/sys/fs/bpf/gpu-gate";
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/filter.o"));

/// What the kernel runs through our link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attached {
    Nothing,
    ThisVersion,
    /// An upgrade is under way, and the kernel does not read this version's maps yet.
    OtherVersion,
}

/// The filter of one cgroup, whether or not it is loaded.
pub struct Filter {
    cgroup: PathBuf,
    pins: PathBuf,
}

impl Filter {
    /// The gate itself, at the root of the tree.
    pub fn of_host() -> Result<Self> {
        Ok(Self::at(host::cgroups::root()?, Path::new(PINS)))
    }

    pub fn at(cgroup: &Path, pins: &Path) -> Self {
        Self {
            cgroup: cgroup.to_owned(),
            pins: pins.to_owned(),
        }
    }

    fn pin(&self, name: &str) -> PathBuf {
        self.pins.join(VERSION).join(name)
    }

    fn link(&self) -> PathBuf {
        self.pins.join("link")
    }

    pub fn is_loaded(&self) -> bool {
        self.pin("program").exists()
    }

    /// Loads this version unless it is loaded. That is slow, and changes no verdict.
    pub fn load(&self) -> Result<()> {
        if self.is_loaded() {
            return Ok(());
        }
        disk::make_directory(&self.pins)?;
        // The directory gets its name last, so that a kill or a second loader leaves no half.
        let staging = tempfile::Builder::new()
            .prefix("loading-")
            .tempdir_in(&self.pins);
        let staging = staging.cannot(|| format!("write to {}", self.pins.display()))?;
        let mut object = create_maps()?;
        load_program(&mut object)?
            .pin(staging.path().join("program"))
            .cannot(|| "pin the filter")?;
        for (name, map) in object.maps().filter(|(name, _)| !name.starts_with('.')) {
            map.pin(staging.path().join(name))
                .cannot(|| format!("pin the map {name}"))?;
        }
        match fs::rename(staging.path(), self.pins.join(VERSION)) {
            Err(_) if self.is_loaded() => Ok(()),
            renamed => renamed.cannot(|| "pin the filter"),
        }
    }

    pub fn maps(&self) -> Result<Maps> {
        Maps::open(self)
    }

    /// The id of the program that the kernel runs through our link.
    fn attached_program(&self) -> Option<u32> {
        sys::linked_program(sys::open_pin(&self.link()).ok()?.as_fd()).ok()?
    }

    /// Only root can tell.
    pub fn is_attached(&self) -> bool {
        self.attached_program().is_some()
    }

    pub fn attached(&self) -> Attached {
        let Some(attached) = self.attached_program() else {
            return Attached::Nothing;
        };
        let own = sys::open_pin(&self.pin("program"))
            .and_then(|program| sys::program_id(program.as_fd()));
        if own.is_ok_and(|own| own == attached) {
            Attached::ThisVersion
        } else {
            Attached::OtherVersion
        }
    }

    /// Tells one load of this version from another, as seen from below `root`. `None` if there is
    /// none.
    pub fn identity_under(&self, root: &Path) -> io::Result<Option<(u64, u64)>> {
        let pin = self.pin("program");
        match fs::metadata(root.join(pin.strip_prefix("/").unwrap_or(&pin))) {
            Ok(file) => Ok(Some((file.dev(), file.ino()))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes this version the one that the kernel runs, with no moment in which none runs.
    pub fn attach(&self) -> Result<()> {
        let fix = "another device filter may be attached there without BPF_F_ALLOW_MULTI: \
                   see `bpftool cgroup tree`";
        self.link_this_version()
            .cannot(|| format!("attach the filter to {}", self.cgroup.display()))
            .map_err(|error| error.fix(fix))?;
        self.detach_unpinned_links()
    }

    fn link_this_version(&self) -> io::Result<()> {
        let program = sys::open_pin(&self.pin("program"))?;
        match self.attached_program() {
            Some(id) if id == sys::program_id(program.as_fd())? => return Ok(()),
            Some(_) => sys::update_link(sys::open_pin(&self.link())?.as_fd(), program.as_fd())?,
            None => {
                // A link that someone detached leaves its pin behind.
                let _ = fs::remove_file(self.link());
                let link = sys::create_link(program.as_fd(), File::open(&self.cgroup)?.as_fd())?;
                sys::pin(link.as_fd(), &self.link())?;
            }
        }
        for entry in fs::read_dir(&self.pins)?.flatten() {
            let name = entry.file_name();
            if name != VERSION
                && name != "link"
                && !name.as_encoded_bytes().starts_with(b"loading-")
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    /// Filters of ours that are attached through a link other than the pinned one.
    ///
    /// One is left when the BPF file system is mounted afresh while a sandbox still holds the old
    /// mount. Nothing updates its maps, so it would refuse every later job and grant.
    pub fn unpinned_links(&self) -> Result<Vec<OwnedFd>> {
        match self.find_unpinned_links() {
            // The daemon lacks the capabilities. `gpu-gate sync` has them.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(Vec::new()),
            found => found.cannot(|| format!("list the filters of {}", self.cgroup.display())),
        }
    }

    fn find_unpinned_links(&self) -> io::Result<Vec<OwnedFd>> {
        let cgroup = File::open(&self.cgroup)?;
        let pinned = self.attached_program();
        let (count, _) = sys::query_filters(cgroup.as_fd())?;
        if count <= u32::from(pinned.is_some()) {
            return Ok(Vec::new());
        }
        let mut unpinned = Vec::new();
        for (link, program) in sys::links_to(cgroup.metadata()?.ino())? {
            if Some(program) != pinned && sys::program_name(program)? == PROGRAM {
                unpinned.push(link);
            }
        }
        Ok(unpinned)
    }

    fn detach_unpinned_links(&self) -> Result<()> {
        for link in self.unpinned_links()? {
            sys::detach_link(link.as_fd()).cannot(|| "detach an earlier filter")?;
        }
        Ok(())
    }

    /// Stops the filter at once. Its maps stay.
    pub fn detach(&self) -> Result<()> {
        if let Ok(link) = sys::open_pin(&self.link()) {
            match sys::detach_link(link.as_fd()) {
                // A kernel without that call detaches a link when its pin goes.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                detached => detached.cannot(|| "detach the filter")?,
            }
        }
        disk::remove(&self.link())?;
        self.detach_unpinned_links()
    }

    /// Leaves nothing in the kernel.
    pub fn unload(&self) -> Result<()> {
        self.detach()?;
        if self.pins.exists() {
            fs::remove_dir_all(&self.pins).cannot(|| format!("remove {}", self.pins.display()))?;
        }
        Ok(())
    }
}

fn create_maps() -> Result<aya::Ebpf> {
    EbpfLoader::new()
        .load(OBJECT)
        .cannot(|| "create the filter's maps")
}

fn load_program(object: &mut aya::Ebpf) -> Result<&mut CgroupDevice> {
    let program = object
        .program_mut(PROGRAM)
        .ok_or_else(|| Error::failed("the filter's object has no program"))?;
    let program: &mut CgroupDevice = program.try_into().cannot(|| "load the filter")?;
    program.load().map_err(|error| {
        // The verifier's log is long, and its reason stands near the end.
        let log = error.to_string();
        let last: Vec<&str> = log.lines().rev().take(4).collect();
        Error::failed("the kernel refused the filter")
            .fix(last.into_iter().rev().collect::<Vec<_>>().join("\n"))
    })?;
    Ok(program)
}
