//! Looking for processes in a new job's way, for `policy::conflict`.

use std::time::Duration;

use super::Gate;
use crate::error::Result;
use crate::gpu::nvml::Question;
use crate::host::descriptors::Budget;
use crate::policy::conflict;
use crate::policy::decision::{Command, Decision};
use crate::policy::event::{Event, What};
use crate::policy::records::Job;

const ROUNDS: usize = 3;
const BRIEF_QUESTION: Question = Question {
    patience: Duration::from_secs(2),
    ..Question::FRESH
};

impl Gate {
    /// Reports the processes, or sends them SIGTERM. `None` if there was nothing to decide.
    pub fn resolve_conflicts(&self, jobs: &[Job]) -> Result<Option<Decision>> {
        let world = self.world_for_hooks()?;
        if world.is_open_to_all() {
            return Ok(None);
        }
        let inventory = &world.inventory;
        let found = self.find_processes(&world, Some(&|uid| uid != 0), Budget::FOR_REPORTS)?;
        let mut seen = found.processes;
        let doubtful: Vec<_> = jobs
            .iter()
            .filter(|job| conflict::may_have_any(job, &seen, inventory))
            .map(|job| job.key.clone())
            .collect();
        if doubtful.is_empty() {
            return Ok(None);
        }
        if let Ok(answer) = self.ask_for_contexts(&world, BRIEF_QUESTION) {
            answer.add_contexts(&mut seen, inventory);
        }
        let decision = self.transact(Command::Conflicts(doubtful, seen))?;
        self.send_signals(&decision);
        Ok(Some(decision))
    }

    /// As [`Gate::resolve_conflicts`], and returns once the signalled processes have gone.
    pub fn empty_gpus_for(&self, job: Job) -> Result<()> {
        let ends_any = |event: &Event| match &event.what {
            What::Conflict { ended, .. } => !ended.is_empty(),
            _ => false,
        };
        // A process may have handed its GPU to a child before it went.
        for _ in 0..ROUNDS {
            let Some(decision) = self.resolve_conflicts(std::slice::from_ref(&job))? else {
                break;
            };
            if !decision.events.iter().any(ends_any) {
                break;
            }
            let id = decision.world.last_cleanup_id;
            let report = self.follow_cleanups(decision, |cleanup| cleanup.id == id);
            if let Some(failure) = report.failure {
                return Err(failure);
            }
        }
        Ok(())
    }
}
