//! Launches `rope_append.cu`, which turns a layer's projections into queries and stored keys and values.

use std::{array, sync::Arc};

use baton_model::{self as model, Columns, HeadNorm, QueryScaling, Rope};

use super::{HeadShape, StoredLayer};
use crate::{
    collective::PartialRows,
    error::Result,
    layers::{Builder, Norm, Pass, embedding::Positions},
    linear::Linear,
    runtime::{
        Address, Buffer, Kernel, Launch, Region, Source,
        kernels::{mean_squares, rope_append},
    },
};

/// `projections` counts those of Q, K and V that the layer has, and `pairs` the dimensions that RoPE
/// turns, by twos.
pub fn source(shape: HeadShape, projections: usize, pairs: usize) -> Source {
    shape.source(rope_append::FILE).with("PROJECTIONS", projections).with("PAIRS", pairs)
}

/// The norm of the queries, the keys or the values.
struct PartNorm {
    norm: Norm,
    /// For a norm that spans all heads.
    whole: Option<WholeNorm>,
}

struct WholeNorm {
    first_column: usize,
    width: usize,
    /// On a shard, the columns of all heads, and where they are gathered.
    gathered: Option<(Columns, Region)>,
    /// For all heads.
    bias: Option<Buffer>,
    mean_squares: Region,
    kernel: Kernel,
}

pub struct Append {
    stored: StoredLayer,
    /// Of queries, keys and values.
    norms: [Option<PartNorm>; 3],
    rope: Option<Arc<Rope>>,
    query_scaling: Option<QueryScaling>,
    positions: Positions,
    threads_per_token: usize,
    kernel: Kernel,
}

impl WholeNorm {
    /// Finds each token's mean square. Rows of `projected` are `stride` apart.
    fn run(&self, pass: &Pass, projected: Address, mut stride: usize) -> Result<()> {
        let mut x = projected.offset(2 * self.first_column);
        if let Some((columns, whole)) = &self.gathered {
            let partial = pass.partial_rows(x, *columns, whole.address());
            pass.all_gather(PartialRows { stride, ..partial })?;
            (x, stride) = (whole.address(), self.width);
        }
        let args = mean_squares::Args {
            x,
            bias: self.bias.as_ref().map(Buffer::address),
            out: self.mean_squares.address(),
            width: self.width as u32,
            stride: stride as u32,
        };
        self.kernel.launch(pass.stream, Launch::new(pass.rows(), 256), &args)
    }
}

impl Append {
    /// `spec` is the whole layer, and `shape` has this shard's heads.
    pub fn new(
        builder: &mut Builder,
        spec: &model::Attention,
        shape: HeadShape,
        stored: StoredLayer,
        positions: &Positions,
    ) -> Result<Self> {
        let (queries, keys) = (shape.heads * spec.head_dim, shape.kv_heads * spec.head_dim);
        let kv = spec.kv.as_ref();
        let projections = 1 + kv.map_or(0, |kv| 1 + usize::from(kv.v.is_some()));
        let mut part =
            |name, norm: Option<&HeadNorm>, linear, first_column, columns: Columns| -> Result<_> {
                Ok(match norm {
                    None => None,
                    Some(HeadNorm::EachHead(norm)) => {
                        Some(PartNorm { norm: builder.norm(norm, spec.head_dim)?, whole: None })
                    }
                    Some(HeadNorm::AllHeads(norm)) => {
                        let mean_squares =
                            builder.scratch.activations(name, builder.rows_max() * 4);
                        let kernel = builder.loader.overlapping(Source::new(mean_squares::FILE));
                        let (gathered, bias) =
                            (builder.gathered_rows(columns), builder.bias(linear)?);
                        let (width, shard) = (columns.total(), builder.shard);
                        let whole =
                            WholeNorm { first_column, width, gathered, bias, mean_squares, kernel };
                        let norm =
                            builder.norm(&norm.part(columns, shard), columns.part(shard).len())?;
                        Some(PartNorm { norm, whole: Some(whole) })
                    }
                })
            };
        // Without a projection of their own, the values come from that of the keys.
        let first_value = if projections == 3 { queries + keys } else { queries };
        let mut norms =
            [part("query squares", spec.q_norm.as_ref(), &spec.q, 0, spec.columns())?, None, None];
        if let Some(kv) = kv {
            let (v, columns) = (kv.v.as_ref().unwrap_or(&kv.k), spec.kv_columns());
            norms[1] = part("key squares", kv.k_norm.as_ref(), &kv.k, queries, columns)?;
            norms[2] = part("value squares", kv.v_norm.as_ref(), v, first_value, columns)?;
        }
        let pairs = spec.rope.as_ref().map_or(0, |rope| rope.inv_freq.len());
        let heads = shape.heads + kv.map_or(0, |_| 2 * shape.kv_heads);
        Ok(Self {
            stored,
            norms,
            rope: spec.rope.clone(),
            query_scaling: spec.query_scaling,
            positions: positions.clone(),
            threads_per_token: heads * shape.padded_dim() / 16,
            kernel: builder.loader.overlapping(source(shape, projections, pairs)),
        })
    }

    /// `projected` is the output of `qkv`.
    pub fn run(
        &self,
        pass: &Pass,
        qkv: &Linear,
        projected: Address,
        queries: Address,
    ) -> Result<()> {
        let (tokens, bias, place) = (pass.rows(), qkv.bias_address(), self.stored.place);
        for whole in self.norms.iter().flatten().filter_map(|part| part.whole.as_ref()) {
            whole.run(pass, projected, qkv.matrix.n)?;
        }
        let part = |index: usize| {
            let part = self.norms[index].as_ref();
            rope_append::Part {
                norm: Norm::argument(part.map(|part| &part.norm)),
                mean_squares: part
                    .and_then(|part| Some(part.whole.as_ref()?.mean_squares.address())),
            }
        };
        let args = rope_append::Args {
            qkv: projected,
            bias,
            parts: array::from_fn(part),
            places: self.positions.places(place.group),
            turns: self.rope.as_ref().map(|rope| self.positions.turns(rope)),
            queries,
            pool: pass.pool.layer(place),
            page_stride: pass.pool.plane_bytes as u64,
            tokens: tokens as u32,
            all_pairs: self.positions.pairs() as u32,
            stride: qkv.matrix.n as u32,
            query_period: self.query_scaling.map_or(0, |scaling| scaling.period),
            query_beta: self.query_scaling.map_or(0.0, |scaling| scaling.beta),
            key_factor: self.stored.scales.k.recip(),
            value_factor: self.stored.scales.v.recip(),
        };
        self.kernel.launch(
            pass.stream,
            Launch::covering(tokens * self.threads_per_token, 128),
            &args,
        )
    }
}
