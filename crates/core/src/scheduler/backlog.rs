//! What is left to prefill as a step is planned.

use std::collections::HashSet;

use super::DecodeFirstScheduler;
use super::fairness::TenantShare;

/// Each chunk reads all of its context again, so a prompt wants to be cut into no more than this many.
const CHUNKS_MAX: u32 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PrefillBacklog {
    pub tokens: u64,
    /// Those of further answers to a prompt, which will find it in the cache.
    pub repeated_tokens: u64,
    /// The distinct prompts that have a slot or could take one.
    pub prompts: u32,
    /// The longest chunk that one of those wants in a small step.
    pub chunk_tokens: u32,
}

impl PrefillBacklog {
    pub fn distinct_tokens(self) -> u64 {
        self.tokens - self.repeated_tokens
    }
}

impl DecodeFirstScheduler {
    pub(super) fn prefill_backlog(&self, shares: &[TenantShare]) -> PrefillBacklog {
        let begun: u64 = shares.iter().map(|share| share.prefill_left).sum();
        let tokens = begun + self.queue.tokens_to_compute();
        let mut backlog = PrefillBacklog { tokens, ..PrefillBacklog::default() };
        let mut names = HashSet::new();
        for share in shares {
            let begun = share.prefilling.iter().map(|&slot| &self.slots[slot]);
            for sequence in begun.chain(self.queue.line_of(share.tenant).take(share.new_slots)) {
                let tokens = sequence.tokens_to_compute();
                if sequence.prompt_name.is_none_or(|name| names.insert(name)) {
                    backlog.prompts += 1;
                    let chunk = tokens.min(sequence.tokens().len() as u32 / CHUNKS_MAX);
                    backlog.chunk_tokens = backlog.chunk_tokens.max(chunk);
                } else {
                    backlog.repeated_tokens += u64::from(tokens);
                }
            }
        }
        backlog
    }
}
