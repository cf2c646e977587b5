//! The experts that an answer's tokens were routed to, on their way from workers to the client.

use baton_core::{Request, RoutingShape};

use crate::Error;
use crate::model::Model;

/// What a request asks of its routed experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoutingOptions {
    /// Positions before this one are left out.
    pub prompt_start: u32,
    /// Whether a model that reports none refuses the request, instead of leaving them out.
    pub is_required: bool,
}

/// Those of some positions in a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutedExperts {
    pub shape: RoutingShape,
    /// The first position, counted from the start of the prompt.
    pub start: u32,
    pub ids: Vec<u8>,
}

impl RoutedExperts {
    /// An empty run at the first position that the client lacks. `None` if it gets no experts.
    pub(crate) fn asked(
        options: Option<RoutingOptions>,
        model: &Model,
        request: &Request,
    ) -> Result<Option<Self>, Error> {
        let Some(RoutingOptions { prompt_start, is_required }) = options else { return Ok(None) };
        let Some(shape) = model.routing else {
            let message = "this model reports no routed experts; start its workers with \
                           --enable-return-routed-experts";
            let refusal = Error::invalid("routed_experts_prompt_start", message);
            return if is_required { Err(refusal) } else { Ok(None) };
        };
        if prompt_start > request.prompt_len {
            let message = format!(
                "routed_experts_prompt_start is {prompt_start}, but the prompt has {} tokens; lower it",
                request.prompt_len
            );
            return Err(Error::invalid("routed_experts_prompt_start", message));
        }
        // A client that resumes has those of all its tokens but the last.
        let start = if request.output().is_empty() {
            prompt_start
        } else {
            request.tokens.len() as u32 - 1
        };
        Ok(Some(Self { shape, start, ids: Vec::new() }))
    }

    pub fn positions(&self) -> usize {
        self.ids.len() / self.shape.position_bytes()
    }

    /// Moves those before position `end` to `chunk`.
    pub(crate) fn release(&mut self, end: usize, chunk: &mut Option<Self>) -> Result<(), Error> {
        let count = end.saturating_sub(self.start as usize);
        if count > self.positions() {
            return Err(Error::Internal("the worker left out a token's experts".into()));
        }
        let released = chunk.get_or_insert_with(|| Self { ids: Vec::new(), ..*self });
        released.ids.extend(self.ids.drain(..count * self.shape.position_bytes()));
        self.start += count as u32;
        Ok(())
    }
}
