//! The residual stream. A block does not add its branch to the stream itself. It leaves an
//! [`Update`], which the kernel that norms the next block's input applies on the way.

use std::{array, sync::Arc};

use super::{Builder, Norm, Pass};
use crate::{
    CudaError,
    error::Result,
    linear::{Linear, Operand},
    runtime::{
        Address, Buffer, Kernel, Launch, Region, Source,
        kernels::{add_norm, experts},
    },
    step::{Features, Gather, Wanted},
};

const TERMS_MAX: usize = 2;
const VIEWS_MAX: usize = 4;

/// The threads that share a row of the stream. They decide the order of a norm's sum.
pub fn norm_threads(hidden: usize) -> usize {
    hidden.div_ceil(16).next_multiple_of(32).min(1024)
}

/// Adds the sizes that kernels over whole rows of the stream need.
pub fn with_hidden(source: Source, hidden: usize) -> Source {
    source.with("HIDDEN", hidden).with("NORM_THREADS", norm_threads(hidden))
}

pub struct Residual {
    /// A row for each token of the step.
    pub tokens: Region,
    /// A row for each token that logits follow, once a pass has been narrowed.
    narrowed: Region,
    hidden: usize,
    gather: Gather,
}

impl Residual {
    pub fn new(builder: &mut Builder) -> Self {
        let (hidden, logits) = (builder.hidden, builder.limits.logits);
        Self {
            tokens: builder.rows("residual", hidden),
            narrowed: builder.scratch.activations("narrowed residual", logits * hidden * 2),
            hidden,
            gather: Gather::new(builder.loader),
        }
    }

    fn address(&self, pass: &Pass) -> Address {
        if pass.is_narrowed { self.narrowed.address() } else { self.tokens.address() }
    }

    /// From here on, the pass has only the tokens that logits follow.
    pub fn narrow(&self, pass: &mut Pass) -> Result<()> {
        pass.is_narrowed = true;
        let (from, to) = (self.tokens.address(), self.narrowed.address());
        let wanted = Wanted::LogitTokens(pass.rows());
        self.gather.run(pass.stream, pass.slots, wanted, from, to, self.hidden)
    }
}

/// An op's output, with what is still to be done to it.
#[derive(Clone)]
pub struct Term {
    pub values: Region,
    pub bias: Option<Arc<Buffer>>,
    pub norm: Option<Norm>,
    /// With this, `values` has a row for each of a token's experts.
    pub mixture: Option<Mixture>,
}

impl Term {
    /// The rows that a matmul writes, which lack its bias.
    pub fn of_matmul(values: &Region, linear: &Linear) -> Self {
        Self { values: values.clone(), bias: linear.bias.clone(), norm: None, mixture: None }
    }
}

/// The experts that each token chose, and their weights.
#[derive(Clone)]
pub struct Mixture {
    pub choices: Region,
    pub top_k: usize,
    /// Under expert parallelism, how many ranks' tokens come before this one's.
    pub rank: Option<usize>,
    /// The output of a shared expert.
    pub shared: Option<Region>,
    /// The logits of its weights.
    pub gates: Option<Column>,
}

/// One float of each token's row.
#[derive(Clone)]
pub struct Column {
    pub rows: Region,
    pub index: usize,
    pub stride: usize,
}

impl Mixture {
    pub(super) fn argument(mixture: Option<&Self>, pass: &Pass) -> experts::Mixture {
        let rank = mixture.and_then(|mixture| mixture.rank);
        let earlier = rank.unwrap_or(0) * pass.rows();
        let choices =
            |x: &Self| x.choices.address().offset(earlier * x.top_k * size_of::<experts::Choice>());
        let gates = mixture.and_then(|mixture| mixture.gates.as_ref());
        experts::Mixture {
            choices: mixture.map(choices),
            in_choice_order: rank.is_some(),
            shared: mixture.and_then(|mixture| mixture.shared.as_ref()).map(Region::address),
            gates: gates.map(|x| x.rows.address().offset(4 * (earlier * x.stride + x.index))),
            gate_stride: gates.map_or(0, |gates| gates.stride as u32),
        }
    }
}

/// `x = (x + branch_scale * post(sum of terms)) * scale`.
#[derive(Clone)]
pub struct Update {
    pub terms: Vec<Term>,
    pub post: Option<Norm>,
    pub branch_scale: f32,
    pub scale: f32,
    /// The plane of their features that images' placeholders get on top of that (DeepStack).
    pub feature_plane: Option<usize>,
}

impl Update {
    /// What precedes the first block.
    pub const NONE: Self =
        Self { terms: Vec::new(), post: None, branch_scale: 1.0, scale: 1.0, feature_plane: None };

    /// Only the last term may have one.
    fn mixture(&self) -> Option<&Mixture> {
        self.terms.last()?.mixture.as_ref()
    }
}

