//! Attention of every head to the same cache entries.
//!
//! Each token is computed on its own, and every sum runs in the order of the positions, so the rest
//! of the batch leaves no trace in its bits.

use std::iter;

use super::context::{Context, ScoreScratch, TILE_ROWS};
use crate::{
    kv::KvCache,
    layers::Pass,
    math,
    simd::{Isa, LANES, Lanes, Rows, Sums},
};

/// As in [`baton_model::Latent`].
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub heads: usize,
    pub latent_dim: usize,
    pub entry_dim: usize,
    pub scale: f32,
    pub cache_layer: usize,
}

/// `queries` is `[tokens, heads, entry_dim]`, and `out` becomes `[tokens, heads, latent_dim]`.
pub(super) fn run(
    pass: &mut Pass,
    shape: Shape,
    contexts: &[Context],
    queries: &[f32],
    out: &mut Vec<f32>,
) {
    let Shape { heads, latent_dim, entry_dim, scale, cache_layer } = shape;
    let (isa, kv, choices) = (pass.machine.isa, &*pass.kv, &pass.attention.choices);
    out.resize(contexts.len() * heads * latent_dim, 0.0);
    pass.machine.pool.for_rows_with_grain(out, heads * latent_dim, 1, |token, out| {
        let context = &contexts[token];
        let positions = choices.of(token, context);
        let values = &queries[token * heads * entry_dim..][..heads * entry_dim];
        let (queries, mut weights) = (Rows { values, stride: entry_dim }, Vec::new());
        let scratch = &mut ScoreScratch::default();
        context.score((isa, kv, cache_layer), queries, &positions, scratch, &mut weights);
        let totals: Vec<_> =
            weights.chunks_mut(positions.len()).map(|row| soften(isa, row, scale)).collect();
        let sums = mix(isa, kv, shape, context, &positions, &weights);
        for (head, (out, total)) in out.chunks_mut(latent_dim).zip(totals).enumerate() {
            let sums = sums[head..].iter().step_by(heads).flat_map(|sums| sums.as_flattened());
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
        }
    });
}

/// Turns scores into weights, and returns their sum.
fn soften(isa: Isa, row: &mut [f32], scale: f32) -> f32 {
    isa.vectorize(
        #[inline(always)]
        move || {
            let max = math::max(row);
            for score in row.iter_mut() {
                *score = math::exp((*score - max) * scale);
            }
            math::sum(row, |weight| weight)
        },
    )
}

/// For each 32 dimensions of a latent, each head's weighted sum.
fn mix(
    isa: Isa,
    kv: &KvCache,
    Shape { heads, latent_dim, cache_layer, .. }: Shape,
    context: &Context,
    positions: &[u32],
    weights: &[f32],
) -> Vec<Sums> {
    let pairs = latent_dim.div_ceil(2 * LANES);
    let mut sums = vec![Sums::default(); pairs * heads];
    let mut latent: Vec<Lanes<f32>> = vec![[0.0; LANES]; 2 * pairs];
    let mut panels = vec![[[0.0; LANES]; TILE_ROWS]; 2 * pairs];
    for (first, tile) in (0..).step_by(TILE_ROWS).zip(positions.chunks(TILE_ROWS)) {
        for (row, &position) in tile.iter().enumerate() {
            context.read(kv, cache_layer, position, &mut latent.as_flattened_mut()[..latent_dim]);
            panels.iter_mut().zip(&latent).for_each(|(panel, lanes)| panel[row] = *lanes);
        }
        let weights = Rows { values: &weights[first..], stride: positions.len() };
        for (pair, sums) in panels.chunks(2).zip(sums.chunks_mut(heads)) {
            let segment = [&pair[0][..tile.len()], &pair[1][..tile.len()]];
            isa.add_product(weights, iter::once(segment), sums);
        }
    }
    sums
}
