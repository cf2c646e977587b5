//! Launches the kernels of one layer's experts. Nothing goes back to the host between them.

use std::ops::Range;

use baton_model::ExpertGroups;

use super::{AdaptedExperts, routed::LayerLog};
use crate::{
    error::Result,
    layers::Activator,
    linear::{
        Gemm, Groups, Linear, Narrow, Operand, Operands, Output, Problem, TILE_ROWS_MAX,
        grouped::{GROUP_ROWS_MIN, Grouping},
    },
    runtime::{
        Address, Buffer, Kernel, KernelSet, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{File, dispatch, experts::Choice, groups::Group, route, unsort},
    },
};

const THREADS: usize = 128;

#[derive(Clone, Copy)]
pub struct MoeShape {
    pub hidden: usize,
    pub experts: usize,
    pub top_k: usize,
}

impl MoeShape {
    pub fn source(self, file: File) -> Source {
        let Self { hidden, experts, top_k } = self;
        Source::new(file).with("HIDDEN", hidden).with("EXPERTS", experts).with("TOP_K", top_k)
    }

    pub fn dispatch_source(self, sorted: Operand) -> Source {
        self.source(dispatch::FILE).with_flag("QUANTIZES", sorted == Operand::Fp8Blocks)
    }
}

pub struct MoeWeights {
    pub router: Narrow,
    pub router_bias: Option<Buffer>,
    /// With this, the weights are sigmoids, and experts are chosen by their sum with it.
    pub score_bias: Option<Buffer>,
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
    pub expert_scales: Option<Buffer>,
    /// The experts that `gate_up` and `down` have.
    pub held: Range<usize>,
    pub gate_up: Linear,
    pub activator: Activator,
    pub down: Linear,
}

/// The tokens to route.
#[derive(Clone, Copy)]
pub struct Rows {
    pub tokens: usize,
    /// Counts those that are not padding. Without it, all are routed.
    pub live: Option<Address>,
    /// The experts' input and the router's, each `[tokens, hidden]` bf16.
    pub x: Address,
    pub scored: Address,
    /// Whether a matmul of our own runs just before the routing, and again just before the experts. It lets the
    /// next kernel start only once all earlier ones have ended, so neither has to wait for its input.
    pub follows_gemm: bool,
}

impl Rows {
    /// A lone token needs no sorting. Ranks that share the experts never route just one.
    fn is_lone(self) -> bool {
        self.tokens == 1
    }
}

pub struct Experts {
    pub shape: MoeShape,
    weights: MoeWeights,
    pub choices: Region,
    counts: Region,
    groups: Region,
    /// The experts' inputs; after `unsort`, the outputs that are sent.
    sorted: Region,
    /// The format of those inputs.
    sorted_as: Operand,
    activated: Region,
    /// The experts' outputs; after an exchange, those that were received.
    pub outputs: Region,
    route: Kernel,
    dispatch: Kernel,
    unsort: Kernel,
    kernel_set: KernelSet,
    pub adapted: Option<AdaptedExperts>,
}

impl Experts {
    /// For up to `tokens` at a time.
    pub fn new(
        loader: &Loader,
        scratch: &mut Scratch,
        shape: MoeShape,
        weights: MoeWeights,
        tokens: usize,
    ) -> Self {
        let choices = tokens * shape.top_k;
        let row_bytes = |width: usize| (choices + TILE_ROWS_MAX) * Operand::row_bytes_max(width);
        let groups = 1 + shape.experts + choices / GROUP_ROWS_MIN;
        let in_blocks = weights.gate_up.matrix.format.input() == Operand::Fp8Blocks;
        let sorted_as = if in_blocks { Operand::Fp8Blocks } else { Operand::Bf16 };
        Self {
            shape,
            sorted_as,
            choices: scratch.activations("choices", choices * size_of::<Choice>()),
            counts: scratch.activations("rows of each expert", shape.experts * 4),
            groups: scratch.activations("expert groups", groups * size_of::<Group>()),
            sorted: scratch.activations("expert inputs", row_bytes(shape.hidden)),
            activated: scratch.activations("expert activations", row_bytes(weights.down.matrix.k)),
            outputs: scratch.activations("expert outputs", row_bytes(shape.hidden)),
            route: loader.overlapping(shape.source(route::FILE)),
            dispatch: loader.overlapping(shape.dispatch_source(sorted_as)),
            unsort: loader
                .ordered(MoeShape { hidden: weights.down.matrix.n, ..shape }.source(unsort::FILE)),
            kernel_set: loader.kernel_set,
            weights,
            adapted: None,
        }
    }

    pub fn router(&self) -> &Narrow {
        &self.weights.router
    }

    /// Makes the router's logits.
    pub fn score(&self, stream: &Stream, rows: Rows) -> Result<()> {
        let counters = Some((self.counts.address(), self.shape.experts));
        self.router().run(stream, rows.tokens, rows.scored, rows.follows_gemm, counters)
    }

