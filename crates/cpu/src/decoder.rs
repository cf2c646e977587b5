//! The forward pass: tokens to logits, in float32.

use std::sync::Arc;

use baton_core::TokenId;
use baton_engine::DeviceError;
use baton_model::{Columns, DraftModel, Op};

use crate::{
    Machine,
    batch::Batch,
    embedding::Table,
    group::Group,
    kv::KvCache,
    layers::{Branch, Norm, Pass, PerLayerEmbedding, Site},
    linear::Matrix,
    math,
    routes::Routes,
    scratch::Scratch,
    taps::Taps,
};

pub(crate) struct Decoder {
    pub vocab_size: usize,
    pub hidden_size: usize,
    embedding: Table,
    embedding_scale: f32,
    per_layer: Option<PerLayerEmbedding>,
    blocks: Vec<Block>,
    num_layers: usize,
    /// The index of the last block in which tokens see each other.
    last_mixer: Option<usize>,
    final_norm: Norm,
    head: Arc<Matrix>,
    head_columns: Columns,
    softcap: Option<f32>,
}

struct Block {
    layer: usize,
    branch: Branch,
    branch_scale: f32,
    scale: f32,
}

/// Weights that another decoder holds already.
#[derive(Default)]
pub(crate) struct Shared {
    embedding: Option<Table>,
    head: Option<Arc<Matrix>>,
}

/// One row for each token, kept from step to step only to save allocating them.
#[derive(Default)]
pub(crate) struct Activations {
    /// After a pass, the stream before the final norm, for the batch's `wanted` tokens.
    pub residual: Vec<f32>,
    /// The same after the final norm.
    pub normed: Vec<f32>,
    per_layer_inputs: Vec<f32>,
    scratch: Scratch,
    /// One row for each of the batch's `wanted` tokens.
    pub logits: Vec<f32>,
    pub taps: Taps,
    pub routes: Routes,
}

/// What the activations hold when the blocks start.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    Residual,
    /// That, and in `normed` the input of the first block's op.
    Normed,
}

impl Decoder {
    pub fn new(
        machine: &mut Machine,
        decoder: &baton_model::Decoder,
        group: &Group,
        shared: Shared,
    ) -> Result<Self, DeviceError> {
        let baton_model::Decoder { embedding, blocks, head, .. } = decoder;
        let (placement, shard) = (group.placement, group.shards.shard);
        let head_columns = Columns::of([&head.linear]);
        let head_matrix = match shared.head {
            Some(matrix) => matrix,
            None => {
                Matrix::scaled(machine, &head.linear.part(head_columns, shard), head.scale)?.into()
            }
        };
        let table = match shared.embedding {
            Some(table) => table,
            None if head.tied && shard.is_whole() => Table::Tied(head_matrix.clone()),
            None => Table::copy_of(machine, &embedding.table)?,
        };
        let per_layer = embedding.per_layer.as_ref().map(|x| PerLayerEmbedding::new(machine, x));
        let block = |block: &baton_model::Block| {
            let &baton_model::Block { layer, branch_scale, scale, .. } = block;
            let branch =
                Branch::new(machine, &block.branch, Site { decoder, layer, placement, shard })?;
            Ok(Block { layer, branch, branch_scale, scale })
        };
        let mixes_tokens = |block: &baton_model::Block| {
            block
                .branch
                .ops()
                .iter()
                .any(|op| matches!(op, Op::Attention(_) | Op::Latent(_) | Op::Recurrent(_)))
        };
        Ok(Self {
            vocab_size: decoder.vocab_size,
            hidden_size: decoder.hidden_size,
            embedding: table,
            embedding_scale: embedding.scale,
            per_layer: per_layer.transpose()?,
            blocks: blocks.iter().map(block).collect::<Result<_, DeviceError>>()?,
            num_layers: decoder.num_layers(),
            last_mixer: blocks.iter().rposition(mixes_tokens),
            final_norm: Norm::new(&head.norm, decoder.hidden_size),
            head: head_matrix,
            head_columns,
            softcap: head.softcap,
        })
    }

    pub fn shared_with(&self, drafter: &DraftModel) -> Shared {
        let has_whole_head = self.head.outputs() == self.head_columns.total();
        Shared {
            embedding: drafter.shares_embedding.then(|| self.embedding.clone()),
            head: (drafter.shares_head && has_whole_head).then(|| self.head.clone()),
        }
    }

