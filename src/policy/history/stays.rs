//! The list of who had which GPUs from when to when.

use std::collections::BTreeMap;

use super::period::Period;
use super::{Ending, Holder, Milliseconds, Sink, Stay};
use crate::error::{Error, Kind, Result};
use crate::policy::inventory::{GpuId, GpuUnit, Inventory};
use crate::policy::records::Account;

const MAX_ENTRIES: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub from: Milliseconds,
    pub to: Milliseconds,
    pub holder: Holder,
    pub ending: Option<Ending>,
}

pub enum WhichUser {
    Account(Account),
    /// A deleted account has no uid any more, and goes by its recorded name.
    Named(String),
}

pub struct Stays<'a> {
    period: &'a Period,
    inventory: &'a Inventory,
    user: Option<WhichUser>,
    gpus: Option<Vec<GpuUnit>>,
    entries: BTreeMap<Entry, Vec<GpuId>>,
}

impl<'a> Stays<'a> {
    pub fn new(
        period: &'a Period,
        inventory: &'a Inventory,
        user: Option<WhichUser>,
        gpus: Option<Vec<GpuUnit>>,
    ) -> Self {
        Self {
            period,
            inventory,
            user,
            gpus,
            entries: BTreeMap::new(),
        }
    }

    /// Oldest first.
    pub fn into_entries(self) -> Result<BTreeMap<Entry, Vec<GpuId>>> {
        if self.entries.len() > MAX_ENTRIES {
            let message = format!("the history of that period has over {MAX_ENTRIES} entries");
            return Err(Error::new(Kind::LimitExceeded, message)
                .fix("narrow it with --since, --until, --user or --gpu-ids"));
        }
        Ok(self.entries)
    }

    fn is_wanted(&self, stay: &Stay) -> bool {
        let user = &stay.holder.user;
        let is_users = match &self.user {
            Some(WhichUser::Account(wanted)) => wanted == user,
            Some(WhichUser::Named(name)) => *name == user.name,
            None => true,
        };
        is_users
            && stay.from < stay.to
            && stay.from < self.period.end()
            && stay.to > self.period.start()
            && self.is_wanted_gpu(&stay.gpu.id)
    }

    /// A slice that no longer exists is still found under its GPU.
    fn is_wanted_gpu(&self, id: &GpuId) -> bool {
        let Some(wanted) = &self.gpus else {
            return true;
        };
        let Some(gpu) = self.inventory.index_of(&id.gpu) else {
            return false;
        };
        let held = GpuUnit {
            gpu,
            slice: id.slice,
        };
        wanted.iter().any(|unit| unit.overlaps(held))
    }
}

impl Sink for Stays<'_> {
    fn stay(&mut self, stay: Stay) {
        if self.entries.len() > MAX_ENTRIES || !self.is_wanted(&stay) {
            return;
        }
        let entry = Entry {
            from: stay.from,
            to: stay.to,
            holder: stay.holder.clone(),
            ending: stay.ending,
        };
        let gpus = self.entries.entry(entry).or_default();
        gpus.push(stay.gpu.id.clone());
    }
}
