//! Who held which GPUs from when to when.

use jiff::{Timestamp, ZonedDateTime};
use serde::Serialize;

use super::GpuView;
use crate::error::Result;
use crate::gate::Gate;
use crate::host::users;
use crate::policy::history::period::Period;
use crate::policy::history::stays::{Entry, Stays, WhichUser};
use crate::policy::history::{Ending, Milliseconds};
use crate::policy::inventory::{GpuId, Inventory};
use crate::policy::select::GpuList;

pub const DEFAULT_SINCE: &str = "1d";

pub struct HistoryQuery<'a> {
    pub since: &'a str,
    pub until: Option<&'a str>,
    pub user: Option<&'a str>,
    pub gpus: Option<&'a str>,
}

#[derive(Serialize)]
pub struct HistoryEntry {
    /// `job` or `grant`.
    pub kind: &'static str,
    pub scheduler: Option<String>,
    pub id: String,
    pub user: String,
    pub uid: u32,
    pub group: Option<String>,
    pub gpus: Vec<GpuView>,
    pub from: Timestamp,
    /// Absent, like `ended`, while it goes on.
    pub until: Option<Timestamp>,
    pub seconds: u64,
    pub ended: Option<Ending>,
    pub reason: String,
}

fn time_at(time: Milliseconds) -> Timestamp {
    Timestamp::from_second(time.div_euclid(1000)).unwrap_or_default()
}

impl HistoryEntry {
    fn of(entry: Entry, gpus: &[GpuId], inventory: &Inventory) -> Self {
        let holder = entry.holder;
        let mut gpus: Vec<GpuView> = gpus.iter().map(|id| past_gpu(id, inventory)).collect();
        gpus.sort_by_key(|gpu| (gpu.index, gpu.slice));
        Self {
            kind: if holder.scheduler.is_some() {
                "job"
            } else {
                "grant"
            },
            scheduler: holder.scheduler,
            id: holder.id,
            user: holder.user.name,
            uid: holder.user.uid,
            group: holder.group,
            gpus,
            from: time_at(entry.from),
            until: entry.ending.map(|_| time_at(entry.to)),
            seconds: (entry.to - entry.from + 500).unsigned_abs() / 1000,
            ended: entry.ending,
            reason: holder.reason,
        }
    }
}

/// A slice that no longer exists still shows under today's number of its GPU.
fn past_gpu(id: &GpuId, inventory: &Inventory) -> GpuView {
    GpuView {
        index: inventory.index_of(&id.gpu),
        ..GpuView::of_id(id, inventory)
    }
}

/// Oldest first.
pub fn history(gate: &Gate, query: &HistoryQuery) -> Result<Vec<HistoryEntry>> {
    let period = Period::parse(query.since, query.until, &ZonedDateTime::now())?;
    let inventory = gate.world_for_hooks()?.inventory;
    let gpus = match query.gpus {
        Some(list) => Some(GpuList::parse(list)?.resolve(&inventory)?),
        None => None,
    };
    let mut user = None;
    // A deleted account may still be in the log, so this is an error only if it is not.
    let mut unknown_user = None;
    if let Some(name) = query.user {
        match users::require(name) {
            Ok(account) => user = Some(WhichUser::Account(account)),
            Err(error) => {
                user = Some(WhichUser::Named(name.to_owned()));
                unknown_user = Some(error);
            }
        }
    }
    let mut stays = Stays::new(&period, &inventory, user, gpus);
    gate.replay_history(&mut stays)?;
    let entries = stays.into_entries()?;
    if let Some(error) = unknown_user
        && entries.is_empty()
    {
        return Err(error);
    }
    let view = |(entry, gpus): (Entry, Vec<GpuId>)| HistoryEntry::of(entry, &gpus, &inventory);
    Ok(entries.into_iter().map(view).collect())
}
