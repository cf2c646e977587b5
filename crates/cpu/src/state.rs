//! Where recurrent layers keep what they remember of a sequence.
//!
//! A stored state has one part for each layer, in float32: each head's matrix, and then the inputs
//! of the last tokens, which the convolution still needs.

use std::collections::HashMap;

use baton_core::SlotId;
use baton_model::{Decoder, Recurrent, Rule};

/// For each slot and recurrent layer, the inputs of the tokens since the slot's stored state.
pub(crate) type PendingInputs = HashMap<(SlotId, usize), Vec<f32>>;

/// The sizes of one layer's part, in values.
#[derive(Clone, Copy)]
pub(crate) struct StateShape {
    pub matrices: usize,
    /// A token's inputs: the convolution's channels, then dt, then any beta.
    pub input_width: usize,
    /// The tokens before its own that the convolution reads.
    pub history_tokens: usize,
}

impl StateShape {
    pub fn of(layer: &Recurrent) -> Self {
        let per_head = if matches!(layer.rule, Rule::Delta { .. }) { 2 } else { 1 };
        Self {
            matrices: layer.heads * layer.key_dim * layer.value_dim,
            input_width: layer.convolution.channels() + per_head * layer.heads,
            history_tokens: layer.convolution.taps() - 1,
        }
    }

    pub fn history(self) -> usize {
        self.history_tokens * self.input_width
    }

    /// The bytes of each recurrent layer's part, in their order.
    pub fn bytes_of_each(decoder: &Decoder) -> impl Iterator<Item = usize> {
        decoder.recurrents().map(Self::of).map(|x| (x.matrices + x.history()) * size_of::<f32>())
    }
}
