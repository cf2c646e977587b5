//! A fake model and executor, for testing what lies above the `Executor` trait.
//! Invariant: only tests depend on this crate.

mod copier;
mod drafter;
mod executor;
mod model;
mod pages;
mod rank;
mod rig;
pub mod sizing;
mod state;
mod tables;

pub use copier::FakeTiers;
pub use drafter::FakeDrafterConfig;
pub use model::{VOCAB_SIZE, expected, fake_adapter};
pub use pages::WireFault;
pub use rank::RankDevice;
pub use rig::{Rig, Setup};
