//! The refused opens that the filter reports.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{Array, MapData, RingBuf};

use super::Filter;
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
    /// Reads a `struct denial`.
    fn parse(record: &[u8]) -> Option<Self> {
        let word =
            |index: usize| Some(u32::from_ne_bytes(*record.get(index * 4..)?.first_chunk()?));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let program = record.get(20..36)?.split(|&byte| byte == 0).next()?;
        let path = record.get(40..)?.get(..word(9)? as usize)?;
        Some(Self {
            uid: word(0)?,
            pid: word(1)?,
            device: Device {
                major: word(2)?,
                minor: word(3)?,
            },
            audit: word(4)? != 0,
            program: text(program),
            cgroup: text(path)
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
    pub fn denied_count(&self) -> Option<u64> {
        open::<Array<MapData, u64>>(self, "denied")
            .ok()?
            .get(&0, 0)
            .ok()
    }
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
        fn no_record_makes_the_parser_panic(mut record in proptest::collection::vec(0..=255u8, 0..260), length in 0..250u32) {
            record.iter_mut().skip(36).zip(length.to_ne_bytes()).for_each(|(byte, own)| *byte = own);
            assert_eq!(Denial::parse(&record).is_some(), record.len() >= 40 + length as usize);
        }
    }
}
