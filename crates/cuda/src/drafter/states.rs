//! The start of a pass of a drafter that reads hidden states: it fetches them, and joins them with
//! the tokens' embeddings.

use baton_model::{InputJoin, StateInput};

use crate::{
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    forward::Forward,
    gather::Wanted,
    kernels::{Loader, Shape},
    product::{Output, Products, Use, room_for},
    taps::Taps,
    weights::Matrix,
};

/// The twin of `Residual` in `join.cu`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Residual {
    Unchanged,
    State,
    NormedState,
}

#[repr(C)]
struct JoinArgs {
    residual: Address,
    states: Address,
    token_norm: Address,
    state_norm: Address,
    places: Address,
    out: Address,
    epsilon: f32,
    state_first: u32,
    zero_first_token: u32,
    leaves: Residual,
}

pub struct StateReader {
    /// Whether a pass's output is its normed rows of logits, or else its own tap.
    pub next_state_normed: bool,
    zero_first_token: bool,
    leaves: Residual,
    shape: Shape,
    epsilon: f32,
    token_norm: Buffer,
    state_norm: Buffer,
    tap_projection: Option<Matrix>,
    join_projection: Option<Matrix>,
    taps: Buffer,
    states: Buffer,
    joined: Buffer,
    join: Kernel,
    products: Products,
}

impl StateReader {
    pub fn new(
        loader: Loader,
        stream: &Stream,
        input: &StateInput,
        shape: Shape,
        epsilon: f32,
        tokens: usize,
    ) -> Result<Self> {
        let (join_projection, leaves) = match &input.join {
            InputJoin::Attention { normed_residual: false } => (None, Residual::State),
            InputJoin::Attention { normed_residual: true } => (None, Residual::NormedState),
            InputJoin::Projection(w) => (Some(Matrix::upload(stream, w)?), Residual::Unchanged),
        };
        let tap_projection =
            input.tap_projection.as_ref().map(|w| Matrix::upload(stream, w)).transpose()?;
        let usage = |w| Use { w, output: Output::Bf16, rows_max: tokens };
        let uses: Vec<_> = tap_projection.iter().chain(&join_projection).map(usage).collect();
        let rows = |streams| Buffer::zeroed(stream, room_for(tokens) * streams * shape.hidden * 2);
        Ok(Self {
            next_state_normed: input.next_state_normed,
            zero_first_token: input.zero_first_token,
            leaves,
            shape,
            epsilon,
            token_norm: Buffer::holding(stream, &input.token_norm.to_f32())?,
            state_norm: Buffer::holding(stream, &input.state_norm.to_f32())?,
            products: Products::new(loader, stream, &uses, true)?,
            taps: rows(if tap_projection.is_some() { input.taps.len() } else { 0 })?,
            states: rows(1)?,
            joined: rows(2)?,
            tap_projection,
            join_projection,
            join: loader.overlapping(shape.join())?,
        })
    }

    /// Follows the embedding. A first pass has the `target`'s taps. Returns the input of q, k and v,
    /// unless that is to be the norm of the residual stream.
    pub fn enqueue(
        &self,
        stream: &Stream,
        forward: &Forward,
        target: Option<&Taps>,
        tokens: usize,
    ) -> Result<Option<Address>> {
        let (scratch, states, joined) =
            (&forward.scratch, self.states.address(), self.joined.address());
        let launch = Launch::new(tokens, self.shape.norm_threads());
        let gather = |from: &Buffer, out, width: usize| {
            let wanted = Wanted::States(tokens);
            forward.gather.run(stream, &forward.slots, wanted, from.address(), out, width)
        };
        let project = |x, w, out| self.products.multiply(stream, tokens, x, w, out, Output::Bf16);
        match (target, &self.tap_projection) {
            (Some(target), Some(w)) => {
                gather(&target.kept, self.taps.address(), target.width())?;
                project(self.taps.address(), w, states)?;
            }
            (Some(target), None) => gather(&target.kept, states, self.shape.hidden)?,
            (None, _) => {
                let outputs = forward.taps.as_ref().map_or(&scratch.normed, |own| &own.kept);
                gather(outputs, states, self.shape.hidden)?;
            }
        }

        let args = JoinArgs {
            residual: scratch.residual.address(),
            states,
            token_norm: self.token_norm.address(),
            state_norm: self.state_norm.address(),
            places: scratch.places.address(),
            out: joined,
            epsilon: self.epsilon,
            state_first: self.join_projection.is_some().into(),
            zero_first_token: self.zero_first_token.into(),
            leaves: self.leaves,
        };
        self.join.launch(stream, launch, &args)?;
        match &self.join_projection {
            Some(w) => project(joined, w, scratch.residual.address()).map(|()| None),
            None => Ok(Some(joined)),
        }
    }
}
