//! The checksums of a hand-off's frames, and what a generation worker accepts of them.
//! Invariant: no I/O, and no frame causes a panic.

use baton_core::{Logprobs, SampledToken};
use baton_proto::link::End;
use baton_proto::v1::{self, prefill_event};
use bytes::Bytes;
use prost::Message;
use twox_hash::XxHash3_64;

use super::Failure;

pub fn seal(payload: impl Into<Bytes>, seed: u64) -> v1::Sealed {
    let payload = payload.into();
    v1::Sealed { checksum: XxHash3_64::oneshot_with_seed(seed, &payload), payload }
}

fn unseal(frame: v1::Sealed, seed: u64) -> Result<Bytes, Failure> {
    let is_whole = XxHash3_64::oneshot_with_seed(seed, &frame.payload) == frame.checksum;
    is_whole.then_some(frame.payload).ok_or(Failure::Corrupt)
}

pub fn open<M: Message + Default>(frame: v1::Sealed, seed: u64) -> Result<M, Failure> {
    M::decode(unseal(frame, seed)?).map_err(|_| Failure::Protocol("a frame cannot be decoded"))
}

/// Ties pages to their transfer and their place in it.
pub fn seed_of(range: v1::PageRange) -> u64 {
    range.transfer.wrapping_add(range.first.into())
}

pub fn open_pages(
    frame: v1::Sealed,
    range: v1::PageRange,
    page_bytes: usize,
) -> Result<Bytes, Failure> {
    let bytes = unseal(frame, seed_of(range))?;
    let fits = bytes.len() == range.count as usize * page_bytes;
    fits.then_some(bytes).ok_or(Failure::Protocol("it sent more or fewer pages than were asked"))
}

/// What a `Prefill` call has to bring.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expected {
    /// The full pages that the request resumes from.
    pub pages: u32,
    pub scores: usize,
    pub routed_bytes: usize,
    /// One, or none for a request that only scores its prompt.
    pub tokens: usize,
    pub has_logprobs: bool,
    pub vocab_size: u32,
}

/// All that the prefill worker has made of the request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub cached_tokens: u32,
    pub scores: Vec<Logprobs>,
    pub routed_experts: Vec<u8>,
    pub tokens: Vec<SampledToken>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PrefillUpdate {
    Nothing,
    Accepted(v1::PrefillAccepted),
    /// The request has had its first step.
    Started,
    /// This many pages, from the request's first.
    Ready(u32),
    Answered(Answer),
}

/// Reads the events of one `Prefill` call. The call is over after an error.
#[derive(Debug)]
pub struct Parser {
    expected: Expected,
    frames: u64,
    ready: u32,
    /// Until it is complete.
    answer: Option<Answer>,
}

impl Parser {
    pub fn new(expected: Expected) -> Self {
        Self { expected, frames: 0, ready: 0, answer: Some(Answer::default()) }
    }

    pub fn take(&mut self, frame: v1::Sealed) -> Result<PrefillUpdate, Failure> {
        let v1::PrefillEvent { kind } = open(frame, self.frames)?;
        self.frames += 1;
        match (kind, self.frames == 1) {
            (Some(prefill_event::Kind::Accepted(terms)), true) if terms.read_pages_max > 0 => {
                Ok(PrefillUpdate::Accepted(terms))
            }
            (Some(prefill_event::Kind::Accepted(_)), _) | (_, true) => {
                Err(Failure::Protocol("it must accept first, and once"))
            }
            (None, _) => Ok(PrefillUpdate::Nothing),
            (Some(prefill_event::Kind::PagesReady(ready)), _) => {
                if !(self.ready..=self.expected.pages).contains(&ready) {
                    return Err(Failure::Protocol("its count of pages is out of range"));
                }
                self.ready = ready;
                Ok(PrefillUpdate::Ready(ready))
            }
            (Some(prefill_event::Kind::Output(output)), _) => self.take_output(output),
        }
    }

    fn take_output(&mut self, output: v1::LinkOutput) -> Result<PrefillUpdate, Failure> {
        let Expected { scores, routed_bytes, tokens, has_logprobs, vocab_size, .. } = self.expected;
        let mut answer = self.answer.take().ok_or(Failure::Protocol("it answered twice"))?;
        answer.cached_tokens = output.start.map_or(answer.cached_tokens, |at| at.cached_tokens);
        answer.scores.extend(output.prompt_logprobs.into_iter().map(Logprobs::from));
        answer.tokens.extend(output.tokens.into_iter().map(SampledToken::from));
        answer.routed_experts.extend(output.routed_experts);
        let is_valid = |token: &SampledToken| {
            token.id < vocab_size && token.logprobs.is_some() == has_logprobs
        };
        let (got_scores, got_tokens) = (answer.scores.len(), answer.tokens.len());
        let got_routed = answer.routed_experts.len();
        if got_scores > scores
            || got_tokens > tokens
            || got_routed > routed_bytes
            || !answer.tokens.iter().all(is_valid)
        {
            return Err(Failure::Protocol("its answer is not the request's"));
        }
        match output.end.map(End::from).transpose()? {
            Some(_) if (got_scores, got_tokens, got_routed) == (scores, tokens, routed_bytes) => {
                Ok(PrefillUpdate::Answered(answer))
            }
            Some(_) => Err(Failure::Protocol("its answer ends early")),
            None => {
                self.answer = Some(answer);
                Ok(if output.start.is_some() {
                    PrefillUpdate::Started
                } else {
                    PrefillUpdate::Nothing
                })
            }
        }
    }
}

#[cfg(test)]
mod tests;
