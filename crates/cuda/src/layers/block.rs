//! One block: the launch that opens it, and its ops.

use baton_model::{self as model, Branch};

use super::{
    Builder, Op, Pass,
    attention::{Attention, AttentionLayers},
    embedding::Embedding,
    mlp::Mlp,
    moe::Moe,
    per_layer::PerLayerGate,
    residual::{AddNorm, Residual, Term, Update, View},
};
use crate::{CudaError, error::Result, linear::Operand, runtime::Region};

pub struct Block {
    /// Applies the update of the block before, and writes this one's inputs.
    opening: Option<AddNorm>,
    ops: Vec<Box<dyn Op>>,
    /// What it leaves for the next.
    pub update: Update,
}

/// Where a block's ops get their input.
pub enum BlockInput<'a> {
    /// From the residual stream, after this update.
    Residual(&'a Update),
    /// From rows that a drafter has made before the first block.
    Given(&'a Region),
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
            input: &input,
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
            update: Update { terms, post: post.transpose()?, branch_scale, scale },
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
    input: &'a BlockInput<'a>,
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
        let (hidden, name) = (self.builder.hidden, format!("term {}", self.terms.len()));
        let (first_view, x) = (self.views.len(), self.view(pre)?);
        let op: Box<dyn Op> = match op {
            model::Op::Recurrent(_) => return unsupported("the GPU cannot run recurrent layers"),
            model::Op::Attention(model::Attention { gate: Some(_), .. }) => {
                return unsupported("the GPU cannot run attention with an output gate");
            }
            model::Op::Mlp(model::Mlp { gate: None, .. }) => {
                return unsupported("the GPU cannot run an MLP without a gate");
            }
            model::Op::Moe(model::Moe { shared: Some(_), .. }) => {
                return unsupported("the GPU cannot run a shared expert");
            }
            model::Op::Attention(spec) => {
                let out = self.builder.rows(&name, hidden);
                Box::new(Attention::new(
                    self.builder,
                    self.attention,
                    self.embedding,
                    spec,
                    x,
                    out,
                )?)
            }
            model::Op::Mlp(spec) => {
                if std::mem::replace(&mut self.has_mlp, true) {
                    return unsupported("the GPU cannot run two MLPs side by side");
                }
                let out = self.builder.rows(&name, hidden);
                Box::new(Mlp::new(self.builder, spec, x, out)?)
            }
            model::Op::Moe(spec) => {
                let scored = spec.router.norm.as_ref().map(|norm| self.view(Some(norm)));
                Box::new(Moe::new(self.builder, spec, x, scored.transpose()?, self.has_mlp)?)
            }
            model::Op::PerLayerGate(spec) => {
                let inputs = self.embedding.per_layer.as_ref().expect("a gate has its inputs");
                let out = self.builder.rows(&name, hidden);
                Box::new(PerLayerGate::new(self.builder, spec, inputs, self.layer, x, out)?)
            }
            model::Op::Sum(_) => {
                return unsupported(
                    "the GPU cannot run a sum of ops behind a norm or within another sum",
                );
            }
        };
        if let Some(view) = self.views.get_mut(first_view) {
            view.format = op.input();
        }
        let norm = post.map(|norm| self.builder.norm(norm, hidden)).transpose()?;
        self.terms.push(Term { norm, ..op.output() });
        self.ops.push(op);
        Ok(())
    }

    /// Rows that will hold the block's input after `norm`.
    fn view(&mut self, norm: Option<&model::Norm>) -> Result<Region> {
        if let BlockInput::Given(rows) = self.input {
            return Ok((*rows).clone());
        }
        let hidden = self.builder.hidden;
        let to = self.builder.rows(&format!("input {}", self.views.len()), hidden);
        let norm = norm.map(|norm| self.builder.norm(norm, hidden)).transpose()?;
        self.views.push(View { to: to.clone(), columns: (0, hidden), norm, format: Operand::Bf16 });
        Ok(to)
    }
}
