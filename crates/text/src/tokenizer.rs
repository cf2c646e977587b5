//! One model's mapping between text and tokens.

use std::time::SystemTime;

use baton_core::TokenId;

use crate::control::{ControlTokens, Masker, Occurrence};
use crate::detokenizer::Progress;
use crate::files::Files;
use crate::harmony::{self, Harmony};
use crate::template::{Rendering, Templates, built_in};
use crate::vocabulary::Vocabulary;
use crate::{
    Chat, ChatError, EncodedChat, LoadError, Placeholders, ReasoningFormat, ToolFormat, encoder,
};

/// One text, of which the tokenizer makes a hundred times as many bytes while it works.
pub const TEXT_BYTES_MAX: usize = 8 << 20;
/// A text that may have too many tokens is counted first, in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;
/// More tokens than cutting a text can add to it.
pub(crate) const CUT_TOKENS_MAX: usize = 256;
/// Twice what prose has, so that a text which fits is seldom read twice.
pub(crate) const BYTES_PER_TOKEN: usize = 8;
/// A longer text is always counted first.
const UNCOUNTED_BYTES_MAX: usize = 1 << 20;

/// Why a text has no tokens.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    #[error("the prompt has {0}; shorten it")]
    TooLong(String),
    #[error(
        "{tokens} tokens leave no room for text beside the {added} that the model adds; allow more"
    )]
    NoRoom { tokens: usize, added: usize },
    /// The tokenizer has no token for a part of it, not even an "unknown" one.
    #[error("the model's tokenizer cannot encode this text: {0}")]
    Unencodable(String),
}

impl From<tokenizers::Error> for EncodeError {
    fn from(error: tokenizers::Error) -> Self {
        Self::Unencodable(error.to_string())
    }
}

/// A model's tokenizer and chat templates.
pub struct Tokenizer {
    pub(crate) encoder: tokenizers::Tokenizer,
    pub(crate) vocabulary: Vocabulary,
    templates: Result<Templates, ChatError>,
    harmony: Option<Harmony>,
    /// Goes before the templates.
    harmony_renderer: Option<harmony::Renderer>,
    /// Absent if a chat's text may spell them.
    controls: Option<ControlTokens>,
    eos_token: Option<TokenId>,
    tool_format: Option<ToolFormat>,
    reasoning_format: Option<ReasoningFormat>,
    wants_compact_json: bool,
}

