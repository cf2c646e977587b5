//! A page that has left its window is never read again.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use baton_core::{LOGPROB_FLOOR, PageId, Request, StepPlan};
use baton_engine::{DraftPolicy, Drafter, Executor, Lookahead, LookaheadConfig, Speculation};

use crate::{
    Backend, Fixture, Limits, engine, executor, greedy, harness::first_live_page,
    intercepted::Intercepted,
};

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
        let drafter =
            (drafting && !fixture.has_state()).then(|| Box::new(Lookahead::new(lookahead)));
        let speculation = drafter.as_ref().map(|drafter| drafter.info());
        let limits = Limits { batched_tokens, speculation, ..whole };
        let config = limits.executor_config();
        let mut executor = executor(backend, model, limits);
        backend.poison(&mut executor);
        let poisoned = Arc::new(AtomicUsize::new(0));
        let mut engine = limits.engine_over(with_poison(executor, poisoned.clone()), model);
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

/// Serves one sequence, whose steps do not overlap, and counts the pages that it has `poisoned`.
fn with_poison(executor: impl Executor, poisoned: Arc<AtomicUsize>) -> impl Executor {
    let store = executor.page_store().expect("the executor can import pages");
    store.prepare(1, 1).expect("room for one page");
    // All ones is a NaN in every type.
    let nan = vec![u8::MAX; store.layout().page_bytes()];
    let groups = executor.info().groups.clone();
    // A poisoned entry becomes `None`, since its page may serve again.
    let mut tables: Vec<Vec<Option<PageId>>> = vec![Vec::new(); groups.len()];
    let before_step = move |plan: &mut StepPlan| {
        let row = &plan.rows[0];
        for (table, update) in tables.iter_mut().zip(&row.tables) {
            table.resize(update.first as usize, None);
            table.extend(update.pages.iter().copied().map(Some));
        }
        for (table, &kind) in tables.iter_mut().zip(&groups) {
            let outside = &mut table[..first_live_page(kind, row.input.start_max())];
            for page in outside.iter_mut().filter_map(Option::take) {
                store.import(&[page], &nan).expect("importing a page");
                poisoned.fetch_add(1, Ordering::Relaxed);
            }
        }
    };
    Intercepted { executor, before_step }
}
