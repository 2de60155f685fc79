//! Making, replacing and removing any file, so that a kill or a power cut leaves no half.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags, linkat, open, statx};
use tempfile::TempPath;

use crate::error::{Cannot, Result};

/// Makes a directory and its parents, readable by all whatever the umask.
pub fn make_directory(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        make_directory(parent)?;
    }
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
    .cannot(|| format!("make {}", path.display()))
}

/// Who owns a file that replaces another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    AsBefore,
    ThisProcess,
}

/// Replaces a file and keeps its owner. After a crash or a power cut it is either old or new.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write(path, bytes, mode, Owner::AsBefore, |draft| {
        Ok(draft.persist(path)?)
    })
}

/// As [`replace`], for a file of our own. It needs no `chown`, which the daemon's sandbox forbids.
pub fn replace_own(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write(path, bytes, mode, Owner::ThisProcess, |draft| {
        Ok(draft.persist(path)?)
    })
}

/// As [`replace_own`], but leaves a file that is there, even one that another process writes
/// meanwhile.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write(path, bytes, mode, Owner::ThisProcess, |draft| {
        match draft.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => Ok(()),
        }
    })
}

fn write(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    owner: Owner,
    put_in_place: impl FnOnce(TempPath) -> io::Result<()>,
) -> Result<()> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    make_directory(directory)?;
    let fill = |mut file: &File| {
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        if owner == Owner::AsBefore
            && let Ok(old) = fs::metadata(path)
        {
            fchown(file, Some(old.uid()), Some(old.gid()))?;
        }
        file.sync_all()
    };
    let write = || {
        put_in_place(draft(directory, fill)?)?;
        File::open(directory)?.sync_all()
    };
    write().cannot(|| format!("write {}", path.display()))
}

/// A complete file under a temporary name. It gets that name last, so that a writer who is killed
/// leaves nothing for pam-auth-update or a scheduler to read. NFS cannot do that.
fn draft(directory: &Path, fill: impl Fn(&File) -> io::Result<()>) -> io::Result<TempPath> {
    let mut names = tempfile::Builder::new();
    names.prefix(".gpu-gate-");
    let name_last = || {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(directory, flags, Mode::RUSR | Mode::WUSR)?);
        fill(&file)?;
        let itself = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |name: &Path| Ok(linkat(CWD, &itself, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        io::Result::Ok(names.make_in(directory, link)?.into_temp_path())
    };
    name_last().or_else(|_| {
        // `tempfile_in` would put the temporary name in its error, which tells the admin nothing.
        let create = |name: &Path| {
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(name)
        };
        let file = names.make_in(directory, create)?;
        fill(file.as_file()).map(|()| file.into_temp_path())
    })
}

/// Fails where [`replace`] would for want of the right or of room, and leaves no trace.
pub fn check_replaceable(path: &Path) -> Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let check = || {
        let directory = target
            .ancestors()
            .skip(1)
            .find(|directory| directory.exists())
            .unwrap_or(Path::new("/"));
        draft(directory, |mut file| file.write_all(b"\n"))?;
        let Ok(file) = statx(CWD, &target, AtFlags::empty(), StatxFlags::empty()) else {
            return Ok(());
        };
        if file
            .stx_attributes
            .intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND)
        {
            return Err(io::Error::other("chattr has made it immutable"));
        }
        if file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Err(io::Error::other("it is a mount point"));
        }
        Ok(())
    };
    check()
        .cannot(|| format!("write {}", path.display()))
        .map_err(|error| error.fix("make it writable, with room to spare"))
}

/// Succeeds if the file is absent.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        // A read-only mount refuses before it looks for the file.
        Err(_)
            if path
                .symlink_metadata()
                .is_err_and(|error| error.kind() == ErrorKind::NotFound) =>
        {
            Ok(())
        }
        other => other.cannot(|| format!("remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_draft_has_no_name_while_it_is_written_unless_that_fails() {
        let directory = tempfile::tempdir().unwrap();
        let names = || fs::read_dir(directory.path()).unwrap().count();
        for names_wanted in [0, 1] {
            let tries = Cell::new(0);
            let fill = |mut file: &File| {
                assert_eq!(names(), tries.replace(tries.get() + 1));
                if names() == names_wanted {
                    file.write_all(b"whole")
                } else {
                    Err(ErrorKind::Unsupported.into())
                }
            };
            let draft = draft(directory.path(), fill).unwrap();
            assert_eq!((fs::read(&draft).unwrap(), names()), (b"whole".to_vec(), 1));
        }
    }
}
