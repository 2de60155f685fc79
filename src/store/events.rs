//! The event log: JSON Lines, one file for each month in UTC.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Store;
use super::file::{Envelope, FORMAT};
use super::io::MODE;
use crate::error::{Cannot, Result};
use crate::host::disk;
use crate::policy::event::Event;
use crate::policy::time::Now;

const MONTHS_KEPT: usize = 36;

/// How far each file has been read. A step of the clock can send events to any month's file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, u64>);

impl Store {
    pub fn events_directory(&self) -> PathBuf {
        self.state("events")
    }

    /// Oldest first.
    fn event_files(&self) -> Result<Vec<String>> {
        let mut names = self.list(&self.events_directory())?;
        names.retain(|name| name.ends_with(".jsonl"));
        names.sort();
        Ok(names)
    }

    /// Appends the events of one transaction in one write, so no lock is needed.
    ///
    /// A job's events are not synced, since its hook must not wait for a busy disk.
    pub fn append_events(&self, events: &[Event]) -> Result<()> {
        let Some(first) = events.first() else {
            return Ok(());
        };
        let path = self
            .events_directory()
            .join(first.time.strftime("%Y-%m.jsonl").to_string());
        let mut lines = Vec::new();
        for content in events {
            serde_json::to_writer(
                &mut lines,
                &Envelope {
                    format: FORMAT,
                    content,
                },
            )
            .cannot(|| "encode an event")?;
            lines.push(b'\n');
        }
        let must_sync = !first.what.changes_jobs();
        self.writing(&path, || {
            disk::make_directory(&self.events_directory())?;
            append(&path, lines, must_sync).cannot(|| format!("write {}", path.display()))
        })
    }

    /// The place after the last event.
    pub fn end_of_events(&self) -> Result<Cursor> {
        let mut cursor = Cursor::default();
        for name in self.event_files()? {
            if let Some(stamp) = self.stamp(&self.events_directory().join(&name))? {
                cursor.0.insert(name, stamp.size);
            }
        }
        Ok(cursor)
    }

    /// Passes each event after `cursor` to `take`, and returns the place after the last.
    /// A line that is torn, or that a later version wrote, loses only itself.
    pub fn read_events(&self, cursor: &Cursor, mut take: impl FnMut(Event)) -> Result<Cursor> {
        let mut next = Cursor::default();
        for (name, size) in self.end_of_events()?.0 {
            // A file that has shrunk is another file.
            let start = cursor
                .0
                .get(&name)
                .copied()
                .filter(|&start| start <= size)
                .unwrap_or(0);
            let mut end = start;
            if start < size {
                let path = self.events_directory().join(&name);
                end = self
                    .reading(&path, || read_lines(&path, start, &mut take))?
                    .unwrap_or(0);
            }
            next.0.insert(name, end);
        }
        Ok(next)
    }

    /// Passes on when each event happened. That is much quicker than reading all of it.
    pub fn read_moments(&self, mut take: impl FnMut(Now)) -> Result<()> {
        #[derive(Deserialize)]
        struct Moment {
            time: Timestamp,
            boot_id: String,
            since_boot: Duration,
        }
        for mut file in self.open_event_files()? {
            while let Some(moment) = file.next::<Moment>().cannot(|| "read the event log")? {
                take(Now {
                    since_boot: moment.since_boot,
                    boot_id: moment.boot_id,
                    utc: moment.time,
                });
            }
        }
        Ok(())
    }

    /// Merges the files by `order`, since a step of the clock can send events to any of them.
    pub fn read_events_in_order<K: Ord>(
        &self,
        order: impl Fn(&Event) -> K,
        mut take: impl FnMut(Event),
    ) -> Result<()> {
        let mut files = self.open_event_files()?;
        let mut heads = BTreeMap::new();
        let mut unread: Vec<usize> = (0..files.len()).collect();
        loop {
            for file in unread.drain(..) {
                if let Some(event) = files[file].next().cannot(|| "read the event log")? {
                    heads.insert((order(&event), file), Box::new(event));
                }
            }
            let Some(((_, file), event)) = heads.pop_first() else {
                return Ok(());
            };
            take(*event);
            unread.push(file);
        }
    }

