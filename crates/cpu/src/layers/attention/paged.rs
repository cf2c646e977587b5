//! Attention over paged keys and values. It is causal, except within some models' images.
//!
//! A query's scores are all computed before its softmax, and every sum runs in the order of the
//! positions. Positions that it may not see add exact zeros, so the queries that share its pass
//! over the pages, and so the chunk that it arrived in, leave no trace in its bits.

use std::{iter, ops::Range};

use baton_core::{PAGE_TOKENS, PageId};

use crate::{
    Machine,
    batch::{Batch, Sequence},
    kv::{KvCache, KvHead},
    math,
    page_table::PageTable,
    pool::Disjoint,
    simd::{Element, Isa, LANES, Rows, Sums},
};

/// Tokens whose queries share one pass over the pages.
const BLOCK_TOKENS: usize = 8;
/// The fewest multiplications worth handing to another thread.
const TASK_PRODUCTS_MIN: usize = 16 << 10;

/// As in [`baton_model::Attention`].
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<u32>,
    pub cache_layer: usize,
}

/// One layer's attention in one step. Norms and RoPE have been applied.
pub(super) struct PagedAttention<'a> {
    pub shape: Shape,
    /// One for each query head.
    pub sinks: Option<&'a [f32]>,
    pub batch: &'a Batch<'a>,
    /// For each token, `query_stride` values that start with its query heads.
    pub queries: &'a [f32],
    pub query_stride: usize,
    /// For each token its query heads, key heads and value heads, of which the first go unread.
    pub qkv: &'a [f32],
}

/// A few tokens of one sequence, with the query heads of one KV head.
struct Block<'a> {
    head: KvHead,
    /// Indices into the batch.
    tokens: Range<usize>,
    /// The position of the first of them.
    start: usize,
    /// The end of the positions that any of the tokens sees.
    end: usize,
    /// From the first page that any of the tokens sees to the last.
    pages: &'a [PageId],
    /// The position at which `pages` start.
    origin: usize,
}

/// One row for each token and query head of a block.
#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    weights: Vec<f32>,
    totals: Vec<f32>,
    sums: Vec<Sums>,
}

impl<'a> PagedAttention<'a> {
    /// Adds the batch's keys and values to `kv`; `out` becomes `[tokens, heads, head_dim]`.
    pub fn run<T: Element>(&self, machine: &mut Machine, kv: &mut KvCache, out: &mut Vec<f32>) {
        let Batch { tokens, sequences, forks, .. } = self.batch;
        out.resize(tokens.len() * self.shape.heads * self.shape.head_dim, 0.0);
        let is_forked = |index| forks.iter().any(|fork| fork.runs.contains(&index));
        let plain = sequences.iter().enumerate().filter(|&(index, _)| !is_forked(index));
        self.attend::<T>(machine, kv, plain.map(|(_, sequence)| sequence).collect(), out);

        // Branches take turns at their true positions, so each sees what a plain run would.
        let rounds = forks.iter().map(|fork| fork.runs.len()).max().unwrap_or(0);
        for round in 0..rounds {
            let mut runs = Vec::new();
            for fork in forks.iter().filter(|fork| round < fork.runs.len()) {
                let (root, run) =
                    (&sequences[fork.runs.start], &sequences[fork.runs.start + round]);
                let path = fork.tree.path_to((run.tokens.start - root.tokens.start) as u32);
                let path = path.iter().map(|&node| root.tokens.start + node as usize);
                self.append::<T>(kv, root, path);
                runs.push(run);
            }
            self.attend::<T>(machine, kv, runs, out);
        }
        // Until a path is accepted, the nodes lie side by side.
        for fork in forks {
            let root = &sequences[fork.runs.start];
            self.append::<T>(kv, root, (root.tokens.start..).take(fork.tree.len()));
        }
    }

    /// No two of `sequences` share a position.
    fn attend<T: Element>(
        &self,
        machine: &mut Machine,
        kv: &mut KvCache,
        sequences: Vec<&Sequence<'a>>,
        out: &mut [f32],
    ) {
        if sequences.is_empty() {
            return;
        }
        sequences.iter().for_each(|x| self.append::<T>(kv, x, x.tokens.clone()));
        let out = Disjoint::new(out);
        let group = kv.group_of(self.shape.cache_layer);
        let table = |sequence: &Sequence<'a>| &sequence.tables[group];
        let blocks: Vec<_> = sequences.iter().flat_map(|x| self.blocks(x, table(x))).collect();
        let pairs: usize =
            blocks.iter().map(|x| x.tokens.len() * x.pages.len() * PAGE_TOKENS).sum();
        let block_products = pairs * self.group() * self.shape.head_dim / blocks.len();
        let (isa, kv) = (machine.isa, &*kv);
        machine.pool.run(blocks.len(), TASK_PRODUCTS_MIN.div_ceil(block_products), |range| {
            let mut scratch = Scratch::default();
            for block in &blocks[range] {
                self.score::<T>(isa, kv, block, &mut scratch);
                self.soften(isa, block, &mut scratch);
                self.mix::<T>(isa, kv, block, &mut scratch, &out);
            }
        });
    }

    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// One of a token's heads in `qkv`.
    fn head(&self, token: usize, index: usize) -> &[f32] {
        let Shape { heads, kv_heads, head_dim, .. } = self.shape;
        &self.qkv[(token * (heads + 2 * kv_heads) + index) * head_dim..][..head_dim]
    }

    fn first_visible(&self, position: usize) -> usize {
        let window = self.shape.window;
        window.map_or(0, |window| (position + 1).saturating_sub(window as usize))
    }

    fn visible_end(&self, token: usize, position: usize) -> usize {
        self.batch.images.visible_end(token, position, self.shape.window.is_some())
    }

