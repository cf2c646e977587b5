//! Sorts an answer's text into the reasoning, text and tool calls of its chunks.

use baton_core::{FinishReason, Request, TokenId};
use baton_text::{Part, Piece, Splitter, Tokenizer, Tools};

use crate::{Chunk, Error, ToolCallDelta};

/// Mistral's templates take only ids of nine letters and digits, and any other takes those too.
const CALL_ID_LEN: usize = 9;
const CALL_ID_ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
/// Enough for the longest marker of reasoning, at a token for each byte.
const PROMPT_END_TOKENS: usize = 32;

pub struct Parser {
    splitter: Splitter,
    /// Ids follow from the prompt and the seed, so an answer that is resumed keeps them.
    ids: blake3::OutputReader,
    calls: u32,
}

/// The splitter for the answer to a chat with these `tools`, which goes on with `continued_text`.
pub fn chat_splitter(
    tokenizer: &Tokenizer,
    prompt: &[TokenId],
    tools: &Tools,
    continued_text: &str,
) -> Result<Splitter, Error> {
    if let Some(splitter) = Splitter::for_harmony(tokenizer, tools, prompt) {
        return Ok(splitter);
    }
    if tools.are_optional() && tokenizer.tool_format().is_none() {
        let message = "this model's chat template asks for tool calls in a format that is not \
                       known, so tool_choice cannot be auto; require or name a tool, or start the \
                       server with --tool-call-parser";
        return Err(Error::invalid("tool_choice", message));
    }
    let mut splitter = Splitter::default();
    if let Some(format) = tokenizer.reasoning_format() {
        let prompt_end = &prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..];
        splitter = splitter.with_reasoning(format, &tokenizer.decode(prompt_end, false));
    }
    if tools.may_be_called() {
        splitter = splitter.with_calls(tokenizer.format_of_calls(), tools);
    }
    Ok(splitter.continuing(continued_text))
}

impl Parser {
    /// `request` has only its prompt.
    pub fn new(splitter: Splitter, request: &Request) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&request.sampling.seed.to_le_bytes());
        // Each message makes the prompt longer, so ids differ within a conversation.
        hasher.update(&request.prompt_len.to_le_bytes());
        Self { splitter, ids: hasher.finalize_xof(), calls: 0 }
    }

    /// As in [`Splitter::remove_header`]. `finish` if the answer ends with `token`.
    pub fn remove_header(
        &mut self,
        token: TokenId,
        finish: Option<FinishReason>,
        text: &mut String,
        chunk: &mut Chunk,
    ) -> bool {
        let Self { splitter, ids, calls } = self;
        let sink = &mut |piece: Piece<'_>| add(piece, chunk, ids, calls);
        let ends_message = splitter.remove_header(token, text, sink);
        if let Some(reason) = finish {
            splitter.end_header(reason == FinishReason::Length, text, sink);
        }
        ends_message
    }

    pub fn push(&mut self, text: &str, chunk: &mut Chunk) {
        let Self { splitter, ids, calls } = self;
        splitter.push(text, &mut |piece| add(piece, chunk, ids, calls));
    }

    pub fn is_reasoning(&self) -> bool {
        self.splitter.is_reasoning()
    }

    /// Releases what was held back, and says whether the answer has calls, all of them complete.
    pub fn finish(&mut self, is_cut_off: bool, chunk: &mut Chunk) -> bool {
        let Self { splitter, ids, calls } = self;
        splitter.finish(is_cut_off, &mut |piece| add(piece, chunk, ids, calls))
    }
}

fn add(piece: Piece<'_>, chunk: &mut Chunk, ids: &mut blake3::OutputReader, calls: &mut u32) {
    chunk.push(match piece {
        Piece::Text(text) => Part::Text(text.to_owned()),
        Piece::Reasoning(text) => Part::Reasoning(text.to_owned()),
        Piece::Call(name) => {
            let (index, id, name) = (*calls, next_id(ids), name.to_owned());
            *calls += 1;
            Part::Call(ToolCallDelta { index, id, name, arguments: String::new() })
        }
        Piece::Arguments("") => return,
        Piece::Arguments(json) => {
            let (index, arguments) = (*calls - 1, json.to_owned());
            Part::Call(ToolCallDelta { index, arguments, ..ToolCallDelta::default() })
        }
    });
}

fn next_id(ids: &mut blake3::OutputReader) -> String {
    let mut bytes = [0; CALL_ID_LEN];
    ids.fill(&mut bytes);
    let letter = |byte: &u8| CALL_ID_ALPHABET[usize::from(*byte) % CALL_ID_ALPHABET.len()];
    bytes.iter().map(letter).map(char::from).collect()
}
