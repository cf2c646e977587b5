//! Attention: projects, norms and rotates each token's heads, and has them attend over the pages.

#[allow(unsafe_code)]
mod paged;

use std::{collections::BTreeMap, sync::Arc};

use baton_engine::DeviceError;
use baton_model::{Columns, HeadNorm, QueryScaling, Rope, Tensor};
use half::bf16;

use self::paged::{PagedAttention, Shape};
use super::{Layer, Norm, OutputProjection, Pass, Site, latent::Choices};
use crate::{KvDType, Machine, batch::Batch, linear::Matrix, math};

pub(super) struct Attention {
    shape: Shape,
    /// Gives a token's queries, and then its keys and values unless they are an earlier layer's.
    projection: Matrix,
    kv_role: KvRole,
    /// Those of each head of the queries, the keys and the values.
    norms: [Option<Norm>; 3],
    /// Norms over all heads, which a shard can apply only to gathered rows. Each has its first column
    /// in a row of the projection.
    whole_norms: Vec<(usize, Columns, Norm)>,
    rope: Option<Arc<Rope>>,
    query_scaling: Option<QueryScaling>,
    sinks: Option<Vec<f32>>,
    gate: Option<Matrix>,
    output: OutputProjection,
}

#[derive(Clone, Copy, PartialEq)]
enum KvRole {
    Private,
    /// Later layers read its keys and values too.
    Lender,
    Borrower,
}

/// What the attention layers of one pass compute once for all.
#[derive(Default)]
pub(crate) struct SharedByLayers {
    /// Each RoPE's table, with a row for each token.
    angles: Vec<(Arc<Rope>, Vec<f32>)>,
    /// The heads of each lender, by its cache layer. The pages alone would not do for a borrower,
    /// since the branches of a tree take turns in them.
    lent: BTreeMap<usize, Vec<f32>>,
    pub(super) choices: Choices,
}

impl Attention {
    pub fn new(
        machine: &mut Machine,
        whole: &baton_model::Attention,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let weights = &whole.part(site.shard);
        let &baton_model::Attention {
            heads, kv_heads, head_dim, scale, window, cache_layer, ..
        } = weights;
        let kv = weights.kv.as_ref();
        let readers = site.decoder.attentions().filter(|x| x.cache_layer == cache_layer).count();
        let (parts, kv_role) = match kv {
            None => (vec![&weights.q], KvRole::Borrower),
            Some(kv) => {
                let role = if readers > 1 { KvRole::Lender } else { KvRole::Private };
                (vec![&weights.q, &kv.k, kv.v.as_ref().unwrap_or(&kv.k)], role)
            }
        };
        let (mut whole_norms, queries) = (Vec::new(), heads * head_dim);
        let mut norm = |norm: Option<&HeadNorm>, first: usize, columns: Columns| match norm? {
            HeadNorm::EachHead(norm) => Some(Norm::new(norm, head_dim)),
            HeadNorm::AllHeads(norm) => {
                whole_norms.push((first, columns, Norm::new(norm, columns.total())));
                None
            }
        };
        let norms = [
            norm(weights.q_norm.as_ref(), 0, whole.columns()),
            norm(kv.and_then(|kv| kv.k_norm.as_ref()), queries, whole.kv_columns()),
            norm(
                kv.and_then(|kv| kv.v_norm.as_ref()),
                queries + kv_heads * head_dim,
                whole.kv_columns(),
            ),
        ];
        Ok(Self {
            shape: Shape { heads, kv_heads, head_dim, scale, window, cache_layer },
            projection: Matrix::stacked(machine, &parts)?,
            kv_role,
            norms,
            whole_norms,
            rope: weights.rope.clone(),
            query_scaling: weights.query_scaling,
            sinks: weights.sinks.as_ref().map(Tensor::to_f32),
            gate: weights.gate.as_ref().map(|gate| Matrix::new(machine, gate)).transpose()?,
            output: OutputProjection::new(machine, &whole.o, whole.columns(), site.shard)?,
        })
    }