impl Tokenizer {
    /// Loads from the contents of a model folder's files, by name. Only `tokenizer.json` is needed.
    ///
    /// A missing or broken chat template fails chats only, since plain prompts do not need it.
    pub fn from_files<'a>(contents: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Self, LoadError> {
        let mut files = Files::read(contents)?;
        let encoder = encoder::build(&files)?;
        let (harmony, harmony_renderer) = harmony::detect(&mut files, &encoder);
        let sources: String = files.templates.values().map(String::as_str).collect();
        let reasoning_in_text = files.reasoning_format.filter(|_| harmony.is_none());
        let controls = || ControlTokens::new(&encoder, &sources, reasoning_in_text);
        let controls = (!files.trusts_special_tokens).then(controls).transpose()?;
        let eos_token = files.special_tokens.get("eos_token").and_then(|t| encoder.token_to_id(t));
        let (templates, tool_format) = compile_templates(&files, &sources);
        Ok(Self {
            controls,
            vocabulary: Vocabulary::new(&encoder)?,
            eos_token,
            templates,
            harmony,
            harmony_renderer,
            tool_format,
            reasoning_format: files.reasoning_format,
            wants_compact_json: files.wants_compact_json,
            encoder,
        })
    }

    /// Whether there is a [`COMPACT_JSON_FILE`](crate::COMPACT_JSON_FILE).
    pub fn wants_compact_json(&self) -> bool {
        self.wants_compact_json
    }

    /// Encodes `text`. `add_special_tokens` adds what the model expects around a plain prompt,
    /// but no BOS to a text that brings its own.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<TokenId>, EncodeError> {
        let encoding = self.encoder.encode_fast(text, add_special_tokens)?;
        Ok(match (encoding.get_ids(), encoding.get_special_tokens_mask()) {
            (ids @ [added, own, ..], [1, 0, ..]) if added == own => ids[1..].to_vec(),
            (ids, _) => ids.to_vec(),
        })
    }

    /// Like [`Self::encode`], but refuses a text with far more than `tokens_max` tokens, in time and
    /// memory that go by that limit and not by the text. One with a few more may pass.
    pub fn encode_within(
        &self,
        text: &str,
        add_special_tokens: bool,
        tokens_max: usize,
    ) -> Result<Vec<TokenId>, EncodeError> {
        check_size(text)?;
        let plausible = tokens_max.saturating_mul(BYTES_PER_TOKEN);
        if text.len() > plausible.clamp(PIECE_BYTES, UNCOUNTED_BYTES_MAX) {
            let (mut rest, mut tokens) = (text, 0);
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                tokens += self.encode(piece, false)?.len().saturating_sub(CUT_TOKENS_MAX);
                if tokens > tokens_max {
                    return Err(EncodeError::TooLong(format!(
                        "more tokens than the limit of {tokens_max}"
                    )));
                }
            }
        }
        self.encode(text, add_special_tokens)
    }

    /// The prompt for `chat` as transformers renders it, or `openai-harmony` for gpt-oss, with `now`
    /// (in UTC) as the present.
    pub fn render_chat(&self, chat: &Chat, now: SystemTime) -> Result<String, ChatError> {
        match &self.harmony_renderer {
            Some(renderer) => Ok(renderer.render(chat, now)?.text),
            None => Ok(self.render(chat, now)?.prompt),
        }
    }

    fn render(&self, chat: &Chat, now: SystemTime) -> Result<Rendering<'_>, ChatError> {
        self.templates.as_ref().map_err(Clone::clone)?.render(chat, now)
    }

    /// The tokens of [`Self::render_chat`], limited as in [`Self::encode_within`]. The template alone
    /// writes control tokens: where the chat's own text spells one, it stays text.
    pub fn encode_chat(
        &self,
        chat: &Chat,
        now: SystemTime,
        tokens_max: usize,
    ) -> Result<EncodedChat, ChatError> {
        self.encode_chat_with(chat, &Placeholders::default(), now, tokens_max)
    }

    /// Like [`Self::encode_chat`], for a chat whose images become `placeholders`.
    pub fn encode_chat_with(
        &self,
        chat: &Chat,
        placeholders: &Placeholders,
        now: SystemTime,
        tokens_max: usize,
    ) -> Result<EncodedChat, ChatError> {
        if let Some(renderer) = &self.harmony_renderer {
            let harmony::Prompt { text, markers, time, .. } = renderer.render(chat, now)?;
            let mut tokens = self.encode_within(&text, false, tokens_max)?;
            if let Some(controls) = &self.controls
                && !controls.agree(&tokens, markers.iter().map(|it| it.id))
            {
                tokens = self.with_only(controls, &markers, &text, tokens)?;
            }
            return Ok(EncodedChat { tokens, time });
        }
        let rendering = self.render(chat, now)?;
        let prompt = placeholders.expand(&rendering.prompt);
        let mut tokens = self.encode_within(&prompt, false, tokens_max)?;
        match &self.controls {
            Some(controls) => {
                tokens = self.without_forgeries(controls, &rendering, placeholders, tokens)?;
            }
            None => placeholders.check(&rendering.prompt)?,
        }
        Ok(EncodedChat { tokens, time: rendering.time() })
    }

    /// `tokens` are those of the rendered prompt, and are kept if the template wrote all their
    /// control tokens.
    fn without_forgeries(
        &self,
        controls: &ControlTokens,
        rendering: &Rendering<'_>,
        placeholders: &Placeholders,
        tokens: Vec<TokenId>,
    ) -> Result<Vec<TokenId>, ChatError> {
        let mut masker = Masker::new(controls, &rendering.prompt);
        let masked = rendering.masked(&mut masker)?;
        let masked = masked.as_ref().unwrap_or(&rendering.prompt);
        placeholders.check(masked)?;
        let expanded = placeholders.expand(masked);
        let ids_in = |text| controls.find(text).map(|it| it.id);
        if ids_in(masked).eq(ids_in(&rendering.prompt))
            && controls.agree(&tokens, ids_in(&expanded))
        {
            return Ok(tokens);
        }
        let (prompt, written) = masker.unmask(&expanded);
        // With masks, a template may keep text that it dropped without them.
        check_size(&prompt)?;
        self.with_only(controls, &written, &prompt, tokens)
    }

    /// The tokens of `prompt`, with no control tokens but those `written`. They may be `tokens`.
    fn with_only(
        &self,
        controls: &ControlTokens,
        written: &[Occurrence],
        prompt: &str,
        tokens: Vec<TokenId>,
    ) -> Result<Vec<TokenId>, ChatError> {
        let added = controls.permitted(&self.encoder, prompt, written);
        // Not every spelling is a token to the encoder, even where the template writes it.
        if controls.agree(&tokens, added.iter().map(|it| it.id)) {
            return Ok(tokens);
        }
        Ok(controls.encode(&self.encoder, prompt, &added).map_err(EncodeError::from)?)
    }

    /// The text of `ids`. Bytes that form no character become U+FFFD; unknown ids have no text.
    pub fn decode(&self, ids: &[TokenId], skip_special_tokens: bool) -> String {
        let mut progress = Progress::new(skip_special_tokens);
        let mut text = String::new();
        for &id in ids {
            progress.push(&self.vocabulary, id, &mut text);
        }
        if progress.is_inside_character() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
        text
    }

    /// The bytes that `id` adds in the middle of a text, which may be part of a character. Empty
    /// for an id that the tokenizer lacks, as models often pad their vocabulary.
    pub fn token_bytes(&self, id: TokenId) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// Whether `id` is a token that `skip_special_tokens` leaves out.
    pub fn is_special(&self, id: TokenId) -> bool {
        self.vocabulary.piece(id).is_some_and(|piece| piece.is_special)
    }

    /// The one token that is spelled so, if there is any.
    pub fn token_id(&self, spelling: &str) -> Option<TokenId> {
        self.encoder.token_to_id(spelling)
    }

    /// The end-of-sequence token that the tokenizer's own files name.
    pub fn eos_token(&self) -> Option<TokenId> {
        self.eos_token
    }

    /// How the model calls tools, unless its template asks for a way that is not known.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        self.tool_format
    }

    /// Like [`Self::tool_format`], but any model can be made to follow the standard one.
    pub fn format_of_calls(&self) -> ToolFormat {
        self.tool_format.unwrap_or(ToolFormat::STANDARD)
    }

    /// How the model marks its reasoning, if its template has a known way.
    pub fn reasoning_format(&self) -> Option<ReasoningFormat> {
        self.reasoning_format
    }

    /// Present if the model's answers to chats are Harmony messages.
    pub fn harmony(&self) -> Option<Harmony> {
        self.harmony
    }

    /// One more than the highest id that the tokenizer knows.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.len()
    }
}

