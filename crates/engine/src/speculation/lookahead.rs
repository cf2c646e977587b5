//! Lookahead decoding (Fu et al., 2024): the model writes its own guesses.
//!
//! Beside the guesses, a tree carries a window of made-up continuations. Each step refines them by
//! one Jacobi iteration, and the n-grams that come out join a pool from which later guesses are drawn.

use std::cmp::Reverse;
use std::collections::HashMap;

use baton_core::{DraftSequence, SlotId, TokenId, TokenTree};

use crate::{DeviceError, Drafter, DrafterInfo, Drafts, Executor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookaheadConfig {
    /// Rows of the window; at least 1.
    pub window: u32,
    /// A token and its continuation; at least 2.
    pub ngram: u32,
    /// Continuations that a step verifies; at least 1.
    pub guesses: u32,
    /// Whether prompt and output feed the pool, as the window does.
    pub pool_from_text: bool,
}

impl LookaheadConfig {
    pub fn info(&self) -> DrafterInfo {
        let drafts = self.ngram - 1;
        // The pending token is the window's first cell.
        let nodes_fixed = self.window * drafts - 1;
        DrafterInfo { nodes_per_draft: self.guesses, nodes_fixed, ..DrafterInfo::chain(drafts) }
    }

    /// The depth of its deepest node.
    pub fn depth(&self) -> u32 {
        (self.window + self.ngram - 3).max(self.ngram - 1)
    }

    fn columns(&self) -> usize {
        self.ngram as usize - 1
    }
}

pub struct Lookahead {
    config: LookaheadConfig,
    windows: HashMap<SlotId, Window>,
}

struct Window {
    admission: u64,
    rows: Vec<Vec<TokenId>>,
    /// Where the latest tree that carried the window was rooted, and the node that ended each row.
    carried: Option<(u32, Vec<u32>)>,
    /// For a token, the newest continuations that the window gave it, oldest first. Each has the
    /// sequence's length at the time, which ranks it among those of the text.
    pool: HashMap<TokenId, Vec<(usize, Vec<TokenId>)>>,
}

impl Lookahead {
    pub fn new(config: LookaheadConfig) -> Self {
        Self { config, windows: HashMap::new() }
    }

    fn tree(&mut self, sequence: &DraftSequence) -> TokenTree {
        let (config, tokens) = (&self.config, &sequence.request.tokens[..]);
        let window =
            self.windows.entry(sequence.slot).or_insert_with(|| Window::new(config, sequence));
        if window.admission != sequence.admission {
            *window = Window::new(config, sequence);
        }
        if let Some(((start, ends), fed)) = window.carried.take().zip(sequence.latest)
            && fed.start == start
            && !fed.picks.is_empty()
        {
            window.advance(config, &ends, &fed.picks, tokens.len());
        }

        let mut tree = TokenTree::new(tokens[tokens.len() - 1]);
        // Under a grammar each node costs a mask, so there is one guess and no window.
        let is_free = sequence.request.grammar.is_none();
        if is_free && sequence.nodes >= config.info().nodes_fixed + sequence.drafts {
            window.carried = Some((sequence.computed, window.lay_out(&mut tree)));
        }
        let nodes_left = sequence.nodes + 1 - tree.len() as u32;
        let room = if is_free { nodes_left / sequence.drafts } else { 1 };
        for guess in window.guesses(config, tokens).iter().take(room as usize).rev() {
            graft(&mut tree, 0, &guess[..sequence.drafts as usize]);
        }
        tree
    }
}

impl Window {
    /// One column of tokens from all over the text.
    fn new(config: &LookaheadConfig, sequence: &DraftSequence) -> Self {
        let (tokens, rows) = (&sequence.request.tokens, config.window as usize);
        let rows = (0..rows).map(|row| vec![tokens[row * tokens.len() / rows]]).collect();
        Self { admission: sequence.admission, rows, carried: None, pool: HashMap::new() }
    }

    /// A cell's parent is its left neighbour, or in the first column the cell above. Returns the
    /// node that ends each row.
    fn lay_out(&self, tree: &mut TokenTree) -> Vec<u32> {
        let mut first = 0;
        let ends = self.rows.iter().enumerate().map(|(index, row)| {
            if index > 0 {
                first = graft(tree, first, &row[..1]);
            }
            graft(tree, first, &row[1..])
        });
        ends.collect()
    }

    /// Each row gains the pick at its end. A full one loses its first cell, and is pooled under it.
    fn advance(&mut self, config: &LookaheadConfig, ends: &[u32], picks: &[TokenId], now: usize) {
        for (index, (row, &end)) in self.rows.iter_mut().zip(ends).enumerate() {
            row.push(picks[end as usize]);
            if row.len() > config.columns() {
                let dropped = row.remove(0);
                let known =
                    self.pool.entry(if index == 0 { picks[0] } else { dropped }).or_default();
                known.retain(|(_, continuation)| continuation != row);
                known.push((now, row.clone()));
                known.drain(..known.len().saturating_sub(config.guesses as usize));
            }
        }
    }

    /// The newest distinct continuations of the last of `tokens`, newest first. Those of the text
    /// are looked up in it, so a long prompt needs no index.
    fn guesses<'a>(
        &'a self,
        config: &LookaheadConfig,
        tokens: &'a [TokenId],
    ) -> Vec<&'a [TokenId]> {
        let (pending, wanted) = (tokens[tokens.len() - 1], config.guesses as usize);
        let text = if config.pool_from_text { tokens } else { &[] };
        let ngrams = text.windows(config.ngram as usize).enumerate().rev();
        let from_text = ngrams.filter(|(_, ngram)| ngram[0] == pending);
        let mut found = distinct(from_text.map(|(at, x)| (at + x.len(), &x[1..])), wanted);
        let from_window = self.pool.get(&pending).into_iter().flatten().rev();
        found.extend(from_window.map(|(time, continuation)| (*time, &continuation[..])));
        found.sort_by_key(|&(time, _)| Reverse(time));
        distinct(found.into_iter(), wanted).into_iter().map(|(_, guess)| guess).collect()
    }
}

