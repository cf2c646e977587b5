//! Guesses that the text goes on as it did where its last few tokens occurred before.

use baton_core::{DraftSequence, TokenId, TokenTree};

use crate::{DeviceError, Drafter, DrafterInfo, Drafts, Executor};

/// It keeps no index: one backward scan of a sequence takes far less time than a step over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ngram {
    pub drafts_max: u32,
    /// The fewest of the last tokens that must match; at least 1.
    pub match_min: u32,
    /// A longer match counts as no better than this.
    pub match_max: u32,
}

impl Ngram {
    /// Where the text went on after the longest match of its end, and the latest among equals.
    fn find(&self, tokens: &[TokenId]) -> Option<usize> {
        let (last, earlier) = tokens.split_last()?;
        let (mut best, mut best_len) = (None, self.match_min as usize - 1);
        for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, token)| token == last) {
            let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev());
            let len = pairs.take(self.match_max as usize).take_while(|(a, b)| a == b).count();
            if len > best_len {
                (best, best_len) = (Some(at + 1), len);
            }
            if len == self.match_max as usize {
                break;
            }
        }
        best
    }

    /// A match near the end is a period, which repeats.
    fn guess(&self, tokens: &[TokenId], drafts: u32) -> Option<Vec<TokenId>> {
        let next = self.find(tokens)?;
        Some(tokens[next..].iter().copied().cycle().take(drafts as usize).collect())
    }
}

impl Drafter for Ngram {
    fn info(&self) -> DrafterInfo {
        DrafterInfo::chain(self.drafts_max)
    }

    fn draft(
        &mut self,
        _: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError> {
        let trees =
            sequences.iter().filter(|sequence| sequence.drafts > 0).filter_map(|sequence| {
                let tokens = &sequence.request.tokens;
                let drafts = self.guess(tokens, sequence.drafts)?;
                Some((sequence.slot, TokenTree::chain(tokens[tokens.len() - 1], &drafts)))
            });
        Ok(Drafts { trees: trees.collect(), ..Drafts::default() })
    }

    fn reset(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(text: &str, (match_min, match_max): (u32, u32), want: Option<&str>) {
        let tokens = |text: &str| text.bytes().map(TokenId::from).collect::<Vec<_>>();
        let ngram = Ngram { drafts_max: 3, match_min, match_max };
        assert_eq!(ngram.guess(&tokens(text), 3), want.map(tokens));
    }

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued() {
        check("abc123 bc456 abc", (1, 3), Some("123"));
        check("abc123 bc456 abc", (1, 2), Some("456"));
        check("abc123 abc456 abc", (2, 3), Some("456"));
        check("bc123 abc", (3, 3), None);
        check("bc123 abc", (2, 3), Some("123")); // the match reaches the start
        check("xabab", (2, 4), Some("aba")); // a period
        check("aa", (1, 4), Some("aaa"));
        check("a", (1, 4), None);
    }
}
