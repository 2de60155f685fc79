//! Reading the event log for `policy::history`, and adding the load to it.

use super::Gate;
use crate::error::Result;
use crate::gpu::nvml::Question;
use crate::policy::event::Event;
use crate::policy::history::boots::Boots;
use crate::policy::history::sampler::{self, SAMPLE_EVERY, SAMPLE_LASTS, Sample, Sampler};
use crate::policy::history::{Sink, Tracker};

impl Gate {
    /// Tells `sink` of everything that has been held, up to now.
    pub fn replay_history(&self, sink: &mut impl Sink) -> Result<()> {
        let now = self.machine.now()?;
        let mut boots = Boots::new(&now);
        self.store.read_moments(|moment| boots.note(moment))?;
        let mut tracker = Tracker::default();
        self.store.read_events_in_order(
            |event| boots.order(&event.boot_id, event.since_boot),
            |event| tracker.apply(&event, boots.start(&event.boot_id), sink),
        )?;
        tracker.finish(&now, boots.start(&now.boot_id), sink);
        Ok(())
    }

    /// Samples the load of the GPUs that are held, if that is due.
    pub fn log_load(&self, sampler: &mut Sampler) -> Result<()> {
        let now = self.machine.now()?.since_boot;
        if now < sampler.next_sample {
            return Ok(());
        }
        sampler.next_sample = now + SAMPLE_EVERY;
        let world = self.world()?;
        if !sampler::is_worth_sampling(&world) {
            return Ok(());
        }
        let question = Question {
            max_age: SAMPLE_EVERY / 3,
            ..Question::FRESH
        };
        let answer = self.ask_for_contexts(&world, question).ok();
        let answer = answer.filter(|answer| now < answer.asked_at + SAMPLE_LASTS);
        let sample = Sample::of(&world, |unit| {
            let reading = answer.as_ref()?.reading_of(unit, &world.inventory);
            reading?.load_percent
        });
        if let Some(what) = sampler.event_for(&sample, now) {
            self.store
                .append_events(&[Event::new(what, &self.machine.now()?)])?;
            sampler.note_logged(sample, now);
        }
        Ok(())
    }
}