/// The first `count` of `found` whose tokens differ.
fn distinct<'a>(
    mut found: impl Iterator<Item = (usize, &'a [TokenId])>,
    count: usize,
) -> Vec<(usize, &'a [TokenId])> {
    let mut kept: Vec<(usize, &[TokenId])> = Vec::new();
    while kept.len() < count
        && let Some(next) = found.find(|(_, tokens)| kept.iter().all(|(_, known)| known != tokens))
    {
        kept.push(next);
    }
    kept
}

/// Hangs `chain` from `parent`, sharing the nodes that are there. Returns its last node.
fn graft(tree: &mut TokenTree, parent: u32, chain: &[TokenId]) -> u32 {
    let step = |node, &token| tree.child(node, token).unwrap_or_else(|| tree.push(node, token));
    chain.iter().fold(parent, step)
}

impl Drafter for Lookahead {
    fn info(&self) -> DrafterInfo {
        self.config.info()
    }

    fn draft(
        &mut self,
        _: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError> {
        let decoding = sequences.iter().filter(|sequence| sequence.drafts > 0);
        let trees = decoding.map(|sequence| (sequence.slot, self.tree(sequence))).collect();
        Ok(Drafts { trees, ..Drafts::default() })
    }

    fn reset(&mut self) {
        self.windows.clear();
    }
}

#[cfg(test)]
mod tests {
    use baton_core::{FedTokens, Request, RequestId};

    use super::*;

    const CONFIG: LookaheadConfig =
        LookaheadConfig { window: 2, ngram: 3, guesses: 2, pool_from_text: true };

    fn ids(text: &str) -> Vec<TokenId> {
        text.bytes().map(TokenId::from).collect()
    }

