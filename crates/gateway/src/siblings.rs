//! What the `n` answers to one prompt share.

use std::sync::Mutex;

use baton_router::WorkerId;

use crate::metrics::vllm::AnswerTally;
use crate::sync::lock;

#[derive(Default)]
pub struct Siblings {
    worker: Mutex<Option<WorkerId>>,
    pub tally: AnswerTally,
}

impl Siblings {
    /// Where the latest of them went. The next goes there too, so the prompt is computed once.
    pub fn worker(&self) -> Option<WorkerId> {
        *lock(&self.worker)
    }

    pub fn went_to(&self, worker: WorkerId) {
        *lock(&self.worker) = Some(worker);
    }
}
