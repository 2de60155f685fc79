//! Logging. Each field of an event appears in the journal as `GPU_GATE_<NAME>`.

use std::sync::LazyLock;

use tracing::{Event, Metadata};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;

/// Connecting wakes journald, and most runs of a hook have nothing to say. So the first event
/// connects.
static JOURNAL: LazyLock<Option<tracing_journald::Layer>> = LazyLock::new(|| {
    let layer = tracing_journald::layer().ok()?;
    Some(
        layer
            .with_field_prefix(Some("GPU_GATE".into()))
            .with_syslog_identifier("gpu-gate".into()),
    )
});

struct ToJournal;

impl Layer<Registry> for ToJournal {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, Registry>) -> bool {
        metadata.is_event()
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, Registry>) {
        if let Some(journal) = &*JOURNAL {
            journal.on_event(event, context);
        }
    }
}

/// Without a journal, events are dropped: no command fails for want of one.
pub fn start_logging() {
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ToJournal));
}

/// Logs a failure that stops nothing.
pub trait OrWarn<T> {
    fn or_warn(self) -> Option<T>;
}

impl<T> OrWarn<T> for crate::error::Result<T> {
    fn or_warn(self) -> Option<T> {
        self.inspect_err(|error| tracing::warn!("{error}")).ok()
    }
}
