//! One block: the launch that opens it, and its ops.

use baton_model::{self as model, Branch};

use super::{
    Builder, Op, Pass,
    attention::{Attention, AttentionLayers},
    embedding::Embedding,
    input::{BlockInput, Input},
    latent::Latent,
    mlp::Mlp,
    moe::Moe,
    per_layer::PerLayerGate,
    recurrent::Recurrent,
    residual::{AddNorm, Residual, Term, Update, View},
};
use crate::{CudaError, error::Result};

pub struct Block {
    /// Applies the update of the block before, and writes this one's inputs.
    opening: Option<AddNorm>,
    ops: Vec<Box<dyn Op>>,
    /// What it leaves for the next.
    pub update: Update,
}

impl Block {
    pub fn new(
        builder: &mut Builder,
        block: &model::Block,
        input: BlockInput,
        embedding: &Embedding,
        attention: &mut AttentionLayers,
    ) -> Result<Self> {
        let mut parts = Parts {
            builder,
            embedding,
            attention,
            layer: block.layer,
            input,
            views: Vec::new(),
            ops: Vec::new(),
            terms: Vec::new(),
            has_mlp: false,
        };
        match &block.branch {
            Branch { pre: None, op: model::Op::Sum(branches), .. } => {
                for Branch { pre, op, post } in branches {
                    parts.add(pre.as_ref(), op, post.as_ref())?;
                }
            }
            Branch { pre, op, .. } => parts.add(pre.as_ref(), op, None)?,
        }
        let Parts { views, ops, terms, .. } = parts;
        let post = block.branch.post.as_ref().map(|norm| builder.norm(norm, builder.hidden));
        let &model::Block { branch_scale, scale, .. } = block;
        let opening = match input {
            BlockInput::Residual(before) => Some(AddNorm::new(builder, before, views)?),
            BlockInput::Given(_) => None,
        };
        Ok(Self {
            opening,
            ops,
            update: Update {
                terms,
                post: post.transpose()?,
                branch_scale,
                scale,
                feature_plane: None,
            },
        })
    }

    pub fn prepare(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        self.opening.iter().try_for_each(|opening| opening.run(pass, residual))?;
        self.ops.iter().try_for_each(|op| op.prepare(pass))
    }

    pub fn run(&self, pass: &Pass) -> Result<()> {
        self.ops.iter().try_for_each(|op| op.run(pass))
    }
}

/// A block while its ops are being added.
struct Parts<'a, 'b> {
    builder: &'a mut Builder<'b>,
    embedding: &'a Embedding,
    attention: &'a mut AttentionLayers,
    layer: usize,
    input: BlockInput<'a>,
    views: Vec<View>,
    ops: Vec<Box<dyn Op>>,
    terms: Vec<Term>,
    has_mlp: bool,
}

impl Parts<'_, '_> {
    fn add(
        &mut self,
        pre: Option<&model::Norm>,
        op: &model::Op,
        post: Option<&model::Norm>,
    ) -> Result<()> {
        let unsupported = |why: &str| Err(CudaError::Unsupported(why.into()));
        if self.terms.iter().any(|term| term.mixture.is_some()) {
            return unsupported("the GPU cannot add an op after a mixture of experts");
        }
        let Self { builder, embedding, .. } = self;
        let (hidden, input) = (builder.hidden, &mut Input::new(self.input, pre, &mut self.views));
        let out = builder.rows(&format!("term {}", self.terms.len()), hidden);
        let op: Box<dyn Op> = match op {
            model::Op::Attention(spec) => {
                Box::new(Attention::new(builder, self.attention, embedding, spec, input, out)?)
            }
            model::Op::Latent(spec) => {
                Box::new(Latent::new(builder, self.attention, embedding, spec, input, out)?)
            }
            model::Op::Recurrent(spec) => {
                let lanes = self.attention.layout.lanes;
                Box::new(Recurrent::new(builder, spec, lanes, input, out)?)
            }
            model::Op::Mlp(spec) => {
                if std::mem::replace(&mut self.has_mlp, true) {
                    return unsupported("the GPU cannot run two MLPs side by side");
                }
                Box::new(Mlp::new(builder, spec, input, out, None)?)
            }
            model::Op::Moe(spec) => {
                Box::new(Moe::new(builder, spec, self.layer, input, out, self.has_mlp)?)
            }
            model::Op::PerLayerGate(spec) => {
                let inputs = embedding.per_layer.as_ref().expect("a gate has its inputs");
                Box::new(PerLayerGate::new(builder, spec, inputs, self.layer, input, out)?)
            }
            model::Op::Sum(_) => {
                return unsupported(
                    "the GPU cannot run a sum of ops behind a norm or within another sum",
                );
            }
        };
        let norm = post.map(|norm| builder.norm(norm, hidden)).transpose()?;
        self.terms.push(Term { norm, ..op.output() });
        self.ops.push(op);
        Ok(())
    }
}
