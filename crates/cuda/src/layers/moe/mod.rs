//! A mixture of experts: route, sort by expert, and two grouped matmuls. The kernel that updates the
//! residual stream adds up each token's outputs.
//!
//! Under expert parallelism, ranks gather each other's tokens and all route them alike. Each runs its
//! own experts, and every output goes back to its token's rank to be added there, in top-k order.

mod adapted;
mod experts;
mod routed;
mod sharded;

use baton_core::Placement;
use baton_model::{self as model, Decoder, Scoring};

#[cfg(test)]
pub use self::sharded::mix_source;
use self::{adapted::AdaptedExperts, sharded::Sharded};
pub use self::{
    experts::{Experts, MoeShape, MoeWeights, Rows},
    routed::{RoutedExperts, RoutingLog},
};
use super::{
    Activator, Builder, Input, NarrowSite, Op, Pass,
    mlp::Mlp,
    residual::{Column, Mixture, Term},
};
use crate::{
    CudaError,
    collective::Communicator,
    error::Result,
    linear::{Join, Operand, Output, room_for},
    runtime::{Buffer, Region},
    step::Limits,
};

/// Routing keeps one choice, and one group's score, in each lane of a warp.
const TOP_K_MAX: usize = 32;
const GROUPS_MAX: usize = 32;

/// The most that one rank gets from another in one exchange; `None` without expert parallelism.
pub fn exchanged_bytes_max(
    decoder: &Decoder,
    limits: &Limits,
    placement: Placement,
) -> Option<usize> {
    let top_k = decoder.moes().map(|moe| moe.router.top_k).max()?;
    placement.shares_experts().then_some(limits.tokens * top_k * decoder.hidden_size * 2)
}

/// What the experts read, and what the router does if that is something else.
struct Inputs {
    x: Region,
    scored: Option<Region>,
}

pub(super) struct Moe {
    experts: Experts,
    router_site: NarrowSite,
    /// With the layer's index.
    log: Option<(RoutingLog, usize)>,
    shared: Option<Mlp>,
    /// Whether the router's last output is the logit of the shared expert's weight.
    gates_shared: bool,
    own: Inputs,
    /// Every rank's tokens, under expert parallelism.
    gathered: Option<Inputs>,
    placement: Placement,
    sharded: Option<Sharded>,
    /// Whether an MLP of the block, or the shared expert, has a matmul before the routing, and another before the experts.
    follows_mlp: bool,
}

impl Moe {
    pub fn new(
        builder: &mut Builder,
        moe: &model::Moe,
        layer: usize,
        input: &mut Input,
        shared_out: Region,
        follows_mlp: bool,
    ) -> Result<Self> {
        let (router, first, placement) = (&moe.router, &moe.experts[0], builder.placement);
        builder.require_width("moe_intermediate_size", first.up.outputs())?;
        if let Some(groups) = router.groups.filter(|groups| groups.count > GROUPS_MAX) {
            let why =
                format!("n_group is {}, and the GPU needs at most {GROUPS_MAX}", groups.count);
            return Err(CudaError::Unsupported(why));
        }
        if router.top_k > TOP_K_MAX {
            return Err(CudaError::Unsupported(format!(
                "num_experts_per_tok is {}, and the GPU needs at most {TOP_K_MAX}",
                router.top_k
            )));
        }

        let shape =
            MoeShape { hidden: builder.hidden, experts: moe.experts.len(), top_k: router.top_k };
        let held = placement.experts(shape.experts);
        let sharers = if placement.shares_experts() { placement.size as usize } else { 1 };
        let tokens = room_for(builder.limits.tokens * sharers);
        let activator = Activator::new(builder.loader, first.activation);
        let (columns, shard) = (moe.columns(), builder.shard);
        let own: Vec<_> = moe.experts.iter().map(|expert| expert.part(columns, shard)).collect();
        let mut stack = |parts: fn(&model::Mlp) -> Vec<&model::Linear>, kind| {
            let all: Vec<_> = own.iter().map(parts).collect();
            builder.experts(&all, held.clone(), kind, tokens * shape.top_k)
        };
        let gate_up = stack(model::Mlp::gate_and_up, activator.first_matmul())?;
        let down = stack(|mlp| vec![&mlp.down], (Join::Stacked, Output::Bf16))?;
        let stream = builder.stream;
        let holding = |values: Option<&model::Tensor>| {
            values.map(|values| Buffer::holding(stream, &values.to_f32())).transpose()
        };
        let gate = moe.shared.as_ref().and_then(|shared| shared.gate.as_ref());
        let scores = Vec::from_iter([&router.linear].into_iter().chain(gate));
        let score_bias =
            if let Scoring::Sigmoid { bias } = &router.scoring { Some(bias) } else { None };
        let router_site = NarrowSite::new(builder, &scores);
        let adapted = AdaptedExperts::new(builder, &own, shape.top_k, &activator);
        let weights = MoeWeights {
            router: builder.narrow("router logits", &scores, tokens)?,
            router_bias: holding(router.linear.bias.as_ref())?,
            score_bias: holding(score_bias)?,
            groups: router.groups,
            normalize: router.normalize,
            expert_scales: holding(router.expert_scales.as_ref())?,
            held,
            gate_up,
            activator,
            down,
        };

        let x = input.rows(builder, Operand::Bf16)?;
        let scored =
            router.norm.as_ref().map(|norm| input.with_norm(norm).rows(builder, Operand::Bf16));
        let scored = scored.transpose()?;
        let shared = moe
            .shared
            .as_ref()
            .map(|shared| Mlp::new(builder, &shared.mlp, input, shared_out, Some(columns[1])));
        let shared = shared.transpose()?;
        if gate.is_some_and(|gate| gate.bias.is_some())
            || shared.as_ref().is_some_and(|mlp| mlp.output().bias.is_some())
        {
            return Err(CudaError::Unsupported(
                "the GPU takes no bias after a shared expert or in its gate".into(),
            ));
        }

        let mut all_ranks = |name| builder.scratch.activations(name, tokens * shape.hidden * 2);
        let gathered = placement.shares_experts().then(|| Inputs {
            x: all_ranks("gathered"),
            scored: scored.is_some().then(|| all_ranks("gathered for the router")),
        });
        let mut experts =
            Experts::new(builder.loader, &mut builder.scratch, shape, weights, tokens);
        experts.adapted = adapted;
        let log = builder.routing.clone().map(|log| (log, layer));
        let sharded = || Sharded::new(builder, columns, shape.top_k, shared.is_some(), tokens);
        Ok(Self {
            experts,
            router_site,
            log,
            sharded: (!shard.is_whole()).then(sharded),
            follows_mlp: follows_mlp || shared.is_some(),
            shared,
            gates_shared: gate.is_some(),
            own: Inputs { x, scored },
            gathered,
            placement,
        })
    }

