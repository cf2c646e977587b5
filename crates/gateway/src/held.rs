//! The memory of answers that are held until they are whole.

use std::sync::{Arc, LazyLock};

use baton_core::{Charge, MemoryBudget, TokenId};
use baton_text::Part;

use crate::{Chunk, Error, Fanout, GenerateRequest};

/// All the answers to one request, and those to all requests.
const REQUEST_BYTES_MAX: usize = 256 << 20;
const TOTAL_BYTES_MAX: usize = 1 << 30;
/// A log-probability with its token's text, first as a value and then as JSON too.
const LOGPROB_BYTES: usize = 160;
/// A text is in a buffer that grows by doubling, and then in the response too.
const TEXT_COPIES: usize = 3;
/// Routed experts are in such a buffer, then in base64, and then in the response too.
const ROUTING_COPIES: usize = 5;
/// A float as a value, and then as JSON too.
const FLOAT_BYTES: usize = 20;

static BUDGET: LazyLock<Arc<MemoryBudget>> = LazyLock::new(|| MemoryBudget::new(TOTAL_BYTES_MAX));

/// Counts the answers to one request until it is dropped.
pub struct HeldAnswers(Charge);

impl Default for HeldAnswers {
    fn default() -> Self {
        Self(BUDGET.charge())
    }
}

impl HeldAnswers {
    /// Refuses a request whose answers are certain to be too large, before any is computed.
    pub fn check(request: &GenerateRequest, fanout: &Fanout) -> Result<(), Error> {
        let may_end = !request.ignore_eos
            || request.constraint.is_some()
            || !(request.stop.is_empty() && request.stop_token_ids.is_empty());
        let tokens = request.max_tokens.filter(|_| !may_end).unwrap_or(request.min_tokens);
        let logprobs = request.logprobs.map_or(0, |alternatives| 1 + alternatives as usize);
        let factors = [tokens as usize, fanout.n as usize, 1 + fanout.more_prompts.len(), logprobs];
        check_size(factors.into_iter().fold(LOGPROB_BYTES, usize::saturating_mul))
    }

    pub fn add(&mut self, chunk: &Chunk) -> Result<(), Error> {
        let positions = chunk.logprobs.iter().chain(&chunk.prompt_logprobs);
        let logprobs: usize = positions.map(|position| 1 + position.top.len()).sum();
        let texts = chunk.parts.iter().map(|part| match part {
            Part::Text(text) | Part::Reasoning(text) => text,
            Part::Call(call) => &call.arguments,
        });
        let texts = texts.chain(chunk.echo.iter().map(|echo| &echo.text));
        let tokens = chunk.tokens.len() + chunk.echo.as_ref().map_or(0, |echo| echo.tokens.len());
        let text_bytes = texts.map(String::len).sum::<usize>() + tokens * size_of::<TokenId>();
        let routed_bytes = chunk.routed_experts.as_ref().map_or(0, |it| it.ids.len());
        let bytes = self.bytes()
            + logprobs * LOGPROB_BYTES
            + text_bytes * TEXT_COPIES
            + routed_bytes * ROUTING_COPIES;
        check_size(bytes)?;
        if self.0.try_resize(bytes) {
            return Ok(());
        }
        Err(Error::Overloaded(format!(
            "the answers that are not streamed are at their limit of {} MiB; stream this one, or try \
             again shortly",
            TOTAL_BYTES_MAX >> 20
        )))
    }

    pub(crate) fn add_floats(&mut self, count: usize) -> Result<(), Error> {
        self.add_bytes(count * FLOAT_BYTES)
    }

    /// For an answer that cannot be streamed.
    pub fn add_bytes(&mut self, bytes: usize) -> Result<(), Error> {
        let (bytes, mebibytes) = (self.bytes() + bytes, REQUEST_BYTES_MAX >> 20);
        if bytes > REQUEST_BYTES_MAX {
            let message = format!("the answer would take over {mebibytes} MiB; send fewer texts");
            return Err(Error::Invalid { field: None, message });
        }
        self.0.try_resize(bytes).then_some(()).ok_or_else(|| {
            Error::Overloaded(format!(
                "the answers that are not streamed are at their limit of {} MiB; try again shortly",
                TOTAL_BYTES_MAX >> 20
            ))
        })
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes <= REQUEST_BYTES_MAX {
        return Ok(());
    }
    let message = format!(
        "answers that are held until they are whole may take {} MiB, and these take more; ask for \
         fewer answers, tokens or log-probabilities, or stream them from a route other than \
         /v1/responses",
        REQUEST_BYTES_MAX >> 20
    );
    Err(Error::invalid("stream", message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_refused_when_they_outgrow_their_limit() {
        let chunk = Chunk { parts: Part::Text("a".repeat(1 << 20)).into(), ..Chunk::default() };
        let mut held = HeldAnswers::default();
        let added = std::iter::repeat_with(|| held.add(&chunk)).take_while(Result::is_ok).count();
        assert_eq!(added, 256 / TEXT_COPIES);
        assert_eq!(held.add(&chunk).unwrap_err().field(), Some("stream"));
    }
}
