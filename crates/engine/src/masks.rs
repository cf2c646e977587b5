//! A step's masks, which come from grammars and from suppressed tokens.
//!
//! A step waits only briefly for masks. A request whose mask is late is suspended: it leaves the
//! scheduler, and is submitted again with its tokens once the mask is there. Like a preemption, that
//! changes no token. A new request is suspended too, until its grammar has compiled.
//!
//! A row with drafts has a mask for each of them. Its step waits only to hear how many of the drafts
//! the grammar allows. Their masks are made while the device runs the model.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use baton_core::{
    DecodeFirstScheduler, DraftSequence, FinishReason, Request, RequestId, RequestOutput, Row,
    SlotId, StepPlan, TokenId, TokenMask, TokenTree,
};
use baton_grammar::{Compiler, GrammarError, MaskJob, Matcher};

/// How long a step waits for its masks, and how much longer for each one. Most take far less.
const MASK_WAIT: Duration = Duration::from_millis(50);
const MASK_WAIT_PER_ROW: Duration = Duration::from_millis(1);
/// The same for a request that is alone, and so holds up only those that arrive meanwhile.
const LONE_MASK_WAIT: Duration = Duration::from_millis(500);
/// The most that the masks of a row with drafts are expected to take, so that they are not late.
const DRAFT_MASKS_TIME: Duration = Duration::from_millis(25);
/// How long an engine with only suspended requests waits for one, before it looks for new work.
const IDLE_WAIT: Duration = Duration::from_millis(2);

/// A row of a plan that samples under masks.
pub(crate) struct MaskedRow {
    index: usize,
    slot: SlotId,
    /// One, and one more for each draft.
    picks: usize,
}

/// A matcher reads its request's tokens from the scheduler, so preemption is nothing to it.
pub(crate) struct Matchers {
    compiler: Arc<Compiler>,
    /// Those of the requests in the scheduler.
    scheduled: HashMap<RequestId, Box<Matcher>>,
    suspended: HashMap<RequestId, (Request, MaskJob)>,
    /// The jobs that were started with the drafts of the step that is being launched.
    drafted: HashMap<RequestId, MaskJob>,
    /// Each job sends its request's id at most twice, so the requests bound this channel.
    channel: (mpsc::Sender<RequestId>, mpsc::Receiver<RequestId>),
    /// Ids that were received while a step waited for another.
    received: Vec<RequestId>,
    /// Requests that suspension has cancelled in the scheduler, which has yet to report that.
    hidden_cancels: HashSet<RequestId>,
    /// Requests that have been suspended after their start, which is not reported again.
    hidden_starts: HashSet<RequestId>,
}

impl Matchers {
    pub fn new(compiler: Arc<Compiler>) -> Self {
        Self {
            compiler,
            scheduled: HashMap::new(),
            suspended: HashMap::new(),
            drafted: HashMap::new(),
            channel: mpsc::channel(),
            received: Vec::new(),
            hidden_cancels: HashSet::new(),
            hidden_starts: HashSet::new(),
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.compiler.clone());
    }

    /// Passes the request on to the scheduler, at once if it has no grammar.
    pub fn submit(&mut self, id: RequestId, mut request: Request, to: &mut DecodeFirstScheduler) {
        let Some(grammar) = &mut request.grammar else { return to.submit(id, request) };
        let matcher = Matcher::new(&self.compiler, grammar, &request.stop_tokens);
        grammar.clone_from(matcher.grammar());
        let job = self.start(id, matcher, &request, &[]);
        self.suspended.insert(id, (request, job));
    }

    fn start(
        &self,
        id: RequestId,
        matcher: Matcher,
        request: &Request,
        drafts: &[TokenId],
    ) -> MaskJob {
        let sender = self.channel.0.clone();
        matcher.start_masks(request.output(), drafts, move || _ = sender.send(id))
    }

    /// Stops any work on the request's grammar.
    pub fn cancel(&mut self, id: RequestId, scheduler: &mut DecodeFirstScheduler) {
        self.scheduled.remove(&id);
        self.drafted.remove(&id);
        // The scheduler reports every end.
        if let Some((request, _)) = self.suspended.remove(&id) {
            scheduler.submit(id, request);
        }
        scheduler.cancel(id);
    }

    pub fn is_suspended(&self, id: RequestId) -> bool {
        self.suspended.contains_key(&id)
    }

    pub fn suspended(&self) -> impl ExactSizeIterator<Item = &Request> {
        self.suspended.values().map(|(request, _)| request)
    }