    /// Stores the keys and values of the batch's `tokens` from the start of `sequence`.
    fn append<T: Element>(
        &self,
        kv: &mut KvCache,
        sequence: &Sequence,
        tokens: impl Iterator<Item = usize>,
    ) {
        let Shape { heads, kv_heads, .. } = self.shape;
        let table = &sequence.tables[kv.group_of(self.shape.cache_layer)];
        for (position, token) in (sequence.start..).zip(tokens) {
            let page = table.page_of(position);
            for head in 0..kv_heads {
                let key = self.head(token, heads + head);
                let value = self.head(token, heads + kv_heads + head);
                let head = KvHead { layer: self.shape.cache_layer, head };
                kv.write::<T>(page, head, position % PAGE_TOKENS, key, value);
            }
        }
    }

    fn blocks(&self, sequence: &Sequence, table: &'a PageTable) -> impl Iterator<Item = Block<'a>> {
        let offsets = (0..sequence.tokens.len()).step_by(BLOCK_TOKENS);
        (0..self.shape.kv_heads).flat_map(move |head| {
            offsets.clone().map(move |offset| {
                let count = BLOCK_TOKENS.min(sequence.tokens.len() - offset);
                let (token, position) = (sequence.tokens.start + offset, sequence.start + offset);
                let first_page = self.first_visible(position) / PAGE_TOKENS;
                let end = self.visible_end(token + count - 1, position + count - 1);
                Block {
                    head: KvHead { layer: self.shape.cache_layer, head },
                    tokens: token..token + count,
                    start: position,
                    end,
                    pages: table.entries(first_page..end.div_ceil(PAGE_TOKENS)),
                    origin: first_page * PAGE_TOKENS,
                }
            })
        })
    }

    /// Fills `weights` with each query's product with every key of the pages, written or not.
    fn score<T: Element>(&self, isa: Isa, kv: &KvCache, block: &Block, scratch: &mut Scratch) {
        let Scratch { queries, weights, sums, .. } = scratch;
        let group = self.group();
        let width = group * self.shape.head_dim;
        queries.clear();
        for token in block.tokens.clone() {
            let start = token * self.query_stride + block.head.head * width;
            queries.extend_from_slice(&self.queries[start..][..width]);
        }
        sums.resize(block.tokens.len() * group, Sums::default());
        weights.resize(sums.len() * block.stride(), 0.0);
        let queries = Rows { values: queries, stride: self.shape.head_dim };
        for (index, pages) in block.pages.chunks(2).enumerate() {
            let keys =
                [pages[0], pages[pages.len() - 1]].map(|page| kv.keys::<T>(page, block.head));
            isa.product(queries, iter::once(keys), sums);
            for (row, sums) in weights.chunks_exact_mut(block.stride()).zip(&*sums) {
                row[index * 2 * LANES..][..2 * LANES].copy_from_slice(sums.as_flattened());
            }
        }
    }

    /// Turns scores into weights, zero where a query may not look, and adds up each row with the
    /// weight of its sink.
    fn soften(&self, isa: Isa, block: &Block, Scratch { weights, totals, .. }: &mut Scratch) {
        let (scale, group) = (self.shape.scale, self.group());
        totals.clear();
        for (index, row) in weights.chunks_exact_mut(block.stride()).enumerate() {
            let position = block.start + index / group;
            let end = self.visible_end(block.tokens.start + index / group, position);
            let sink = self.sinks.map(|sinks| sinks[block.head.head * group + index % group]);
            row[..self.first_visible(position) - block.origin].fill(f32::NEG_INFINITY);
            row[end - block.origin..].fill(f32::NEG_INFINITY);
            totals.push(isa.vectorize(
                #[inline(always)]
                move || {
                    let max = math::max(row);
                    for score in row.iter_mut() {
                        *score = math::exp((*score - max) * scale);
                    }
                    let total = math::sum(row, |weight| weight);
                    sink.map_or(total, |sink| total + math::exp(sink - max * scale))
                },
            ));
        }
    }

    /// Writes each query's weighted mean of the values. It stops at the block's end,
    /// since what lies beyond may be NaN, which a zero weight would not hide.
    fn mix<T: Element>(
        &self,
        isa: Isa,
        kv: &KvCache,
        block: &Block,
        Scratch { weights, totals, sums, .. }: &mut Scratch,
        out: &Disjoint<f32>,
    ) {
        let Shape { heads, head_dim, .. } = self.shape;
        let group = self.group();
        let written = block.end - block.origin;
        for dim in (0..head_dim).step_by(2 * LANES) {
            let width = (2 * LANES).min(head_dim - dim);
            let panels = [dim / LANES, (dim + width - 1) / LANES];
            let segments = block.pages.iter().enumerate().map(|(index, &page)| {
                let tokens = PAGE_TOKENS.min(written - index * PAGE_TOKENS);
                let values = |panel| &kv.values::<T>(page, block.head, panel)[..tokens];
                [values(panels[0]), values(panels[1])]
            });
            isa.product(Rows { values: weights, stride: block.stride() }, segments, sums);
            for (row, (sums, total)) in sums.iter().zip(&*totals).enumerate() {
                let token = block.tokens.start + row / group;
                let head = block.head.head * group + row % group;
                // SAFETY: each query head of each token belongs to one block.
                let out = unsafe { out.part((token * heads + head) * head_dim + dim, width) };
                for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
                    *out = sum / total;
                }
            }
        }
    }
}

impl Block<'_> {
    /// The length of a row of weights: whole pairs of pages.
    fn stride(&self) -> usize {
        self.pages.len().next_multiple_of(2) * PAGE_TOKENS
    }
}
