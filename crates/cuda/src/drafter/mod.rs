//! A model drafter: a second forward pass, with its own scratch memory, slots, pool and graphs.
//! All passes of a plan are queued before the host waits for any.

mod passes;
mod states;
mod vocabulary;

use std::collections::BTreeMap;

use baton_core::{DraftLimits, DraftPlan, MIXED_GRAPH_TOKENS_MAX, Placement, TokenId};
use baton_engine::PlanLimits;
use baton_model::DraftModel;

use self::{
    passes::{DraftPass, passes},
    states::StateReader,
    vocabulary::Vocabulary,
};
use crate::{
    CudaOptions,
    driver::{Graph, Pinned, Stream},
    error::Result,
    forward::{Forward, Pass},
    kernels::{Fp8, Loader, Shape},
    pool::{self, Pool},
    sampler::{Exchange, Sampler},
    step::Limits,
    taps::Taps,
    weights::DeviceWeights,
};

/// The host memory of one pass. It starts small, and grows with the passes that it carries.
struct Flight {
    step: Pinned,
    exchange: Exchange,
}

/// All of a drafter but its pool, which is sized once everything else has its memory.
pub struct DraftNetwork {
    pub draft_limits: DraftLimits,
    shape: Shape,
    layers: usize,
    limits: Limits,
    pub forward: Forward,
    states: Option<StateReader>,
    vocabulary: Option<Vocabulary>,
}

impl DraftNetwork {
    /// It is bf16 and whole on each rank, whatever the target is.
    pub fn new(
        loader: Loader,
        stream: &Stream,
        model: &DraftModel,
        target: &Forward,
        limits: &Limits,
        options: &CudaOptions,
    ) -> Result<Self> {
        let options =
            CudaOptions { fp8: Fp8::default(), placement: Placement::default(), ..options.clone() };
        let (spec, limits) = (&model.spec, limits.without_trees());
        let (shape, layers) = (Shape::of(spec, options.fp8)?, spec.layers.len());
        loader.warm_cache(shape, false);
        let weights = DeviceWeights::upload_drafter(stream, model, &target.weights)?;
        let mut forward = Forward::new(loader, stream, spec, weights, &limits, &options)?;
        if model.states.as_ref().is_some_and(|states| !states.next_state_normed) {
            forward.taps = Taps::new(loader, spec, shape, &[layers], limits.tokens)?;
        }
        let reader = |input| {
            StateReader::new(loader, stream, input, shape, spec.rms_norm_eps, limits.tokens)
        };
        let states = model.states.as_ref().map(reader).transpose()?;
        let vocabulary =
            model.target_ids.as_ref().map(|ids| Vocabulary::new(loader, stream, ids, &limits));
        let draft_limits = DraftLimits {
            max_positions: spec.max_positions as u32,
            reads_states: states.is_some(),
        };
        Ok(Self {
            draft_limits,
            shape,
            layers,
            limits,
            forward,
            states,
            vocabulary: vocabulary.transpose()?,
        })
    }

    #[cfg(all(test, feature = "gpu-tests"))]
    pub fn head_size(&self) -> usize {
        self.vocabulary.as_ref().map_or(self.limits.vocab, |vocabulary| vocabulary.count)
    }

    /// What a page takes in its pool.
    pub fn page_bytes(&self) -> usize {
        self.layers * pool::page_bytes(self.shape)
    }

    /// A first pass has the `target`'s taps, if the drafter reads any.
    fn enqueue(
        &self,
        stream: &Stream,
        pool: &Pool,
        target: Option<&Taps>,
        pass: Pass,
    ) -> Result<()> {
        let forward = &self.forward;
        forward.begin(stream, pass.tokens)?;
        let joined = match &self.states {
            Some(states) => states.enqueue(stream, forward, target, pass.tokens)?,
            None => None,
        };
        forward.finish(stream, pool, None, pass, joined)?;
        match &self.vocabulary {
            Some(vocabulary) if pass.logits > 0 => {
                vocabulary.enqueue(stream, forward.logits(), pass.logits)
            }
            _ => Ok(()),
        }
    }
}

