//! The sentences under the table: what is missing or wrong.

use super::{State, Status, stuck_processes};
use crate::gate::Gate;
use crate::policy::world::World;
use crate::report::advice;
use crate::text::{self, list};

impl Status {
    pub(super) fn notes_on(&self, world: &World, gate: &Gate) -> Vec<String> {
        [
            self.notes_on_gpus(world),
            self.notes_on_holders(world),
            self.notes_on_gate(gate),
        ]
        .concat()
    }

    fn notes_on_gpus(&self, world: &World) -> Vec<String> {
        let inventory = &world.inventory;
        let mut notes = Vec::new();
        if inventory.gpus.is_empty() {
            notes.push("no GPU was found; is the driver loaded?".to_owned());
        }
        for (pci, _) in &inventory.unidentified {
            notes.push(format!(
                "the driver does not say what the GPU at {pci} is, so nobody can have it"
            ));
        }
        notes.extend(world.drains.iter().map(|drain| drain.describe(world)));
        let whole = || self.gpus.iter().filter(|gpu| gpu.gpu.slice.is_none());
        let lost: Vec<String> = whole()
            .filter(|gpu| gpu.unreachable)
            .map(|gpu| gpu.gpu.label())
            .collect();
        if !lost.is_empty() {
            notes.push(format!(
                "NVML cannot reach {}; see the kernel's log. nvidia-smi may leave it out, and then \
                 its indexes differ from these",
                text::gpus(lost)
            ));
        }
        let nameless: Vec<String> = whole()
            .filter(|gpu| gpu.gpu.uuid.is_none())
            .map(|gpu| gpu.gpu.label())
            .collect();
        if !nameless.is_empty() {
            notes.push(format!(
                "the driver shows no UUID yet for {}",
                text::gpus(nameless)
            ));
        }
        notes
    }

    fn notes_on_holders(&self, world: &World) -> Vec<String> {
        let grants = self
            .grants
            .iter()
            .map(|grant| (format!("grant {}", grant.id), &grant.gpus));
        let jobs = self
            .jobs
            .iter()
            .map(|job| (format!("job {}", job.id), &job.gpus));
        let rules = self.rules.iter().map(|rule| {
            (
                format!("the [[access]] rule at line {}", rule.line),
                &rule.gpus,
            )
        });
        let mut notes = Vec::new();
        for (holder, gpus) in grants.chain(jobs).chain(rules) {
            for missing in gpus.iter().filter(|gpu| gpu.index.is_none()) {
                notes.push(format!("{holder} is for {}", missing.label()));
            }
        }
        notes.extend(advice::unconfined_jobs(world));
        for grant in world.live_grants().filter(|grant| world.is_orphaned(grant)) {
            // Its id would stand for the whole group.
            let which = match grant.group {
                Some(_) => format!("--user {}", grant.user),
                None => grant.id.to_string(),
            };
            notes.push(format!(
                "{grant} is orphaned: that account is gone or renamed; end it with \
                 `gpu-gate revoke {which}`"
            ));
        }
        for process in stuck_processes(world) {
            notes.push(format!(
                "{process} has been signalled, but is stuck in the kernel and still holds its GPU"
            ));
        }
        if !self.partly_examined_users.is_empty() {
            notes.push(format!(
                "not all the open files of {} were examined, since there are so many; \
                 `sudo gpu-gate reclaim` examines all",
                list(&self.partly_examined_users)
            ));
        }
        notes
    }

    fn notes_on_gate(&self, gate: &Gate) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.daemon_running && self.state != State::NotSetUp {
            notes.push(
                "the daemon is not answering; the kernel still applies every rule".to_owned(),
            );
        }
        let faults = [
            gate.store.grants().load().err(),
            gate.store.resolved_config().load().err(),
        ];
        notes.extend(faults.into_iter().flatten().map(|fault| fault.message));
        notes
    }
}
