//! A mixture-of-experts layer: route, sort by expert, two grouped products, and combine.
//!
//! Ranks that share the experts gather each other's tokens and all route them alike. Each runs its
//! own experts, and every output goes back to its token's rank to be added there, in top-k order.

use std::ops::Range;

use baton_core::Placement;
use baton_model::ExpertsSpec;

use crate::{
    CudaError,
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    group::Communicator,
    kernels::{self, Loader},
    product::{
        Operands, Output, Problem,
        grouped::{GROUP_ROWS_MIN, Grouped},
        room_for,
        tile::TILE_ROWS_MAX,
        tiled::Groups,
    },
    step::Limits,
    weights::{ExpertWeights, LOGITS_ALIGNMENT},
};

const THREADS: usize = 128;
/// Of `Choice` and `Group` in `experts.cuh`.
const CHOICE_BYTES: usize = 12;
const GROUP_BYTES: usize = 16;

#[repr(C)]
struct RouterArgs {
    x: Address,
    w: Address,
    logits: Address,
    tokens: u32,
    stride: u32,
}

#[repr(C)]
struct RouteArgs {
    logits: Address,
    step: Address,
    choices: Address,
    counts: Address,
    groups: Address,
    tokens: u32,
    stride: u32,
    first_held: u32,
    held: u32,
    normalize: u32,
}

#[repr(C)]
struct DispatchArgs {
    x: Address,
    counts: Address,
    choices: Address,
    sorted: Address,
    groups: Address,
    num_choices: u32,
    held: u32,
    group_rows: u32,
}

#[repr(C)]
struct UnsortArgs {
    sorted: Address,
    choices: Address,
    out: Address,
    num_choices: u32,
}

#[repr(C)]
struct CombineArgs {
    outputs: Address,
    choices: Address,
    out: Address,
    counts: Address,
    tokens: u32,
    in_choice_order: u32,
}

/// The layer's input and output, each `[tokens, hidden]` bf16.
#[derive(Clone, Copy)]
pub struct Rows {
    pub tokens: usize,
    /// Says which tokens are padding; null to route them all.
    pub step: Address,
    pub x: Address,
    pub out: Address,
}

impl Rows {
    /// A lone token needs no sorting. Ranks that share the experts never route just one.
    fn is_lone(self) -> bool {
        self.tokens == 1
    }
}

pub struct Experts {
    spec: ExpertsSpec,
    hidden: usize,
    placement: Placement,
    held: Range<usize>,
    tokens_max: usize,
    /// Every rank's tokens, when experts are shared.
    gathered: Option<Buffer>,
    logits: Buffer,
    choices: Buffer,
    /// Zero between layers.
    counts: Buffer,
    groups: Buffer,
    /// The experts' inputs; afterwards, when they are shared, the outputs that are sent.
    sorted: Buffer,
    activated: Buffer,
    /// The experts' outputs; afterwards, when they are shared, those that are received.
    outputs: Buffer,
    router: Kernel,
    route: Kernel,
    dispatch: Kernel,
    unsort: Kernel,
    combine: Kernel,
    grouped: Grouped,
}

/// How many ranks' tokens pass through one rank's experts.
fn sharers(placement: Placement) -> usize {
    if placement.shares_experts() { placement.size as usize } else { 1 }
}

impl Experts {
    pub fn new(
        loader: Loader,
        stream: &Stream,
        spec: &ExpertsSpec,
        hidden: usize,
        limits: &Limits,
        placement: Placement,
    ) -> Result<Self> {
        let tokens = room_for(limits.tokens * sharers(placement));
        let choices = tokens * spec.top_k;
        let rows = |width: usize| Buffer::zeroed(stream, (choices + TILE_ROWS_MAX) * width * 2);
        let gathered =
            placement.shares_experts().then(|| Buffer::zeroed(stream, tokens * hidden * 2));
        let [router, route, dispatch, unsort, combine] = kernels::routing(hidden, spec);
        Ok(Self {
            spec: *spec,
            hidden,
            placement,
            held: placement.experts(spec.count),
            tokens_max: limits.tokens,
            gathered: gathered.transpose()?,
            logits: Buffer::zeroed(
                stream,
                tokens * spec.count.next_multiple_of(LOGITS_ALIGNMENT) * 4,
            )?,
            choices: Buffer::zeroed(stream, choices * CHOICE_BYTES)?,
            counts: Buffer::zeroed(stream, spec.count * 4)?,
            groups: Buffer::zeroed(
                stream,
                (1 + spec.count + choices / GROUP_ROWS_MIN) * GROUP_BYTES,
            )?,
            sorted: rows(hidden)?,
            activated: rows(spec.intermediate_size)?,
            outputs: rows(hidden)?,
            router: loader.overlapping(router)?,
            route: loader.overlapping(route)?,
            dispatch: loader.overlapping(dispatch)?,
            unsort: loader.ordered(unsort)?,
            combine: loader.overlapping(combine)?,
            grouped: Grouped::new(loader)?,
        })
    }

    pub fn are_shared(&self) -> bool {
        self.gathered.is_some()
    }

