//! One answer's place in its grammar.

use std::mem;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use baton_core::{Charge, TokenId};
use llguidance::Matcher as Parser;

use crate::threads::{self, Lane, lock};
use crate::{Compiler, GrammarError, Outcome, memory};

/// One answer's parser, with all that it has cached.
pub(crate) const PARSER_BYTES_MAX: usize = 128 << 20;
/// Only a mask refills the lexer's fuel, so a replay makes one after this many tokens.
const REPLAY_CHUNK_TOKENS: usize = 256;

/// The parser is only a cache. When memory is short it is dropped, and the next mask builds it again
/// from the grammar and the tokens.
pub struct Matcher {
    compiler: Arc<Compiler>,
    grammar: Arc<str>,
    lane: Arc<Lane>,
    stop_tokens: Vec<TokenId>,
    output: Vec<TokenId>,
    progress: Option<Box<Progress>>,
    masks: Option<Vec<Vec<u32>>>,
    /// How long each of the latest masks took, if there has been one.
    mask_time: Option<Duration>,
}

struct Progress {
    parser: Parser,
    /// How much of the output the parser has been through.
    consumed: usize,
    bytes: usize,
    charge: Charge,
}

/// A matcher that is away making masks. Dropping the job stops that work.
pub struct MaskJob(Arc<JobResults>);

#[derive(Default)]
struct JobResults {
    allowed_drafts: OnceLock<usize>,
    matcher: Mutex<Option<Outcome<Matcher>>>,
}

/// The side of a job that does the work.
struct Reporter<F> {
    results: Weak<JobResults>,
    notify: F,
}

impl<F: Fn()> Reporter<F> {
    fn report(&self, write: impl FnOnce(&JobResults)) {
        if let Some(results) = self.results.upgrade() {
            write(&results);
            (self.notify)();
        }
    }

    /// Does `work` under the watchdog, which cancels `parser`.
    fn watch<T>(
        &self,
        parser: &mut Parser,
        work: impl FnOnce(&mut Parser) -> Outcome<T>,
    ) -> Outcome<T> {
        let handle = parser.cancellation_handle().expect("the parser is cancellable");
        let results = self.results.clone();
        let is_wanted = move || results.strong_count() > 0;
        let outcome = threads::watch(handle.clone(), is_wanted, || work(parser));
        if handle.is_cancelled() { Err(GrammarError::TooCostlyToRun) } else { outcome }
    }
}

impl MaskJob {
    /// How many of the drafts may follow the output. It is known well before the masks are.
    pub fn allowed_drafts(&self) -> Option<usize> {
        self.0.allowed_drafts.get().copied()
    }

    pub fn is_finished(&self) -> bool {
        lock(&self.0.matcher).is_some()
    }

    /// The matcher with its masks, once the job is finished.
    pub fn take(&self) -> Option<Outcome<Matcher>> {
        lock(&self.0.matcher).take()
    }
}

impl Matcher {
    /// Compiles nothing yet. The `stop_tokens` are allowed where the answer is complete, and nowhere
    /// else.
    pub fn new(compiler: &Arc<Compiler>, grammar: &Arc<str>, stop_tokens: &[TokenId]) -> Self {
        let entry = compiler.entry(grammar);
        Self {
            compiler: compiler.clone(),
            grammar: entry.grammar.clone(),
            lane: entry.lane.clone(),
            stop_tokens: stop_tokens.to_vec(),
            output: Vec::new(),
            progress: None,
            masks: None,
            mask_time: None,
        }
    }

    /// The copy of the grammar that all its answers share.
    pub fn grammar(&self) -> &Arc<str> {
        &self.grammar
    }

    /// The tokens that may follow the output and each allowed draft, as in
    /// [`baton_core::TokenMask`], if a job has just found them. If the mask of any draft has failed,
    /// there is only that of the output.
    pub fn take_masks(&mut self) -> Option<Vec<Vec<u32>>> {
        self.masks.take()
    }

    /// Whether the latest mask took longer than `time`. The first, which compiles, does not count.
    pub fn was_slower_than(&self, time: Duration) -> bool {
        self.mask_time.is_some_and(|it| it > time)
    }

    /// Starts on the masks after `output`, which is the whole answer and extends that of the call
    /// before, and after each of `drafts`, which are guesses at how it goes on. `notify` is called on
    /// another thread when the allowed drafts are known, if there are drafts, and at the job's end.
    pub fn start_masks(
        mut self,
        output: &[TokenId],
        drafts: &[TokenId],
        notify: impl Fn() + Send + 'static,
    ) -> MaskJob {
        self.output.extend(&output[self.output.len()..]);
        let goes_on = |token: &&TokenId| !self.stop_tokens.contains(token);
        let has_drafts = !drafts.is_empty();
        let drafts: Vec<_> = drafts.iter().take_while(goes_on).copied().collect();
        let job = MaskJob(Arc::default());
        let reporter = Reporter { results: Arc::downgrade(&job.0), notify };
        // A step may be waiting for any mask but the first.
        self.lane.clone().spawn(self.mask_time.is_some(), move || {
            // Drafts must fail no answer, so after any error a new parser tries without them.
            let is_done = has_drafts && self.make_masks(Some(&drafts), &reporter).is_ok();
            let outcome = if is_done { Ok(()) } else { self.make_masks(None, &reporter) };
            reporter.report(|results| *lock(&results.matcher) = Some(outcome.map(|()| self)));
        });
        job
    }

