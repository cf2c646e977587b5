//! The prompts of pooling models: one text, or a query and a document, shortened only on request.

use std::time::SystemTime;

use baton_core::{PoolingParams, TokenId};
use serde_json::json;
use tokenizers::utils::truncation::{TruncationDirection, TruncationParams, truncate_encodings};
use tokenizers::{Encoding, PostProcessor};

use crate::tokenizer::{BYTES_PER_TOKEN, CUT_TOKENS_MAX, check_size};
use crate::{Chat, ChatError, EncodeError, Ending, Message, Tokenizer};

/// How long a prompt may be.
#[derive(Clone, Copy, Debug)]
pub struct Length {
    /// Special tokens count too.
    pub tokens: usize,
    /// Where a longer text loses tokens. Unset, it is refused if it is far longer, and else left to
    /// the caller.
    pub truncation: Option<Side>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    #[default]
    Right,
}

impl Side {
    fn direction(self) -> TruncationDirection {
        if self == Self::Left { TruncationDirection::Left } else { TruncationDirection::Right }
    }

    /// What is left of `text` once it is cut to about that many `bytes`.
    fn cut(self, text: &str, bytes: usize) -> &str {
        match self {
            Self::Left => &text[text.floor_char_boundary(text.len().saturating_sub(bytes))..],
            Self::Right => &text[..text.floor_char_boundary(bytes)],
        }
    }
}

impl Tokenizer {
    /// One text, or two with the tokenizer's separators. Truncation keeps the special tokens, and
    /// takes from the longer text first, as transformers does.
    pub fn encode_pooled(
        &self,
        (first, second): (&str, Option<&str>),
        add_special_tokens: bool,
        length: Length,
    ) -> Result<(Vec<TokenId>, PoolingParams), EncodeError> {
        let processor = self.encoder.get_post_processor().filter(|_| add_special_tokens);
        let added = processor.map_or(0, |it| it.added_tokens(second.is_some()));
        let (first, second) = self.parts(first, second, added, length)?;
        let whole = self.encoder.post_process(first, second, add_special_tokens)?;
        let second_segment = whole.get_type_ids().iter().position(|&kind| kind > 0);
        let params = PoolingParams { second_segment: second_segment.map(|at| at as u32) };
        Ok((whole.get_ids().to_vec(), params))
    }

    /// A pair as the chat template writes it. Truncation shortens the texts, never the template.
    pub fn encode_templated_pair(
        &self,
        [mut query, mut document]: [&str; 2],
        instruction: Option<&str>,
        length: Length,
    ) -> Result<Vec<TokenId>, ChatError> {
        let encode = |query, document, limit| {
            let chat = pair_chat(query, document, instruction);
            self.encode_chat(&chat, SystemTime::UNIX_EPOCH, limit).map(|it| it.tokens)
        };
        let Some(side) = length.truncation else { return encode(query, document, length.tokens) };
        let mut added = encode("", "", length.tokens)?.len();
        loop {
            let (first, second) = self.parts(query, Some(document), added, length)?;
            let count = first.len() + second.as_ref().map_or(0, Encoding::len);
            query = self.truncate(query, first.len(), side)?;
            document = self.truncate(document, count - first.len(), side)?;
            let tokens = encode(query, document, length.tokens)?;
            if tokens.len() <= length.tokens {
                return Ok(tokens);
            }
            // A text may have other tokens beside the template's words than by itself.
            added = (added + 1).max(tokens.len().saturating_sub(count));
        }
    }

    /// The part of `text` that has at most that many `tokens`.
    pub fn truncate<'a>(
        &self,
        text: &'a str,
        tokens: usize,
        side: Side,
    ) -> Result<&'a str, EncodeError> {
        let (part, encoding) = self.encode_enough(text, tokens, side)?;
        let (offsets, excess) = (encoding.get_offsets(), encoding.len().saturating_sub(tokens));
        Ok(match side {
            _ if excess == 0 => part,
            _ if tokens == 0 => "",
            Side::Left => &part[part.ceil_char_boundary(offsets[excess - 1].1)..],
            Side::Right => &part[..part.floor_char_boundary(offsets[tokens].0)],
        })
    }

    /// The texts' own tokens, beside which so many will be `added`.
    fn parts(
        &self,
        first: &str,
        second: Option<&str>,
        added: usize,
        Length { tokens, truncation }: Length,
    ) -> Result<(Encoding, Option<Encoding>), EncodeError> {
        let encode = |text: &str| {
            let (part, encoding) =
                self.encode_enough(text, tokens, truncation.unwrap_or_default())?;
            if truncation.is_none() && part.len() < text.len() {
                return Err(EncodeError::TooLong(format!(
                    "more tokens than the limit of {tokens}"
                )));
            }
            Ok(encoding)
        };
        let (first, mut second) = (encode(first)?, second.map(encode).transpose()?);
        second.iter_mut().for_each(|it| it.set_type_ids(vec![1; it.len()]));
        let Some(side) = truncation else { return Ok((first, second)) };
        let max_length = tokens.checked_sub(added).filter(|&room| room > 0);
        let max_length = max_length.ok_or(EncodeError::NoRoom { tokens, added })?;
        let params =
            TruncationParams { max_length, direction: side.direction(), ..Default::default() };
        let (mut first, mut second) = truncate_encodings(first, second, &params)?;
        // What was cut off would be joined to the other text too, piece by piece.
        second.iter_mut().chain([&mut first]).for_each(|it| drop(it.take_overflowing()));
        Ok((first, second))
    }

    /// All of `text`, or a part with well over that many `tokens`, so that a huge text costs no more
    /// than the limit does.
    fn encode_enough<'a>(
        &self,
        text: &'a str,
        tokens: usize,
        side: Side,
    ) -> Result<(&'a str, Encoding), EncodeError> {
        check_size(text)?;
        let enough = tokens.saturating_add(CUT_TOKENS_MAX);
        let mut bytes = enough.saturating_mul(BYTES_PER_TOKEN);
        loop {
            let part = side.cut(text, bytes);
            let encoding = self.encoder.encode(part, false)?;
            if part.len() == text.len() || encoding.len() > enough {
                return Ok((part, encoding));
            }
            bytes *= 2;
        }
    }
}

/// Templates for vLLM read the instruction from a variable, and those for sentence-transformers
/// from a system message. That comes last, so the pair is always the first two messages.
fn pair_chat(query: &str, document: &str, instruction: Option<&str>) -> Chat {
    let messages = vec![Message::new("query", query), Message::new("document", document)];
    let mut chat = Chat { ending: Ending::Closed, ..Chat::new(messages) };
    if let Some(instruction) = instruction {
        chat.messages.push(Message::new("system", instruction));
        let variables = json!({"instruction": instruction}).to_string();
        chat.variables = variables.parse().expect("it is an object");
    }
    chat
}
