//! A checkpoint on the GPU: matrices in bf16, joined so that one product serves Q, K and V and one
//! serves gate and up, and vectors in f32.

use std::{ops::Range, sync::Arc};

use baton_core::Placement;
use baton_model::{
    self as model, DraftModel, GatedMlp, LayerWeights, Linear, ModelSpec, Tensor, Weights,
};

use crate::{
    driver::{Buffer, Stream},
    error::Result,
    quantize::WeightQuantizer,
    upload::{Contents, Join, copy_all},
};

/// A matrix that makes logits gains zero rows up to a multiple of this, which aligns their rows.
pub const LOGITS_ALIGNMENT: usize = 64;

/// `[n, k]` bf16, row-major; or one of those for each expert.
#[derive(Clone)]
pub struct Matrix {
    pub buffer: Arc<Buffer>,
    pub n: usize,
    pub k: usize,
    /// Whether it is FP8 instead, followed by a scale for each row.
    pub fp8: bool,
}

impl Matrix {
    /// Has room for `rows`, which are more than `n` with experts.
    pub fn empty(stream: &Stream, rows: usize, n: usize, k: usize, fp8: bool) -> Result<Self> {
        let bytes = rows * if fp8 { k + size_of::<f32>() } else { 2 * k };
        Ok(Self { buffer: Arc::new(Buffer::new(stream.gpu(), bytes)?), n, k, fp8 })
    }

    /// The byte at which a row starts.
    pub fn values_at(&self, row: usize) -> usize {
        row * self.k * if self.fp8 { 1 } else { 2 }
    }

    /// The byte at which its scale does.
    pub fn scales_at(&self, row: usize) -> usize {
        self.values_at(self.n) + row * size_of::<f32>()
    }

    /// In bf16.
    pub fn upload(stream: &Stream, weight: &Tensor) -> Result<Self> {
        let mut builder = Builder::whole(stream);
        let linear = Linear { weight: weight.clone(), bias: None };
        let matrix = builder.projection(&[&linear], Join::Stacked)?.matrix;
        builder.fill(None).map(|()| matrix)
    }
}

pub struct Projection {
    pub matrix: Matrix,
    /// Added by the kernel that reads the product.
    pub bias: Option<Buffer>,
}

pub struct ExpertWeights {
    pub router: Matrix,
    pub gate_up: Matrix,
    pub down: Matrix,
}

pub enum Mlp {
    Dense { gate_up: Projection, down: Projection },
    Experts(ExpertWeights),
}

pub struct Layer {
    pub attention_norm: Buffer,
    pub qkv: Projection,
    pub query_norm: Option<Buffer>,
    pub key_norm: Option<Buffer>,
    pub o: Projection,
    pub mlp_norm: Buffer,
    pub mlp: Mlp,
}

pub struct DeviceWeights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    /// With the model's scale of logits folded in.
    pub final_norm: Buffer,
    pub head: Matrix,
}

impl DeviceWeights {
    /// Of the experts, only the rank's share is read. With a `quantizer`, layers are kept in FP8.
    pub fn upload(
        stream: &Stream,
        spec: &ModelSpec,
        weights: &Weights,
        placement: Placement,
        quantizer: Option<&WeightQuantizer>,
    ) -> Result<Self> {
        let held = placement.experts(spec.experts.as_ref().map_or(0, |experts| experts.count));
        let builder =
            Builder { held: Some(held), fp8: quantizer.is_some(), ..Builder::whole(stream) };
        Self::build(builder, spec, weights, [None, None], quantizer)
    }

    /// In bf16, with every expert. What it has in common with the `target` is not copied again.
    pub fn upload_drafter(stream: &Stream, drafter: &DraftModel, target: &Self) -> Result<Self> {
        let shared = [
            drafter.shares_embedding.then(|| target.embedding.clone()),
            drafter.shares_head.then(|| target.head.clone()),
        ];
        Self::build(Builder::whole(stream), &drafter.spec, &drafter.weights, shared, None)
    }

    fn build(
        mut builder: Builder,
        spec: &ModelSpec,
        weights: &Weights,
        [embedding, head]: [Option<Matrix>; 2],
        quantizer: Option<&WeightQuantizer>,
    ) -> Result<Self> {
        let embedding = embedding.map_or_else(|| builder.for_logits(&weights.embedding), Ok)?;
        let head = match (head, &weights.head) {
            (Some(shared), _) => shared,
            (None, Some(own)) => builder.for_logits(own)?,
            (None, None) => embedding.clone(),
        };
        let layers =
            weights.layers.iter().map(|layer| builder.layer(layer)).collect::<Result<_>>()?;
        let final_norm: Vec<_> =
            weights.final_norm.to_f32().iter().map(|x| x * spec.logit_scale).collect();
        let final_norm = Buffer::holding(builder.stream, &final_norm)?;
        builder.fill(quantizer)?;
        Ok(Self { embedding, layers, final_norm, head })
    }
}

