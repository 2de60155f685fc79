//! The refused opens that the filter reports.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{Array, MapData, RingBuf};

use super::Filter;
use super::layout::DenialRecord;
use super::maps::open;
use crate::error::Result;
use crate::policy::inventory::Device;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub uid: u32,
    pub pid: u32,
    pub device: Device,
    /// The open went through, because the gate was only auditing.
    pub audit: bool,
    pub program: String,
    /// Its first part, if it is long.
    pub cgroup: String,
}

impl Denial {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let record = DenialRecord::from_bytes(bytes)?;
        let program = record.program.split(|&byte| byte == 0).next()?;
        let path = String::from_utf8_lossy(record.cgroup.get(..record.cgroup_bytes as usize)?);
        Some(Self {
            uid: record.uid,
            pid: record.pid,
            device: Device {
                major: record.major,
                minor: record.minor,
            },
            audit: record.audit != 0,
            program: String::from_utf8_lossy(program).into_owned(),
            cgroup: path
                .split_terminator('\0')
                .map(|name| format!("/{name}"))
                .collect(),
        })
    }
}

/// The reading end of the ring. There should be only one.
pub struct Denials(RingBuf<MapData>);

impl Filter {
    pub fn denials(&self) -> Result<Denials> {
        open(self, "denials").map(Denials)
    }

    /// Every refused open since this version was loaded, also those that were not reported.
    pub fn denied_counts(&self) -> Option<DeniedCounts> {
        let counts: Array<MapData, u64> = open(self, "denied").ok()?;
        Some(DeniedCounts {
            with_no_gpu: counts.get(&0, 0).ok()?,
            of_holders: counts.get(&1, 0).ok()?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeniedCounts {
    pub with_no_gpu: u64,
    /// Of callers who have a right to another GPU. These are never reported.
    pub of_holders: u64,
}

/// Yields what is waiting, and never blocks.
impl Iterator for Denials {
    type Item = Denial;

    fn next(&mut self) -> Option<Denial> {
        Denial::parse(&self.0.next()?)
    }
}

/// Readable while something is waiting.
impl AsFd for Denials {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_record_makes_the_parser_panic(
            mut record in proptest::collection::vec(0..=255u8, 0..260),
            length in 0..250u32,
        ) {
            let offset = std::mem::offset_of!(DenialRecord, cgroup_bytes);
            for (byte, own) in record.iter_mut().skip(offset).zip(length.to_ne_bytes()) {
                *byte = own;
            }
            let is_whole = record.len() >= size_of::<DenialRecord>();
            let fits = length as usize <= crate::policy::cgroup::KEY_BYTES;
            assert_eq!(Denial::parse(&record).is_some(), is_whole && fits);
        }
    }
}