    /// The rows that pass through this rank's experts.
    fn routed(&self, pass: &Pass) -> Rows {
        let (inputs, tokens, live) = match &self.gathered {
            None => (&self.own, pass.rows(), Some(pass.live_rows())),
            Some(gathered) => (gathered, pass.rows() * self.placement.size as usize, None),
        };
        let scored = inputs.scored.as_ref().unwrap_or(&inputs.x).address();
        let follows_gemm =
            self.follows_mlp && self.gathered.is_none() && pass.gemm.is_own_kernel(tokens);
        Rows { tokens, live, x: inputs.x.address(), scored, follows_gemm }
    }

    /// A rank knows the adapters of its own tokens only, so ranks that share experts then trade their logits.
    fn adapt_router(&self, pass: &Pass) -> Result<()> {
        let (router, x) = (self.experts.router(), self.own.scored.as_ref().unwrap_or(&self.own.x));
        let (all, bytes) = (router.out.address(), pass.rows() * router.stride() * size_of::<f32>());
        let own = all.offset(self.earlier_ranks() * bytes);
        self.router_site.run(pass, x.address(), own, router.stride())?;
        if self.gathered.is_some() && self.router_site.is_adapted() {
            exchange(pass)?.gather(pass.stream, own, all, bytes)?;
        }
        Ok(())
    }

    /// How many ranks' tokens are routed before this one's.
    fn earlier_ranks(&self) -> usize {
        if self.gathered.is_some() { self.placement.rank as usize } else { 0 }
    }

    fn own_bytes(&self, pass: &Pass) -> usize {
        pass.rows() * self.experts.shape.hidden * 2
    }

    fn mixture(&self) -> Mixture {
        let Experts { choices, shape, .. } = &self.experts;
        let router = self.experts.router();
        let gates =
            Column { rows: router.out.clone(), index: shape.experts, stride: router.stride() };
        Mixture {
            choices: choices.clone(),
            top_k: shape.top_k,
            rank: self.placement.shares_experts().then_some(self.placement.rank as usize),
            shared: self.shared.as_ref().map(|mlp| mlp.output().values),
            gates: self.gates_shared.then_some(gates),
        }
    }
}

fn exchange<'a>(pass: &Pass<'a>) -> Result<&'a Communicator> {
    pass.peers.ranks.ok_or_else(|| CudaError::Group("this rank is not in its group".into()))
}

impl Op for Moe {
    fn output(&self) -> Term {
        let (values, mixture) = match &self.sharded {
            Some(sharded) => (&sharded.sums, None),
            None => (&self.experts.outputs, Some(self.mixture())),
        };
        Term { values: values.clone(), bias: None, norm: None, mixture }
    }

    fn prepare(&self, pass: &Pass) -> Result<()> {
        self.shared.iter().try_for_each(|mlp| mlp.prepare(pass))?;
        if let Some(all) = &self.gathered {
            let scored = self.own.scored.iter().zip(&all.scored);
            for (from, to) in [(&self.own.x, &all.x)].into_iter().chain(scored) {
                exchange(pass)?.gather(
                    pass.stream,
                    from.address(),
                    to.address(),
                    self.own_bytes(pass),
                )?;
            }
        }
        let (experts, routed) = (&self.experts, self.routed(pass));
        experts.score(pass.stream, routed)?;
        self.adapt_router(pass)?;
        let own = (self.earlier_ranks() * pass.rows(), pass.rows());
        let log = self.log.as_ref().map(|(log, layer)| log.of_layer(*layer, own));
        experts.route(pass.stream, routed, log)?;
        experts.adapted.iter().try_for_each(|it| it.list_tiles(pass, experts.choices.address()))
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (experts, stream, routed) = (&self.experts, pass.stream, self.routed(pass));
        self.shared.iter().try_for_each(|mlp| mlp.run(pass))?;
        experts.multiply(stream, pass.gemm, routed, |part| match &self.sharded {
            Some(sharded) => sharded.gather_activations(pass, experts, routed.tokens, part),
            None => Ok(part),
        })?;
        if self.gathered.is_some() {
            let (sent, received) = experts.unsort(stream, routed.tokens)?;
            let bytes = pass.rows() * experts.shape.top_k * experts.output_width() * 2;
            exchange(pass)?.sum_and_scatter(stream, sent, received, bytes)?;
        }
        self.sharded.iter().try_for_each(|x| x.gather_sums(pass, experts, &self.mixture()))
    }
}
