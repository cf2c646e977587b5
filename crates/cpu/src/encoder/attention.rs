//! Attention in which each token sees all tokens of its input.
//!
//! Every sum runs over one input's tokens in their order, so the other inputs of a batch leave no
//! trace in its bits.

use std::{iter, ops::Range};

use crate::{
    Machine, math,
    pool::Disjoint,
    simd::{LANES, Lanes, Rows, Sums},
};

/// Queries whose scores are held at once. They are whole tiles on every instruction set.
const BLOCK_QUERIES: usize = 24;
/// The outputs of one call of the product kernel.
const PAIR: usize = 2 * LANES;

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub count: usize,
    pub dim: usize,
    pub scale: f32,
}

/// One head's keys and values for one input, as panels for the product kernel, padded with zeros.
#[derive(Default)]
struct Panels {
    /// `[tokens / 16, dim]`, with a lane for each token.
    keys: Vec<Lanes<f32>>,
    /// `[dim / 16, tokens]`, with a lane for each dimension.
    values: Vec<Lanes<f32>>,
}

impl Heads {
    /// `qkv` has each token's queries, keys and values. `out` becomes `[tokens, heads, dim]`.
    pub fn attend(
        self,
        machine: &mut Machine,
        qkv: &[f32],
        inputs: &[Range<usize>],
        out: &mut Vec<f32>,
    ) {
        let Self { count, dim, scale } = self;
        let (width, isa) = (count * dim, machine.isa);
        out.resize(qkv.len() / 3, 0.0);
        let out = Disjoint::new(out);
        machine.pool.run(inputs.len() * count, 1, |items| {
            let (mut panels, mut weights) = (Panels::default(), Vec::new());
            let (mut sums, mut totals) = ([Sums::default(); BLOCK_QUERIES], [0.0; BLOCK_QUERIES]);
            for item in items {
                let (input, column) = (&inputs[item / count], item % count * dim);
                let (tokens, stride) = (input.len(), input.len().next_multiple_of(PAIR));
                let from = |token: usize| &qkv[token * 3 * width + column..];
                panels.fill(input.clone().map(|token| &from(token)[width..]), width, dim);
                weights.resize(BLOCK_QUERIES * stride, 0.0);
                for first in input.clone().step_by(BLOCK_QUERIES) {
                    let sums = &mut sums[..BLOCK_QUERIES.min(input.end - first)];
                    let queries = Rows { values: from(first), stride: 3 * width };
                    for (index, keys) in panels.keys.chunks_exact(2 * dim).enumerate() {
                        isa.product(queries, iter::once([&keys[..dim], &keys[dim..]]), sums);
                        for (row, sums) in weights.chunks_exact_mut(stride).zip(&*sums) {
                            row[index * PAIR..][..PAIR].copy_from_slice(sums.as_flattened());
                        }
                    }
                    for (row, total) in weights.chunks_mut(stride).zip(&mut totals[..sums.len()]) {
                        *total = isa.vectorize(
                            #[inline(always)]
                            || soften(&mut row[..tokens], scale),
                        );
                    }
                    for (index, values) in panels.values.chunks_exact(2 * tokens).enumerate() {
                        let values = iter::once([&values[..tokens], &values[tokens..]]);
                        isa.product(Rows { values: &weights, stride }, values, sums);
                        let (start, len) = (column + index * PAIR, PAIR.min(dim - index * PAIR));
                        for (token, (sums, total)) in (first..).zip(sums.iter().zip(totals)) {
                            // SAFETY: each head of each token belongs to one item.
                            let out = unsafe { out.part(token * width + start, len) };
                            out.iter_mut()
                                .zip(sums.as_flattened())
                                .for_each(|(x, sum)| *x = sum / total);
                        }
                    }
                }
            }
        });
    }
}

impl Panels {
    /// Each of `rows` starts with a token's key, and has its value `width` further on.
    fn fill<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = &'a [f32]>,
        width: usize,
        dim: usize,
    ) {
        let (Self { keys, values }, tokens) = (self, rows.len());
        keys.clear();
        keys.resize(2 * tokens.div_ceil(PAIR) * dim, [0.0; LANES]);
        values.clear();
        values.resize(2 * dim.div_ceil(PAIR) * tokens, [0.0; LANES]);
        for (token, row) in rows.enumerate() {
            for (lanes, &x) in keys[token / LANES * dim..].iter_mut().zip(&row[..dim]) {
                lanes[token % LANES] = x;
            }
            for (panel, part) in row[width..][..dim].chunks(LANES).enumerate() {
                values[panel * tokens + token][..part.len()].copy_from_slice(part);
            }
        }
    }
}

/// Turns scores into weights, and returns their sum.
#[inline(always)]
fn soften(scores: &mut [f32], scale: f32) -> f32 {
    let max = math::max(scores);
    for score in scores.iter_mut() {
        *score = math::exp((*score - max) * scale);
    }
    math::sum(scores, |weight| weight)
}
