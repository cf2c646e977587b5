//! Cuts a step's rows into runs of tokens at consecutive positions, which is what attention takes.
//!
//! A tree's nodes are written to its pages in their own order. That is right for its first run. Each
//! other run is a fork: it reads copies of its last pages, with its ancestors where a plain sequence
//! would have them.

use std::mem;

use baton_core::{PAGE_TOKENS, Row, RowInput, TREE_DEPTH_MAX, TokenTree};
use baton_model::TokenPlace;

use crate::runtime::kernels::{NONE, step::ForkPage};

/// From the page that holds a tree's root to the one that holds its deepest node.
pub const FORK_PAGES_MAX: usize = (PAGE_TOKENS - 1 + TREE_DEPTH_MAX).div_ceil(PAGE_TOKENS);
/// In place of a token's position in a fork page.
const ZEROS: u32 = NONE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strand {
    /// An index into the plan's rows.
    pub row: u32,
    pub slot: u32,
    /// An upper bound on the row's first position.
    pub row_start_max: u32,
    /// How far past the row's first position the strand starts.
    pub depth: u32,
    /// In the step.
    pub first_token: u32,
    pub tokens: u32,
    /// An index into the step's fork pages.
    pub first_fork_page: Option<u32>,
    /// Whether it is an image whose tokens, in some layers, all see each other.
    pub is_two_way: bool,
}

impl Strand {
    /// The part of it whose outputs the logits of its `row` need, or more.
    pub fn for_logits(self, row: &Row) -> Option<Self> {
        if !row.score.is_empty() || matches!(row.input, RowInput::Tree { .. }) {
            return Some(self);
        }
        let [depth, first_token] = [self.depth, self.first_token].map(|at| at + self.tokens - 1);
        let is_wanted = row.sample && depth + 1 == row.input.num_tokens();
        is_wanted.then_some(Self { depth, first_token, tokens: 1, ..self })
    }
}

#[derive(Debug, Default)]
pub struct Strands {
    pub strands: Vec<Strand>,
    pub fork_pages: Vec<ForkPage>,
}

impl Strands {
    pub fn of(rows: &[Row]) -> Self {
        let mut all = Self { strands: Vec::with_capacity(rows.len()), fork_pages: Vec::new() };
        let mut first_token = 0;
        for (row, index) in rows.iter().zip(0..) {
            let tokens = row.input.num_tokens();
            let whole = Strand {
                row: index,
                slot: row.slot.0,
                row_start_max: row.input.end_max() - tokens,
                depth: 0,
                first_token,
                tokens,
                first_fork_page: None,
                is_two_way: false,
            };
            match &row.input {
                RowInput::Tree { tree, .. } => all.split(whole, tree),
                _ => all.strands.push(whole),
            }
            first_token += tokens;
        }
        all
    }

    /// Makes a strand of each image whose tokens see each other. `places` has one for each token, or none.
    pub fn cut_at_images(mut self, places: &[TokenPlace]) -> Self {
        if places.iter().all(|place| place.image_end == 0) {
            return self;
        }
        for mut strand in mem::take(&mut self.strands) {
            let own = &places[strand.first_token as usize..][..strand.tokens as usize];
            for run in own.chunk_by(|a, b| a.image_end == b.image_end) {
                (strand.tokens, strand.is_two_way) = (run.len() as u32, run[0].image_end > 0);
                self.strands.push(strand);
                strand.depth += strand.tokens;
                strand.first_token += strand.tokens;
            }
        }
        self
    }

    fn split(&mut self, whole: Strand, tree: &TokenTree) {
        let parents = tree.parents();
        let mut first = 0;
        for last in 0..whole.tokens {
            if parents.get(last as usize + 1) == Some(&last) {
                continue;
            }
            let (path, tokens) = (tree.path_to(last), last + 1 - first);
            let first_fork_page = (first > 0).then(|| self.fork(whole, &path));
            self.strands.push(Strand {
                depth: path.len() as u32 - tokens,
                first_token: whole.first_token + first,
                tokens,
                first_fork_page,
                ..whole
            });
            first = last + 1;
        }
    }

