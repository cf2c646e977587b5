//! From a grammar to a matcher, on threads that no stream waits for.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use baton_core::TokenId;
use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher as Parser, ParserFactory};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{CONSTRAINT_BYTES_MAX, GrammarError, Matcher};

/// Compiled grammars that a worker keeps, the least recently used going first.
const CACHED_GRAMMARS_MAX: usize = 64;
/// Grammars that a process compiles at once.
const COMPILER_THREADS: usize = 4;
/// Compiling recurses once for each property of an object. Only the pages that it touches count.
const COMPILER_STACK_BYTES: usize = 256 << 20;

static THREADS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().thread_name(|index| format!("baton-grammar-{index}"));
    let pool = pool.num_threads(COMPILER_THREADS).stack_size(COMPILER_STACK_BYTES);
    pool.build().expect("threads can be started")
});

/// The bytes of each of a model's tokens; empty for one that is no text, such as a special token.
pub type TokenTexts = Vec<Vec<u8>>;

type Outcome<T> = Result<T, GrammarError>;
type Compiled = Arc<OnceLock<Outcome<Mutex<Parser>>>>;

/// Makes the matchers for one model.
pub struct Compiler {
    factory: LazyLock<Outcome<ParserFactory>, Box<dyn FnOnce() -> Outcome<ParserFactory> + Send>>,
    /// The most recently used is last.
    cache: Mutex<VecDeque<(Arc<str>, Compiled)>>,
}

impl Compiler {
    /// `vocabulary` is not called, and no trie is built, until the first grammar comes.
    pub fn new(vocabulary: impl FnOnce() -> Result<TokenTexts, String> + Send + 'static) -> Self {
        let build = move || vocabulary().and_then(factory).map_err(GrammarError::Vocabulary);
        Self { factory: LazyLock::new(Box::new(build)), cache: Mutex::default() }
    }

    /// Runs `job` on one of the threads that are there for compiling.
    pub fn spawn(self: &Arc<Self>, job: impl FnOnce(&Self) + Send + 'static) {
        let compiler = Arc::clone(self);
        THREADS.spawn(move || job(&compiler));
    }

    /// A matcher that has been through `output`. It blocks while the grammar compiles.
    pub fn matcher(&self, grammar: &Arc<str>, output: &[TokenId]) -> Outcome<Matcher> {
        THREADS.install(|| {
            let factory = self.factory.as_ref().map_err(Clone::clone)?;
            let entry = self.entry(grammar);
            let compiled = entry.get_or_init(|| compile(factory, grammar).map(Mutex::new));
            let original = compiled.as_ref().map_err(Clone::clone)?;
            // A shallow clone would share its lexer, and masks could not be made side by side.
            let parser = original.lock().unwrap_or_else(PoisonError::into_inner).deep_clone();
            Matcher::new(parser, factory.tok_env().eos_token(), output)
        })
    }

    fn entry(&self, grammar: &Arc<str>) -> Compiled {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let found = cache.iter().position(|(known, _)| known == grammar);
        let entry = found.and_then(|at| cache.remove(at)).map(|(_, entry)| entry);
        let entry = entry.unwrap_or_default();
        if cache.len() == CACHED_GRAMMARS_MAX {
            cache.pop_front();
        }
        cache.push_back((grammar.clone(), entry.clone()));
        entry
    }
}

/// Compiles `grammar` for a vocabulary of single bytes, which finds what a worker would.
pub(crate) fn check(grammar: &str) -> Outcome<()> {
    static BYTES: LazyLock<ParserFactory> = LazyLock::new(|| {
        factory((0..=u8::MAX).map(|byte| vec![byte]).collect()).expect("bytes make a vocabulary")
    });
    THREADS.install(|| compile(&BYTES, grammar).map(drop))
}

fn compile(factory: &ParserFactory, grammar: &str) -> Outcome<Parser> {
    if grammar.len() > CONSTRAINT_BYTES_MAX {
        return Err(GrammarError::TooLong(grammar.len()));
    }
    let mut parser = Parser::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
    // The first mask shows that an answer can begin, and warms the lexer for every clone.
    parser.compute_mask_or_eos().map_err(GrammarError::refused)?;
    Ok(parser)
}

/// The parser's end of text is a token of our own after the model's last, since which of the
/// model's tokens end an answer is up to each request.
fn factory(mut texts: TokenTexts) -> Result<ParserFactory, String> {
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
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
