//! A fake model and executor, for testing what lies above the `Executor` trait.
//! Invariant: only tests depend on this crate.

mod executor;
mod model;
mod rig;

pub use model::{VOCAB_SIZE, expected};
pub use rig::{Rig, Setup};
