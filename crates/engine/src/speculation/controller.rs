//! Decides whether to draft, and how far, from a model of what steps cost. It has no clock: all
//! times are in units of the shortest step.
//!
//! It keeps an account of the time that drafts have saved and spent. Once that is overdrawn,
//! speculation rests for many times as long as it lost, which bounds the loss whatever the drafter.

use crate::DrafterInfo;

/// The overdraft, in decode steps, at which speculation switches off.
const DEBT_MAX: f32 = 2.0;
/// The most decode steps of past savings that may be spent on a bad stretch.
const CREDIT_MAX: f32 = 8.0;
/// The most that a drafter may spend on reading prompts before savings repay it.
const ADVANCE_MAX: f32 = 16.0;
/// A rest is at least this many times as long as what was lost before it.
const REST_PER_LOSS: f32 = 100.0;
/// Rests in a row double up to this.
const BACKOFF_MAX: f32 = 2048.0;
/// Under a load at which this share of accepted drafts would not pay, none is tried.
const ACCEPTANCE_BEST: f32 = 0.9;
/// The accepted and rejected drafts that an estimate starts from.
const PRIOR: (f32, f32) = (1.4, 0.6);
/// What is left of earlier evidence after each verification.
const EVIDENCE_KEPT: f32 = 0.9;

/// How the time of a step grows with its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCost {
    /// So many tokens take no longer than one.
    pub free_tokens: u32,
    /// Each further token.
    pub per_token: f32,
    /// What a step loses when the host cannot plan it during the one before.
    pub no_overlap: f32,
}

impl StepCost {
    pub fn of(&self, tokens: u32) -> f32 {
        1.0 + tokens.saturating_sub(self.free_tokens) as f32 * self.per_token
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftPolicy {
    /// Unset, every draft has the drafter's full length, whatever it costs.
    pub adapt_to: Option<StepCost>,
    /// Speculation is off while more requests than this run.
    pub running_max: Option<u32>,
}

impl DraftPolicy {
    /// Always on, at full length.
    pub const PINNED: Self = Self { adapt_to: None, running_max: None };
}

/// One step that was planned while speculation was on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outcome {
    pub decodes: u32,
    /// Without the drafts.
    pub tokens: u32,
    /// The length that was asked for.
    pub drafts: u32,
    /// The tokens that drafts added.
    pub nodes: u32,
    pub accepted: u32,
    /// Trees whose accepted path ended short of a leaf.
    pub rejected: u32,
    pub passes: u32,
    pub tokens_fed: u32,
}

pub(super) struct Controller {
    drafter: DrafterInfo,
    policy: DraftPolicy,
    account: Account,
    /// Speculation is off until this has passed.
    rest_left: f32,
    /// The latest rest, unless drafts have paid since.
    backoff: f32,
}

/// Since speculation last came on.
#[derive(Default)]
struct Account {
    /// Time saved, less time spent on drafting and verifying.
    balance: f32,
    /// Time that the drafter spent on known tokens, and that savings have not repaid.
    advance: f32,
    accepted: f32,
    rejected: f32,
}

impl Account {
    fn acceptance(&self) -> f32 {
        let accepted = self.accepted + PRIOR.0;
        accepted / (accepted + self.rejected + PRIOR.1)
    }
}

impl Controller {
    pub fn new(drafter: DrafterInfo, policy: DraftPolicy) -> Self {
        Self { drafter, policy, account: Account::default(), rest_left: 0.0, backoff: 0.0 }
    }

    pub fn is_on(&self, running: u32) -> bool {
        let rows = running.max(1);
        let could_pay = |cost| self.best(cost, rows, rows, ACCEPTANCE_BEST).1 > 1.0;
        self.policy.running_max.is_none_or(|max| running <= max)
            && self.rest_left <= 0.0
            && self.policy.adapt_to.is_none_or(could_pay)
    }

    /// The draft length for a step of `tokens` tokens, of which `decodes` are pending ones.
    pub fn drafts(&self, decodes: u32, tokens: u32) -> u32 {
        let Some(cost) = self.policy.adapt_to else { return self.drafter.drafts_max };
        self.best(cost, decodes, tokens, self.account.acceptance()).0
    }

    /// The length that gives the most tokens in a given time, and its speed-up.
    fn best(&self, cost: StepCost, decodes: u32, tokens: u32, acceptance: f32) -> (u32, f32) {
        let plain = cost.of(decodes);
        let (mut best, mut reached, mut gained) = ((1, 0.0), 1.0, 1.0);
        for drafts in 1..=self.drafter.drafts_max {
            reached *= acceptance;
            gained += reached;
            let verifying = verifying(cost, tokens, decodes * self.drafter.nodes(drafts));
            let drafting = self.drafter.pass_cost * drafts as f32 * plain;
            let speedup = gained * plain / (plain + verifying + drafting);
            if speedup > best.1 {
                best = (drafts, speedup);
            }
        }
        best
    }

    /// Counts a step that ran while speculation was off.
    pub fn rest(&mut self, tokens: u32) {
        if let Some(cost) = self.policy.adapt_to {
            self.rest_left = (self.rest_left - cost.of(tokens)).max(0.0);
        }
    }

    pub fn observe(&mut self, step: Outcome) {
        let Some(cost) = self.policy.adapt_to else { return };
        let (account, pass_cost) = (&mut self.account, self.drafter.pass_cost);
        let plain = cost.of(step.decodes);
        let passes = step.passes as f32 * cost.of(step.tokens_fed / step.passes.max(1));
        let mut drafting = 0.0;
        if step.nodes > 0 {
            drafting = passes.min(step.drafts as f32 * plain);
            account.accepted = account.accepted * EVIDENCE_KEPT + step.accepted as f32;
            account.rejected = account.rejected * EVIDENCE_KEPT + step.rejected as f32;
            account.balance += plain * step.accepted as f32 / step.decodes as f32;
        }
        account.balance -= verifying(cost, step.tokens, step.nodes) + pass_cost * drafting;
        account.advance += pass_cost * (passes - drafting);

        let repaid = account.balance.clamp(0.0, account.advance);
        account.advance -= repaid;
        account.balance -= repaid;
        if account.balance >= CREDIT_MAX * plain {
            (account.balance, self.backoff) = (CREDIT_MAX * plain, 0.0);
        } else if self.is_overdrawn(cost, step.decodes) {
            let Account { advance, balance, .. } = std::mem::take(&mut self.account);
            let doubled = (2.0 * self.backoff).min(BACKOFF_MAX);
            self.backoff = doubled.max(REST_PER_LOSS * (advance - balance));
            self.rest_left = self.backoff;
        }
    }

    /// An advance counts as debt once drafts look unlikely to repay it.
    fn is_overdrawn(&self, cost: StepCost, decodes: u32) -> bool {
        let Account { balance, advance, .. } = self.account;
        let pays = self.best(cost, decodes, decodes, self.account.acceptance()).1 > 1.0;
        let debt = if pays { -balance } else { advance - balance };
        debt > DEBT_MAX * cost.of(decodes) || advance > ADVANCE_MAX
    }
}

/// What `nodes` more tokens add to a step of `tokens`.
fn verifying(cost: StepCost, tokens: u32, nodes: u32) -> f32 {
    cost.of(tokens + nodes) - cost.of(tokens) + cost.no_overlap
}

#[cfg(test)]
#[path = "controller_tests.rs"]
mod tests;
