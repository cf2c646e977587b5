//! Which graphs to capture, and which one a step runs in.

use crate::{BatchExecutionDescriptor, BatchMode, StepPlan};

/// Beyond this a step's kernels run long enough to hide their launches, so a graph gains nothing.
pub const MIXED_GRAPH_TOKENS_MAX: u32 = 512;
/// So a step is padded to a larger mixed graph by less than this.
const LARGE_PADDING_MAX: u32 = 32;
/// Prompts beside decodes fill steps to multiples of this.
const STAIR_TOKENS: u32 = 128;
/// Those sizes get a second graph for this many rows, whose head is bound by its weights alone.
const FEW_ROWS: u32 = 64;

/// Graphs for every decode step, and for other steps of up to [`MIXED_GRAPH_TOKENS_MAX`] tokens.
pub fn capture_list(
    max_num_seqs: u32,
    max_num_batched_tokens: u32,
) -> Vec<BatchExecutionDescriptor> {
    let decode_sizes = [1, 2, 4].into_iter().chain((8..128).step_by(8)).chain(sizes_from(128));
    let decode = up_to(decode_sizes, max_num_seqs).map(|rows| BatchExecutionDescriptor {
        mode: BatchMode::Uniform,
        num_tokens: rows,
        num_reqs: rows,
        uniform_token_count: Some(1),
    });
    let mixed_max = max_num_batched_tokens.min(MIXED_GRAPH_TOKENS_MAX);
    let any_rows = up_to(sizes_from(16), mixed_max).map(|size| (size, size.min(max_num_seqs)));
    let filled = (STAIR_TOKENS..=mixed_max).step_by(STAIR_TOKENS as usize);
    let few_rows = filled.filter(|_| FEW_ROWS < max_num_seqs).map(|size| (size, FEW_ROWS));
    let mixed = any_rows.chain(few_rows).map(|(num_tokens, num_reqs)| BatchExecutionDescriptor {
        mode: BatchMode::Mixed,
        num_tokens,
        num_reqs,
        uniform_token_count: None,
    });
    decode.chain(mixed).collect()
}

/// [`capture_list`], and graphs in which every token needs logits: for one tree of `row_tokens`
/// tokens, for `logits_max` tokens, and sparsely in between.
pub fn capture_list_with_trees(
    max_num_seqs: u32,
    max_num_batched_tokens: u32,
    row_tokens: u32,
    logits_max: u32,
) -> Vec<BatchExecutionDescriptor> {
    let mut graphs = capture_list(max_num_seqs, max_num_batched_tokens);
    let sparse = (16..128).step_by(16).chain((128..256).step_by(32));
    let sparse = sparse.chain((256..=MIXED_GRAPH_TOKENS_MAX).step_by(64));
    for size in [row_tokens, 8, logits_max].into_iter().chain(sparse) {
        let graph = BatchExecutionDescriptor {
            mode: BatchMode::Mixed,
            num_tokens: size,
            num_reqs: size,
            uniform_token_count: None,
        };
        if size <= logits_max && !graphs.contains(&graph) {
            graphs.push(graph);
        }
    }
    graphs
}

/// By 16 up to 256, then by 32.
fn sizes_from(first: u32) -> impl Iterator<Item = u32> {
    (first..256).step_by(16).chain((256..=u32::MAX).step_by(32))
}

fn up_to(sizes: impl Iterator<Item = u32>, max: u32) -> impl Iterator<Item = u32> {
    sizes.take_while(move |&size| size < max).chain([max])
}

/// A step's size before padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchShape {
    pub num_tokens: u32,
    /// The rows, or the positions that need logits if those are more.
    pub num_reqs: u32,
    /// Present when every row has this many tokens.
    pub uniform_token_count: Option<u32>,
}

impl StepPlan {
    pub fn shape(&self) -> BatchShape {
        let mut counts = self.rows.iter().map(|row| row.input.num_tokens());
        BatchShape {
            num_tokens: self.num_tokens(),
            num_reqs: self.num_logits().max(self.rows.len() as u32),
            uniform_token_count: counts.next().filter(|&first| counts.all(|count| count == first)),
        }
    }
}

impl BatchExecutionDescriptor {
    /// Runs `shape` with no graph and no padding.
    pub fn eager(shape: BatchShape) -> Self {
        Self {
            mode: BatchMode::Eager,
            num_tokens: shape.num_tokens,
            num_reqs: shape.num_reqs,
            uniform_token_count: None,
        }
    }

    /// Whether `shape` can be padded to this. A step with no rows fits any descriptor.
    pub fn fits(&self, shape: BatchShape) -> bool {
        shape.num_tokens <= self.num_tokens
            && shape.num_reqs <= self.num_reqs
            && (self.uniform_token_count.is_none()
                || shape.num_tokens == 0
                || self.uniform_token_count == shape.uniform_token_count)
    }
}

/// Finds the smallest captured descriptor that fits a step.
#[derive(Clone, Debug)]
pub struct DispatchTable {
    /// Smallest first, and uniform before mixed among equals.
    captured: Vec<BatchExecutionDescriptor>,
    /// For each number of tokens, the index of the first descriptor with at least as many.
    first_candidate: Vec<usize>,
}

impl DispatchTable {
    pub fn new(mut captured: Vec<BatchExecutionDescriptor>) -> Self {
        captured.sort_by_key(|graph| {
            (graph.num_tokens, graph.mode != BatchMode::Uniform, graph.num_reqs)
        });
        let largest = captured.last().map_or(0, |graph| graph.num_tokens);
        let first_candidate = (0..=largest)
            .map(|tokens| captured.partition_point(|graph| graph.num_tokens < tokens))
            .collect();
        Self { captured, first_candidate }
    }

    pub fn captured(&self) -> &[BatchExecutionDescriptor] {
        &self.captured
    }

    /// Falls back to larger graphs, and only then to an eager step.
    pub fn dispatch(&self, shape: BatchShape) -> BatchExecutionDescriptor {
        let candidates = match self.first_candidate.get(shape.num_tokens as usize) {
            Some(&first) if shape.num_tokens > 0 => &self.captured[first..],
            _ => &[],
        };
        let is_wasteful = |graph: &BatchExecutionDescriptor| {
            graph.mode == BatchMode::Mixed
                && graph.num_tokens > MIXED_GRAPH_TOKENS_MAX
                && graph.num_tokens - shape.num_tokens >= LARGE_PADDING_MAX
        };
        let graph = candidates.iter().copied().find(|x| x.fits(shape) && !is_wasteful(x));
        graph.unwrap_or(BatchExecutionDescriptor::eager(shape))
    }
}