/// A copy of the updated stream, for an op to read.
pub struct View {
    pub to: Region,
    /// The first column in `to`, and the length of its rows.
    pub columns: (usize, usize),
    pub norm: Option<Norm>,
    pub format: Operand,
}

/// Which variant of `add_norm.cu` is needed.
#[derive(Clone, Copy)]
pub struct Variant {
    pub terms: usize,
    pub norms_terms: bool,
    pub norms_sum: bool,
    /// How many rows make the last term, if it is a mixture.
    pub top_k: Option<usize>,
    pub has_shared_expert: bool,
    pub adds_features: bool,
    pub views: usize,
}

impl Variant {
    pub fn source(self, hidden: usize) -> Source {
        with_hidden(Source::new(add_norm::FILE), hidden)
            .with("TERMS", self.terms.max(1))
            .with_flag("NORMS_TERMS", self.norms_terms)
            .with_flag("NORMS_SUM", self.norms_sum)
            .with("TOP_K", self.top_k.unwrap_or(0))
            .with_flag("HAS_SHARED", self.has_shared_expert)
            .with_flag("ADDS_FEATURES", self.adds_features)
            .with("OUTPUTS", self.views)
    }
}

/// One launch that applies an update and writes views of the result.
pub struct AddNorm {
    update: Update,
    views: Vec<View>,
    kernel: Kernel,
}

impl AddNorm {
    pub fn new(builder: &Builder, update: &Update, views: Vec<View>) -> Result<Self> {
        if update.terms.len() > TERMS_MAX || views.len() > VIEWS_MAX {
            return Err(CudaError::Unsupported(format!(
                "the GPU takes blocks of at most {TERMS_MAX} ops and {VIEWS_MAX} inputs"
            )));
        }
        let variant = Variant {
            terms: update.terms.len(),
            norms_terms: update.terms.iter().any(|term| term.norm.is_some()),
            norms_sum: update.post.is_some(),
            top_k: update.mixture().map(|mixture| mixture.top_k),
            has_shared_expert: update.mixture().is_some_and(|mixture| mixture.shared.is_some()),
            adds_features: update.feature_plane.is_some(),
            views: views.len(),
        };
        let kernel = builder.loader.overlapping(variant.source(builder.hidden));
        Ok(Self { update: update.clone(), views, kernel })
    }

    pub fn run(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        let args = add_norm::Args { updates_residual: true, ..self.args(pass, residual) };
        self.launch(pass, residual, pass.rows(), args)
    }

    /// Writes the views, and leaves the update still to be applied.
    pub fn peek(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        self.launch(pass, residual, pass.rows(), self.args(pass, residual))
    }

    /// The same, with a row of the views for each row of logits.
    pub fn peek_for_logits(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        let picks = (!pass.is_narrowed).then(|| pass.slots.step());
        let args = add_norm::Args { picks, ..self.args(pass, residual) };
        self.launch(pass, residual, pass.size.logits, args)
    }

    fn launch(
        &self,
        pass: &Pass,
        residual: &Residual,
        rows: usize,
        args: add_norm::Args,
    ) -> Result<()> {
        self.kernel.launch(pass.stream, Launch::new(rows, norm_threads(residual.hidden)), &args)
    }

    fn args(&self, pass: &Pass, residual: &Residual) -> add_norm::Args {
        let term = |term: Option<&Term>| add_norm::Term {
            values: term.map(|term| term.values.address()),
            bias: term.and_then(|term| term.bias.as_deref()).map(Buffer::address),
            norm: Norm::argument(term.and_then(|term| term.norm.as_ref())),
        };
        let output = |view: Option<&View>| add_norm::Output {
            to: view.map(|view| view.to.address().offset(2 * view.columns.0)),
            norm: Norm::argument(view.and_then(|view| view.norm.as_ref())),
            stride: view.map_or(0, |view| view.columns.1 as u32),
            format: view.map_or(Operand::Bf16, |view| view.format),
        };
        let features = pass.slots.features.as_ref();
        add_norm::Args {
            residual: residual.address(pass),
            terms: array::from_fn::<_, TERMS_MAX, _>(|index| term(self.update.terms.get(index))),
            mixture: Mixture::argument(self.update.mixture(), pass),
            post: Norm::argument(self.update.post.as_ref()),
            outputs: array::from_fn::<_, VIEWS_MAX, _>(|index| output(self.views.get(index))),
            picks: None,
            step: pass.slots.step(),
            features: features.zip(self.update.feature_plane).map(|(all, plane)| all.plane(plane)),
            feature_stride: features.map_or(0, Features::stride),
            branch_scale: self.update.branch_scale,
            scale: self.update.scale,
            updates_residual: false,
        }
    }
}
