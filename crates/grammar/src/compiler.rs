//! Compiles grammars for one vocabulary, and keeps those used last.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use baton_core::{MemoryBudget, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher as Parser, ParserFactory};

use crate::constraint::GRAMMAR_BYTES_MAX;
use crate::threads::{Lane, lock};
use crate::{GrammarError, Outcome, memory};

/// Compiled grammars that a worker keeps, the least recently used going first.
const CACHED_GRAMMARS_MAX: usize = 64;
const CACHED_BYTES_MAX: usize = 128 << 20;
/// One compiled grammar, of which each answer has a copy.
pub(crate) const COMPILED_BYTES_MAX: usize = 64 << 20;
/// The parsers of all of a worker's answers.
const PARSERS_BYTES_MAX: usize = 512 << 20;

/// The bytes of each of a model's tokens; empty for one that is no text, such as a special token.
pub type TokenTexts = Vec<Vec<u8>>;

/// What the matchers of one model share.
pub struct Compiler {
    factory: LazyLock<Outcome<ParserFactory>, Box<dyn FnOnce() -> Outcome<ParserFactory> + Send>>,
    /// The most recently used is last.
    cache: Mutex<VecDeque<Arc<Entry>>>,
    pub(crate) budget: Arc<MemoryBudget>,
}

pub(crate) struct Entry {
    pub grammar: Arc<str>,
    pub lane: Arc<Lane>,
    compiled: OnceLock<Outcome<Compiled>>,
}

pub(crate) struct Compiled {
    parser: Mutex<Parser>,
    bytes: usize,
}

impl Compiler {
    /// `vocabulary` is not called, and no trie is built, until the first grammar comes.
    pub fn new(vocabulary: impl FnOnce() -> Result<TokenTexts, String> + Send + 'static) -> Self {
        let build = move || vocabulary().and_then(factory).map_err(GrammarError::Vocabulary);
        let budget = MemoryBudget::new(PARSERS_BYTES_MAX);
        Self { factory: LazyLock::new(Box::new(build)), cache: Mutex::default(), budget }
    }

    /// Sets the memory for the parsers of all answers. With less, masks take longer.
    pub fn with_memory(self, bytes: usize) -> Self {
        Self { budget: MemoryBudget::new(bytes), ..self }
    }

    /// A parser at the start of `grammar`, and its size. It blocks while the grammar compiles.
    pub(crate) fn parser(&self, grammar: &Arc<str>) -> Outcome<(Parser, usize)> {
        let factory = self.factory.as_ref().map_err(Clone::clone)?;
        let entry = self.entry(grammar);
        let compiled = entry.compiled.get_or_init(|| compile(factory, grammar));
        self.trim_cache();
        let compiled = compiled.as_ref().map_err(Clone::clone)?;
        // A shallow clone would share its lexer, and masks could not be made side by side.
        let parser = lock(&compiled.parser).deep_clone();
        Ok((parser.into_cancellable(), compiled.bytes))
    }

    pub(crate) fn entry(&self, grammar: &Arc<str>) -> Arc<Entry> {
        let mut cache = lock(&self.cache);
        let found = cache.iter().position(|entry| entry.grammar == *grammar);
        let entry = found.and_then(|at| cache.remove(at)).unwrap_or_else(|| {
            let (lane, compiled) = Default::default();
            Arc::new(Entry { grammar: grammar.clone(), lane, compiled })
        });
        if cache.len() == CACHED_GRAMMARS_MAX {
            cache.pop_front();
        }
        cache.push_back(entry.clone());
        entry
    }

    fn trim_cache(&self) {
        let size = |entry: &Arc<Entry>| Some(entry.compiled.get()?.as_ref().ok()?.bytes);
        let mut cache = lock(&self.cache);
        while cache.iter().filter_map(size).sum::<usize>() > CACHED_BYTES_MAX {
            cache.pop_front();
        }
    }
}

pub(crate) fn compile(factory: &ParserFactory, grammar: &str) -> Outcome<Compiled> {
    if grammar.len() > GRAMMAR_BYTES_MAX {
        return Err(GrammarError::TooLong(grammar.len()));
    }
    let create = || factory.create_parser(TopLevelGrammar::from_lark(grammar.into()));
    let (parser, bytes) = memory::measure(create);
    let parser = Mutex::new(Parser::new(Ok(parser.map_err(GrammarError::refused)?)));
    Ok(Compiled { parser, bytes: bytes.max(0) as usize })
}

impl Compiled {
    /// Whether an answer can begin, and can afford a copy of this.
    pub fn check_beginning(&self) -> Outcome<()> {
        if self.bytes > COMPILED_BYTES_MAX {
            return Err(GrammarError::TooCostlyToKeep);
        }
        lock(&self.parser).compute_mask_or_eos().map(drop).map_err(GrammarError::refused)
    }
}

/// The parser's end of text is a token of our own after the model's last, since which of the
/// model's tokens end an answer is up to each request.
pub(crate) fn factory(mut texts: TokenTexts) -> Result<ParserFactory, String> {
    // The trie takes this byte, which is in no UTF-8, for the mark of a special token.
    let marked = texts.iter_mut().filter(|text| text.contains(&TokTrie::SPECIAL_TOKEN_MARKER));
    marked.for_each(Vec::clear);
    let end = texts.len() as TokenId;
    texts.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
    let build = AssertUnwindSafe(|| {
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &texts);
        ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
    });
    let mut factory = catch_unwind(build).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // The library's defaults suit a step that waits for every mask, and end at about 500 optional
    // properties, each of which takes four items of a row.
    limits.max_items_in_row = 20_000;
    limits.step_max_items = 2_000_000;
    limits.step_lexer_fuel = 1_000_000;
    // This walks the vocabulary once for each large pattern, where no watchdog can stop it.
    limits.precompute_large_lexemes = false;
    Ok(factory)
}