/// The templates with whatever they need for tools, and the format that calls then have. `sources`
/// is all of their text.
fn compile_templates(
    files: &Files<'_>,
    sources: &str,
) -> (Result<Templates, ChatError>, Option<ToolFormat>) {
    let format = files.tool_format;
    let compile = |describes_tools| {
        let prelude = built_in::prelude(format, describes_tools);
        Templates::compile(
            &prelude,
            &files.templates,
            &files.special_tokens,
            &files.default_variables,
        )
    };
    let mut templates = match compile(false) {
        Ok(templates) => templates,
        error => return (error, format),
    };
    templates.renumbers_calls = format == Some(ToolFormat::KimiK2);
    // A template that has the markers of any other format has its own way with tools.
    let may_need_help = ToolFormat::detect(sources).is_none_or(ToolFormat::needs_description)
        && format.is_none_or(|it| it == ToolFormat::STANDARD || it.needs_description());
    if !may_need_help || !templates.ignores_tools() {
        return (Ok(templates), format);
    }
    // Models that were distilled from DeepSeek's have its template, but not its training in calls.
    let is_deepseek = files.model.model_type.as_ref().is_some_and(|it| it.starts_with("deepseek"));
    if format.is_some_and(ToolFormat::needs_description)
        && (is_deepseek || files.is_tool_format_set)
    {
        return (compile(true), format);
    }
    templates.describes_tools = true;
    (Ok(templates), Some(ToolFormat::STANDARD))
}

pub(crate) fn check_size(text: &str) -> Result<(), EncodeError> {
    if text.len() > TEXT_BYTES_MAX {
        return Err(EncodeError::TooLong(format!(
            "{} bytes but the limit is {TEXT_BYTES_MAX}",
            text.len()
        )));
    }
    Ok(())
}