    fn apply_whole_norms(&self, pass: &mut Pass, projected: &mut [f32]) -> Result<(), DeviceError> {
        let (mut values, stride) = (pass.scratch.take(), self.projection.outputs());
        for (first, columns, norm) in &self.whole_norms {
            let own = columns.part(pass.group.shards.shard);
            values.clear();
            values.extend(projected.chunks(stride).flat_map(|row| &row[*first..][..own.len()]));
            pass.group.all_gather(*columns, &mut values)?;
            norm.apply(pass.machine, &mut values);
            for (row, normed) in projected.chunks_mut(stride).zip(values.chunks(columns.total())) {
                row[*first..][..own.len()].copy_from_slice(&normed[own.clone()]);
            }
        }
        pass.scratch.give_back(values);
        Ok(())
    }

    /// Norms, rotates and scales what the projection gave.
    fn prepare(&self, pass: &mut Pass, projected: &mut [f32]) {
        let Shape { heads, head_dim, .. } = self.shape;
        let (isa, batch) = (pass.machine.isa, pass.batch);
        let angles =
            self.rope.as_ref().map(|x| (pass.attention.angles(x, batch), 2 * x.inv_freq.len()));
        let query_scales: Option<Vec<_>> =
            self.query_scaling.map(|scaling| batch.positions().map(|x| scaling.at(x)).collect());
        pass.machine.pool.for_rows(projected, self.projection.outputs(), |token, row| {
            let (queries, rest) = row.split_at_mut(heads * head_dim);
            let (keys, values) = rest.split_at_mut(rest.len() / 2);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (part, norm) in [&mut *queries, keys, values].into_iter().zip(&self.norms) {
                        if let Some(norm) = norm {
                            norm.apply_inline(part);
                        }
                    }
                    if let Some((angles, width)) = angles {
                        for part in [&mut *queries, keys] {
                            for head in part.chunks_exact_mut(head_dim) {
                                math::rotate(head, &angles[token * width..][..width]);
                            }
                        }
                    }
                    if let Some(scales) = &query_scales {
                        queries.iter_mut().for_each(|value| *value *= scales[token]);
                    }
                },
            );
        });
    }
}

impl Layer for Attention {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        _residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let (mut projected, mut attended) = (pass.scratch.take(), pass.scratch.take());
        pass.project(&self.projection, input, &mut projected);
        self.apply_whole_norms(pass, &mut projected)?;
        self.prepare(pass, &mut projected);

        let (cache_layer, lent) = (self.shape.cache_layer, &mut pass.attention.lent);
        if self.kv_role == KvRole::Lender {
            lent.insert(cache_layer, projected.clone());
        }
        let attention = PagedAttention {
            shape: self.shape,
            sinks: self.sinks.as_deref(),
            batch: pass.batch,
            queries: &projected,
            query_stride: self.projection.outputs(),
            qkv: if self.kv_role == KvRole::Borrower { &lent[&cache_layer] } else { &projected },
        };
        match pass.kv.dtype {
            KvDType::F32 => attention.run::<f32>(pass.machine, pass.kv, &mut attended),
            KvDType::Bf16 => attention.run::<bf16>(pass.machine, pass.kv, &mut attended),
        }
        if let Some(gate) = &self.gate {
            pass.project(gate, input, &mut projected);
            pass.machine.isa.vectorize(
                #[inline(always)]
                || attended.iter_mut().zip(&projected).for_each(|(x, &z)| *x *= math::sigmoid(z)),
            );
        }
        self.output.run(pass, &mut attended, out)?;
        pass.scratch.give_back(attended);
        pass.scratch.give_back(projected);
        Ok(())
    }
}

impl SharedByLayers {
    pub(super) fn angles(&mut self, rope: &Arc<Rope>, batch: &Batch) -> &[f32] {
        let known = self.angles.iter().position(|(other, _)| Arc::ptr_eq(rope, other));
        let index = known.unwrap_or_else(|| {
            let table = match &batch.images.mrope {
                None => batch.sequences.iter().flat_map(|x| rope.table(x.positions())).collect(),
                Some((mrope, coordinates)) => {
                    let width = 2 * rope.inv_freq.len();
                    let mut table = vec![0.0; coordinates.len() * width];
                    for (row, at) in table.chunks_exact_mut(width).zip(coordinates) {
                        rope.fill_row(row, |pair| at[mrope.axis(pair)]);
                    }
                    table
                }
            };
            self.angles.push((rope.clone(), table));
            self.angles.len() - 1
        });
        &self.angles[index].1
    }
}
