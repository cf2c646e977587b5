//! The start of a pass of a drafter that reads hidden states: it fetches them, and joins them with
//! the tokens' embeddings.

use baton_core::GroupId;
use baton_model::{InputJoin, StateInput};

use crate::{
    error::Result,
    layers::{
        Builder, Network, Norm, Pass, Taps,
        residual::{norm_threads, with_hidden},
    },
    linear::{Matrix, Output},
    runtime::{
        Kernel, Launch, Region, Source,
        kernels::join::{self, Residual},
    },
    step::{Gather, Wanted},
};

pub struct StateReader {
    /// Whether a pass's output is its normed rows of logits, or else its own tap.
    pub next_state_normed: bool,
    zero_first_token: bool,
    state_first: bool,
    leaves: Residual,
    hidden: usize,
    token_norm: Norm,
    state_norm: Norm,
    /// With the rows that it reads.
    tap_projection: Option<(Matrix, Region)>,
    join_projection: Option<Matrix>,
    states: Region,
    joined: Region,
    gather: Gather,
    join: Kernel,
}

impl StateReader {
    pub fn new(builder: &mut Builder, input: &StateInput) -> Result<Self> {
        let hidden = builder.hidden;
        let (join_projection, leaves) = match &input.join {
            InputJoin::Attention { normed_residual: false } => (None, Residual::State),
            InputJoin::Attention { normed_residual: true } => (None, Residual::NormedState),
            InputJoin::Projection { linear, .. } => {
                (Some(builder.projection(linear)?), Residual::Unchanged)
            }
        };
        let tap_projection = match &input.tap_projection {
            Some(w) => Some((builder.projection(w)?, builder.rows("target's taps", w.inputs()))),
            None => None,
        };
        Ok(Self {
            next_state_normed: input.next_state_normed,
            zero_first_token: input.zero_first_token,
            state_first: matches!(input.join, InputJoin::Projection { state_first: true, .. }),
            leaves,
            hidden,
            token_norm: builder.norm(&input.token_norm, hidden)?,
            state_norm: builder.norm(&input.state_norm, hidden)?,
            tap_projection,
            join_projection,
            states: builder.rows("states", hidden),
            joined: builder.rows("joined", 2 * hidden),
            gather: Gather::new(builder.loader),
            join: builder.loader.overlapping(with_hidden(Source::new(join::FILE), hidden)),
        })
    }

    /// What the first block reads, unless that is the residual stream.
    pub fn first_input(&self) -> Option<Region> {
        self.join_projection.is_none().then(|| self.joined.clone())
    }

    /// Follows the embedding. A first pass has the `target`'s taps.
    pub fn enqueue(&self, pass: &Pass, network: &Network, target: Option<&Taps>) -> Result<()> {
        let (Pass { stream, slots, gemm, .. }, tokens) = (pass, pass.rows());
        let [states, joined, residual] =
            [&self.states, &self.joined, &network.residual.tokens].map(Region::address);
        let gather = |from, out, width| {
            self.gather.run(stream, slots, Wanted::States(tokens), from, out, width)
        };
        let project = |x, w, out| gemm.multiply(stream, tokens, x, w, out, Output::Bf16);
        match (target, &self.tap_projection) {
            (Some(target), Some((w, taps))) => {
                gather(target.address(), taps.address(), target.width)?;
                project(taps.address(), w, states)?;
            }
            (Some(target), None) => gather(target.address(), states, self.hidden)?,
            (None, _) if self.next_state_normed => {
                gather(network.head.normed.address(), states, self.hidden)?;
            }
            (None, _) => gather(network.taps.address(), states, self.hidden)?,
        }

        let args = join::Args {
            residual,
            states,
            token_norm: Norm::argument(Some(&self.token_norm)),
            state_norm: Norm::argument(Some(&self.state_norm)),
            places: network.embedding.positions.places(GroupId(0)),
            out: joined,
            leaves: self.leaves,
            state_first: self.state_first,
            zero_first_token: self.zero_first_token,
        };
        self.join.launch(stream, Launch::new(tokens, norm_threads(self.hidden)), &args)?;
        self.join_projection.iter().try_for_each(|w| project(joined, w, residual))
    }
}
