//! How far the drafter has followed one sequence.
//!
//! A model that reads tokens alone recomputes whatever it has missed. One that reads the target's
//! states cannot, as only the latest step's are kept. It closes the gap instead: it goes on right
//! after what it has, at positions below the real ones.

use std::{mem, ops::Range};

use baton_core::{DraftLimits, DraftRow, DraftSequence, PAGE_TOKENS, PageChain, PageId, TokenId};

use super::stamps::Stamps;

const PAGE: u32 = PAGE_TOKENS as u32;

pub(super) struct DraftCursor {
    pub admission: u64,
    model: DraftLimits,
    names: PageChain,
    /// The drafter's page table, as far as the executor has it right.
    sent: Vec<PageId>,
    /// The drafter's positions below this hold the sequence.
    valid: u32,
    /// The drafts that were fed from `valid` on.
    guessed: Vec<TokenId>,
    /// How far the real position is ahead of `valid`.
    gap: u32,
    /// Inherited pages that the drafter can neither trust nor write, since others may share them.
    /// Its table leaves them out.
    left_out: Range<usize>,
}

impl DraftCursor {
    pub fn new(sequence: &DraftSequence, model: DraftLimits, stamps: &Stamps) -> Self {
        let mut cursor = Self {
            admission: sequence.admission,
            model,
            names: PageChain::new("drafter", sequence.request),
            sent: Vec::new(),
            valid: 0,
            guessed: Vec::new(),
            gap: 0,
            left_out: 0..0,
        };
        if model.reads_states {
            cursor.skip_stamped(sequence, sequence.inherited, stamps);
            cursor.left_out = (cursor.valid / PAGE) as usize..(sequence.inherited / PAGE) as usize;
        }
        cursor
    }

    /// Takes in what has happened to the sequence, and returns how many tokens there are to feed.
    pub fn update(&mut self, sequence: &DraftSequence, stamps: &mut Stamps) -> u32 {
        let same = self.table(sequence).zip(&self.sent).take_while(|(a, b)| a == *b).count();
        let replaced = same < self.sent.len();
        self.sent.truncate(same);

        if self.model.reads_states {
            let latest = sequence.latest.expect("it is followed only in the steps that feed it");
            self.gap = self.gap.max(latest.start.saturating_sub(self.valid));
            self.valid = latest.start - self.gap;
            return sequence.computed - latest.start;
        }

        let tokens = &sequence.request.tokens;
        let guessed = mem::take(&mut self.guessed);
        let right = guessed.iter().zip(&tokens[self.valid as usize..]).take_while(|(a, b)| a == b);
        // The pending token is fed in any case, since its logits give the first draft.
        let mut valid = sequence.computed.min(self.valid + right.count() as u32);
        if replaced {
            valid = valid.min(same as u32 * PAGE);
        }
        self.advance(sequence, valid, stamps);
        self.skip_stamped(sequence, sequence.computed, stamps);
        self.goal(sequence) - self.valid
    }

    /// A row for the next `count` tokens, which asks for drafts if they are the last.
    pub fn row(&mut self, sequence: &DraftSequence, count: u32, stamps: &mut Stamps) -> DraftRow {
        let (start, fed_end) = (self.valid, self.valid + count);
        let drafts = if fed_end == self.goal(sequence) { sequence.drafts } else { 0 };
        let (first_token, states) = match sequence.latest.filter(|_| self.model.reads_states) {
            Some(latest) => (latest.start + 1, latest.indices[..count as usize].to_vec()),
            None => (start, Vec::new()),
        };
        let mut row = DraftRow {
            slot: sequence.slot,
            start,
            tokens: sequence.request.tokens[first_token as usize..][..count as usize].to_vec(),
            first_new_page: self.sent.len() as u32,
            new_pages: Vec::new(),
            states,
            drafts: drafts.min(self.model.max_positions - fed_end + 1),
            first_draft_at: sequence.computed + 1,
        };
        let pages = row.end().div_ceil(PAGE) as usize;
        row.new_pages = self.table(sequence).take(pages).skip(self.sent.len()).collect();
        self.sent.extend(&row.new_pages);
        for &page in &self.sent[(start / PAGE) as usize..pages] {
            stamps.set(page, None);
        }
        row
    }

    /// Takes in a row that the executor has run.
    pub fn ran(
        &mut self,
        sequence: &DraftSequence,
        row: &DraftRow,
        mut drafts: Vec<TokenId>,
        stamps: &mut Stamps,
    ) {
        self.advance(sequence, row.start + row.tokens.len() as u32, stamps);
        // The last draft is never fed. Those fed with the drafter's own states are never kept.
        if drafts.pop().is_some() && !self.model.reads_states {
            self.guessed = drafts;
        }
    }

    /// Where `valid` is once the drafter has caught up.
    fn goal(&self, sequence: &DraftSequence) -> u32 {
        if self.model.reads_states {
            return sequence.computed - self.gap;
        }
        let has_pending = sequence.request.tokens.len() == sequence.computed as usize + 1;
        sequence.computed + u32::from(has_pending)
    }

    fn table<'a>(&self, sequence: &DraftSequence<'a>) -> impl Iterator<Item = PageId> + use<'a> {
        let pages = sequence.pages;
        pages[..self.left_out.start].iter().chain(&pages[self.left_out.end..]).copied()
    }

    /// Moves `valid`, and stamps the pages that are full by that.
    fn advance(&mut self, sequence: &DraftSequence, valid: u32, stamps: &mut Stamps) {
        if self.gap == 0 {
            for index in (self.valid / PAGE) as usize..(valid / PAGE) as usize {
                let name = self.names.get(&sequence.request.tokens, index);
                stamps.set(sequence.pages[index], name);
            }
        }
        self.valid = valid;
    }

    /// Moves `valid` past the pages below position `end` that already hold the right tokens.
    fn skip_stamped(&mut self, sequence: &DraftSequence, end: u32, stamps: &Stamps) {
        for index in (self.valid / PAGE) as usize..(end / PAGE) as usize {
            let name = self.names.get(&sequence.request.tokens, index);
            if stamps.get(sequence.pages[index]) != name {
                break;
            }
            self.valid = (index as u32 + 1) * PAGE;
        }
    }
}