    /// The most that one rank gets from another in one exchange; `None` unless experts are shared.
    pub fn exchanged_bytes_max(&self) -> Option<usize> {
        self.gathered.as_ref().map(|_| self.tokens_max * self.spec.top_k * self.hidden * 2)
    }

    #[cfg(all(test, feature = "gpu-tests"))]
    pub fn activations(&self) -> [&Buffer; 5] {
        [&self.logits, &self.choices, &self.sorted, &self.activated, &self.outputs]
    }

    pub fn run(
        &self,
        stream: &Stream,
        weights: &ExpertWeights,
        rows: Rows,
        exchange: Option<&Communicator>,
    ) -> Result<()> {
        let Some(gathered) = &self.gathered else {
            self.route(stream, weights, rows)?;
            self.multiply(stream, weights, rows)?;
            return self.combine(stream, rows, 0, false);
        };
        let exchange =
            exchange.ok_or_else(|| CudaError::Group("this rank is not in its group".into()))?;
        let (bytes, top_k) = (rows.tokens * self.hidden * 2, self.spec.top_k);
        let tokens = rows.tokens * sharers(self.placement);
        let all = Rows { tokens, step: Address::default(), x: gathered.address(), ..rows };
        exchange.gather(stream, rows.x, all.x, bytes)?;
        self.route(stream, weights, all)?;
        self.multiply(stream, weights, all)?;

        let (sorted, sent) = (self.outputs.address(), self.sorted.address());
        let args = UnsortArgs {
            sorted,
            choices: self.choices.address(),
            out: sent,
            num_choices: (tokens * top_k) as u32,
        };
        self.unsort.launch(stream, threads(tokens * top_k * self.hidden / 8), &args)?;
        exchange.sum_and_scatter(stream, sent, self.outputs.address(), top_k * bytes)?;
        self.combine(stream, rows, self.placement.rank as usize * rows.tokens, true)
    }

    fn route(&self, stream: &Stream, weights: &ExpertWeights, rows: Rows) -> Result<()> {
        let (logits, w) = (self.logits.address(), &weights.router);
        let (tokens, stride) = (rows.tokens as u32, w.n as u32);
        let strips = w.n / 16;
        let blocks_each =
            rows.tokens.div_ceil(8).min((2 * stream.gpu().multiprocessors).div_ceil(strips));
        let args = RouterArgs { x: rows.x, w: w.buffer.address(), logits, tokens, stride };
        self.router.launch(stream, Launch::new(strips * blocks_each, 256), &args)?;
        let args = RouteArgs {
            logits,
            step: rows.step,
            choices: self.choices.address(),
            counts: self.counts.address(),
            groups: if rows.is_lone() { self.groups.address() } else { Address::default() },
            tokens,
            stride,
            first_held: self.held.start as u32,
            held: self.held.len() as u32,
            normalize: self.spec.normalize.into(),
        };
        self.route.launch(stream, threads(32 * rows.tokens), &args)
    }

    /// Runs this rank's experts on the tokens that chose them.
    fn multiply(&self, stream: &Stream, weights: &ExpertWeights, rows: Rows) -> Result<()> {
        let (experts, choices) = (self.held.len(), rows.tokens * self.spec.top_k);
        if experts == 0 {
            return Ok(());
        }
        let chance = self.spec.top_k as f64 / self.spec.count as f64;
        let grouping = self.grouped.grouping(rows.tokens, chance, experts);
        let args = DispatchArgs {
            x: rows.x,
            counts: self.counts.address(),
            choices: self.choices.address(),
            sorted: self.sorted.address(),
            groups: self.groups.address(),
            num_choices: choices as u32,
            held: experts as u32,
            group_rows: grouping.rows as u32,
        };
        let mut inputs = rows.x;
        if !rows.is_lone() {
            self.dispatch.launch(stream, threads(32 * (choices + 1)), &args)?;
            inputs = args.sorted;
        }
        for (x, w, out, output, is_first) in [
            (inputs, &weights.gate_up, &self.activated, Output::Activated, true),
            (self.activated.address(), &weights.down, &self.outputs, Output::Bf16, false),
        ] {
            let problem = Problem { m: choices, n: w.n, k: w.k, output, fp8: false };
            let at = Operands { x, w: w.buffer.address(), out: out.address() };
            let x_is_one_row = is_first && rows.is_lone();
            let groups = Groups { list: args.groups, experts, are_new: is_first, x_is_one_row };
            self.grouped.run(stream, problem, grouping, at, groups)?;
        }
        Ok(())
    }

    /// `first_token` is where this rank's tokens start among those that were routed.
    fn combine(
        &self,
        stream: &Stream,
        rows: Rows,
        first_token: usize,
        in_choice_order: bool,
    ) -> Result<()> {
        let args = CombineArgs {
            outputs: self.outputs.address(),
            choices: self.choices.address().offset(first_token * self.spec.top_k * CHOICE_BYTES),
            out: rows.out,
            counts: self.counts.address(),
            tokens: rows.tokens as u32,
            in_choice_order: in_choice_order.into(),
        };
        self.combine.launch(stream, threads(rows.tokens * self.hidden / 8), &args)
    }
}

fn threads(count: usize) -> Launch {
    Launch::new(count.div_ceil(THREADS), THREADS)
}