    /// Gives the scheduler the suspended requests whose masks have come.
    pub fn resume(&mut self, scheduler: &mut DecodeFirstScheduler, is_engine_idle: bool) {
        if is_engine_idle && !self.suspended.is_empty() && self.received.is_empty() {
            self.receive(Instant::now() + IDLE_WAIT);
        }
        self.received.extend(self.channel.1.try_iter());
        for id in mem::take(&mut self.received) {
            let Some(outcome) = self.suspended.get(&id).and_then(|(_, job)| job.take()) else {
                continue;
            };
            let (request, _) = self.suspended.remove(&id).expect("it was just found");
            scheduler.submit(id, request);
            match outcome {
                Ok(matcher) => drop(self.scheduled.insert(id, Box::new(matcher))),
                Err(error) => scheduler.fail(id, failure(&error)),
            }
        }
    }

    /// Waits for any job to finish. Returns false at the deadline.
    fn receive(&mut self, deadline: Instant) -> bool {
        let id = self.channel.1.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        self.received.extend(id);
        id.is_ok()
    }

    /// Cuts each chain before the first draft that its request's grammar forbids, and starts on the
    /// masks of the rest. A grammar that is slow gets no drafts.
    pub fn cut_drafts(&mut self, sequences: &[DraftSequence], trees: &mut [(SlotId, TokenTree)]) {
        let constrained = sequences.iter().filter(|sequence| sequence.request.grammar.is_some());
        let constrained: HashMap<_, _> = constrained.map(|it| (it.slot, it)).collect();
        let mut jobs = Vec::new();
        for (slot, tree) in trees.iter_mut().filter(|(_, tree)| tree.len() > 1) {
            let Some(&&DraftSequence { id, request, .. }) = constrained.get(slot) else { continue };
            assert!(tree.is_chain(), "{slot:?} has a grammar, and drafts that branch");
            if self.scheduled[&id].was_slower_than(DRAFT_MASKS_TIME / tree.len() as u32) {
                *tree = TokenTree::new(tree.tokens()[0]);
                continue;
            }
            let matcher = self.scheduled.remove(&id).expect("it was just found");
            jobs.push((id, self.start(id, *matcher, request, &tree.tokens()[1..]), tree));
        }
        let deadline = Instant::now() + DRAFT_MASKS_TIME;
        for (id, job, tree) in jobs {
            while job.allowed_drafts().is_none() && !job.is_finished() && self.receive(deadline) {}
            let allowed = &tree.tokens()[1..][..job.allowed_drafts().unwrap_or(0)];
            *tree = TokenTree::chain(tree.tokens()[0], allowed);
            self.drafted.insert(id, job);
        }
    }

    pub fn masked_rows(&self, plan: &StepPlan, scheduler: &DecodeFirstScheduler) -> Vec<MaskedRow> {
        let needs_mask = |(_, request): (_, &Request)| {
            request.grammar.is_some() || suppressed(request).next().is_some()
        };
        let rows = plan.rows.iter().enumerate();
        let rows = rows.filter(|(_, row)| {
            row.sample && scheduler.running_in(row.slot).is_some_and(needs_mask)
        });
        let masked = |(index, row): (_, &Row)| MaskedRow {
            index,
            slot: row.slot,
            picks: row.num_picks() as usize,
        };
        rows.map(masked).collect()
    }

    /// Every earlier step must have been committed. The masks are in the order of their rows.
    pub fn masks(
        &mut self,
        rows: &[MaskedRow],
        scheduler: &mut DecodeFirstScheduler,
        vocab_size: u32,
    ) -> Vec<TokenMask> {
        if rows.is_empty() {
            return Vec::new();
        }
        let mut of_grammars = self.grammar_masks(rows, scheduler);
        let mut masks = Vec::new();
        for &MaskedRow { index, slot, picks } in rows {
            let Some((id, request)) = scheduler.running_in(slot) else { continue };
            let own =
                of_grammars.remove(&id).unwrap_or_else(|| vec![all_tokens(vocab_size); picks]);
            masks.extend(own.into_iter().zip(0..picks as u32).map(|(allowed, node)| TokenMask {
                row: index,
                node,
                allowed: without_suppressed(allowed, request),
            }));
        }
        masks
    }