    pub fn forward(
        &self,
        machine: &mut Machine,
        group: &Group,
        kv: &mut KvCache,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), DeviceError> {
        let Activations { residual, per_layer_inputs, .. } = activations;
        self.embed(machine, &batch.tokens, residual);
        batch.images.embed(residual, self.hidden_size);
        if let Some(per_layer) = &self.per_layer {
            per_layer.apply(machine, &batch.tokens, residual, per_layer_inputs);
        }
        self.forward_from(Entry::Residual, machine, group, kv, batch, activations)
    }

    pub fn embed(&self, machine: &Machine, tokens: &[TokenId], out: &mut Vec<f32>) {
        out.clear();
        for &token in tokens {
            out.extend(self.embedding.row(&machine.weights, token as usize));
        }
        out.iter_mut().for_each(|value| *value *= self.embedding_scale);
    }

    /// The blocks and the head.
    pub fn forward_from(
        &self,
        entry: Entry,
        machine: &mut Machine,
        group: &Group,
        kv: &mut KvCache,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), DeviceError> {
        let Activations { residual, normed, per_layer_inputs, scratch, logits, taps, routes } =
            activations;
        let mut update = scratch.take();
        let attention = Default::default();
        let keeps_every_row = taps.has(self.num_layers) || routes.are_kept();
        let adapters = batch.adapters.clone();
        let mut pass = Pass {
            machine,
            group,
            kv,
            batch,
            adapters,
            scratch,
            per_layer_inputs,
            attention,
            routes,
        };
        for (index, block) in self.blocks.iter().enumerate() {
            if index == 0 || self.blocks[index - 1].layer != block.layer {
                if let Some(layer) = block.layer.checked_sub(1) {
                    batch.images.add_after(layer, residual, self.hidden_size);
                }
                taps.offer(block.layer, residual);
            }
            let input = if index == 0 && entry == Entry::Normed { &*normed } else { &*residual };
            block.branch.run(&mut pass, input, residual, &mut update)?;
            for (value, update) in residual.iter_mut().zip(&update) {
                *value = (update * block.branch_scale + *value) * block.scale;
            }
            // Past the last block that mixes tokens, only tokens that need logits matter.
            if Some(index) == self.last_mixer && !keeps_every_row {
                pass.adapters = pass.adapters.of_rows(batch.wanted.iter().copied());
                keep_rows(residual, self.hidden_size, &batch.wanted);
                if let Some(per_layer) = &self.per_layer {
                    keep_rows(pass.per_layer_inputs, per_layer.row_width(), &batch.wanted);
                }
            }
        }
        scratch.give_back(update);
        if keeps_every_row {
            taps.offer(self.num_layers, residual);
            keep_rows(residual, self.hidden_size, &batch.wanted);
        }
        self.final_norm.apply_into(machine, residual, normed);
        if batch.wants_states {
            return Ok(());
        }
        self.head.apply(machine, normed, logits);
        self.cap(machine, logits);
        group.all_gather(self.head_columns, logits)
    }

    fn cap(&self, machine: &mut Machine, logits: &mut [f32]) {
        let (Some(cap), isa) = (self.softcap, machine.isa) else { return };
        machine.pool.for_rows(logits, self.head.outputs(), |_, row| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for logit in row {
                        *logit = math::tanh(*logit / cap) * cap;
                    }
                },
            );
        });
    }
}

impl Activations {
    /// Frees the memory that only saves allocating it again.
    pub fn shrink(&mut self) {
        *self = Self { taps: std::mem::take(&mut self.taps), ..Self::default() };
    }

    pub fn with_taps(layers: &[usize]) -> Self {
        Self { taps: Taps::new(layers), ..Self::default() }
    }

    pub fn fill_with_nan(&mut self) {
        let Self { residual, normed, per_layer_inputs, scratch, logits, taps, .. } = self;
        taps.fill_with_nan();
        scratch.fill_with_nan();
        for buffer in [residual, normed, per_layer_inputs, logits] {
            buffer.fill(f32::NAN);
        }
    }
}

/// `rows` must ascend.
fn keep_rows(values: &mut Vec<f32>, width: usize, rows: &[usize]) {
    for (to, &from) in rows.iter().enumerate() {
        values.copy_within(from * width..(from + 1) * width, to * width);
    }
    values.truncate(rows.len() * width);
}