pub struct Drafter {
    /// By whether they read the target's taps, and then by their tokens.
    graphs: [BTreeMap<usize, Graph>; 2],
    pub network: DraftNetwork,
    pub pool: Pool,
    flights: Vec<Flight>,
    words: Vec<u32>,
}

impl Drafter {
    /// With the limits and the taps of the target. Unless that has no graphs, it captures its own.
    pub fn new(
        stream: &Stream,
        network: DraftNetwork,
        limits: &PlanLimits,
        target: Option<&Taps>,
    ) -> Result<Self> {
        let pages = limits.kv_pages as usize;
        let pool = Pool::new(stream.gpu(), network.shape, network.layers, pages, 0)?;
        let (graphs, flights, words) = Default::default();
        let mut drafter = Self { graphs, network, pool, flights, words };
        if !limits.config.capture.is_empty() {
            drafter.capture(stream, target)?;
        }
        Ok(drafter)
    }

    fn capture(&mut self, stream: &Stream, target: Option<&Taps>) -> Result<()> {
        let Limits { slots, tokens, .. } = self.network.limits;
        let first_max = tokens.min(slots.max(MIXED_GRAPH_TOKENS_MAX as usize));
        let families = match target {
            Some(_) => vec![(target, first_max), (None, slots)],
            None => vec![(None, first_max)],
        };
        for (taps, tokens_max) in families {
            for tokens in graph_sizes(tokens_max) {
                let pass = Pass { tokens, logits: tokens.min(slots), forks: false };
                let graph =
                    stream.capture(|| self.network.enqueue(stream, &self.pool, taps, pass))?;
                self.graphs[usize::from(taps.is_some())].insert(tokens, graph);
            }
        }
        stream.wait()
    }

    pub fn draft(
        &mut self,
        stream: &Stream,
        plan: &DraftPlan,
        target: Option<&Taps>,
        sampler: &mut Sampler,
    ) -> Result<Vec<Vec<TokenId>>> {
        let by_logits = self.network.states.as_ref().is_some_and(|states| states.next_state_normed);
        let passes = passes(plan, by_logits);
        for (index, pass) in passes.iter().enumerate() {
            self.launch(stream, index, pass, target.filter(|_| index == 0), sampler)?;
        }
        stream.wait()?;

        let mut drafts = vec![Vec::new(); plan.rows.len()];
        for (pass, flight) in passes.iter().zip(&self.flights) {
            for (&(row, _), token) in pass.drafts.iter().zip(flight.exchange.picks()) {
                drafts[row].push(token);
            }
        }
        Ok(drafts)
    }

    fn launch(
        &mut self,
        stream: &Stream,
        index: usize,
        DraftPass { step, drafts, states }: &DraftPass,
        target: Option<&Taps>,
        sampler: &mut Sampler,
    ) -> Result<()> {
        let Self { graphs, network, pool, flights, words } = self;
        if index == flights.len() {
            let exchange = Exchange::for_drafts(stream.gpu(), &network.limits)?;
            flights.push(Flight { step: Pinned::new(stream.gpu(), 0)?, exchange });
        }
        let flight = &mut flights[index];
        network.forward.send(stream, step, states, words, &mut flight.step)?;
        let tokens = step.num_tokens() as usize;
        match graphs[usize::from(target.is_some())].range(tokens..).next() {
            Some((_, graph)) => graph.replay(stream)?,
            None => {
                let pass = Pass { tokens, logits: drafts.len(), forks: false };
                network.enqueue(stream, pool, target, pass)?;
            }
        }
        let logits = network.forward.logits();
        let logits = network.vocabulary.as_ref().map_or(logits, |wide| wide.widened(logits));
        flight.exchange.begin_drafts(step, drafts.iter().map(|&(_, position)| position));
        sampler.sample(stream, logits, &[], &mut flight.exchange)
    }
}

/// A drafter's pass is short, so it can afford more padding than the target's.
fn graph_sizes(max: usize) -> impl Iterator<Item = usize> {
    let large = (5..).flat_map(|power| [2 << power, 3 << power]);
    [1, 2, 4, 8, 16, 32].into_iter().chain(large).take_while(move |&size| size < max).chain([max])
}
