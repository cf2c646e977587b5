//! A model drafter: a second forward pass, with its own scratch memory, slots, pool and graphs.
//! All passes of a plan are queued before the host waits for any.

mod passes;
mod states;
mod vocabulary;

use std::collections::BTreeMap;

use baton_core::{DraftLimits, DraftPlan, MIXED_GRAPH_TOKENS_MAX, TokenId};
use baton_engine::PlanLimits;
use baton_model::DraftModel;

use self::{
    passes::{DraftPass, passes},
    states::StateReader,
    vocabulary::Vocabulary,
};
use crate::{
    cache::Pool,
    error::Result,
    layers::{Builder, Network, PassSize, Peers, Taps, Wiring},
    runtime::{Graph, Loader, Stream},
    sampler::{Exchange, Sampler},
    step::{Limits, StepWords},
};

/// The host memory of one pass. It starts small, and grows with the passes that it carries.
struct Flight {
    step: StepWords,
    exchange: Exchange,
}

/// All of a drafter but its pool, which is sized once everything else has its memory.
pub struct DraftNetwork {
    pub draft_limits: DraftLimits,
    limits: Limits,
    pub network: Network,
    states: Option<StateReader>,
    vocabulary: Option<Vocabulary>,
}

impl DraftNetwork {
    /// It is bf16 and whole on each rank's first shard, whatever the target is.
    pub fn new(
        loader: &Loader,
        stream: &Stream,
        model: &DraftModel,
        target: &Network,
        limits: &Limits,
        deterministic: bool,
    ) -> Result<Self> {
        let (decoder, limits) = (&model.decoder, limits.without_trees());
        let mut builder = Builder::new(loader, stream, limits, decoder.hidden_size);
        let states = model.states.as_ref().map(|input| StateReader::new(&mut builder, input));
        let states = states.transpose()?;
        let vocabulary =
            model.target_ids.as_ref().map(|ids| Vocabulary::new(loader, stream, ids, &limits));
        let keeps_output = states.as_ref().is_some_and(|states| !states.next_state_normed);
        let own_tap = keeps_output.then(|| decoder.num_layers());
        let wiring = Wiring {
            copies: None,
            pooler: None,
            taps: own_tap.as_slice(),
            tap_norm: None,
            one_table: true,
            embedding: model.shares_embedding.then(|| target.embedding.table.clone()),
            head: model.shares_head.then(|| target.head.whole_matrix()).flatten(),
            first_input: states.as_ref().and_then(StateReader::first_input),
            images: None,
        };
        Ok(Self {
            draft_limits: model.limits(),
            limits,
            network: Network::new(builder, decoder, wiring, deterministic)?,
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
        self.network.layout.page_bytes()
    }

    /// A first pass has the `target`'s taps, if the drafter reads any.
    fn enqueue(
        &self,
        stream: &Stream,
        pool: &Pool,
        target: Option<&Taps>,
        size: PassSize,
    ) -> Result<()> {
        let pass = self.network.begin(stream, pool, Peers::default(), size)?;
        if let Some(states) = &self.states {
            states.enqueue(&pass, &self.network, target)?;
        }
        self.network.finish(pass)?;
        match &self.vocabulary {
            Some(vocabulary) if size.logits > 0 => {
                vocabulary.enqueue(stream, self.network.logits(), size.logits)
            }
            _ => Ok(()),
        }
    }
}

pub struct Drafter {
    /// By whether they read the target's taps, and then by their tokens.
    graphs: [BTreeMap<usize, Graph>; 2],
    pub model: DraftNetwork,
    pub pool: Pool,
    flights: Vec<Flight>,
}

impl Drafter {
    /// With the limits and the taps of the target. Unless that has no graphs, it captures its own.
    pub fn new(
        stream: &Stream,
        model: DraftNetwork,
        limits: &PlanLimits,
        target: &Taps,
    ) -> Result<Self> {
        let pages = limits.kv_pages as usize;
        let pool = Pool::new(stream.gpu(), &model.network.layout, pages, 0)?;
        let (graphs, flights) = Default::default();
        let mut drafter = Self { graphs, model, pool, flights };
        if !limits.config.capture.is_empty() {
            drafter.capture(stream, target)?;
        }
        Ok(drafter)
    }

    /// `model` has the same shape as the one before.
    pub fn replace(&mut self, stream: &Stream, model: DraftNetwork, target: &Taps) -> Result<()> {
        self.model = model;
        if self.graphs[0].is_empty() { Ok(()) } else { self.capture(stream, target) }
    }

    fn capture(&mut self, stream: &Stream, target: &Taps) -> Result<()> {
        let Limits { slots, tokens, .. } = self.model.limits;
        let first_max = tokens.min(slots.max(MIXED_GRAPH_TOKENS_MAX as usize));
        let families = match self.model.states {
            Some(_) => vec![(Some(target), first_max), (None, slots)],
            None => vec![(None, first_max)],
        };
        for (taps, tokens_max) in families {
            for tokens in graph_sizes(tokens_max) {
                let size = PassSize {
                    tokens,
                    logits: tokens.min(slots),
                    forks: false,
                    chunks: taps.is_some(),
                };
                let graphs = &mut self.graphs[usize::from(taps.is_some())];
                let enqueue = || self.model.enqueue(stream, &self.pool, taps, size);
                let graph = stream.capture_over(graphs.remove(&tokens), enqueue)?;
                graphs.insert(tokens, graph);
            }
        }
        stream.wait()
    }

    pub fn draft(
        &mut self,
        stream: &Stream,
        plan: &DraftPlan,
        target: &Taps,
        sampler: &mut Sampler,
    ) -> Result<Vec<Vec<TokenId>>> {
        let states = self.model.states.as_ref();
        let passes = passes(plan, states.is_some_and(|states| states.next_state_normed));
        let target = states.map(|_| target);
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
        let Self { graphs, model, pool, flights } = self;
        if index == flights.len() {
            let exchange = Exchange::for_drafts(stream.gpu(), &model.limits)?;
            flights.push(Flight { step: StepWords::new(stream.gpu(), 0)?, exchange });
        }
        let flight = &mut flights[index];
        model.network.slots.send(stream, step, states, &mut flight.step)?;
        let tokens = step.num_tokens() as usize;
        match graphs[usize::from(target.is_some())].range(tokens..).next() {
            Some((_, graph)) => graph.replay(stream)?,
            None => {
                let size = PassSize { tokens, logits: drafts.len(), forks: false, chunks: true };
                model.enqueue(stream, pool, target, size)?;
            }
        }
        let logits = model.network.logits();
        let logits = model.vocabulary.as_ref().map_or(logits, |wide| wide.widened(logits));
        flight.exchange.begin_drafts(step, drafts.iter().map(|&(_, position)| position));
        sampler.sample(stream, logits, &[], &mut flight.exchange)
    }
}

/// A drafter's pass is short, so it can afford more padding than the target's.
fn graph_sizes(max: usize) -> impl Iterator<Item = usize> {
    let large = (5..).flat_map(|power| [2 << power, 3 << power]);
    [1, 2, 4, 8, 16, 32].into_iter().chain(large).take_while(move |&size| size < max).chain([max])
}
