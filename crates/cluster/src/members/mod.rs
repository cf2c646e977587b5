//! Who the workers are. Each keeps a record under a lease, and gateways watch the records.

mod models;
mod record;
mod registration;
mod roster;

use std::time::Duration;

pub(crate) use self::record::Record;
pub use self::record::{KnownModel, Limits, Member, Role};
pub use self::registration::{LEASE_TTL, Registration};
pub use self::roster::{Roster, follow};
use crate::etcd::EtcdError;

/// The parts of keys under which the records are.
const MEMBERS: &str = "members";
const MODELS: &str = "models";
/// The pause before etcd is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Logs when a task loses etcd and when it has it back, and not each attempt between.
#[derive(Default)]
struct Outage(Option<EtcdError>);

impl Outage {
    fn report(&mut self, task: &str, error: Option<EtcdError>) {
        match (&error, &self.0) {
            (Some(new), old) if Some(new) != old.as_ref() => {
                tracing::warn!(error = new.to_string(), "cannot {task}; trying again");
            }
            (None, Some(_)) => tracing::info!("able to {task} again"),
            _ => {}
        }
        self.0 = error;
    }
}
