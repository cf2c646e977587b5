//! The launches that make up one layer.

use super::{
    Forward, Pass,
    args::{AddNormArgs, RopeAppendArgs},
};
use crate::{
    attention::Operands,
    driver::{Address, Buffer, Launch, Stream},
    error::Result,
    experts::Rows,
    gather::Wanted,
    group::Communicator,
    kernels::Shape,
    pool::Pool,
    product::Output,
    scratch::Scratch,
    weights::{Matrix, Mlp},
};

/// The rows of the residual stream that a kernel works on.
#[derive(Clone, Copy)]
pub(super) struct Residual {
    pub at: Address,
    pub rows: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Normed {
    /// In FP8, if the layer's weights are.
    ForLayer,
    /// With `picks`, from among all of the step's tokens.
    ForHead { picks: bool },
}

impl Forward {
    /// There is a `bias`, if only a null one, whenever `delta` has been written.
    pub(super) fn add_norm(
        &self,
        stream: &Stream,
        Residual { at, rows }: Residual,
        bias: Option<Address>,
        weight: &Buffer,
        purpose: Normed,
    ) -> Result<()> {
        let picks = purpose == Normed::ForHead { picks: true };
        let args = AddNormArgs {
            residual: at,
            delta: bias.map(|_| self.scratch.delta.address()).unwrap_or_default(),
            bias: bias.unwrap_or_default(),
            weight: weight.address(),
            out: self.scratch.normed.address(),
            step: if picks { self.slots.step.address() } else { Address::default() },
            epsilon: self.spec.rms_norm_eps,
            delta_scale: self.spec.residual_scale,
            quantize: (self.fp8_weights && purpose == Normed::ForLayer).into(),
        };
        self.add_norm.launch(stream, Launch::new(rows, self.shape.norm_threads()), &args)
    }

    /// Also leaves the queries for [`Self::attend`].
    pub(super) fn append_kv(
        &self,
        stream: &Stream,
        Pass { tokens, forks, .. }: Pass,
        x: Address,
        pool: &Pool,
        index: usize,
    ) -> Result<()> {
        let (scratch, layer) = (&self.scratch, &self.weights.layers[index]);
        let qkv = scratch.qkv.address();
        self.products.multiply(stream, tokens, x, &layer.qkv.matrix, qkv, Output::Bf16)?;
        let args = RopeAppendArgs {
            qkv,
            bias: Buffer::address_of(&layer.qkv.bias),
            query_norm: Buffer::address_of(&layer.query_norm),
            key_norm: Buffer::address_of(&layer.key_norm),
            places: scratch.places.address(),
            turns: scratch.turns.address(),
            queries: scratch.queries.address(),
            pool: pool.layer(index),
            tokens: tokens as u32,
            epsilon: self.spec.rms_norm_eps,
        };
        let threads = tokens * self.shape.qkv_heads() * self.shape.padded_dim() / 16;
        self.rope_append.launch(stream, Launch::new(threads.div_ceil(128), 128), &args)?;
        if let Some(forks) = self.forks.as_ref().filter(|_| forks) {
            forks.run(stream, &self.slots, pool, index)?;
        }
        Ok(())
    }

    /// Returns where the outputs are.
    pub(super) fn attend(
        &self,
        stream: &Stream,
        pool: &Pool,
        index: usize,
        for_logits: bool,
    ) -> Result<Address> {
        let out = self.scratch.attended.address();
        let operands = Operands {
            queries: self.scratch.queries.address(),
            pool: pool.layer(index),
            first_fork_page: pool.first_fork_page(index),
            out,
            for_logits,
            window: self.spec.layers[index].window,
            scale: self.spec.attention_scale,
        };
        self.attention.run(stream, &self.slots, operands)?;
        Ok(out)
    }

    /// Copies out the residual stream and attention's outputs of the tokens that logits follow.
    pub(super) fn narrow(&self, stream: &Stream, logits: usize) -> Result<(Residual, Address)> {
        let Scratch { residual, logit_residual, attended, qkv: spent, .. } = &self.scratch;
        let Shape { hidden, heads, head_dim, .. } = self.shape;
        for (from, to, width) in
            [(residual, logit_residual, hidden), (attended, spent, heads * head_dim)]
        {
            let wanted = Wanted::LogitTokens(logits);
            self.gather.run(stream, &self.slots, wanted, from.address(), to.address(), width)?;
        }
        Ok((Residual { at: logit_residual.address(), rows: logits }, spent.address()))
    }

    /// Leaves the output in `delta`, and returns the bias that is still to be added.
    pub(super) fn mlp(
        &self,
        stream: &Stream,
        tokens: usize,
        mlp: &Mlp,
        exchange: Option<&Communicator>,
    ) -> Result<Address> {
        let Scratch { normed, activated, delta, .. } = &self.scratch;
        let x = normed.address();
        match mlp {
            Mlp::Dense { gate_up, down } => {
                let w = (&gate_up.matrix, Buffer::address_of(&gate_up.bias));
                let scratch = self.scratch.gate_up.address();
                self.products.multiply_and_activate(
                    stream,
                    tokens,
                    x,
                    w,
                    scratch,
                    activated.address(),
                )?;
                self.make_delta(stream, tokens, activated.address(), &down.matrix)?;
                Ok(Buffer::address_of(&down.bias))
            }
            Mlp::Experts(weights) => {
                let experts = self.experts.as_ref().expect("the model has experts");
                let rows =
                    Rows { tokens, step: self.slots.step.address(), x, out: delta.address() };
                experts.run(stream, weights, rows, exchange)?;
                Ok(Address::default())
            }
        }
    }

    /// The product that ends attention or an MLP.
    pub(super) fn make_delta(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
    ) -> Result<()> {
        let (quantized, delta) = (self.scratch.quantized.address(), self.scratch.delta.address());
        self.products.quantize_and_multiply(stream, rows, x, w, quantized, delta)
    }
}
