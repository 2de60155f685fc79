//! Logging. Each field of an event appears in the journal as `GPU_GATE_<NAME>`.

use tracing_subscriber::layer::SubscriberExt;

/// Without a journal, events are dropped: no command fails for want of one.
pub fn connect() {
    if let Ok(layer) = tracing_journald::layer() {
        let layer = layer.with_field_prefix(Some("GPU_GATE".into())).with_syslog_identifier("gpu-gate".into());
        let subscriber = tracing_subscriber::registry().with(layer);
        let _ = tracing::subscriber::set_global_default(subscriber);
    }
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
