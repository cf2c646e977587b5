//! How a step reaches the device: its sizes, its layout in words, and the state of each slot.

mod encode;
#[cfg(any(test, feature = "gpu-tests"))]
pub mod examples;
mod gather;
mod images;
mod limits;
mod prefixes;
mod slots;
mod strands;

pub use encode::{Encoder, ItemPlan, ItemPlanner, Purpose, StepWords, logit_rows, place, words_of};
pub use gather::{Gather, Wanted};
pub use images::Features;
pub use limits::Limits;
pub use prefixes::Prefixes;
pub use slots::Slots;
pub use strands::{Strand, Strands};
