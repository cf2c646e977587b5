//! How ranks that have scheduled alone come to one descriptor.
//!
//! Each rank writes its [`Proposal`] into its own row of a table of zeros, the tables are summed,
//! and every rank calls [`agree`] on the sum.

use crate::{BatchExecutionDescriptor, BatchMode, BatchShape, DispatchTable, Placement};

/// The width of a rank's row in the table.
pub const PROPOSAL_WORDS: usize = 6;
/// [`Proposal::drafts`], in the word of the mode.
const DRAFTS_BIT: u64 = 1 << 8;

/// Names one agreement of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupStep {
    /// From 1, so that a row which nobody filled matches no epoch.
    pub epoch: u64,
    /// Agreements made earlier in this epoch.
    pub step: u64,
}

/// What one rank wants of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub at: GroupStep,
    /// With no tokens if the rank has nothing to run.
    pub shape: BatchShape,
    /// The mode that it would run in alone.
    pub mode: BatchMode,
    /// Whether it speculates, and so must have this step's tokens before it plans the next.
    pub drafts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Disagreement {
    #[error(
        "rank {rank} is at step {} of epoch {}, and this rank at step {} of epoch {}",
        theirs.step, theirs.epoch, ours.step, ours.epoch
    )]
    OutOfStep { rank: usize, theirs: GroupStep, ours: GroupStep },
    #[error("the proposal of rank {rank} is garbled")]
    Garbled { rank: usize },
}

impl Proposal {
    /// This rank's term of the sum.
    pub fn table(&self, placement: Placement) -> Vec<u64> {
        let mut rows = vec![[0; PROPOSAL_WORDS]; placement.size as usize];
        rows[placement.rank as usize] = self.encode();
        rows.into_flattened()
    }

    fn encode(&self) -> [u64; PROPOSAL_WORDS] {
        let BatchShape { num_tokens, num_reqs, uniform_token_count } = self.shape;
        let mode = match self.mode {
            BatchMode::Uniform => 1,
            BatchMode::Mixed => 2,
            BatchMode::Eager => 3,
        };
        let mode = if self.drafts { mode | DRAFTS_BIT } else { mode };
        let uniform = uniform_token_count.unwrap_or(0);
        [self.at.epoch, self.at.step, num_tokens.into(), num_reqs.into(), uniform.into(), mode]
    }

    fn decode(row: [u64; PROPOSAL_WORDS]) -> Option<Self> {
        let [epoch, step, tokens, reqs, uniform, mode] = row;
        let shape = BatchShape {
            num_tokens: tokens.try_into().ok()?,
            num_reqs: reqs.try_into().ok()?,
            uniform_token_count: Some(uniform.try_into().ok()?).filter(|&count| count > 0),
        };
        let drafts = mode & DRAFTS_BIT != 0;
        let mode = match mode & !DRAFTS_BIT {
            1 => BatchMode::Uniform,
            2 => BatchMode::Mixed,
            3 => BatchMode::Eager,
            _ => return None,
        };
        Some(Self { at: GroupStep { epoch, step }, shape, mode, drafts })
    }
}

/// The descriptor that every rank runs at `at`, or `None` if no rank has anything to run.
///
/// It is the one that a single step would get with the most tokens and the most requests of any
/// rank. Ranks with nothing to run have no say, since padding fits any descriptor.
pub fn agree(
    table: &[u64],
    at: GroupStep,
    graphs: &DispatchTable,
) -> Result<Option<BatchExecutionDescriptor>, Disagreement> {
    let (mut widest, mut eager) = (None::<BatchShape>, false);
    for (rank, &row) in table.as_chunks().0.iter().enumerate() {
        let proposal = Proposal::decode(row).ok_or(Disagreement::Garbled { rank })?;
        if proposal.at != at {
            return Err(Disagreement::OutOfStep { rank, theirs: proposal.at, ours: at });
        }
        if proposal.shape.num_tokens > 0 {
            widest = Some(widest.map_or(proposal.shape, |shape| cover(shape, proposal.shape)));
            eager |= proposal.mode == BatchMode::Eager;
        }
    }
    Ok(widest.map(|shape| match eager {
        true => BatchExecutionDescriptor::eager(shape),
        false => graphs.dispatch(shape),
    }))
}

/// Whether any rank speculates. Every rank then collects the agreed step before the next agreement.
pub fn any_drafts(table: &[u64]) -> bool {
    table.as_chunks().0.iter().filter_map(|&row| Proposal::decode(row)).any(|rank| rank.drafts)
}

fn cover(a: BatchShape, b: BatchShape) -> BatchShape {
    BatchShape {
        num_tokens: a.num_tokens.max(b.num_tokens),
        num_reqs: a.num_reqs.max(b.num_reqs),
        uniform_token_count: a.uniform_token_count.filter(|&a| Some(a) == b.uniform_token_count),
    }
}