    fn make_masks(
        &mut self,
        drafts: Option<&[TokenId]>,
        reporter: &Reporter<impl Fn()>,
    ) -> Outcome<()> {
        if reporter.results.strong_count() == 0 {
            return Ok(());
        }
        let began = Instant::now();
        let mut progress = match self.progress.take() {
            Some(progress) => progress,
            None => {
                let (parser, bytes) = self.compiler.parser(&self.grammar)?;
                let charge = self.compiler.budget.charge();
                Box::new(Progress { parser, consumed: 0, bytes, charge })
            }
        };
        let masks = progress.masks_after(&self.output, drafts, &self.stop_tokens, reporter)?;
        // After its first mask a request may wait in the queue, so it leaves room for those that run.
        let is_running = self.mask_time.is_some();
        let time = began.elapsed() / masks.len() as u32;
        self.mask_time = Some(if is_running { time } else { Duration::ZERO });
        self.masks = Some(masks);
        let may_stay = is_running || !self.compiler.budget.is_half_used();
        let bytes = progress.bytes;
        if may_stay && bytes <= PARSER_BYTES_MAX && progress.charge.try_resize(bytes) {
            self.progress = Some(progress);
        }
        Ok(())
    }
}

impl Progress {
    fn masks_after(
        &mut self,
        output: &[TokenId],
        drafts: Option<&[TokenId]>,
        stop_tokens: &[TokenId],
        reporter: &Reporter<impl Fn()>,
    ) -> Outcome<Vec<Vec<u32>>> {
        let Self { parser, consumed, bytes, .. } = self;
        let unread = &output[mem::replace(consumed, output.len())..];
        reporter.watch(parser, |parser| replay(parser, unread, bytes))?;
        let (masks, growth) = memory::measure(|| {
            let (drafts, first) = reporter.watch(parser, |parser| {
                let drafts = drafts.map(|drafts| allowed_drafts(parser, drafts, reporter));
                Ok((drafts.transpose()?.unwrap_or_default(), mask(parser, stop_tokens)?))
            })?;
            if drafts.is_empty() {
                return Ok(vec![first]);
            }
            // Not every grammar can be rolled back, so drafts go to a copy, which shares the lexer.
            reporter
                .watch(&mut parser.clone(), |copy| masks_along(copy, first, drafts, stop_tokens))
        });
        let masks = masks?;
        // The masks leave with the step.
        let words: usize = masks.iter().map(Vec::capacity).sum();
        let leaving = words * size_of::<u32>() + masks.capacity() * size_of::<Vec<u32>>();
        *bytes = bytes.saturating_add_signed(growth - leaving as isize);
        Ok(masks)
    }
}

/// Takes the parser through `tokens`, and adds what it grows by to `bytes`.
fn replay(parser: &mut Parser, tokens: &[TokenId], bytes: &mut usize) -> Outcome<()> {
    for (index, chunk) in tokens.chunks(REPLAY_CHUNK_TOKENS).enumerate() {
        if *bytes > PARSER_BYTES_MAX {
            return Err(GrammarError::TooCostlyToRun);
        }
        let (outcome, growth) = memory::measure(|| {
            if index > 0 {
                parser.compute_mask_or_eos().map_err(GrammarError::refused)?;
            }
            consume(parser, chunk)
        });
        outcome?;
        *bytes = bytes.saturating_add_signed(growth);
    }
    Ok(())
}

fn consume(parser: &mut Parser, tokens: &[TokenId]) -> Outcome<()> {
    let consumed = parser.try_consume_tokens(tokens).map_err(GrammarError::refused)?;
    if consumed < tokens.len() { Err(GrammarError::Mismatch) } else { Ok(()) }
}

/// As many of `drafts` as the grammar allows. Their number is reported at once.
fn allowed_drafts<'a>(
    parser: &mut Parser,
    drafts: &'a [TokenId],
    reporter: &Reporter<impl Fn()>,
) -> Outcome<&'a [TokenId]> {
    let allowed = parser.validate_tokens(drafts).map_err(GrammarError::refused)?;
    reporter.report(|results| _ = results.allowed_drafts.set(allowed));
    Ok(&drafts[..allowed])
}

/// `first`, which is the mask where the parser is, and the mask after each of `drafts`.
fn masks_along(
    parser: &mut Parser,
    first: Vec<u32>,
    drafts: &[TokenId],
    stop_tokens: &[TokenId],
) -> Outcome<Vec<Vec<u32>>> {
    let mut masks = vec![first];
    for &draft in drafts {
        consume(parser, &[draft])?;
        masks.push(mask(parser, stop_tokens)?);
    }
    Ok(masks)
}

fn mask(parser: &mut Parser, stop_tokens: &[TokenId]) -> Outcome<Vec<u32>> {
    let mut mask = parser.compute_mask_or_eos().map_err(GrammarError::refused)?;
    let end = parser.tok_env().map_err(GrammarError::refused)?.eos_token();
    let is_complete = mask.is_allowed(end);
    mask.disallow_token(end);
    stop_tokens.iter().for_each(|&token| mask.set(token as usize, is_complete));
    if mask.is_zero() {
        return Err(GrammarError::DeadEnd);
    }
    Ok(mask.as_slice().to_vec())
}