    fn tree(
        drafter: &mut Lookahead,
        text: &str,
        nodes: u32,
        latest: Option<&FedTokens>,
    ) -> TokenTree {
        drafter.tree(&DraftSequence {
            id: RequestId(0),
            slot: SlotId(0),
            admission: 1,
            request: &Request::new(ids(text)),
            pages: &[],
            inherited: 0,
            computed: text.len() as u32 - 1,
            drafts: 2,
            nodes,
            latest,
        })
    }

    fn with_rows(config: LookaheadConfig, rows: [&str; 2]) -> Lookahead {
        let window = Window {
            admission: 1,
            rows: rows.map(ids).into(),
            carried: None,
            pool: HashMap::new(),
        };
        Lookahead { config, windows: HashMap::from([(SlotId(0), window)]) }
    }

    #[test]
    fn a_full_window_and_two_guesses_are_verified_and_pooled() {
        let mut drafter = with_rows(CONFIG, ["ta", "bc"]);
        let first = tree(&mut drafter, "tdetfgt", 7, None);
        assert_eq!(first.tokens(), ids("tabcdefg"));
        assert_eq!(first.depths(), [0, 1, 1, 2, 1, 2, 1, 2]);
        let mask = |node| first.path_to(node).iter().map(|seen| 0x80 >> seen).sum::<u8>();
        let want = [
            0b10000000, 0b11000000, 0b10100000, 0b10110000, 0b10001000, 0b10001100, 0b10000010,
            0b10000011,
        ];
        assert_eq!((0..8).map(mask).collect::<Vec<_>>(), want);

        let picks = ids("fu?v??gh");
        let path = first.accept(&picks);
        assert_eq!(path, [0, 6, 7]);
        assert_eq!(path.iter().map(|&node| picks[node as usize]).collect::<Vec<_>>(), ids("fgh"));

        let second = tree(
            &mut drafter,
            "tdetfgtfgh",
            7,
            Some(&FedTokens { start: 6, indices: path, picks }),
        );
        assert_eq!(second.tokens(), ids("hucv"));
        let Window { rows, pool, .. } = &drafter.windows[&SlotId(0)];
        assert_eq!(*rows, [ids("au"), ids("cv")]);
        let pooled = |key, row| (TokenId::from(key), vec![(10, ids(row))]);
        assert_eq!(*pool, HashMap::from([pooled(b'f', "au"), pooled(b'b', "cv")]));
    }

    #[test]
    fn guesses_are_the_newest_distinct_ones_and_share_nodes() {
        let check = |text, nodes, want| {
            let mut drafter = with_rows(CONFIG, ["ta", "bc"]);
            assert_eq!(tree(&mut drafter, text, nodes, None).tokens(), ids(want), "{text}");
        };
        check("txytdetfgtdet", 7, "tabcfgde"); // a repeat is the newest, and the oldest is dropped
        check("tbctdetdft", 7, "tabcdef");
        check("tbxt", 7, "tabcx");
        check("tdetfgt", 5, "tabcfg"); // room for one guess
        check("tdetfgt", 4, "tdefg"); // no room for the window
    }

    #[test]
    fn the_window_fills_and_then_feeds_the_pool_alone() {
        let mut drafter = Lookahead::new(LookaheadConfig { pool_from_text: false, ..CONFIG });
        let fed = |start, picks| FedTokens { start, indices: vec![0], picks: ids(picks) };
        assert_eq!(tree(&mut drafter, "bxbt", 7, None).tokens(), ids("tb"));
        assert_eq!(tree(&mut drafter, "bxbts", 7, Some(&fed(3, "sc"))).tokens(), ids("ssbc"));
        let third = tree(&mut drafter, "bxbtsr", 7, Some(&fed(4, "ru?v")));
        assert_eq!(third.tokens(), ids("rucvsu"));
        // Speculation was off for a step, so the window stands still.
        assert_eq!(tree(&mut drafter, "bxbtsrqb", 7, None).tokens(), ids("bucv"));
    }
}
