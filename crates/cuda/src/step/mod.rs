//! How a step reaches the device: its sizes, its layout in words, and the state of each slot.

mod encode;
mod gather;
mod limits;
mod slots;
mod strands;

pub use encode::{Encoder, ItemPlanner, Purpose, StepWords, logit_rows, place, words_of};
pub use gather::{Gather, Wanted};
pub use limits::Limits;
pub use slots::Slots;
pub use strands::{Strand, Strands};
