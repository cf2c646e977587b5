//! What one shard holds of a decoder under tensor parallelism.
//!
//! Only the outputs of a matrix are split, never its inputs, and shards gather each other's outputs
//! before anything reads a whole row. So no sum crosses shards, and every number is computed exactly as
//! on one device. Norms, routers, embedding tables and per-layer gates are whole on every shard.

use std::{iter, ops::Range};

use baton_core::{CacheLayer, CacheLayout, SHARDS_MAX, Shard};

use crate::{
    Attention, Convolution, Decoder, KeysValues, Latent, Linear, Mlp, Moe, Norm, Op, Recurrent,
    Rule, Tensor, Weight,
};

/// Kernels take the outputs of a matrix in runs of this many.
const RUN_ROWS: usize = 16;
/// Matmuls in FP8 need blocks of this many outputs to stay whole.
const FP8_BLOCK_ROWS: usize = 128;

/// The columns of some activations, which shards compute in whole units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    pub units: usize,
    pub unit_width: usize,
}

impl Columns {
    /// The outputs of matrices that are all of one height and must be split alike.
    pub fn of<'a>(linears: impl IntoIterator<Item = &'a Linear>) -> Self {
        let sizes = linears.into_iter().map(|linear| (linear.unit_rows(), linear.outputs()));
        let (unit_width, total) = sizes.max().expect("there is a matrix");
        Self { units: total / unit_width, unit_width }
    }

    pub fn total(self) -> usize {
        self.units * self.unit_width
    }

    /// Those that a shard computes.
    pub fn part(self, shard: Shard) -> Range<usize> {
        scaled(shard.part(self.units), self.unit_width)
    }

    /// The first of those, which the other shards take from it.
    pub fn owned(self, shard: Shard) -> Range<usize> {
        scaled(shard.owned(self.units), self.unit_width)
    }
}

fn scaled(range: Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

impl Linear {
    /// What computes a shard's part of the outputs, which are these `columns`.
    pub fn part(&self, columns: Columns, shard: Shard) -> Self {
        let rows = columns.part(shard);
        match &self.weight {
            _ if shard.is_whole() => self.clone(),
            Weight::Transposed(weight) => Self {
                bias: self.bias.as_ref().map(|bias| bias.rows(rows.clone())),
                origin: self.origin.as_ref().map(|origin| origin.rows([rows.clone()])),
                weight: Weight::Transposed(weight.view(rows)),
            },
            _ => self.rows(rows),
        }
    }

    /// The part of a matrix whose outputs are split on their own.
    fn own_part(&self, shard: Shard) -> Self {
        self.part(Columns::of([self]), shard)
    }

    fn unit_rows(&self) -> usize {
        let has_blocks = |run: &Weight| {
            matches!(run, Weight::Fp8(weight) if weight.row_scale(0).is_none()
                && weight.block_rows().is_some_and(|rows| rows.is_multiple_of(FP8_BLOCK_ROWS)))
        };
        match self.outputs() {
            rows if !self.weight.runs().iter().any(has_blocks) => {
                1 << (rows | RUN_ROWS).trailing_zeros()
            }
            rows if rows.is_multiple_of(FP8_BLOCK_ROWS) => FP8_BLOCK_ROWS,
            rows => rows,
        }
    }
}

impl Mlp {
    /// Of the activations between the matmuls of some MLPs, and of their outputs.
    pub fn columns<'a>(mlps: impl IntoIterator<Item = &'a Self> + Clone) -> [Columns; 2] {
        let inner = Columns::of(mlps.clone().into_iter().flat_map(Self::gate_and_up));
        [inner, Columns::of(mlps.into_iter().map(|mlp| &mlp.down))]
    }

    pub fn part(&self, [inner, outer]: [Columns; 2], shard: Shard) -> Self {
        Self {
            gate: self.gate.as_ref().map(|gate| gate.part(inner, shard)),
            up: self.up.part(inner, shard),
            down: self.down.part(outer, shard),
            activation: self.activation,
        }
    }
}

impl Moe {
    /// Of the activations within the routed experts, and of the outputs of all, the shared one's too.
    pub fn columns(&self) -> [Columns; 2] {
        let all = self.experts.iter().chain(self.shared.as_ref().map(|shared| &shared.mlp));
        [Mlp::columns(&self.experts)[0], Columns::of(all.map(|mlp| &mlp.down))]
    }
}

impl Attention {
    /// Of the queries, and of the heads' outputs.
    pub fn columns(&self) -> Columns {
        Columns { units: self.heads, unit_width: self.head_dim }
    }

    /// Of the keys, and of the values.
    pub fn kv_columns(&self) -> Columns {
        Columns { units: self.kv_heads, unit_width: self.head_dim }
    }

    /// A shard's heads, and its outputs of `o`. A norm over all heads is left whole.
    pub fn part(&self, shard: Shard) -> Self {
        let of_queries = |linear: &Linear| linear.part(self.columns(), shard);
        let of_keys = |linear: &Linear| linear.part(self.kv_columns(), shard);
        let kv = |kv: &KeysValues| KeysValues {
            k: of_keys(&kv.k),
            v: kv.v.as_ref().map(of_keys),
            ..kv.clone()
        };
        Self {
            heads: shard.part(self.heads).len(),
            kv_heads: shard.part(self.kv_heads).len(),
            sinks: self.sinks.as_ref().map(|sinks| sinks.rows(shard.part(self.heads))),
            q: of_queries(&self.q),
            kv: self.kv.as_ref().map(kv),
            gate: self.gate.as_ref().map(of_queries),
            o: self.o.own_part(shard),
            ..self.clone()
        }
    }
}

impl Latent {
    /// Of the heads' outputs.
    pub fn columns(&self) -> Columns {
        Columns { units: self.heads, unit_width: self.value_dim }
    }

