//! Chooses the positions that each token of sparse attention attends to.

use std::{borrow::Cow, sync::Arc};

use baton_engine::DeviceError;
use baton_model::{Pairing, Rope};

use super::{
    context::{Context, ScoreScratch},
    rotate,
};
use crate::{
    Machine,
    layers::{LayerNorm, Pass},
    linear::Matrix,
    simd::Rows,
};

/// As in [`baton_model::Indexer`].
pub(super) struct Indexer {
    heads: usize,
    head_dim: usize,
    top_k: usize,
    pairing: Pairing,
    q: Matrix,
    k: Matrix,
    norm: LayerNorm,
    weights: Matrix,
    cache_layer: usize,
}

/// For each token, the positions that the last indexer chose. It is empty if attention is dense.
#[derive(Default)]
pub(crate) struct Choices(Vec<Vec<u32>>);

impl Choices {
    /// They ascend.
    pub(super) fn of(&self, token: usize, context: &Context) -> Cow<'_, [u32]> {
        self.0.get(token).map_or_else(|| (0..context.len() as u32).collect(), Cow::from)
    }
}

impl Indexer {
    pub fn new(
        machine: &mut Machine,
        weights: &baton_model::Indexer,
        cache_layer: usize,
    ) -> Result<Self, DeviceError> {
        let &baton_model::Indexer { heads, head_dim, top_k, pairing, .. } = weights;
        Ok(Self {
            heads,
            head_dim,
            top_k,
            pairing,
            q: Matrix::new(machine, &weights.q)?,
            k: Matrix::new(machine, &weights.k)?,
            norm: LayerNorm::new(&weights.k_norm),
            weights: Matrix::new(machine, &weights.weights)?,
            cache_layer,
        })
    }

    /// Also adds the tokens' keys to the cache.
    pub fn choose(
        &self,
        pass: &mut Pass,
        contexts: &[Context],
        rope: &Arc<Rope>,
        input: &[f32],
        query_input: &[f32],
    ) -> Choices {
        let &Self { heads, head_dim, top_k, cache_layer, .. } = self;
        let [mut queries, mut keys, mut weights] = [(); 3].map(|()| pass.scratch.take());
        pass.project(&self.q, query_input, &mut queries);
        pass.project(&self.k, input, &mut keys);
        pass.project(&self.weights, input, &mut weights);
        let angles = pass.attention.angles(rope, pass.batch).chunks(2 * rope.inv_freq.len());
        let tokens = queries.chunks_mut(heads * head_dim).zip(keys.chunks_mut(head_dim));
        for (((queries, key), angles), context) in tokens.zip(angles).zip(contexts) {
            queries.chunks_mut(head_dim).for_each(|query| rotate(query, angles, self.pairing));
            self.norm.apply_to_row(key);
            rotate(key, angles, self.pairing);
            context.write(pass.kv, cache_layer, key);
        }

        let source = (pass.machine.isa, &*pass.kv, cache_layer);
        let mut choices = vec![Vec::new(); contexts.len()];
        pass.machine.pool.for_rows_with_grain(&mut choices, 1, 1, |token, choice| {
            let context = &contexts[token];
            let mut positions: Vec<_> = (0..context.len() as u32).collect();
            if positions.len() > top_k {
                let values = &queries[token * heads * head_dim..][..heads * head_dim];
                let (queries, mut products) = (Rows { values, stride: head_dim }, Vec::new());
                let scratch = &mut ScoreScratch::default();
                context.score(source, queries, &positions, scratch, &mut products);
                let mut scores = vec![0.0; positions.len()];
                for (products, weight) in
                    products.chunks(scores.len()).zip(&weights[token * heads..])
                {
                    scores.iter_mut().zip(products).for_each(|(x, y)| *x += weight * y.max(0.0));
                }
                keep_best(&mut positions, &scores, top_k);
            }
            choice[0] = positions;
        });
        [queries, keys, weights].into_iter().for_each(|buffer| pass.scratch.give_back(buffer));
        Choices(choices)
    }
}

/// Keeps the `top_k` of more positions that have the highest scores, the earlier first among equals.
fn keep_best(positions: &mut Vec<u32>, scores: &[f32], top_k: usize) {
    // Adding a zero turns -0 into 0.
    let score = |position: &u32| scores[*position as usize] + 0.0;
    positions.select_nth_unstable_by(top_k, |a, b| score(b).total_cmp(&score(a)).then(a.cmp(b)));
    positions.truncate(top_k);
    positions.shrink_to_fit();
    positions.sort_unstable();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(scores: &[f32], want: &[u32]) {
        let mut positions = (0..scores.len() as u32).collect();
        keep_best(&mut positions, scores, want.len());
        assert_eq!(positions, want);
    }

    #[test]
    fn the_best_positions_are_kept_in_order_and_the_earlier_among_equals() {
        check(&[1.0, 4.0, -2.0, 3.0, 5.0], &[1, 3, 4]);
        check(&[2.0, 1.0, 2.0, 3.0, 2.0], &[0, 2, 3]);
        check(&[-1.0, -0.0, 0.0, 0.0], &[1, 2]);
        check(&[7.0; 100], &[0, 1, 2]);
        check(&[f32::NAN; 4], &[0, 1]);
    }
}
