//! What the scheduler asks of an executor for one step, and what comes back.

use crate::{
    PageId, PooledRow, RowImages, SlotId, SlotSetups, StateUpdate, StepAdapters, TokenId, TokenTree,
};

/// One step's work. No slot has two rows, and at most `max_num_seqs` positions need logits, or with
/// trees [`SpeculationLimits::logits_max`](crate::SpeculationLimits::logits_max).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepPlan {
    pub rows: Vec<Row>,
    /// Takes effect before this step samples, and after every earlier step has.
    pub setups: SlotSetups,
    /// In the order of the rows. Only a pooling model has any, and none of its rows needs logits.
    pub pooled: Vec<PooledRow>,
    /// In the order of the rows, for each chunk of a request that has images.
    pub images: Vec<RowImages>,
    /// The indices of the rows whose routed experts are wanted, ascending.
    pub routed: Vec<usize>,
    pub adapters: StepAdapters,
}

impl StepPlan {
    pub fn num_tokens(&self) -> u32 {
        self.rows.iter().map(|row| row.input.num_tokens()).sum()
    }

    pub fn num_logits(&self) -> u32 {
        self.rows.iter().map(Row::num_logits).sum()
    }
}

/// The tokens that one sequence feeds in a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub slot: SlotId,
    pub input: RowInput,
    /// One for each cache group, in order, or none when no page is new. With the pages that the slot
    /// already has, these cover every position that the row writes or attends to.
    pub tables: Vec<TableUpdate>,
    /// The default, unless the model has a recurrent state.
    pub state: StateUpdate,
    /// `score[i]` is a known token whose log-probability after the row's token `i` is wanted.
    pub score: Vec<TokenId>,
    /// Whether to choose the token that follows the row; it becomes the slot's pending token.
    /// The last token of a sampling row is not scored.
    pub sample: bool,
}

/// New entries for one of a slot's page tables. Entry `i` is the page of the positions from `16 * i`.
///
/// Take a row that starts at position `s`, and a group with a window of `w`. The entries before
/// `(s + 1 - w) / 16` must not be read: they were never set, or their pages now serve others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableUpdate {
    /// The index at which `pages` go. Entries from there on are replaced.
    pub first: u32,
    pub pages: Vec<PageId>,
}

impl Row {
    pub fn num_logits(&self) -> u32 {
        self.score.len() as u32 + self.num_picks()
    }

    /// How many tokens the sampler chooses for it.
    pub fn num_picks(&self) -> u32 {
        match &self.input {
            RowInput::Tree { tree, .. } => tree.len() as u32,
            _ => u32::from(self.sample),
        }
    }

    /// How many of its tokens may enter a stored state. The others count from the next row on.
    pub fn num_committed(&self) -> u32 {
        match &self.input {
            RowInput::Tree { .. } => 1,
            input => input.num_tokens() - self.state.uncommitted,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RowInput {
    /// Known tokens, each the child of the one before, from position `start`. The slot's pages hold
    /// the keys and values of every earlier position.
    Chunk { start: u32, tokens: Vec<TokenId> },
    /// The token that the slot sampled last, which the host may not have seen yet. The executor
    /// knows its position; the scheduler only knows that it is at most `position_max`.
    Pending { position_max: u32 },
    /// The pending token, at position `start`, and drafts. The row samples and scores nothing, and
    /// its pages have room for node `i` at `start + i`.
    ///
    /// A node is at position `start + depth`, and sees the cache, its ancestors and itself. Its pick
    /// is what a plain run would choose after that path. The executor [accepts](TokenTree::accept) a
    /// path, and leaves pages and slot as a plain run of that path would.
    Tree { start: u32, tree: TokenTree },
}

impl RowInput {
    pub fn num_tokens(&self) -> u32 {
        match self {
            Self::Chunk { tokens, .. } => tokens.len() as u32,
            Self::Pending { .. } => 1,
            Self::Tree { tree, .. } => tree.len() as u32,
        }
    }

    /// An upper bound on the position of the row's first token.
    pub fn start_max(&self) -> u32 {
        self.end_max() - self.num_tokens()
    }

    /// An upper bound on the sequence's length once the row has run.
    pub fn end_max(&self) -> u32 {
        match self {
            Self::Chunk { start, tokens } => start + tokens.len() as u32,
            Self::Pending { position_max } => position_max + 1,
            Self::Tree { start, tree } => start + tree.len() as u32,
        }
    }
}

/// The tokens that a sampling row, or one node of its tree, may choose from.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenMask {
    /// An index into the plan's rows.
    pub row: usize,
    /// The node whose pick it binds; zero for a row that is not a tree.
    pub node: u32,
    /// Bit `id % 32` of word `id / 32` allows token `id`; missing words allow nothing.
    pub allowed: Vec<u32>,
}

/// One entry for each row of the plan, in its order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepOutput {
    pub rows: Vec<RowOutput>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowOutput {
    /// One for each of the row's `score` tokens.
    pub scores: Vec<Logprobs>,
    /// Empty unless the row samples. For a tree, the picks along the accepted path.
    pub tokens: Vec<SampledToken>,
    /// For a tree, the pick at every node; otherwise empty.
    pub picks: Vec<TokenId>,
    /// Empty unless the plan has the row among its `pooled`.
    pub pooled: Vec<f32>,
    /// Empty unless the plan has the row among its `routed`. Otherwise as in
    /// [`RoutingShape`](crate::RoutingShape), for each token fed; of a tree, for the accepted path.
    pub routed_experts: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub id: TokenId,
    /// Present when the slot's settings ask for it.
    pub logprobs: Option<Logprobs>,
}

/// Finite log-probabilities, or what [`LogprobsMode`](crate::LogprobsMode) asks for in their place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first, and the lower id first among equals.
    pub top: Vec<(TokenId, f32)>,
}