    /// A shard's heads, and its outputs of `o`. What all heads share is left whole, the cache too.
    pub fn part(&self, shard: Shard) -> Self {
        let of_heads = |linear: &Linear| {
            let unit_width = linear.outputs() / self.heads;
            linear.part(Columns { units: self.heads, unit_width }, shard)
        };
        Self {
            heads: shard.part(self.heads).len(),
            q: of_heads(&self.q),
            kv_up: of_heads(&self.kv_up),
            o: self.o.own_part(shard),
            ..self.clone()
        }
    }
}

impl Recurrent {
    /// Of the heads' outputs. The heads of one key head stay together.
    pub fn columns(&self) -> Columns {
        Columns { units: self.key_heads, unit_width: self.heads / self.key_heads * self.value_dim }
    }

    /// A shard's heads, and its outputs of `o`.
    pub fn part(&self, shard: Shard) -> Self {
        let values = self.columns();
        let keys = Columns { unit_width: self.key_dim, ..values };
        let heads = Columns { unit_width: self.heads / self.key_heads, ..values };
        let of_heads = |tensor: &Tensor| tensor.rows(heads.part(shard));
        let of_channels = |tensor: &Tensor| {
            let sections = [(0, keys), (keys.total(), keys), (2 * keys.total(), values)];
            let own = sections.into_iter().flat_map(|(start, columns)| {
                tensor.rows(start..start + columns.total()).rows(columns.part(shard)).to_f32()
            });
            let (own, mut shape) = (Vec::from_iter(own), tensor.shape().to_vec());
            shape[0] = 2 * keys.part(shard).len() + values.part(shard).len();
            Tensor::from_f32(&own, &shape)
        };
        let (rule, norm) = match &self.rule {
            Rule::Delta { beta } => {
                (Rule::Delta { beta: beta.part(heads, shard) }, self.norm.clone())
            }
            Rule::Mamba2 { skip } => {
                (Rule::Mamba2 { skip: of_heads(skip) }, self.norm.part(values, shard))
            }
        };
        Self {
            heads: heads.part(shard).len(),
            key_heads: shard.part(self.key_heads).len(),
            q: self.q.part(keys, shard),
            k: self.k.part(keys, shard),
            v: self.v.part(values, shard),
            gate: self.gate.part(values, shard),
            dt: self.dt.part(heads, shard),
            convolution: Convolution {
                weight: of_channels(&self.convolution.weight),
                bias: self.convolution.bias.as_ref().map(of_channels),
            },
            dt_bias: of_heads(&self.dt_bias),
            a_log: of_heads(&self.a_log),
            rule,
            norm,
            o: self.o.own_part(shard),
            ..*self
        }
    }
}

impl Norm {
    /// With the gains of a shard's part of the `columns` that it norms.
    pub fn part(&self, columns: Columns, shard: Shard) -> Self {
        Self { weight: self.weight.as_ref().map(|x| x.rows(columns.part(shard))), ..*self }
    }
}

impl Decoder {
    /// A shard's pool. `layers` are those of the whole decoder, on the executor that asks.
    pub fn cache_layout(&self, layers: &[CacheLayer], shard: Shard) -> Result<CacheLayout, String> {
        let storing = self.attentions().filter(|attention| attention.kv.is_some());
        let heads = storing.map(|attention| attention.kv_heads).chain(iter::repeat(1));
        let state_heads = Vec::from_iter(self.recurrents().map(|layer| layer.key_heads));
        CacheLayout::of_shard(
            layers,
            &Vec::from_iter(heads.take(layers.len())),
            &state_heads,
            shard,
        )
        .ok_or_else(|| "its cache pages cannot be cut between its heads".into())
    }

    /// The numbers of shards that it can be split over. `device_check` says why the executor that
    /// asks cannot run a shard, and is only asked if the heads divide.
    pub fn shard_counts(&self, device_check: impl Fn(Shard) -> Result<(), String>) -> Vec<usize> {
        (1..=SHARDS_MAX).filter(|&count| self.check_count(count, &device_check).is_ok()).collect()
    }

    /// Refuses a `count` that is not among [those](Self::shard_counts), and names them.
    pub fn check_split(
        &self,
        count: usize,
        device_check: impl Fn(Shard) -> Result<(), String>,
    ) -> Result<(), String> {
        self.check_count(count, &device_check).map_err(|why| {
            let sizes =
                Vec::from_iter(self.shard_counts(device_check).iter().map(usize::to_string));
            format!(
                "--tensor-parallel-size is {count}, but this model cannot be split so: {why}; the \
                 sizes that work are {}",
                sizes.join(", ")
            )
        })
    }

    fn check_count(
        &self,
        count: usize,
        device_check: impl Fn(Shard) -> Result<(), String>,
    ) -> Result<(), String> {
        if count > SHARDS_MAX {
            return Err(format!("a worker has at most {SHARDS_MAX} shards"));
        }
        let heads = self.ops().flat_map(|op| match op {
            Op::Attention(x) => vec![(x.heads, "attention heads"), (x.kv_heads, "KV heads")],
            Op::Latent(x) => vec![(x.heads, "attention heads")],
            Op::Recurrent(x) => vec![(x.key_heads, "recurrent key heads")],
            Op::Mlp(_) | Op::Moe(_) | Op::PerLayerGate(_) | Op::Sum(_) => Vec::new(),
        });
        for (heads, kind) in heads {
            if !heads.is_multiple_of(count) && !count.is_multiple_of(heads) {
                return Err(format!("it has {heads} {kind}"));
            }
        }
        Shard::all(count).filter(|shard| !shard.is_whole()).try_for_each(device_check)
    }
}
