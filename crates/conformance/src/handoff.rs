//! A sequence goes on from pages that another executor computed.

use baton_core::{PAGE_TOKENS, PageId, RowInput};
use baton_engine::Executor;

use crate::{
    Backend, Fixture, Limits, Sequence, executor,
    harness::{first_live_page, page_in_group, state_pages},
    plan, run,
};

const PAGES: u32 = 6;
/// These positions move. They are more than any tiny model's window.
const MOVED_TOKENS: usize = 4 * PAGE_TOKENS;
const PROMPT_TOKENS: usize = MOVED_TOKENS + 5;

/// Exports the pages of a prompt that each cache group needs to resume, and those of any recurrent
/// state, and imports them at other places of a new executor whose pool holds NaN. The rest of the
/// prompt and the step after it must give the bits that they gave in the first executor.
pub fn check_hand_off(backend: &impl Backend, fixture: &Fixture) {
    check_hand_off_between(backend, backend, fixture);
}

/// The same, from one kind of executor to another.
pub(crate) fn check_hand_off_between(from: &impl Backend, to: &impl Backend, fixture: &Fixture) {
    let context = PAGES * PAGE_TOKENS as u32;
    let limits = Limits { graphs: false, ..Limits::new(1, context, context) };
    let prompt = fixture.excerpt(0, PROMPT_TOKENS);
    let mut sent = [Sequence::new(0, 0..PAGES, prompt.clone())];
    let mut received = [Sequence::new(0, (0..PAGES).rev(), prompt.clone())];

    let mut sender = executor(from, &fixture.model, limits);
    from.poison(&mut sender);
    let want = [(); 2].map(|()| run(&mut sender, &plan(&mut sent), None, &[]));
    let pages = pages_to_resume(&sender, &sent[0], &state_pages(sender.info(), 0));
    let store = sender.page_store().expect("the executor can export pages");
    store.prepare(1, pages.len()).expect("room for the pages");
    let bytes = (*store.export(&pages).expect("export")).as_ref().to_vec();
    drop((store, sender));

    let mut receiver = executor(to, &fixture.model, limits);
    to.poison(&mut receiver);
    let state = state_pages(receiver.info(), 1);
    let pages = pages_to_resume(&receiver, &received[0], &state);
    let store = receiver.page_store().expect("the executor can import pages");
    store.prepare(1, pages.len()).expect("room for the pages");
    store.import(&pages, &bytes).expect("import");
    let mut steps = [(); 2].map(|()| plan(&mut received));
    steps[0].rows[0].input =
        RowInput::Chunk { start: MOVED_TOKENS as u32, tokens: prompt[MOVED_TOKENS..].to_vec() };
    steps[0].rows[0].state.read = fixture.has_state().then_some(state);
    assert_eq!(steps.map(|step| run(&mut receiver, &step, None, &[])), want, "{}", fixture.name);
}

fn pages_to_resume(executor: &impl Executor, sequence: &Sequence, state: &[PageId]) -> Vec<PageId> {
    let groups = &executor.info().groups;
    let of_group = |(group, &kind)| {
        let live = first_live_page(kind, MOVED_TOKENS as u32)..MOVED_TOKENS / PAGE_TOKENS;
        sequence.pages[live].iter().map(move |&page| page_in_group(page, group, groups.len()))
    };
    groups.iter().enumerate().flat_map(of_group).chain(state.iter().copied()).collect()
}
