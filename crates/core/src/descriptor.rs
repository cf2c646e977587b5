//! The padded shape that a step runs at.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BatchMode {
    /// A captured graph in which every row has the same number of tokens.
    Uniform,
    /// A captured graph that takes any rows.
    Mixed,
    /// No graph. It is padded only in a group, to the size of the largest rank's step.
    Eager,
}

/// Upper bounds for one step. What the real rows leave unused is padding, which writes nothing
/// that a sequence reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchExecutionDescriptor {
    pub mode: BatchMode,
    pub num_tokens: u32,
    /// Bounds the rows, and also the positions that need logits.
    pub num_reqs: u32,
    /// Tokens in each row; present exactly when the mode is `Uniform`.
    pub uniform_token_count: Option<u32>,
}
