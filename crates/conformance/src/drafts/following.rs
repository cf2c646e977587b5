//! A drafter under the engine. Wrong drafts still give the right output, so the drafts themselves
//! are compared: each with what the drafter gives for the same tokens from nothing.

use std::sync::mpsc::{Sender, channel};

use baton_core::{DraftPlan, DraftRow, DraftSequence, Request, SamplingParams, TokenId};
use baton_engine::{
    DeviceError, DraftPolicy, Drafter, DrafterInfo, Drafts, Engine, Executor, ModelDrafter,
    ModelDrafterConfig, Speculation,
};

use super::{DraftBackend, DraftFixture};
use crate::{Limits, Sequence, engine, greedy, plan, run};

const DRAFTS: u32 = 3;
const CONTEXT: u32 = 128;

/// A request as it stood, and what was drafted for it.
type Record = (Request, Vec<TokenId>);

struct Recorder(ModelDrafter, Sender<Record>);

impl Drafter for Recorder {
    fn info(&self) -> DrafterInfo {
        self.0.info()
    }

    fn draft(
        &mut self,
        executor: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError> {
        let drafts = self.0.draft(executor, sequences)?;
        for (slot, tree) in &drafts.trees {
            let sequence =
                sequences.iter().find(|x| x.slot == *slot).expect("a tree has a sequence");
            self.1.send((sequence.request.clone(), tree.tokens()[1..].to_vec())).expect("a reader");
        }
        Ok(drafts)
    }

    fn reset(&mut self) {
        self.0.reset();
    }
}

/// With prompts in chunks, from the cache and after preemption, the output is the plain run's, some
/// drafts are accepted and some are not, and every draft is right.
pub(super) fn check(backend: &impl DraftBackend, fixture: &DraftFixture) {
    let name = &fixture.name;
    // Under shared noise, a hot drafter agrees with its target even though their weights are random.
    let request = |(seed, len): (usize, usize)| {
        let plain = greedy(&fixture.target.excerpt(seed, len), 56);
        let sampling = SamplingParams { temperature: 4.0, seed: seed as u64, ..plain.sampling };
        Request { sampling, ..plain }
    };
    let requests: Vec<_> = [1, 16, 47, 70].into_iter().enumerate().map(request).collect();
    let limits = Limits::new(4, 24, CONTEXT);
    let want = engine(backend, &fixture.target.model, limits).complete(requests.clone());
    let want: Vec<_> = want.expect("the plain run").into_iter().map(|x| x.tokens).collect();

    let (sender, records) = channel();
    // Gives the tokens that came from the cache, and the preemptions.
    let check_rounds = |limits, rounds| {
        let mut engine = drafting_engine(backend, fixture, limits, sender.clone());
        let mut cached_tokens = 0;
        for _ in 0..rounds {
            let got = engine.complete(requests.clone()).expect("the run with drafts");
            cached_tokens += got.iter().map(|x| x.cached_tokens).sum::<u32>();
            assert!(got.iter().map(|x| &x.tokens).eq(&want), "{name}: the output changed");
        }
        let stats = engine.speculation();
        assert!(
            (20..stats.draft_tokens - 20).contains(&stats.accepted_tokens),
            "{name}: {stats:?}"
        );
        (cached_tokens, engine.stats().preemptions)
    };
    let (cached_tokens, _) = check_rounds(Limits { prefix_caching: true, states: 16, ..limits }, 2);
    assert!(cached_tokens > 0, "{name}: nothing was cached");
    // Which pool runs out depends on the size of a state, and on how many drafts are accepted.
    let preempts = |pool_tokens| check_rounds(Limits { pool_tokens, states: 4, ..limits }, 1).1 > 0;
    let mut pools = (160..320).step_by(32).chain([CONTEXT]);
    assert!(pools.any(preempts), "{name}: nothing was preempted");

    let mut executor = fixture.executor(backend, Limits::new(1, CONTEXT, CONTEXT).drafting(DRAFTS));
    for (Request { tokens, sampling, .. }, got) in records.try_iter() {
        let mut sequence = Sequence::new(0, 0..CONTEXT / 16, tokens[..tokens.len() - 1].to_vec());
        sequence.sampling = sampling;
        let row =
            DraftRow { drafts: got.len() as u32, ..fixture.row(0, &sequence.pages, &tokens, 0) };
        run(&mut executor, &plan(&mut [sequence]), None, &[]);
        let want = executor.draft(&DraftPlan { rows: vec![row] }).expect("draft");
        assert_eq!(got, want[0], "{name}: the drafts after {} tokens", tokens.len());
    }
}

fn drafting_engine(
    backend: &impl DraftBackend,
    fixture: &DraftFixture,
    limits: Limits,
    records: Sender<Record>,
) -> Engine {
    let (model, limits) = (&fixture.target.model, limits.drafting(DRAFTS));
    let config = limits.executor_config();
    let mut executor = fixture.executor(backend, limits);
    backend.poison(&mut executor);
    let drafter = ModelDrafter::new(ModelDrafterConfig {
        drafts_max: DRAFTS,
        pass_cost: 0.0,
        model: fixture.drafter.limits(),
        max_num_batched_tokens: limits.batched_tokens,
    });
    let recorder = Box::new(Recorder(drafter, records));
    let speculation = Speculation::new(recorder, DraftPolicy::PINNED, config.logits_max());
    limits.engine_over(executor, model).with_speculation(speculation)
}
