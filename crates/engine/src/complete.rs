//! Runs requests to their end on the caller's thread.

use baton_core::{
    FinishReason, Logprobs, Request, RequestId, RequestOutput, SampledToken, TokenId,
};

use crate::{AdmitError, DeviceError, Engine};

/// A request's outputs, joined.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    pub cached_tokens: u32,
    pub prompt_logprobs: Vec<Logprobs>,
    pub routed_experts: Vec<u8>,
    pub tokens: Vec<SampledToken>,
    pub finish: Option<FinishReason>,
}

impl Completion {
    pub fn extend(&mut self, output: RequestOutput) {
        assert_eq!(self.finish, None, "{:?} has an output after its last", output.id);
        self.cached_tokens += output.cached_tokens.unwrap_or(0);
        self.prompt_logprobs.extend(output.prompt_logprobs);
        self.routed_experts.extend(output.routed_experts);
        self.tokens.extend(output.tokens);
        self.finish = output.finish;
    }

    pub fn token_ids(&self) -> Vec<TokenId> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Admit(#[from] AdmitError),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl Engine {
    /// Submits `requests` together to an idle engine and steps until it is idle again. If one is
    /// refused, none runs.
    pub fn complete(&mut self, requests: Vec<Request>) -> Result<Vec<Completion>, EngineError> {
        assert!(self.is_idle(), "other requests are under way");
        let mut completions = vec![Completion::default(); requests.len()];
        let ids = (0..requests.len() as u64).map(RequestId);
        let admitted = ids.clone().zip(requests).try_for_each(|(id, next)| self.submit(id, next));
        if admitted.is_err() {
            ids.for_each(|id| self.cancel(id));
        }
        while !self.is_idle() {
            for output in self.step()?.outputs {
                completions[output.id.0 as usize].extend(output);
            }
        }
        admitted?;
        Ok(completions)
    }
}
