//! A second model that guesses the target's next tokens, whatever its kind.

mod eagle3;
mod mtp;
mod standalone;

use std::path::Path;

use baton_core::{DraftLimits, TokenId};

use crate::{Decoder, Linear, ModelError, Norm};

/// A drafter that has been checked against its target.
#[derive(Clone, Debug)]
pub struct DraftModel {
    /// Complete, also where a tensor is the target's. Its `vocab_size` is the target's and counts
    /// the rows of the embedding; the head has [`Self::head_size`] rows. No position may reach its
    /// `max_positions`, which can be less than the target's.
    pub decoder: Decoder,
    /// Whether the embedding's table is the target's, so that a device needs no second copy.
    pub shares_embedding: bool,
    /// The same for the head.
    pub shares_head: bool,
    /// The token that each row of the head stands for, none twice; `None` is row `i` for token `i`.
    /// Other tokens are never drafted.
    pub target_ids: Option<Vec<TokenId>>,
    /// `None` for a model that reads tokens alone.
    pub states: Option<StateInput>,
}

/// How a drafter reads the target's hidden states. At position `i` it takes the state at `i` with
/// the token at `i + 1`, and predicts the token at `i + 2`. It has one layer of attention, and the
/// target's hidden size.
#[derive(Clone, Debug)]
pub struct StateInput {
    /// The target's residual streams that are read, each as it enters the layer of that index, in
    /// ascending order. The number of layers stands for the stream before the final norm.
    pub taps: Vec<usize>,
    /// Applied to each tap. It is the target's final norm, for a drafter that reads what the head does.
    pub tap_norm: Option<Norm>,
    /// `[hidden_size, taps * hidden_size]`: makes a state of the taps, laid side by side. Without
    /// it there is one tap, which is the state. Only the first pass needs either.
    pub tap_projection: Option<Linear>,
    /// The RMS norm of the token's embedding.
    pub token_norm: Norm,
    /// The RMS norm of the state.
    pub state_norm: Norm,
    pub join: InputJoin,
    /// Whether the next pass takes this one's output after the final norm, or before it.
    pub next_state_normed: bool,
    /// Whether the embedding is replaced by zeros at position 0.
    pub zero_first_token: bool,
}

/// How the normed token and the normed state enter the layer.
#[derive(Clone, Debug)]
pub enum InputJoin {
    /// Side by side, token first, straight into q, k and v, which have `2 * hidden_size` inputs.
    /// The first block has no norm before its op. The residual stream starts as the state, after
    /// its norm if `normed_residual`.
    Attention { normed_residual: bool },
    /// Side by side, through this `[hidden_size, 2 * hidden_size]` matrix, which gives the residual
    /// stream that enters an ordinary layer.
    Projection { linear: Box<Linear>, state_first: bool },
}

impl DraftModel {
    /// The number of logits.
    pub fn head_size(&self) -> usize {
        self.target_ids.as_ref().map_or(self.decoder.vocab_size, Vec::len)
    }

    pub fn limits(&self) -> DraftLimits {
        // A config's sizes fit 32 bits.
        DraftLimits {
            max_positions: self.decoder.max_positions as u32,
            reads_states: self.states.is_some(),
        }
    }

    /// The target's residual streams that the executor has to keep from each step.
    pub fn taps(&self) -> &[usize] {
        self.states.as_ref().map_or(&[], |states| &states.taps)
    }
}

fn require_same(folder: &Path, what: &str, ours: usize, theirs: usize) -> Result<(), ModelError> {
    if ours == theirs {
        return Ok(());
    }
    Err(ModelError::misfit(folder, format!("its {what} is {ours} and the model's is {theirs}")))
}
