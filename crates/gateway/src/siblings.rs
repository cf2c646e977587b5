//! What the `n` answers to one prompt share.

use std::sync::{Mutex, PoisonError};

use baton_router::WorkerId;

use crate::metrics::vllm::AnswerTally;

#[derive(Default)]
pub struct Siblings {
    worker: Mutex<Option<WorkerId>>,
    pub tally: AnswerTally,
}

impl Siblings {
    /// Where the latest of them went. The next goes there too, so the prompt is computed once.
    pub fn worker(&self) -> Option<WorkerId> {
        *self.worker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn went_to(&self, worker: WorkerId) {
        *self.worker.lock().unwrap_or_else(PoisonError::into_inner) = Some(worker);
    }
}
