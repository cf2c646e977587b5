//! Encodes a prompt in which only some spellings of control tokens are those tokens.
//!
//! Encoding the pieces between them one by one would not do: a token may swallow the spaces beside
//! it, and some tokenizers treat the start of a text differently.

use std::ops::Range;

use baton_core::TokenId;
use tokenizers::normalizer::Range as Within;
use tokenizers::{
    Model, ModelWrapper, NormalizedString, Normalizer, OffsetReferential, OffsetType,
    PreTokenizedString, PreTokenizer, Result, Token, Tokenizer,
};

use super::{ControlTokens, Occurrence};

impl ControlTokens {
    /// The added tokens that `encoder` finds in `prompt`, without the control tokens that are not
    /// among those `written` by the template.
    pub fn permitted(
        &self,
        encoder: &Tokenizer,
        prompt: &str,
        written: &[Occurrence],
    ) -> Vec<Occurrence> {
        let pieces =
            encoder.get_added_vocabulary().extract_and_normalize(encoder.get_normalizer(), prompt);
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let added = pieces.filter_map(|(_, (start, end), tokens)| {
            Some(Occurrence { id: tokens.as_ref()?.first()?.id, range: start..end })
        });
        let is_written = |token: &Occurrence| {
            let next = written.partition_point(|it| it.range.start < token.range.start);
            written.get(next).is_some_and(|it| it.id == token.id && it.range.end <= token.range.end)
        };
        added.filter(|token| !self.contains(token.id) || is_written(token)).collect()
    }

    /// The steps of the encoder, but with `added` as the only added tokens.
    pub fn encode(
        &self,
        encoder: &Tokenizer,
        prompt: &str,
        added: &[Occurrence],
    ) -> Result<Vec<TokenId>> {
        let mut pieces = PreTokenizedString::from(prompt);
        pieces.split(|_, whole| split_at(&whole, added))?;
        if let Some(normalizer) = encoder.get_normalizer() {
            pieces.normalize(|piece| normalizer.normalize(piece))?;
        }
        if let Some(pre_tokenizer) = encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.tokenize(encoder.get_model(), word.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// A vocabulary may have a control token among its words too. That is spelled out instead.
    fn tokenize(&self, model: &ModelWrapper, word: &str) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            if self.contains(token.id) && !stands_for_unknown(model, &token) {
                for character in token.value.chars() {
                    tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

fn stands_for_unknown(model: &ModelWrapper, token: &Token) -> bool {
    match model {
        ModelWrapper::BPE(model) => model.unk_token.as_ref() == Some(&token.value),
        ModelWrapper::WordPiece(model) => model.unk_token == token.value,
        ModelWrapper::WordLevel(model) => model.unk_token == token.value,
        // Its value is the text that was not known.
        ModelWrapper::Unigram(model) => model.token_to_id(&token.value).is_none(),
    }
}

/// A part of a prompt, with its token if it is an added one.
type Piece = (NormalizedString, Option<Vec<Token>>);

fn split_at(whole: &NormalizedString, added: &[Occurrence]) -> Result<Vec<Piece>> {
    let slice = |range: Range<usize>| {
        whole.slice(Within::Normalized(range)).ok_or("an added token lies inside a character")
    };
    let (mut pieces, mut done) = (Vec::new(), 0);
    for Occurrence { id, range } in added {
        if done < range.start {
            pieces.push((slice(done..range.start)?, None));
        }
        pieces.push((slice(range.clone())?, Some(vec![Token::new(*id, String::new(), (0, 0))])));
        done = range.end;
    }
    if done < whole.len() {
        pieces.push((slice(done..whole.len())?, None));
    }
    Ok(pieces)
}