/// Allocates every matrix before any is filled, so that a model that cannot fit fails at once.
struct Builder<'a> {
    stream: &'a Stream,
    /// The experts to take; `None` is all.
    held: Option<Range<usize>>,
    fp8: bool,
    unfilled: Vec<(Matrix, Contents)>,
}

impl<'a> Builder<'a> {
    fn whole(stream: &'a Stream) -> Self {
        Self { stream, held: None, fp8: false, unfilled: Vec::new() }
    }

    fn fill(self, quantizer: Option<&WeightQuantizer>) -> Result<()> {
        let matrices = self.unfilled.iter().map(|(matrix, contents)| (matrix, contents));
        copy_all(self.stream.gpu(), quantizer, matrices)
    }

    fn layer(&mut self, layer: &LayerWeights) -> Result<Layer> {
        let (query_norm, key_norm) = match &layer.qk_norm {
            Some((query, key)) => (Some(self.vector(query)?), Some(self.vector(key)?)),
            None => (None, None),
        };
        let mlp = match &layer.mlp {
            model::Mlp::Dense(mlp) => Mlp::Dense {
                gate_up: self.projection(&[&mlp.gate, &mlp.up], Join::Interleaved)?,
                down: self.projection(&[&mlp.down], Join::Stacked)?,
            },
            model::Mlp::Experts { router, experts } => Mlp::Experts(ExpertWeights {
                router: self.for_logits(router)?,
                gate_up: self.experts(
                    experts,
                    |mlp| vec![&mlp.gate, &mlp.up],
                    Join::Interleaved,
                )?,
                down: self.experts(experts, |mlp| vec![&mlp.down], Join::Stacked)?,
            }),
        };
        Ok(Layer {
            attention_norm: self.vector(&layer.attention_norm)?,
            qkv: self.projection(&[&layer.q, &layer.k, &layer.v], Join::Stacked)?,
            query_norm,
            key_norm,
            o: self.projection(&[&layer.o], Join::Stacked)?,
            mlp_norm: self.vector(&layer.mlp_norm)?,
            mlp,
        })
    }

    fn vector(&self, tensor: &Tensor) -> Result<Buffer> {
        Buffer::holding(self.stream, &tensor.to_f32())
    }

    fn for_logits(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let (lengths, k) = (vec![tensor.shape()[0]], tensor.shape()[1]);
        let rows = lengths[0].next_multiple_of(LOGITS_ALIGNMENT);
        let blocks = vec![vec![tensor.clone()]];
        self.matrix(Contents { blocks, lengths, join: Join::Stacked, rows }, rows, k, false)
    }

    fn projection(&mut self, parts: &[&Linear], join: Join) -> Result<Projection> {
        let matrix = self.joined(parts, vec![tensors(parts)], join)?;
        let biases: Vec<_> =
            parts.iter().map(|part| part.bias.as_ref().map(Tensor::to_f32)).collect();
        let lengths = lengths(parts);
        let bias_at = |row| {
            let (part, row) = join.locate(&lengths, row)?;
            Some(biases[part].as_ref()?[row])
        };
        let bias = biases.iter().any(Option::is_some).then(|| {
            let joined: Vec<f32> = (0..matrix.n).map(|row| bias_at(row).unwrap_or(0.0)).collect();
            Buffer::holding(self.stream, &joined)
        });
        Ok(Projection { bias: bias.transpose()?, matrix })
    }

    fn experts(
        &mut self,
        experts: &[GatedMlp],
        parts: fn(&GatedMlp) -> Vec<&Linear>,
        join: Join,
    ) -> Result<Matrix> {
        let held = self.held.clone().unwrap_or(0..experts.len());
        let blocks = experts[held].iter().map(|mlp| tensors(&parts(mlp))).collect();
        self.joined(&parts(&experts[0]), blocks, join)
    }

    /// Every block has the shapes of `like`.
    fn joined(&mut self, like: &[&Linear], blocks: Vec<Vec<Tensor>>, join: Join) -> Result<Matrix> {
        let lengths = lengths(like);
        let (n, k) = (lengths.iter().sum(), like[0].weight.shape()[1]);
        self.matrix(Contents { rows: blocks.len() * n, blocks, lengths, join }, n, k, self.fp8)
    }

    fn matrix(&mut self, contents: Contents, n: usize, k: usize, fp8: bool) -> Result<Matrix> {
        let matrix = Matrix::empty(self.stream, contents.rows, n, k, fp8)?;
        self.unfilled.push((matrix.clone(), contents));
        Ok(matrix)
    }
}

fn tensors(parts: &[&Linear]) -> Vec<Tensor> {
    parts.iter().map(|part| part.weight.clone()).collect()
}

fn lengths(parts: &[&Linear]) -> Vec<usize> {
    parts.iter().map(|part| part.weight.shape()[0]).collect()
}
