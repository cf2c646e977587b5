//! A module for each op of a decoder, all behind [`Layer`].

mod attention;
mod latent;
mod mlp;
mod moe;
mod norm;
mod output;
mod per_layer;
mod recurrent;

use baton_core::{Placement, Shard};
use baton_engine::DeviceError;
use baton_model::{Decoder, Op};

use self::{
    attention::{Attention, SharedByLayers},
    latent::Latent,
    mlp::Mlp,
    moe::Moe,
    output::OutputProjection,
    per_layer::PerLayerGate,
    recurrent::Recurrent,
};
pub(crate) use self::{
    norm::{LayerNorm, Norm},
    per_layer::PerLayerEmbedding,
};
use crate::{
    Machine, adapters::RowAdapters, batch::Batch, group::Group, kv::KvCache, linear::Matrix,
    routes::Routes, scratch::Scratch,
};

/// An op with its weights laid out for this machine.
trait Layer: Send {
    /// Makes `out` a row of the hidden size for each row of `input`. `residual` is the stream as it
    /// entered the block.
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError>;
}

/// What the layers of one forward pass work with.
pub(crate) struct Pass<'a> {
    pub machine: &'a mut Machine,
    pub group: &'a Group,
    pub kv: &'a mut KvCache,
    pub batch: &'a Batch<'a>,
    /// For the rows that are still being computed.
    pub adapters: RowAdapters<'a>,
    pub scratch: &'a mut Scratch,
    /// `[rows, layers, width]`, in a model that has per-layer embeddings.
    pub per_layer_inputs: &'a mut Vec<f32>,
    pub attention: SharedByLayers,
    pub routes: &'a mut Routes,
}

impl Pass<'_> {
    /// [`Matrix::apply`] to a row for each token, with that token's adapter.
    fn project(&mut self, matrix: &Matrix, x: &[f32], out: &mut Vec<f32>) {
        matrix.apply_adapted(self.machine, &self.adapters, x, out);
    }
}

/// Where a branch stands in its model.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub decoder: &'a Decoder,
    pub layer: usize,
    pub placement: Placement,
    pub shard: Shard,
}

/// An op between its norms.
pub(crate) struct Branch {
    pre: Option<Norm>,
    op: Box<dyn Layer>,
    post: Option<Norm>,
}

impl Branch {
    pub fn new(
        machine: &mut Machine,
        branch: &baton_model::Branch,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let op: Box<dyn Layer> = match &branch.op {
            Op::Attention(attention) => Box::new(Attention::new(machine, attention, site)?),
            Op::Latent(weights) => Box::new(Latent::new(machine, weights, site)?),
            Op::Recurrent(weights) => Box::new(Recurrent::new(machine, weights, site)?),
            Op::Mlp(mlp) => Box::new(Mlp::new(machine, mlp, site.shard)?),
            Op::Moe(moe) => Box::new(Moe::new(machine, moe, site)?),
            Op::PerLayerGate(gate) => Box::new(PerLayerGate::new(machine, gate, site)?),
            Op::Sum(terms) => {
                let terms = terms.iter().map(|term| Self::new(machine, term, site));
                Box::new(Sum(terms.collect::<Result<_, _>>()?))
            }
        };
        let norm = |norm| Norm::new(norm, site.decoder.hidden_size);
        Ok(Self { pre: branch.pre.as_ref().map(norm), op, post: branch.post.as_ref().map(norm) })
    }

    /// As [`Layer::run`].
    pub fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        if let Some(norm) = &self.pre {
            let mut normed = pass.scratch.take();
            norm.apply_into(pass.machine, input, &mut normed);
            self.op.run(pass, &normed, residual, out)?;
            pass.scratch.give_back(normed);
        } else {
            self.op.run(pass, input, residual, out)?;
        }
        if let Some(norm) = &self.post {
            norm.apply(pass.machine, out);
        }
        Ok(())
    }
}

struct Sum(Vec<Branch>);

impl Layer for Sum {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let mut term = pass.scratch.take();
        out.clear();
        out.resize(residual.len(), 0.0);
        for branch in &self.0 {
            branch.run(pass, input, residual, &mut term)?;
            out.iter_mut().zip(&term).for_each(|(sum, x)| *sum += x);
        }
        pass.scratch.give_back(term);
        Ok(())
    }
}
