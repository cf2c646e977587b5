//! One answer's place in its grammar.

use std::sync::{Arc, Mutex};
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
    mask: Option<Vec<u32>>,
    /// How long the latest mask took, if there has been one.
    mask_time: Option<Duration>,
}

struct Progress {
    parser: Parser,
    /// How much of the output the parser has been through.
    consumed: usize,
    bytes: usize,
    charge: Charge,
}

/// A matcher that is away making a mask. Dropping the job stops that work.
pub struct MaskJob(Arc<Mutex<Option<Outcome<Matcher>>>>);

impl MaskJob {
    pub fn is_finished(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// The matcher with its mask, once the job is finished.
    pub fn take(&self) -> Option<Outcome<Matcher>> {
        lock(&self.0).take()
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
            mask: None,
            mask_time: None,
        }
    }

    /// The copy of the grammar that all its answers share.
    pub fn grammar(&self) -> &Arc<str> {
        &self.grammar
    }

    /// The tokens that may come next, as in [`baton_core::TokenMask`], if a job has just found them.
    pub fn take_mask(&mut self) -> Option<Vec<u32>> {
        self.mask.take()
    }

    /// Whether the latest mask took longer than `time`. The first, which compiles, does not count.
    pub fn was_slower_than(&self, time: Duration) -> bool {
        self.mask_time.is_some_and(|it| it > time)
    }

    /// Starts on the mask after `output`, which is the whole answer and extends that of the call
    /// before. `notify` is called on another thread when the job is finished.
    pub fn start_mask(
        mut self,
        output: &[TokenId],
        notify: impl FnOnce() + Send + 'static,
    ) -> MaskJob {
        self.output.extend(&output[self.output.len()..]);
        let job = MaskJob(Arc::default());
        let result = Arc::downgrade(&job.0);
        let is_wanted = {
            let result = result.clone();
            move || result.strong_count() > 0
        };
        // A step may be waiting for any mask but the first.
        self.lane.clone().spawn(self.mask_time.is_some(), move || {
            let outcome = is_wanted().then(|| self.make_mask(is_wanted));
            if let Some(result) = result.upgrade() {
                *lock(&result) = outcome;
                notify();
            }
        });
        job
    }

    fn make_mask(mut self, is_wanted: impl Fn() -> bool + Send + 'static) -> Outcome<Self> {
        let began = Instant::now();
        let mut progress = match self.progress.take() {
            Some(progress) => progress,
            None => {
                let (parser, bytes) = self.compiler.parser(&self.grammar)?;
                let charge = self.compiler.budget.charge();
                Box::new(Progress { parser, consumed: 0, bytes, charge })
            }
        };
        let handle = progress.parser.cancellation_handle().expect("the parser is cancellable");
        let work = || progress.mask_after(&self.output, &self.stop_tokens);
        let mask = threads::watch(handle.clone(), is_wanted, work);
        if handle.is_cancelled() {
            return Err(GrammarError::TooCostlyToRun);
        }
        self.mask = Some(mask?);
        // After its first mask a request may wait in the queue, so it leaves room for those that run.
        let is_running = self.mask_time.is_some();
        self.mask_time = Some(if is_running { began.elapsed() } else { Duration::ZERO });
        let may_stay = is_running || !self.compiler.budget.is_half_used();
        let bytes = progress.bytes;
        if may_stay && bytes <= PARSER_BYTES_MAX && progress.charge.try_resize(bytes) {
            self.progress = Some(progress);
        }
        Ok(self)
    }
}

impl Progress {
    fn mask_after(&mut self, output: &[TokenId], stop_tokens: &[TokenId]) -> Outcome<Vec<u32>> {
        let (parser, mut rest) = (&mut self.parser, &output[self.consumed..]);
        let mut mask = loop {
            if self.bytes > PARSER_BYTES_MAX {
                return Err(GrammarError::TooCostlyToRun);
            }
            let chunk = rest.split_off(..rest.len().min(REPLAY_CHUNK_TOKENS)).expect("in range");
            let (mask, growth) = memory::measure(|| {
                if parser.try_consume_tokens(chunk).map_err(GrammarError::refused)? < chunk.len() {
                    return Err(GrammarError::Mismatch);
                }
                parser.compute_mask_or_eos().map_err(GrammarError::refused)
            });
            let mask = mask?;
            // The mask leaves with the step.
            let growth = growth - size_of_val(mask.as_slice()) as isize;
            self.bytes = self.bytes.saturating_add_signed(growth);
            if rest.is_empty() {
                break mask;
            }
        };
        self.consumed = output.len();
        let end = parser.tok_env().map_err(GrammarError::refused)?.eos_token();
        let is_complete = mask.is_allowed(end);
        mask.disallow_token(end);
        stop_tokens.iter().for_each(|&token| mask.set(token as usize, is_complete));
        if mask.is_zero() {
            return Err(GrammarError::DeadEnd);
        }
        Ok(mask.as_slice().to_vec())
    }
}
