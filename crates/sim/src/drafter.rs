//! A drafter that knows the fake model, and errs on purpose.

use std::collections::HashMap;

use baton_core::{DraftSequence, PAGE_TOKENS, SlotId, TokenId, TokenTree};
use baton_engine::{DeviceError, DraftPolicy, Drafter, DrafterInfo, Drafts, Executor, StepCost};

use crate::model::mix;
use crate::{VOCAB_SIZE, expected};

/// How an engine over the fake executor speculates.
#[derive(Clone, Copy, Debug)]
pub struct FakeDrafterConfig {
    pub info: DrafterInfo,
    pub policy: DraftPolicy,
    /// How many of a hundred drafts are right.
    pub right_percent: u64,
}

impl FakeDrafterConfig {
    /// Chains of `drafts` tokens, always on and always right.
    pub fn perfect(drafts: u32) -> Self {
        Self { info: DrafterInfo::chain(drafts), policy: DraftPolicy::PINNED, right_percent: 100 }
    }

    /// Chains or trees, good or bad, and often switching off and on.
    pub fn from_seed(seed: u64) -> Self {
        let draw = |what: u64, count: u64| mix(seed, what) % count;
        let info = DrafterInfo {
            nodes_per_draft: 1 + draw(0, 3) as u32,
            looks_ahead: draw(1, 2) == 0,
            borrows_pages: draw(6, 2) == 0,
            ..DrafterInfo::chain([1, 3, 7, 20][draw(2, 4) as usize])
        };
        let cost = StepCost { free_tokens: 4, per_token: 0.2, no_overlap: 0.02 };
        let running_max = [Some(1), Some(2), Some(4), None][draw(3, 4) as usize];
        let policy = DraftPolicy { adapt_to: (draw(4, 3) == 0).then_some(cost), running_max };
        Self { info, policy, right_percent: [10, 60, 90][draw(5, 3) as usize] }
    }
}

/// Panics if what it is shown breaks the contract of [`DraftSequence`].
pub(crate) struct FakeDrafter {
    drafter_config: FakeDrafterConfig,
    max_model_len: u32,
    calls: u64,
    /// The admission, and the positions inherited and computed, as of the last call.
    seen: HashMap<SlotId, (u64, u32, u32)>,
}

impl FakeDrafter {
    pub fn new(drafter_config: FakeDrafterConfig, max_model_len: u32) -> Self {
        Self { drafter_config, max_model_len, calls: 0, seen: HashMap::new() }
    }

    fn check(&mut self, sequence: &DraftSequence) {
        let &DraftSequence { admission, inherited, computed, drafts, nodes, .. } = sequence;
        let len = sequence.request.tokens.len();
        assert!(inherited <= computed && (computed as usize) < len && drafts <= nodes);
        let is_covered = len + nodes as usize <= sequence.pages.len() * PAGE_TOKENS;
        assert!(is_covered || !self.drafter_config.info.borrows_pages, "too few pages");
        assert!(drafts == 0 || computed as usize + 1 == len, "drafts in prefill");
        if let Some(fed) = sequence.latest {
            assert!(fed.start >= inherited && fed.indices.is_sorted());
            assert_eq!(fed.start + fed.indices.len() as u32, computed);
        }
        let before = self.seen.insert(sequence.slot, (admission, inherited, computed));
        if let Some((_, was_inherited, was_computed)) = before.filter(|x| x.0 == admission) {
            assert!(was_inherited == inherited && was_computed <= computed, "it started over");
        }
    }

    /// Wrong siblings come before and after each draft.
    fn tree(&self, sequence: &DraftSequence) -> TokenTree {
        let (request, FakeDrafterConfig { info, right_percent, .. }) =
            (sequence.request, self.drafter_config);
        let truth = expected(request, self.max_model_len).token_ids();
        let mut tree = TokenTree::new(request.tokens[request.tokens.len() - 1]);
        let mut parent = 0;
        for depth in 0..sequence.drafts as usize {
            let chance = mix(mix(self.calls, sequence.admission), depth as u64);
            let right = truth.get(depth).copied().unwrap_or(0);
            let wrong = |by: TokenId| (right + 1 + by) % VOCAB_SIZE;
            let width = info.nodes_per_draft.min(sequence.nodes + 1 - tree.len() as u32);
            let mut next = parent;
            for sibling in 0..width {
                let goes_on = u64::from(sibling) == (chance >> 8) % u64::from(width);
                let is_right = goes_on && chance % 100 < right_percent;
                let node = tree.push(parent, if is_right { right } else { wrong(sibling) });
                next = if goes_on { node } else { next };
            }
            parent = next;
        }
        tree
    }
}

impl Drafter for FakeDrafter {
    fn info(&self) -> DrafterInfo {
        self.drafter_config.info
    }

    fn draft(
        &mut self,
        _: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError> {
        self.calls += 1;
        sequences.iter().for_each(|sequence| self.check(sequence));
        let decoding = sequences.iter().filter(|sequence| sequence.drafts > 0);
        let trees = decoding.map(|sequence| (sequence.slot, self.tree(sequence))).collect();
        Ok(Drafts { trees, ..Drafts::default() })
    }

    fn reset(&mut self) {
        self.seen.clear();
    }
}
