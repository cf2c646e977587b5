//! Sorts an answer's text into the reasoning, text and tool calls of its chunks.

use baton_core::{Request, TokenId};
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
    reasoning_tokens: u32,
}

/// The parser for the answer to a chat with these `tools`.
pub fn chat_splitter(
    tokenizer: &Tokenizer,
    tools: &Tools,
    request: &Request,
) -> Result<Splitter, Error> {
    let mut splitter =
        if tools.are_forced() { Splitter::for_forced_calls(tools) } else { Splitter::default() };
    if let Some(format) = tokenizer.reasoning_format() {
        splitter = splitter.with_reasoning(format, &prompt_end(tokenizer, &request.tokens));
    }
    if !tools.are_optional() {
        return Ok(splitter);
    }
    let unknown = "this model's chat template has no known format for tool calls, so tool_choice \
                   cannot be auto; require or name a tool, or start the server with \
                   --tool-call-parser";
    let format = tokenizer.tool_format().ok_or_else(|| Error::invalid("tool_choice", unknown))?;
    Ok(splitter.with_calls(format, tools))
}

/// The text that the prompt ends with.
pub fn prompt_end(tokenizer: &Tokenizer, prompt: &[TokenId]) -> String {
    tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..], false)
}

impl Parser {
    /// `request` has only its prompt.
    pub fn new(splitter: Splitter, request: &Request) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&request.sampling.seed.to_le_bytes());
        // Each message makes the prompt longer, so ids differ within a conversation.
        hasher.update(&request.prompt_len.to_le_bytes());
        Self { splitter, ids: hasher.finalize_xof(), calls: 0, reasoning_tokens: 0 }
    }

    /// Takes the text that one token has released.
    pub fn push(&mut self, text: &str, chunk: &mut Chunk) {
        let Self { splitter, ids, calls, .. } = self;
        let was_reasoning = splitter.is_reasoning();
        splitter.push(text, &mut |piece| add(piece, chunk, ids, calls));
        self.reasoning_tokens += u32::from(was_reasoning && splitter.is_reasoning());
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens
    }

    /// Releases what was held back, and says whether the answer has calls, all of them complete.
    pub fn finish(&mut self, is_cut_off: bool, chunk: &mut Chunk) -> bool {
        let Self { splitter, ids, calls, .. } = self;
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
