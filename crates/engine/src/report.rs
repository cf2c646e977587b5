//! What an engine tells of its steps.

use baton_core::{
    BatchExecutionDescriptor, BatchMode, GroupStep, PageChanges, PinnedPages, RequestOutput,
};

/// A step as it was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Outside a group the epoch is 0, and the step counts launches.
    pub at: GroupStep,
    pub descriptor: BatchExecutionDescriptor,
    /// Before padding.
    pub num_tokens: u32,
    pub num_rows: u32,
}

/// What one call of [`Engine::step`](crate::Engine::step) did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepReport {
    pub launch: Option<Launch>,
    /// In order; a request may have more than one.
    pub outputs: Vec<RequestOutput>,
    pub pages: PageChanges,
    pub pinned: Vec<PinnedPages>,
}

/// Launched steps by mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepCounts {
    pub uniform: u64,
    pub mixed: u64,
    pub eager: u64,
}

impl StepCounts {
    pub fn total(&self) -> u64 {
        self.uniform + self.mixed + self.eager
    }

    pub(crate) fn count(&mut self, mode: BatchMode) {
        match mode {
            BatchMode::Uniform => self.uniform += 1,
            BatchMode::Mixed => self.mixed += 1,
            BatchMode::Eager => self.eager += 1,
        }
    }
}
