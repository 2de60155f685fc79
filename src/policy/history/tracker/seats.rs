//! Who is on each GPU, and how its time is divided among them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::event::LoggedGpu;
use crate::policy::history::{Ending, Holder, Load, Milliseconds, Share, Sink, Stay};

/// By the stored name of the whole GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seats(BTreeMap<String, OneGpu>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct OneGpu {
    /// The time before this has been reported.
    reported_until: Milliseconds,
    load: Load,
    seats: Vec<Seat>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Seat {
    hold: String,
    holder: Holder,
    gpu: LoggedGpu,
    since: Milliseconds,
}

/// The driver does not say how large a slice is, so those of one GPU count alike.
fn size_of(gpu: &LoggedGpu) -> f64 {
    1.0 / gpu.of_slices.unwrap_or(1).max(1) as f64
}

impl Seat {
    fn is(&self, hold: &str, gpu: &LoggedGpu) -> bool {
        self.hold == hold && self.gpu.id.slice == gpu.id.slice
    }

    fn report(&self, to: Milliseconds, ending: Option<Ending>, sink: &mut impl Sink) {
        sink.stay(Stay {
            holder: &self.holder,
            gpu: &self.gpu,
            from: self.since,
            to,
            ending,
        });
    }
}

impl OneGpu {
    /// Call this before any change. A GPU's hour counts once, however many share it.
    fn report_until(&mut self, now: Milliseconds, sink: &mut impl Sink) {
        let from = std::mem::replace(&mut self.reported_until, now);
        if from >= now {
            return;
        }
        let claimed: f64 = self.seats.iter().map(|seat| size_of(&seat.gpu)).sum();
        for seat in &self.seats {
            sink.share(Share {
                user: &seat.holder.user,
                gpu: &seat.gpu.id.gpu,
                from,
                to: now,
                fraction: size_of(&seat.gpu) / claimed.max(1.0),
                load: self.load,
            });
        }
    }
}

impl Seats {
    pub fn take(
        &mut self,
        hold: &str,
        holder: &Holder,
        gpus: &[LoggedGpu],
        now: Milliseconds,
        sink: &mut impl Sink,
    ) {
        for gpu in gpus {
            let on = self.0.entry(gpu.id.gpu.clone()).or_default();
            if on.seats.iter().any(|seat| seat.is(hold, gpu)) {
                continue;
            }
            on.report_until(now, sink);
            // The last sample was of someone else's work.
            on.load = Load::Unknown;
            on.seats.push(Seat {
                hold: hold.to_owned(),
                holder: holder.clone(),
                gpu: gpu.clone(),
                since: now,
            });
        }
    }

    pub fn leave(
        &mut self,
        hold: &str,
        gpus: &[LoggedGpu],
        now: Milliseconds,
        ending: Ending,
        sink: &mut impl Sink,
    ) {
        for gpu in gpus {
            let Some(on) = self.0.get_mut(&gpu.id.gpu) else {
                continue;
            };
            on.report_until(now, sink);
            for seat in on.seats.extract_if(.., |seat| seat.is(hold, gpu)) {
                seat.report(now, Some(ending), sink);
            }
        }
    }

    /// As [`Seats::leave`], but what has not been reported yet never is.
    pub fn forget(&mut self, hold: &str, gpus: &[LoggedGpu]) {
        for gpu in gpus {
            if let Some(on) = self.0.get_mut(&gpu.id.gpu) {
                on.seats.retain(|seat| seat.hold != hold);
            }
        }
    }

    /// Has seats that were taken just now begin at `start`.
    pub fn backdate(
        &mut self,
        hold: &str,
        gpus: &[LoggedGpu],
        start: Milliseconds,
        sink: &mut impl Sink,
    ) {
        for gpu in gpus {
            let seats = self.0.get_mut(&gpu.id.gpu).map(|on| &mut on.seats);
            if let Some(seat) = seats.into_iter().flatten().find(|seat| seat.is(hold, gpu)) {
                sink.share(unshared(&seat.holder, gpu, start, seat.since));
                seat.since = start;
            }
        }
    }

    /// The load of a GPU that `loads` leaves out becomes unknown.
    pub fn set_loads(
        &mut self,
        loads: &BTreeMap<&str, Load>,
        now: Milliseconds,
        sink: &mut impl Sink,
    ) {
        for (name, on) in &mut self.0 {
            let load = loads.get(name.as_str()).copied().unwrap_or_default();
            if load != on.load {
                on.report_until(now, sink);
                on.load = load;
            }
        }
    }

    pub fn clear(&mut self, now: Milliseconds, ending: Option<Ending>, sink: &mut impl Sink) {
        for mut on in std::mem::take(&mut self.0).into_values() {
            on.report_until(now, sink);
            for seat in on.seats {
                seat.report(now, ending, sink);
            }
        }
    }
}

fn unshared<'a>(
    holder: &'a Holder,
    gpu: &'a LoggedGpu,
    from: Milliseconds,
    to: Milliseconds,
) -> Share<'a> {
    Share {
        user: &holder.user,
        gpu: &gpu.id.gpu,
        from,
        to,
        fraction: size_of(gpu),
        load: Load::Unknown,
    }
}

/// For a grant that had expired by the time that the log learnt of it.
pub fn report_past(
    holder: &Holder,
    gpus: &[LoggedGpu],
    from: Milliseconds,
    to: Milliseconds,
    sink: &mut impl Sink,
) {
    if from >= to {
        return;
    }
    for gpu in gpus {
        sink.share(unshared(holder, gpu, from, to));
        sink.stay(Stay {
            holder,
            gpu,
            from,
            to,
            ending: Some(Ending::Expired),
        });
    }
}
