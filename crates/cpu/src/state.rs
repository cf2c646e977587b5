//! Where recurrent layers keep what they remember of a sequence.
//!
//! A layer's state is in float32: each head's matrix, and then the inputs of the last tokens, which the
//! convolution still needs. It is stored by lane, and each lane has one part for each layer.

use std::{collections::HashMap, iter, ops::Range};

use baton_core::{Shard, SlotId};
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
    /// The widths of q, k, v, dt and beta among a token's inputs.
    sections: [usize; 5],
}

impl StateShape {
    pub fn of(layer: &Recurrent) -> Self {
        let betas = if matches!(layer.rule, Rule::Delta { .. }) { layer.heads } else { 0 };
        let keys = layer.key_heads * layer.key_dim;
        let sections = [keys, keys, layer.heads * layer.value_dim, layer.heads, betas];
        Self {
            matrices: layer.heads * layer.key_dim * layer.value_dim,
            input_width: sections.iter().sum(),
            sections,
            history_tokens: layer.convolution.taps() - 1,
        }
    }

    pub fn history(self) -> usize {
        self.history_tokens * self.input_width
    }

    /// The values of a state that are in one of its `lanes`, in the order in which they are stored.
    pub fn runs(self, lane: usize, lanes: usize) -> impl Iterator<Item = Range<usize>> {
        let inputs = iter::repeat_n(self.sections, self.history_tokens).flatten();
        iter::once(self.matrices).chain(inputs).scan(0, move |end, width| {
            let start = *end + lane * width / lanes;
            *end += width;
            Some(start..start + width / lanes)
        })
    }

    /// The bytes of each recurrent layer in all the lanes of a shard, in their order.
    pub fn bytes_of_each(decoder: &Decoder, shard: Shard) -> impl Iterator<Item = usize> {
        decoder.recurrents().map(move |layer| {
            let whole = Self::of(layer);
            let each = (whole.matrices + whole.history()) / layer.key_heads;
            each * shard.part(layer.key_heads).len() * size_of::<f32>()
        })
    }
}