    /// Adds the pages that end in the nodes of `path`, and returns the index of the first.
    fn fork(&mut self, Strand { slot, row_start_max: root, .. }: Strand, path: &[u32]) -> u32 {
        let first = self.fork_pages.len() as u32;
        let cached = root - root % PAGE_TOKENS as u32..root;
        let sources: Vec<_> = cached.chain(path.iter().map(|node| root + node)).collect();
        self.fork_pages.extend(sources.chunks(PAGE_TOKENS).map(|sources| ForkPage {
            slot,
            from: std::array::from_fn(|token| sources.get(token).copied().unwrap_or(ZEROS)),
        }));
        first
    }
}

#[cfg(test)]
mod tests {
    use baton_core::SlotId;

    use super::*;
    use crate::step::examples::row;

    #[test]
    fn logits_need_a_chunks_last_token_or_all_that_it_scores() {
        let row = |(score, sample)| Row {
            slot: SlotId(0),
            input: RowInput::Chunk { start: 30, tokens: vec![0; 5] },
            tables: Vec::new(),
            state: Default::default(),
            score,
            sample,
        };
        let rows = [(vec![], false), (vec![], true), (vec![0; 5], false)].map(row);
        let strands = Strands::of(&rows).strands.into_iter().zip(&rows);
        let needed = strands.filter_map(|(strand, row)| strand.for_logits(row));
        let brief: Vec<_> = needed.map(|s| (s.row, s.depth, s.first_token, s.tokens)).collect();
        assert_eq!(brief, [(1, 4, 9, 1), (2, 0, 10, 5)]);
    }

    #[test]
    fn two_way_images_are_strands_of_their_own() {
        let rows = [row(0, 7, 1, []), row(1, 10, 8, [])];
        let places = [0, 0, 13, 13, 16, 16, 16, 0, 0]
            .map(|image_end| TokenPlace { lags: [0; 3], image_end });
        let strands = Strands::of(&rows).cut_at_images(&places).strands;
        let brief = |s: &Strand| (s.depth, s.first_token, s.tokens, s.is_two_way);
        let want = [
            (0, 0, 1, false),
            (0, 1, 1, false),
            (1, 2, 2, true),
            (3, 4, 3, true),
            (6, 7, 2, false),
        ];
        assert_eq!(strands.iter().map(brief).collect::<Vec<_>>(), want);
        let needed = strands.iter().filter_map(|s| s.for_logits(&rows[s.row as usize]));
        assert_eq!(needed.map(|s| (s.depth, s.first_token)).collect::<Vec<_>>(), [(0, 0), (7, 8)]);
    }

    #[test]
    fn a_side_branch_gets_its_ancestors_in_order() {
        let mut tree = TokenTree::chain(0, &[1]);
        for parent in [0, 2, 1] {
            tree.push(parent, 9);
        }
        let row = Row {
            slot: SlotId(3),
            input: RowInput::Tree { start: 30, tree },
            tables: Vec::new(),
            state: Default::default(),
            score: Vec::new(),
            sample: true,
        };
        let Strands { strands, fork_pages } = Strands::of(&[row]);
        let brief = |s: &Strand| (s.depth, s.first_token, s.tokens, s.first_fork_page);
        let want = [(0, 0, 2, None), (1, 2, 2, Some(0)), (2, 4, 1, Some(2))];
        assert_eq!(strands.iter().map(brief).collect::<Vec<_>>(), want);

        let from: Vec<_> = fork_pages.iter().flat_map(|page| page.from).collect();
        assert!(from[..15].iter().copied().eq(16..31));
        assert_eq!(from[15..18], [32, 33, ZEROS]);
        assert_eq!(from[32 + 14..32 + 18], [30, 31, 34, ZEROS]);
    }
}