    /// Chooses each token's experts by those, and sorts the tokens by them.
    pub fn route(&self, stream: &Stream, rows: Rows, log: Option<LayerLog>) -> Result<()> {
        let MoeWeights { router, held, .. } = &self.weights;
        let [logits, choices, counts, groups] =
            [&router.out, &self.choices, &self.counts, &self.groups].map(Region::address);
        let args = route::Args {
            logits,
            bias: self.weights.router_bias.as_ref().map(Buffer::address),
            score_bias: self.weights.score_bias.as_ref().map(Buffer::address),
            expert_scales: self.weights.expert_scales.as_ref().map(Buffer::address),
            live_tokens: rows.live,
            choices,
            counts,
            groups: rows.is_lone().then_some(groups),
            log: log.map(|log| log.first),
            log_stride: log.map_or(0, |log| log.stride as u32),
            first_logged: log.map_or(0, |log| log.tokens.0 as u32),
            logged: log.map_or(0, |log| log.tokens.1 as u32),
            tokens: rows.tokens as u32,
            stride: router.stride() as u32,
            first_held: held.start as u32,
            held: held.len() as u32,
            expert_groups: self.weights.groups.map_or(0, |groups| groups.count as u32),
            kept_groups: self.weights.groups.map_or(0, |groups| groups.kept as u32),
            normalize: self.weights.normalize,
        };
        self.route.launch(stream, Launch::covering(32 * rows.tokens, THREADS), &args)?;
        if rows.is_lone() || held.is_empty() {
            return Ok(());
        }

        let num_choices = rows.tokens * self.shape.top_k;
        let args = dispatch::Args {
            x: rows.x,
            counts,
            choices,
            sorted: self.sorted.address(),
            groups,
            num_choices: num_choices as u32,
            held: held.len() as u32,
            group_rows: self.grouping(rows).rows as u32,
        };
        self.dispatch.launch(stream, Launch::covering(32 * (num_choices + 1), THREADS), &args)
    }

    fn grouping(&self, rows: Rows) -> Grouping {
        let chance = self.shape.top_k as f64 / self.shape.experts as f64;
        let MoeWeights { gate_up, held, .. } = &self.weights;
        Grouping::new(self.kernel_set, gate_up.matrix.format, rows.tokens, chance, held.len())
    }

    /// Of a row of `outputs`, which on a shard has only some columns.
    pub fn output_width(&self) -> usize {
        self.weights.down.matrix.n
    }

    /// Runs this rank's experts on the tokens that chose them. `gather` is given the activations between
    /// the two matmuls, and returns where their whole rows are.
    pub fn multiply(
        &self,
        stream: &Stream,
        gemm: &Gemm,
        rows: Rows,
        gather: impl FnOnce(Address) -> Result<Address>,
    ) -> Result<()> {
        let MoeWeights { gate_up, activator, down, held, .. } = &self.weights;
        if held.is_empty() {
            return Ok(());
        }
        let (inputs, given) = if rows.is_lone() {
            (rows.x, Operand::Bf16)
        } else {
            (self.sorted.address(), self.sorted_as)
        };
        let (m, list) = (rows.tokens * self.shape.top_k, self.groups.address());
        let operands = |x, linear: &Linear, out: &Region, is_first: bool| {
            let groups = Some(Groups {
                list,
                experts: held.len(),
                bias: linear.bias_address(),
                are_new: is_first && !rows.follows_gemm,
                x_is_one_row: is_first && rows.is_lone(),
            });
            Operands { groups, ..Operands::new(x, &linear.matrix, out.address()) }
        };
        let multiply = |w, given, output, at| {
            let problem = Problem::new(m, w, output);
            gemm.multiply_groups(stream, problem, self.grouping(rows), (w, given), at)
        };

        let mut at = operands(inputs, gate_up, &self.activated, true);
        if let Activator::Gated(activation) = activator {
            at.activation = *activation;
        }
        if let Some(adapted) = &self.adapted {
            let out = adapted.first_output(activator, at.out);
            multiply(&gate_up.matrix, given, Output::Bf16, Operands { out, ..at })?;
            adapted.finish_first(stream, rows.tokens, rows.x, activator, at.out)?;
        } else {
            multiply(&gate_up.matrix, given, activator.first_matmul().1, at)?;
        }
        activator.finish(stream, at.out, [m, gate_up.matrix.n], None)?;
        let at = operands(gather(at.out)?, down, &self.outputs, false);
        multiply(&down.matrix, Operand::Bf16, Output::Bf16, at)?;
        self.adapted.iter().try_for_each(|it| it.finish_second(stream, rows.tokens, at.x, at.out))
    }

    /// Puts the outputs in the order of the choices. Returns where they are, and where the exchange
    /// is to leave them.
    pub fn unsort(&self, stream: &Stream, tokens: usize) -> Result<(Address, Address)> {
        let (sorted, out) = (self.outputs.address(), self.sorted.address());
        let (choices, count) = (self.choices.address(), tokens * self.shape.top_k);
        let args = unsort::Args { sorted, choices, out, num_choices: count as u32 };
        let launch = Launch::covering(count * self.output_width() / 8, THREADS);
        self.unsort.launch(stream, launch, &args).map(|()| (out, sorted))
    }
}
