//! How the final states of a prompt's tokens become one vector.

use serde::Deserialize;

use super::Linear;

/// `classifier(tanh(dense(pool(states))))`, less the parts that it lacks.
#[derive(Clone, Debug)]
pub struct Pooler {
    pub pooling: Pooling,
    pub dense: Option<Linear>,
    /// Has one output, the logit of a score. A model for embeddings has none.
    pub classifier: Option<Linear>,
}

/// With the names of sentence-transformers, and those of vLLM.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum Pooling {
    #[serde(rename = "CLS", alias = "cls")]
    First,
    #[serde(rename = "LAST", alias = "lasttoken")]
    Last,
    #[serde(rename = "MEAN", alias = "mean")]
    Mean,
    #[serde(rename = "MAX", alias = "max")]
    Max,
}
