//! Counts an answer's tokens of reasoning, and closes the reasoning once its budget is spent.
//!
//! A worker knows nothing of the budget. The gateway writes the closing marker into the answer in
//! place of the worker's next token, and submits the request again, as it does after a failover.
//! Where that happens follows from the answer's tokens alone.

use baton_core::TokenId;

#[derive(Default)]
pub struct ReasoningMeter {
    tokens: u32,
    budget: Option<Budget>,
}

struct Budget {
    tokens_max: u32,
    closing_marker: Vec<TokenId>,
    /// How many tokens of the marker the answer ends with.
    written: usize,
}

impl ReasoningMeter {
    pub fn with_budget(tokens_max: u32, closing_marker: Vec<TokenId>) -> Self {
        Self { tokens: 0, budget: Some(Budget { tokens_max, closing_marker, written: 0 }) }
    }

    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The token that has to come next, if any. `may_close` if reasoning is open and can end here.
    pub fn due(&self, may_close: bool) -> Option<TokenId> {
        let budget = self.budget.as_ref()?;
        let is_closing = budget.written > 0 || (may_close && self.tokens >= budget.tokens_max);
        budget.closing_marker.get(budget.written).copied().filter(|_| is_closing)
    }

    /// Takes note of a token, given whether reasoning was open before it and is after it.
    pub fn record(&mut self, was_due: bool, was_open: bool, is_open: bool) {
        self.tokens += u32::from(!was_due && was_open && is_open);
        if let Some(budget) = &mut self.budget {
            budget.written += usize::from(was_due);
            // Some models open their reasoning again, and it is then closed at once.
            if !is_open && budget.written == budget.closing_marker.len() {
                budget.written = 0;
            }
        }
    }
}
