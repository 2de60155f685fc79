//! The calls on pinned links that aya does not offer for device programs.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::{BPF_F_ALLOW_MULTI, bpf_attach_type, bpf_cmd, bpf_link_type};

/// Runs a command on the leading fields of `union bpf_attr`. The kernel takes the rest as zero.
///
/// # Safety
///
/// `attr` must have the layout that `command` expects, with no padding, and each address in it
/// must be valid for what the command does with it.
unsafe fn bpf<T>(command: bpf_cmd, attr: &mut T) -> io::Result<i32> {
    // SAFETY: `attr` is valid for its size, and the caller vouches for its content.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as libc::c_int,
            std::ptr::from_mut(attr),
            size_of::<T>(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

#[repr(C)]
struct PinAttr {
    path: u64,
    fd: u32,
    flags: u32,
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attr = PinAttr {
        path: path.as_ptr() as u64,
        fd: 0,
        flags: 0,
    };
    // SAFETY: `path` outlives the call, which returns a new descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_OBJ_GET, &mut attr)?)) }
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attr = PinAttr {
        path: path.as_ptr() as u64,
        fd: number(object),
        flags: 0,
    };
    // SAFETY: `path` outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attr) }.map(drop)
}

/// A link always lets the filters of the cgroups below run too.
pub fn create_link(program: BorrowedFd, cgroup: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attr = [
        number(program),
        number(cgroup),
        bpf_attach_type::BPF_CGROUP_DEVICE as u32,
    ];
    // SAFETY: the command takes these three numbers, and returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(bpf(
            bpf_cmd::BPF_LINK_CREATE,
            &mut attr,
        )?))
    }
}

pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the command takes these two numbers.
    unsafe {
        bpf(
            bpf_cmd::BPF_LINK_UPDATE,
            &mut [number(link), number(program)],
        )
    }
    .map(drop)
}

pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the command takes this one number.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut [number(link)]) }.map(drop)
}

/// How many device filters are attached to a cgroup itself, and whether more may be.
pub fn query_filters(cgroup: BorrowedFd) -> io::Result<(u32, bool)> {
    // The cgroup, the kind, flags; the answer's flags; no address for the ids; their count; and the
    // fields that newer kernels write to.
    let mut attr = [0; 16];
    attr[..2].copy_from_slice(&[number(cgroup), bpf_attach_type::BPF_CGROUP_DEVICE as u32]);
    // SAFETY: the command takes these numbers, and with null addresses writes only among them.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr) }?;
    let (flags, count) = (attr[3], attr[6]);
    Ok((count, count == 0 || flags & BPF_F_ALLOW_MULTI != 0))
}

/// The first `N` words of the kernel's description of an object.
fn info<const N: usize>(object: BorrowedFd) -> io::Result<[u32; N]> {
    #[repr(C)]
    struct Attr {
        fd: u32,
        length: u32,
        info: u64,
    }
    let mut words = [0; N];
    let mut attr = Attr {
        fd: number(object),
        length: size_of_val(&words) as u32,
        info: words.as_mut_ptr() as u64,
    };
    // SAFETY: the kernel writes at most `length` bytes to `words`, and finds no address in them.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
    Ok(words)
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    info(program).map(|[_type, id]| id)
}

/// The id of a link's program, unless the link has been detached from its cgroup.
pub fn linked_program(link: BorrowedFd) -> io::Result<Option<u32>> {
    let [_type, _id, program, _padding, cgroup @ ..] = info::<6>(link)?;
    Ok((cgroup != [0, 0]).then_some(program))
}

/// `None` if the link or program has gone meanwhile.
fn open_by_id(command: bpf_cmd, id: u32) -> io::Result<Option<OwnedFd>> {
    // SAFETY: both commands that are passed here take this one number, and return a new descriptor.
    match unsafe { bpf(command, &mut [id]) } {
        // SAFETY: nothing else owns the new descriptor.
        Ok(fd) => Ok(Some(unsafe { OwnedFd::from_raw_fd(fd) })),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EAGAIN)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Every link to the cgroup with this id, each with the id of its program.
pub fn links_to(cgroup_id: u64) -> io::Result<Vec<(OwnedFd, u32)>> {
    let mut links = Vec::new();
    let mut id = 0;
    loop {
        let mut attr = [id, 0];
        // SAFETY: the command reads the first number, and writes the next id to the second.
        match unsafe { bpf(bpf_cmd::BPF_LINK_GET_NEXT_ID, &mut attr) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(links),
            other => other?,
        };
        id = attr[1];
        let Some(link) = open_by_id(bpf_cmd::BPF_LINK_GET_FD_BY_ID, id)? else {
            continue;
        };
        let [kind, _id, program, _padding, cgroup @ ..] = info::<6>(link.as_fd())?;
        let is_there = cgroup.map(u32::to_ne_bytes).as_flattened() == cgroup_id.to_ne_bytes();
        if kind == bpf_link_type::BPF_LINK_TYPE_CGROUP as u32 && is_there {
            links.push((link, program));
        }
    }
}

/// Empty if the program has gone.
pub fn program_name(id: u32) -> io::Result<String> {
    let Some(program) = open_by_id(bpf_cmd::BPF_PROG_GET_FD_BY_ID, id)? else {
        return Ok(String::new());
    };
    // The name is the last four of these words.
    let words = info::<20>(program.as_fd())?.map(u32::to_ne_bytes);
    Ok(String::from_utf8_lossy(words[16..].as_flattened())
        .trim_end_matches('\0')
        .to_owned())
}
