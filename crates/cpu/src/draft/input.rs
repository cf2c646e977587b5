//! How tokens and hidden states enter a drafter that reads both.

use baton_engine::DeviceError;
use baton_model::{InputJoin, StateInput};

use crate::{
    Machine,
    batch::Batch,
    decoder::{Activations, Decoder, Entry},
    layers::Norm,
    linear::Matrix,
};

pub(super) struct StateReader {
    tap_norm: Option<Norm>,
    tap_projection: Option<Matrix>,
    token_norm: Norm,
    state_norm: Norm,
    join: Join,
    next_state_normed: bool,
    zero_first_token: bool,
}

/// As [`InputJoin`].
enum Join {
    Attention { normed_residual: bool },
    Projection { matrix: Matrix, state_first: bool },
}

impl StateReader {
    pub fn new(
        machine: &mut Machine,
        input: &StateInput,
        width: usize,
    ) -> Result<Self, DeviceError> {
        let mut matrix = |linear| Matrix::new(machine, linear);
        Ok(Self {
            tap_norm: input.tap_norm.as_ref().map(|norm| Norm::new(norm, width)),
            tap_projection: input.tap_projection.as_ref().map(&mut matrix).transpose()?,
            token_norm: Norm::new(&input.token_norm, width),
            state_norm: Norm::new(&input.state_norm, width),
            join: match input.join {
                InputJoin::Attention { normed_residual } => Join::Attention { normed_residual },
                InputJoin::Projection { ref linear, state_first } => {
                    Join::Projection { matrix: matrix(linear)?, state_first }
                }
            },
            next_state_normed: input.next_state_normed,
            zero_first_token: input.zero_first_token,
        })
    }

    /// The states of the first pass, from the target's taps.
    pub fn first_states(&self, machine: &mut Machine, mut taps: Vec<f32>) -> Vec<f32> {
        if let Some(norm) = &self.tap_norm {
            norm.apply(machine, &mut taps);
        }
        let Some(projection) = &self.tap_projection else { return taps };
        let mut states = Vec::new();
        projection.apply(machine, &taps, &mut states);
        states
    }

    /// The states that a pass leaves for the next, one for each token that had logits.
    pub fn next_states<'a>(&self, activations: &'a Activations) -> &'a [f32] {
        if self.next_state_normed { &activations.normed } else { &activations.residual }
    }

    /// Readies `activations` for the decoder's layers.
    pub fn enter(
        &self,
        machine: &mut Machine,
        decoder: &Decoder,
        batch: &Batch,
        states: &[f32],
        activations: &mut Activations,
    ) -> Entry {
        let Activations { residual, normed, .. } = activations;
        let width = decoder.hidden_size;
        decoder.embed(machine, &batch.tokens, residual);
        for sequence in batch.sequences.iter().filter(|x| self.zero_first_token && x.start == 0) {
            residual[sequence.tokens.start * width..][..width].fill(0.0);
        }
        let (mut normed_tokens, mut normed_states) = (Vec::new(), Vec::new());
        self.token_norm.apply_into(machine, residual, &mut normed_tokens);
        self.state_norm.apply_into(machine, states, &mut normed_states);
        match &self.join {
            &Join::Attention { normed_residual } => {
                side_by_side(&normed_tokens, &normed_states, width, normed);
                residual.copy_from_slice(if normed_residual { &normed_states } else { states });
                Entry::Normed
            }
            Join::Projection { matrix, state_first } => {
                if *state_first {
                    side_by_side(&normed_states, &normed_tokens, width, normed);
                } else {
                    side_by_side(&normed_tokens, &normed_states, width, normed);
                }
                matrix.apply(machine, normed, residual);
                Entry::Residual
            }
        }
    }
}

fn side_by_side(left: &[f32], right: &[f32], width: usize, out: &mut Vec<f32>) {
    out.clear();
    for (left, right) in left.chunks_exact(width).zip(right.chunks_exact(width)) {
        out.extend(left.iter().chain(right));
    }
}