    fn open_event_files(&self) -> Result<Vec<Lines>> {
        let mut files = Vec::new();
        for name in self.event_files()? {
            let path = self.events_directory().join(name);
            files.extend(self.reading(&path, || Lines::open(&path, 0))?);
        }
        Ok(files)
    }

    /// Makes sure that a power cut keeps what has been appended since `cursor`.
    pub fn sync_events(&self, cursor: &Cursor) -> Result<()> {
        for (name, size) in self.end_of_events()?.0 {
            if cursor.0.get(&name) != Some(&size) {
                let path = self.events_directory().join(name);
                self.reading(&path, || File::open(&path)?.sync_all())?;
            }
        }
        Ok(())
    }

    /// This counts files and reads no clock, so a clock that is wrong deletes nothing.
    pub fn remove_old_events(&self) -> Result<()> {
        for name in self.event_files()?.iter().rev().skip(MONTHS_KEPT) {
            self.remove(&self.events_directory().join(name))?;
        }
        Ok(())
    }
}

fn append(path: &Path, mut lines: Vec<u8>, must_sync: bool) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.read(true).append(true);
    let mut file = match options.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let file = options.create(true).open(path)?;
            file.set_permissions(Permissions::from_mode(MODE))?;
            file
        }
        opened => opened?,
    };
    if let Some(last) = file.metadata()?.len().checked_sub(1) {
        let mut byte = [0];
        file.read_exact_at(&mut byte, last)?;
        if byte != *b"\n" {
            lines.insert(0, b'\n');
        }
    }
    file.write_all(&lines)?;
    if must_sync {
        file.sync_all()?;
    }
    Ok(())
}

/// Returns the offset after the last whole line.
fn read_lines(path: &Path, offset: u64, take: &mut impl FnMut(Event)) -> io::Result<u64> {
    let mut lines = Lines::open(path, offset)?;
    while let Some(event) = lines.next()? {
        take(event);
    }
    Ok(lines.offset)
}

struct Lines {
    file: BufReader<File>,
    /// After the last whole line that has been read.
    offset: u64,
    line: Vec<u8>,
}

impl Lines {
    fn open(path: &Path, offset: u64) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        file.seek(SeekFrom::Start(offset))?;
        Ok(Self {
            file,
            offset,
            line: Vec::new(),
        })
    }

    /// Passes over the lines that are no `T`.
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            self.line.clear();
            self.file.read_until(b'\n', &mut self.line)?;
            if !self.line.ends_with(b"\n") {
                return Ok(None);
            }
            self.offset += self.line.len() as u64;
            if let Ok(value) = serde_json::from_slice(&self.line) {
                return Ok(Some(value));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::policy::event::What;
    use crate::policy::fixtures::{HOUR, world};

    /// An event in a month after the fixtures' own, March 2031.
    fn event(months_later: u32) -> Event {
        let mut now = world("").now;
        now.utc += HOUR * 24 * 31 * months_later;
        Event::new(What::Reload, &now)
    }

    fn read(store: &Store, cursor: &mut Cursor) -> Vec<Event> {
        let mut events = Vec::new();
        *cursor = store
            .read_events(cursor, |event| events.push(event))
            .unwrap();
        events
    }

    #[test]
    fn a_torn_line_loses_only_itself_and_a_step_back_of_the_clock_loses_nothing() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(root.path(), "boot");
        let mut cursor = Cursor::default();
        store.append_events(&[event(1), event(1)]).unwrap();
        let april = store.events_directory().join("2031-04.jsonl");
        let whole = fs::read(&april).unwrap();
        fs::write(&april, &whole[..whole.len() - 9]).unwrap();
        assert_eq!(read(&store, &mut cursor), [event(1)]);

        store.append_events(&[event(1)]).unwrap();
        store.append_events(&[event(0)]).unwrap();
        assert_eq!(read(&store, &mut cursor), [event(0), event(1)]);
        assert_eq!(read(&store, &mut cursor), []);
    }

    #[test]
    fn only_the_newest_months_are_kept() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(root.path(), "boot");
        for month in 0..=MONTHS_KEPT as u32 {
            store.append_events(&[event(month)]).unwrap();
        }
        store.remove_old_events().unwrap();
        let kept = read(&store, &mut Cursor::default());
        assert_eq!((kept.len(), &kept[0]), (MONTHS_KEPT, &event(1)));
    }
}
