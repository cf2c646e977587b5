//! Keeps the histories of sessions and stored responses, in etcd, in a file or in memory.
//! Invariant: a change takes effect whole, in one transaction, or not at all. No clock and no lease
//! decides whether a write is safe; only the revisions that the transaction compares do.

mod budget;
mod error;
mod history;
mod keys;
pub mod kv;
mod loaded;
mod lock;
mod log;
mod record;
mod responses;
mod scan;
mod shares;
mod store;
mod sweep;
mod tenants;
mod turn;
mod writer;

/// The records of `proto/stored.proto`.
pub mod stored {
    include!(concat!(env!("OUT_DIR"), "/baton.stored.rs"));
}

pub use error::Error;
pub use keys::{ID_BYTES_MAX, ResponseId, SessionKey};
pub use loaded::{LOADED_BYTES_MAX, Loaded};
pub use lock::Witness;
pub use log::SESSION_BYTES_MAX;
pub use record::FORMAT_VERSION;
pub use responses::{Chain, NewResponse, Responses};
pub use store::{Session, Settings, Store};
pub use tenants::TenantSessions;
pub use turn::{Begun, OpenTurn};