    /// A request whose matcher fails is ended, and one whose mask is late is suspended. The row of
    /// either has no mask and is discarded.
    fn grammar_masks(
        &mut self,
        rows: &[MaskedRow],
        scheduler: &mut DecodeFirstScheduler,
    ) -> HashMap<RequestId, Vec<Vec<u32>>> {
        let stats = scheduler.stats();
        let is_alone = stats.running + stats.waiting.requests == 1;
        let wait = MASK_WAIT + MASK_WAIT_PER_ROW * rows.len() as u32;
        let deadline = Instant::now() + if is_alone { LONE_MASK_WAIT } else { wait };

        let (mut masks, mut jobs) = (HashMap::new(), Vec::new());
        for row in rows {
            let Some((id, request)) = scheduler.running_in(row.slot) else { continue };
            if let Some(job) = self.drafted.remove(&id) {
                jobs.push((row, id, job, true));
                continue;
            }
            let Some(mut matcher) = self.scheduled.remove(&id) else { continue };
            if let Some(allowed) = matcher.take_masks() {
                masks.insert(id, allowed);
                self.scheduled.insert(id, matcher);
            } else {
                // After one slow mask, no step waits for the next.
                let is_awaited = is_alone || !matcher.was_slower_than(MASK_WAIT);
                jobs.push((row, id, self.start(id, *matcher, request, &[]), is_awaited));
            }
        }
        for (.., job, is_awaited) in &jobs {
            while *is_awaited && !job.is_finished() && self.receive(deadline) {}
        }
        for (row, id, job, _) in jobs {
            match job.take() {
                Some(Ok(mut matcher)) => {
                    let allowed = matcher.take_masks().expect("its job has made some");
                    if allowed.len() >= row.picks {
                        masks.insert(id, allowed);
                        self.scheduled.insert(id, Box::new(matcher));
                    } else {
                        // The mask of a draft has failed. It comes back in a row without drafts.
                        let (_, request) = scheduler.running_in(row.slot).expect("it has a row");
                        let job = self.start(id, matcher, request, &[]);
                        self.suspend(row.slot, job, scheduler);
                    }
                }
                Some(Err(error)) => scheduler.fail(id, failure(&error)),
                None => self.suspend(row.slot, job, scheduler),
            }
        }
        masks
    }

    fn suspend(&mut self, slot: SlotId, job: MaskJob, scheduler: &mut DecodeFirstScheduler) {
        let (id, request) = scheduler.running_in(slot).expect("it has a row");
        // Its first mask came with it, so it has sampled here, and its prompt has been scored.
        let request = Request { prompt_logprobs: false, ..request.clone() };
        scheduler.cancel(id);
        self.suspended.insert(id, (request, job));
        self.hidden_cancels.insert(id);
        self.hidden_starts.insert(id);
    }

    /// The scheduler's outputs, without the traces of suspension. Forgets requests that have ended.
    pub fn take_outputs(&mut self, scheduler: &mut DecodeFirstScheduler) -> Vec<RequestOutput> {
        let mut outputs = scheduler.take_outputs();
        if self.scheduled.is_empty() && self.hidden_starts.is_empty() {
            return outputs;
        }
        outputs.retain(|output| match output.finish {
            Some(FinishReason::Cancelled) if self.hidden_cancels.remove(&output.id) => false,
            Some(_) => {
                self.scheduled.remove(&output.id);
                self.hidden_starts.remove(&output.id);
                true
            }
            None => output.cached_tokens.is_none() || !self.hidden_starts.contains(&output.id),
        });
        outputs
    }
}

/// The tokens that a mask has to drop for the request's next token, since no bias does.
fn suppressed(request: &Request) -> impl Iterator<Item = &TokenId> {
    let sampling = &request.sampling;
    let always = sampling.suppresses_by_mask().then_some(&sampling.suppress_tokens);
    let at_first = request.output().is_empty().then_some(&sampling.begin_suppress_tokens);
    always.into_iter().chain(at_first).flatten()
}

fn all_tokens(vocab_size: u32) -> Vec<u32> {
    let word = |first| u32::MAX >> 32u32.saturating_sub(vocab_size - first);
    (0..vocab_size).step_by(32).map(word).collect()
}

/// Where that would leave no token, suppression gives way.
fn without_suppressed(allowed: Vec<u32>, request: &Request) -> Vec<u32> {
    if suppressed(request).next().is_none() {
        return allowed;
    }
    let mut fewer = allowed.clone();
    suppressed(request).for_each(|&id| fewer[id as usize / 32] &= !(1 << (id % 32)));
    if fewer.iter().any(|&word| word != 0) { fewer } else { allowed }
}

/// What the client is told.
fn failure(error: &GrammarError) -> String {
    format!("the constraint cannot be applied: {error}")
}
