//! The plans for sequences that the drafter has not followed. Token `i` of every sequence is `i`,
//! and every draft is right.

use std::ops::Range;

use baton_core::{CacheKey, FedTokens, PageId, Request, RequestId};

use super::*;

const BUDGET: u32 = 64;

struct Rig(ModelDrafter);

/// A sequence that decodes and wants three drafts.
#[derive(Clone)]
struct Shown {
    slot: u32,
    pages: Vec<u32>,
    inherited: u32,
    /// The positions of its row in the latest step.
    latest: Range<u32>,
    key: CacheKey,
}

/// Its first position, its tokens, its drafts, its first new page and its new pages.
type Summary = (u32, Range<u32>, u32, u32, Vec<u32>);

fn shown(slot: u32, pages: &[u32], inherited: u32, latest: Range<u32>) -> Shown {
    Shown { slot, pages: pages.into(), inherited, latest, key: CacheKey::default() }
}

impl Rig {
    fn new(reads_states: bool, max_positions: u32) -> Self {
        Self(ModelDrafter::new(ModelDrafterConfig {
            drafts_max: 3,
            pass_cost: 0.0,
            model: DraftLimits { max_positions, reads_states },
            max_num_batched_tokens: BUDGET,
        }))
    }

    #[track_caller]
    fn check(&mut self, shown: &[Shown], want: &[Summary]) {
        let owned = shown.iter().map(|x| {
            let request =
                Request { cache_key: x.key, ..Request::new((0..=x.latest.end).collect()) };
            let indices = (0..x.latest.len() as u32).collect();
            let fed = FedTokens { start: x.latest.start, indices, picks: Vec::new() };
            (request, x.pages.iter().copied().map(PageId).collect::<Vec<_>>(), fed)
        });
        let owned: Vec<_> = owned.collect();
        let sequences = shown.iter().zip(&owned).map(|(x, (request, pages, fed))| DraftSequence {
            id: RequestId(0),
            slot: SlotId(x.slot),
            admission: x.slot.into(),
            request,
            pages,
            inherited: x.inherited,
            computed: x.latest.end,
            drafts: 3,
            nodes: 3,
            latest: Some(fed),
        });
        let sequences: Vec<_> = sequences.collect();
        let (plan, planned) = self.0.plan(&sequences);
        let mut got = Vec::new();
        for (row, sequence) in plan.rows.iter().zip(planned) {
            let drafts = (row.first_draft_at..).take(row.drafts as usize).collect();
            self.0.cursors.get_mut(&row.slot).unwrap().ran(
                sequence,
                row,
                drafts,
                &mut self.0.stamps,
            );
            let tokens = row.tokens[0]..row.tokens[0] + row.tokens.len() as u32;
            let pages = row.new_pages.iter().map(|page| page.0).collect();
            got.push((row.start, tokens, row.drafts, row.first_new_page, pages));
        }
        assert_eq!(got, want);
    }
}

#[test]
fn a_draft_model_keeps_the_accepted_drafts_unless_their_page_has_changed() {
    let mut rig = Rig::new(false, 1000);
    rig.check(&[shown(0, &[5], 0, 0..10)], &[(0, 0..11, 3, 0, vec![5])]);
    rig.check(&[shown(0, &[5, 6], 0, 10..14)], &[(13, 13..15, 3, 1, vec![6])]);
    rig.check(&[shown(0, &[5, 7], 0, 14..18)], &[(16, 16..19, 3, 1, vec![7])]);
}

#[test]
fn a_draft_model_catches_up_in_chunks_behind_those_that_keep_up() {
    let mut rig = Rig::new(false, 1000);
    let behind = |latest| shown(0, &[0, 1, 2, 3, 4, 5, 6], 0, latest);
    let want = [(0, 0..4, 3, 0, vec![9]), (0, 0..60, 0, 0, vec![0, 1, 2, 3])];
    rig.check(&[behind(99..100), shown(1, &[9], 0, 0..3)], &want);
    rig.check(&[behind(100..101)], &[(60, 60..102, 3, 4, vec![4, 5, 6])]);
}

#[test]
fn stamps_spare_only_the_same_tokens_under_the_same_key_in_pages_not_since_written() {
    let mut rig = Rig::new(false, 1000);
    rig.check(&[shown(0, &[0, 1, 2], 0, 0..40)], &[(0, 0..41, 3, 0, vec![0, 1, 2])]);
    rig.check(&[shown(1, &[0, 1, 3], 32, 32..40)], &[(32, 32..41, 3, 0, vec![0, 1, 3])]);
    rig.check(&[shown(2, &[1], 0, 0..2)], &[(0, 0..3, 3, 0, vec![1])]);
    rig.check(&[shown(3, &[0, 1, 3], 32, 32..40)], &[(16, 16..41, 3, 0, vec![0, 1, 3])]);
    let stranger = Shown { key: CacheKey::new("other", ""), ..shown(4, &[0, 1, 3], 0, 0..40) };
    rig.check(&[stranger], &[(0, 0..41, 3, 0, vec![0, 1, 3])]);
}

#[test]
fn no_position_reaches_the_drafters_context() {
    let mut rig = Rig::new(false, 12);
    rig.check(&[shown(0, &[0], 0, 0..10)], &[(0, 0..11, 2, 0, vec![0])]);
    rig.check(&[shown(0, &[0], 0, 10..11)], &[(11, 11..12, 1, 1, vec![])]);
    rig.check(&[shown(0, &[0], 0, 11..12)], &[]);
}

#[test]
fn a_head_closes_a_gap_and_stamps_nothing_after_it() {
    let mut rig = Rig::new(true, 1000);
    let first = |latest| shown(0, &[0, 1, 2, 3, 4], 0, latest);
    rig.check(&[first(0..20)], &[(0, 1..21, 3, 0, vec![0, 1])]);
    rig.check(&[first(40..60)], &[(20, 41..61, 3, 2, vec![2])]);
    rig.check(&[first(60..62)], &[(40, 61..63, 3, 3, vec![])]);
    // Pages 1 and 2 are shared and not to be trusted, so they are neither read nor written.
    rig.check(&[shown(1, &[0, 1, 2, 7, 8], 48, 48..70)], &[(16, 49..71, 3, 0, vec![0, 7, 8])]);
}

#[test]
fn a_head_goes_on_at_the_real_position_after_stamped_pages_until_a_reset() {
    let mut rig = Rig::new(true, 1000);
    rig.check(&[shown(0, &[0, 1, 2], 0, 0..40)], &[(0, 1..41, 3, 0, vec![0, 1, 2])]);
    let second = [shown(1, &[0, 1, 7], 32, 32..40)];
    rig.check(&second, &[(32, 33..41, 3, 0, vec![0, 1, 7])]);
    rig.0.reset();
    rig.check(&second, &[(0, 33..41, 3, 0, vec![7])]);
}
