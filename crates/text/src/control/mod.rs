//! Keeps a caller's text from becoming the tokens that structure a chat.
//!
//! A template may trim, split, join or quote what it is given, so its output does not show who wrote
//! what. It is therefore run a second time, on a [masked](mask) chat whose text can be no part of a
//! control token. The control tokens in that output are the template's own. Nearly always the real
//! prompt has just those, and is used as it is. If not, the masks are taken off again and all other
//! spellings are [encoded as text](encode).

mod encode;
mod mask;

use std::collections::HashSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use baton_core::TokenId;
use tokenizers::AddedToken;

pub(crate) use self::mask::{Masker, entries};
use crate::files::TOKENIZER;
use crate::markup::call_markers;
use crate::{LoadError, ReasoningFormat, ToolFormat};

/// Some templates put a role between brackets to make its token.
const ROLES: [&str; 8] =
    ["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"];

/// The tokens of one model that only its template may write.
pub(crate) struct ControlTokens {
    ids: HashSet<TokenId>,
    /// Finds their spellings.
    finder: AhoCorasick,
    /// In the order of the finder's patterns.
    found_ids: Vec<TokenId>,
    /// The brackets and bars of their spellings.
    delimiters: HashSet<char>,
    /// In lower case, what a template could complete to a spelling by putting brackets around it.
    fragments: HashSet<String>,
    /// The spellings that have no bracket or bar.
    words: Vec<String>,
    /// What the model writes in its own answers, which an assistant's message may bring back.
    answer_markers: AhoCorasick,
}

/// A control token, and where a prompt spells it.
pub(crate) struct Occurrence {
    pub id: TokenId,
    pub range: Range<usize>,
}

impl ControlTokens {
    /// `templates` is the source of all the model's templates.
    pub fn new(
        encoder: &tokenizers::Tokenizer,
        templates: &str,
        reasoning: Option<ReasoningFormat>,
    ) -> Result<Self, LoadError> {
        let markers: Vec<_> = (ReasoningFormat::all().flat_map(ReasoningFormat::markers))
            .chain(ToolFormat::all().flat_map(call_markers))
            .filter(|marker| marker.starts_with(is_delimiter) && marker.ends_with(is_delimiter))
            .filter(|marker| marker.len() > 1)
            .collect();
        let added = encoder.get_added_vocabulary();
        let (found_ids, spellings): (Vec<_>, Vec<_>) = (added.get_added_tokens_decoder().iter())
            .filter(|(_, token)| is_control(token, templates, &markers))
            .map(|(&id, token)| (id, token.content.as_str()))
            .unzip();

        // A template has to recognise the words that it names, so those are never masked.
        let templates = templates.to_lowercase();
        let named: HashSet<_> = names_in(&templates).chain(ROLES).collect();
        let fragments =
            spellings.iter().flat_map(|spelling| fragments_of(&spelling.to_lowercase()));
        let own_reasoning = reasoning.into_iter().flat_map(ReasoningFormat::markers);
        let unflagged = markers.iter().copied().filter(|marker| !added.is_special_token(marker));
        Ok(Self {
            ids: found_ids.iter().copied().collect(),
            found_ids,
            delimiters: spellings.concat().chars().filter(|&it| is_delimiter(it)).collect(),
            fragments: fragments.filter(|it| !named.contains(it.as_str())).collect(),
            words: (spellings.iter().filter(|it| !it.contains(is_delimiter)))
                .map(|&it| it.to_owned())
                .collect(),
            finder: finder(spellings)?,
            answer_markers: finder(unflagged.chain(own_reasoning).collect())?,
        })
    }

    pub fn contains(&self, id: TokenId) -> bool {
        self.ids.contains(&id)
    }

    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Occurrence> + 'a {
        let found = self.finder.find_iter(text);
        found.map(|it| Occurrence { id: self.found_ids[it.pattern()], range: it.range() })
    }

    /// Whether the text before `text`, and the text after it, could complete a spelling that has no
    /// delimiter to mask.
    fn may_join(&self, text: &str) -> [bool; 2] {
        let halves = || {
            let words = self.words.iter();
            words.flat_map(|word| word.char_indices().skip(1).map(|(at, _)| word.split_at(at)))
        };
        [halves().any(|(_, end)| text.starts_with(end)), halves().any(|(it, _)| text.ends_with(it))]
    }

    /// Whether `tokens` and `expected` have the same control tokens, in the same order.
    pub fn agree(&self, tokens: &[TokenId], expected: impl Iterator<Item = TokenId>) -> bool {
        let is_control = |id: &TokenId| self.contains(*id);
        tokens.iter().copied().filter(is_control).eq(expected.filter(is_control))
    }
}

/// Many tokenizers add markup without flagging it as special, beside ordinary words, runs of spaces
/// and HTML tags.
fn is_control(token: &AddedToken, templates: &str, markers: &[&str]) -> bool {
    let spelling = token.content.trim();
    let word = spelling.trim_matches(|it| is_delimiter(it) || it == '/');
    let is_bracketed =
        spelling.starts_with(is_delimiter) && spelling.ends_with(is_delimiter) && !word.is_empty();
    let is_markup = || {
        spelling.contains(['|', '｜'])
            || templates.contains(spelling)
            || markers.contains(&spelling)
            || ROLES.iter().any(|role| role.eq_ignore_ascii_case(word))
    };
    (token.special && !spelling.is_empty()) || (is_bracketed && is_markup())
}

/// Beyond ASCII, tokens are bracketed with all kinds of symbols.
fn is_delimiter(character: char) -> bool {
    let is_symbol = !character.is_ascii() && !character.is_alphanumeric();
    "<>[]|".contains(character) || (is_symbol && !character.is_whitespace() && character != '▁')
}

fn finder(spellings: Vec<&str>) -> Result<AhoCorasick, LoadError> {
    let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
    finder.map_err(|error| LoadError::invalid(TOKENIZER, error))
}

/// The quoted strings and the attributes in a template, among other pieces of it.
fn names_in(template: &str) -> impl Iterator<Item = &str> {
    let is_in_name = |it: char| it.is_alphanumeric() || it == '_';
    let attributes =
        template.split('.').filter_map(move |it| it.split(|it| !is_in_name(it)).next());
    template.split(['"', '\'']).chain(attributes)
}

/// Every run of whole words in `spelling`: `im`, `im_start` and `start` for `<|im_start|>`.
fn fragments_of(spelling: &str) -> Vec<String> {
    let mut fragments = Vec::new();
    for inside in spelling.split(is_delimiter) {
        let breaks = || inside.match_indices(|it: char| !it.is_alphanumeric());
        for start in breaks().map(|(at, it)| at + it.len()).chain([0]) {
            let ends = breaks().map(|(at, _)| at).chain([inside.len()]);
            let runs = ends.filter_map(|end| inside.get(start..end));
            fragments.extend(runs.filter(|it| it.contains(char::is_alphabetic)).map(str::to_owned));
        }
    }
    fragments
}
