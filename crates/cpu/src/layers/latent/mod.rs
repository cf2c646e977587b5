//! Latent attention, with the projections of keys and values absorbed into queries and outputs.

mod attend;
mod context;
mod indexer;
mod per_head;

use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::{KeyChoice, Linear, Origin, Pairing, Rope, Tensor, Weight};

pub(super) use self::indexer::Choices;
use self::{attend::Shape, context::Context, indexer::Indexer, per_head::PerHead};
use super::{Layer, Norm, OutputProjection, Pass, Site};
use crate::{Machine, linear::Matrix, math};

pub(super) struct Latent {
    shape: Shape,
    nope_dim: usize,
    rope: Arc<Rope>,
    pairing: Pairing,
    q_down: Option<(Matrix, Norm)>,
    q: Matrix,
    kv_down: Matrix,
    kv_norm: Norm,
    /// Takes the part of a query that does not turn to the latent's space.
    absorb: PerHead,
    /// Takes a mix of latents to a head's value.
    expand: PerHead,
    output: OutputProjection,
    indexer: Option<Indexer>,
}

impl Latent {
    pub fn new(
        machine: &mut Machine,
        whole: &baton_model::Latent,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let weights = &whole.part(site.shard);
        let &baton_model::Latent { heads, latent_dim, scale, cache_layer, .. } = weights;
        let q_down = weights.q_down.as_ref().map(|down| {
            Ok((Matrix::new(machine, &down.linear)?, Norm::new(&down.norm, down.linear.outputs())))
        });
        let indexer = match &weights.keys {
            KeyChoice::Indexed(indexer) => {
                Some(Indexer::new(machine, indexer, site.decoder.index_cache_layer(weights))?)
            }
            KeyChoice::All | KeyChoice::Reused => None,
        };
        Ok(Self {
            shape: Shape { heads, latent_dim, entry_dim: weights.entry_dim(), scale, cache_layer },
            nope_dim: weights.nope_dim,
            rope: weights.rope.clone(),
            pairing: weights.pairing,
            q_down: q_down.transpose()?,
            q: Matrix::new(machine, &weights.q)?,
            kv_down: Matrix::new(machine, &weights.kv_down)?,
            kv_norm: Norm::new(&weights.kv_norm, latent_dim),
            absorb: PerHead::new(machine, (0..heads).map(|x| transposed(&weights.key_up(x))))?,
            expand: PerHead::new(machine, (0..heads).map(|x| weights.value_up(x)))?,
            output: OutputProjection::new(machine, &whole.o, whole.columns(), site.shard)?,
            indexer,
        })
    }

    /// Adds the tokens' entries to the cache.
    fn store(&self, pass: &mut Pass, contexts: &[Context], input: &[f32]) {
        let Shape { latent_dim, entry_dim, cache_layer, .. } = self.shape;
        let mut entries = pass.scratch.take();
        pass.project(&self.kv_down, input, &mut entries);
        let angles = pass.attention.angles(&self.rope, pass.batch).chunks(entry_dim - latent_dim);
        for ((entry, angles), context) in entries.chunks_mut(entry_dim).zip(angles).zip(contexts) {
            let (latent, key) = entry.split_at_mut(latent_dim);
            self.kv_norm.apply_inline(latent);
            rotate(key, angles, self.pairing);
            context.write(pass.kv, cache_layer, entry);
        }
        pass.scratch.give_back(entries);
    }

    /// Makes `queries` a row as long as an entry for each token and head.
    fn project_queries(&self, pass: &mut Pass, input: &[f32], queries: &mut Vec<f32>) {
        let Shape { heads, latent_dim, entry_dim, .. } = self.shape;
        let rope_dim = entry_dim - latent_dim;
        let head_dim = self.nope_dim + rope_dim;
        let mut projected = pass.scratch.take();
        pass.project(&self.q, input, &mut projected);
        self.absorb.apply(pass, &projected, head_dim, queries, entry_dim);
        let angles = pass.attention.angles(&self.rope, pass.batch);
        let rows = queries.chunks_mut(entry_dim).zip(projected.chunks(head_dim));
        for (row, (query, projected)) in rows.enumerate() {
            let turning = &mut query[latent_dim..];
            turning.copy_from_slice(&projected[self.nope_dim..]);
            rotate(turning, &angles[row / heads * rope_dim..][..rope_dim], self.pairing);
        }
        pass.scratch.give_back(projected);
    }
}

impl Layer for Latent {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        _residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let contexts = Context::of_each_token(pass.batch);
        self.store(pass, &contexts, input);

        let [mut narrow, mut queries, mut mixes] = [(); 3].map(|()| pass.scratch.take());
        let mut query_input = input;
        if let Some((down, norm)) = &self.q_down {
            pass.project(down, input, &mut narrow);
            norm.apply(pass.machine, &mut narrow);
            query_input = &narrow;
        }
        if let Some(indexer) = &self.indexer {
            pass.attention.choices =
                indexer.choose(pass, &contexts, &self.rope, input, query_input);
        }
        self.project_queries(pass, query_input, &mut queries);
        attend::run(pass, self.shape, &contexts, &queries, &mut mixes);

        let values = &mut queries;
        self.expand.apply(pass, &mixes, self.shape.latent_dim, values, self.expand.outputs());
        self.output.run(pass, values, out)?;
        [narrow, queries, mixes].into_iter().for_each(|buffer| pass.scratch.give_back(buffer));
        Ok(())
    }
}

/// Turns as much of `head` as a row of the RoPE table covers.
fn rotate(head: &mut [f32], angles: &[f32], pairing: Pairing) {
    match pairing {
        Pairing::Halves => math::rotate(head, angles),
        Pairing::Interleaved => {
            let (cos, sin) = angles.split_at(angles.len() / 2);
            for (([a, b], cos), sin) in head.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}

/// FP8 is widened to bf16, as in every other matrix.
fn transposed(linear: &Linear) -> Linear {
    let values = match &linear.weight {
        Weight::Fp8(_) => linear.weight.to_bf16().into_iter().map(f32::from).collect(),
        weight => weight.to_f32(),
    };
    let (rows, columns) = (linear.outputs(), linear.inputs());
    let turned: Vec<_> = (0..values.len()).map(|x| values[x % rows * columns + x / rows]).collect();
    let origin = linear.origin.as_ref().map(Origin::transposed);
    Linear { origin, ..Tensor::from_f32(&turned, &[columns, rows]).into() }
}
