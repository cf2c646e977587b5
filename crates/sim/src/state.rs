//! One slot's recurrent state in the fake executor. It lies in real pages, and every row checks it
//! against what attention has gathered.

use baton_core::{PAGE_TOKENS, PageId, Row, SlotState, StateStep, TokenId};

use crate::model::{Context, mix};
use crate::tables::Pool;

#[derive(Default)]
pub(crate) struct State {
    slot: SlotState,
    /// What the row that is about to run does.
    step: Option<StateStep>,
    /// The tokens since the stored state.
    pending: Vec<TokenId>,
}

/// Each cell tells its place and its position, so that no page can pass for another.
fn page(context: Context, position: u32, index: usize) -> [u64; PAGE_TOKENS] {
    let mask = mix(position.into(), index as u64);
    std::array::from_fn(|cell| u64::from(context.0) ^ mix(mask, cell as u64))
}

impl State {
    /// Prepares for `row`, which starts at position `start`.
    pub fn update(&mut self, row: &Row, start: u32) {
        self.step = Some(self.slot.advance(row, start).expect("the row suits its slot"));
    }

    pub fn pages_written(&self) -> impl Iterator<Item = PageId> {
        let writes = self.step.iter().flat_map(|step| &step.write);
        writes.flat_map(|(_, pages)| pages.iter().copied())
    }

    pub fn pages_touched(&self) -> impl Iterator<Item = PageId> {
        let reads = self.step.iter().flat_map(|step| &step.read);
        reads.flat_map(|pages| pages.iter().copied()).chain(self.pages_written())
    }

    /// Runs the prepared row, if there is one. It feeds `tokens` after `attended`.
    pub fn run(&mut self, pool: &mut Pool, attended: Context, tokens: &[TokenId]) {
        let Some(StateStep { base, read, write }) = &self.step else { return };
        let stored = read.as_deref().map_or(Context::default(), |pages| load(pool, pages, *base));
        let after = |tokens: &[TokenId]| {
            let mut context = stored;
            tokens.iter().for_each(|&token| _ = context.feed(token));
            context
        };
        assert_eq!(after(&self.pending), attended, "the state is that of other tokens");
        self.pending.extend(tokens);
        if let Some((boundary, pages)) = write {
            let context = after(self.pending.drain(..(boundary - base) as usize).as_slice());
            for (index, id) in pages.iter().enumerate() {
                pool[id.0 as usize] = page(context, *boundary, index);
            }
        }
    }
}

fn load(pool: &Pool, pages: &[PageId], position: u32) -> Context {
    let zeros = page(Context::default(), position, 0);
    let context = Context((pool[pages[0].0 as usize][0] ^ zeros[0]) as u32);
    for (index, id) in pages.iter().enumerate() {
        let want = page(context, position, index);
        assert_eq!(pool[id.0 as usize], want, "{id:?} does not hold the state at {position}");
    }
    context
}
