//! A page that has left its window is never read again.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use baton_core::{
    BatchExecutionDescriptor, LOGPROB_FLOOR, PageId, Request, RowInput, StepOutput, StepPlan,
    TokenMask,
};
use baton_engine::{
    DeviceError, DraftPolicy, Drafter, Executor, ExecutorInfo, Lookahead, LookaheadConfig,
    PageStore, Speculation,
};

use crate::{Backend, Fixture, Limits, engine, greedy, harness::first_live_page};

const PROMPT_TOKENS: usize = 300;
const OUTPUT_TOKENS: u32 = 40;

/// Fills each page with NaN as soon as it leaves its group's window, while the scheduler runs a
/// request in chunks of several sizes, with trees of drafts and without. The request must get the
/// bits that it gets undisturbed.
pub fn check_pages_outside_windows_are_ignored(backend: &impl Backend, fixture: &Fixture) {
    let (name, model) = (&fixture.name, &fixture.model);
    let request = greedy(&fixture.excerpt(0, PROMPT_TOKENS), OUTPUT_TOKENS);
    let request = Request { prompt_logprobs: true, ..request };
    let context = PROMPT_TOKENS as u32 + OUTPUT_TOKENS;
    let whole = Limits { overlap: false, ..Limits::new(1, context, context) };
    let want = engine(backend, model, whole).complete(vec![request.clone()]).expect("undisturbed");
    assert!(want[0].prompt_logprobs.iter().all(|x| x.chosen > LOGPROB_FLOOR), "{name}");

    let lookahead = LookaheadConfig { window: 2, ngram: 3, guesses: 2, pool_from_text: true };
    for (batched_tokens, drafting) in [(13, false), (150, false), (64, true)] {
        let drafter = drafting.then(|| Box::new(Lookahead::new(lookahead)));
        let speculation = drafter.as_ref().map(|drafter| drafter.info());
        let limits = Limits { batched_tokens, speculation, ..whole };
        let config = limits.executor_config();
        let mut executor = backend.build(model, &config);
        backend.poison(&mut executor);
        let executor = Poisoner::new(executor);
        let poisoned = executor.poisoned.clone();
        let mut engine = limits.engine_over(executor, model);
        if let Some(drafter) = drafter {
            let speculation = Speculation::new(drafter, DraftPolicy::PINNED, config.logits_max());
            engine = engine.with_speculation(speculation);
        }
        let got = engine.complete(vec![request.clone()]).expect("with poison");
        assert!(got == want, "{name}: the output changed in steps of {batched_tokens} tokens");
        let has_window = model.decoder.attentions().any(|attention| attention.window.is_some());
        assert_eq!(poisoned.load(Ordering::Relaxed) > 0, has_window, "{name}");
    }
}

/// Serves one sequence, whose steps do not overlap.
struct Poisoner<E> {
    executor: E,
    store: Arc<dyn PageStore>,
    /// For each group. A poisoned entry becomes `None`, since its page may serve again.
    tables: Vec<Vec<Option<PageId>>>,
    poisoned: Arc<AtomicUsize>,
}

impl<E: Executor> Poisoner<E> {
    fn new(executor: E) -> Self {
        let store = executor.page_store().expect("the executor can import pages");
        store.prepare(1, 1).expect("room for one page");
        let tables = vec![Vec::new(); executor.info().groups.len()];
        Self { executor, store, tables, poisoned: Arc::default() }
    }
}

impl<E: Executor> Executor for Poisoner<E> {
    fn info(&self) -> &ExecutorInfo {
        self.executor.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let row = &plan.rows[0];
        for (table, update) in self.tables.iter_mut().zip(&row.tables) {
            table.resize(update.first as usize, None);
            table.extend(update.pages.iter().copied().map(Some));
        }
        let (RowInput::Chunk { start, .. }
        | RowInput::Tree { start, .. }
        | RowInput::Pending { position_max: start }) = row.input;
        // All ones is a NaN in every type.
        let nan = vec![u8::MAX; self.store.layout().page_bytes()];
        for (table, &kind) in self.tables.iter_mut().zip(&self.executor.info().groups) {
            for page in table[..first_live_page(kind, start)].iter_mut().filter_map(Option::take) {
                self.store.import(&[page], &nan)?;
                self.poisoned.fetch_add(1, Ordering::Relaxed);
            }
        }
        self.executor.forward(plan, descriptor)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.executor.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        self.executor.collect()
    }
}
