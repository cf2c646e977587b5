//! Collects what a model's layers need, so that weights are copied, kernels compiled and scratch
//! memory allocated once for all of them.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use baton_core::{Placement, Shard};
use baton_model::{self as model, Columns, Weight};

use super::moe::RoutingLog;
use crate::{
    CudaError,
    adapters::Sites,
    error::Result,
    linear::{
        self, Fp8Use, Gemm, Join, Linear, Matrix, Narrow, Operand, Output, Uploads, Use,
        compact::{Copies, CopyLimits},
        narrow::STRIP_ROWS,
        room_for,
    },
    runtime::{Asleep, Buffer, KernelSet, Loader, Region, Scratch, Stream, kernels::norm},
    step::Limits,
};

/// What is kept in FP8 (e4m3), which only Hopper's kernels can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fp8 {
    /// Those weights of the blocks that the checkpoint has not quantized, with a scale for each output,
    /// and their inputs, with one for each token.
    pub weights: bool,
    /// Keys and values, with the checkpoint's scales if it has any.
    pub kv: bool,
}

pub struct Builder<'a> {
    pub loader: &'a Loader,
    pub stream: &'a Stream,
    pub limits: Limits,
    pub hidden: usize,
    pub fp8: Fp8,
    pub placement: Placement,
    pub shard: Shard,
    pub scratch: Scratch,
    /// The names of the formats of the blocks' weights.
    pub formats: BTreeSet<&'static str>,
    /// Of one lane of a sequence's recurrent state, in all layers so far.
    pub state_bytes: usize,
    /// Set if the network takes LoRA adapters.
    pub adapters: Option<&'a mut Sites>,
    /// Set if it keeps the experts of every token.
    pub routing: Option<RoutingLog>,
    fp8_use: Fp8Use,
    uploads: Uploads,
    uses: Vec<Use>,
}

impl<'a> Builder<'a> {
    /// For a model that is whole on this GPU, and whose matmuls all take their input in bf16.
    pub fn new(loader: &'a Loader, stream: &'a Stream, limits: Limits, hidden: usize) -> Self {
        let (fp8, placement, shard, scratch, formats, state_bytes, fp8_use, uploads, uses) =
            Default::default();
        Self {
            loader,
            stream,
            limits,
            hidden,
            fp8,
            placement,
            shard,
            scratch,
            formats,
            state_bytes,
            adapters: None,
            routing: None,
            fp8_use,
            uploads,
            uses,
        }
    }

    pub fn with_options(self, fp8: Fp8, placement: Placement, shard: Shard) -> Result<Self> {
        let flag = match fp8 {
            Fp8 { weights: true, .. } => Some("--quantization fp8"),
            Fp8 { kv: true, .. } => Some("--kv-cache-dtype fp8"),
            _ => None,
        };
        let fp8_use = match (self.loader.kernel_set, flag) {
            (KernelSet::Portable, Some(flag)) => {
                return Err(CudaError::Unavailable(format!(
                    "{flag} needs a Hopper GPU; leave it out"
                )));
            }
            (KernelSet::Portable, None) => Fp8Use::None,
            (KernelSet::Hopper, _) if fp8.weights => Fp8Use::AllWeights,
            (KernelSet::Hopper, _) => Fp8Use::StoredWeights,
        };
        Ok(Self { fp8, placement, shard, fp8_use, ..self })
    }

    /// Refuses a size that the kernels' 16-byte accesses cannot take as a matmul's input.
    pub fn require_width(&self, name: &str, width: usize) -> Result<()> {
        require_multiple(name, width, if self.fp8.weights { 16 } else { 8 })
    }

    /// For matmuls with fewer rows than a step has tokens. A size that has no method of its own runs at
    /// a larger one, which must not be more than their buffers hold.
    pub fn with_rows<T>(&mut self, rows_max: usize, build: impl FnOnce(&mut Self) -> T) -> T {
        let tokens = std::mem::replace(&mut self.limits.tokens, rows_max);
        let built = build(self);
        self.limits.tokens = tokens;
        built
    }

    /// The rows that a matmul may touch in a step, the output head's slices included.
    pub fn rows_max(&self) -> usize {
        room_for(self.limits.tokens).max(self.logit_rows_max())
    }

    /// The rows that the output head may touch, whole or in slices of one row a slot.
    pub fn logit_rows_max(&self) -> usize {
        let Limits { logits, slots, .. } = self.limits;
        room_for(logits).max((logits - 1) / slots * slots + room_for(slots))
    }

    /// Scratch memory with `width` values for each row of a step, in any format.
    pub fn rows(&mut self, name: &str, width: usize) -> Region {
        self.scratch.activations(name, self.rows_max() * Operand::row_bytes_max(width))
    }

    /// On a shard, scratch memory in which whole rows of these `columns` are gathered for the next kernel.
    pub fn gathered_rows(&mut self, columns: Columns) -> Option<(Columns, Region)> {
        (!self.shard.is_whole()).then(|| (columns, self.rows("whole rows", columns.total())))
    }

    pub fn bias(&self, linear: &model::Linear) -> Result<Option<Buffer>> {
        linear.bias.as_ref().map(|bias| Buffer::holding(self.stream, &bias.to_f32())).transpose()
    }

    /// A block's matrices that read one input, stacked so that one matmul serves them.
    pub fn linear(&mut self, parts: &[&model::Linear]) -> Result<Linear> {
        self.joined(parts, (Join::Stacked, Output::Bf16))
    }

    pub fn joined(
        &mut self,
        parts: &[&model::Linear],
        (join, output): (Join, Output),
    ) -> Result<Linear> {
        let linear = self.uploads.linear(self.stream, parts, join, self.fp8_use)?;
        self.formats.insert(linear.matrix.format.name());
        self.will_multiply(&linear.matrix, output, self.limits.tokens);
        Ok(linear)
    }

    /// One matrix for each of the `held` experts, whose matmul has up to `rows_max` rows in groups.
    pub fn experts(
        &mut self,
        all: &[Vec<&model::Linear>],
        held: Range<usize>,
        (join, output): (Join, Output),
        rows_max: usize,
    ) -> Result<Linear> {
        let linear = self.uploads.experts(self.stream, all, held, join, self.fp8_use)?;
        self.formats.insert(linear.matrix.format.name());
        self.uses.push(Use { is_grouped: true, ..Use::new(&linear.matrix, output, rows_max) });
        Ok(linear)
    }

    /// A matrix outside the blocks, which has no bias and stays in bf16.
    pub fn projection(&mut self, linear: &model::Linear) -> Result<Matrix> {
        let matrix = self.uploads.widened(
            self.stream.gpu(),
            vec![linear.weight.clone()],
            linear.outputs(),
        )?;
        self.will_multiply(&matrix, Output::Bf16, self.limits.tokens);
        Ok(matrix)
    }

    /// A block's matrix in bf16, for an op that multiplies by it itself.
    pub fn widened(&mut self, linear: &model::Linear) -> Result<Matrix> {
        self.uploads.widened(self.stream.gpu(), linear.weight.runs(), linear.outputs())
    }

    pub fn table(&mut self, weight: &Weight) -> Result<Matrix> {
        self.uploads.table(self.stream.gpu(), vec![weight.clone()])
    }

    /// Stacked matrices with few rows, for up to `tokens`. Their biases are left to the caller.
    pub fn narrow(
        &mut self,
        name: &str,
        parts: &[&model::Linear],
        tokens: usize,
    ) -> Result<Narrow> {
        let rows = parts.iter().map(|x| x.outputs()).sum::<usize>().next_multiple_of(STRIP_ROWS);
        let runs = parts.iter().flat_map(|x| x.weight.runs()).collect();
        let w = self.uploads.widened(self.stream.gpu(), runs, rows)?;
        let out = self.scratch.activations(name, tokens * w.n * size_of::<f32>());
        Ok(Narrow::new(self.loader, w, out))
    }

    /// Adds a layer's `bytes` to each lane of the recurrent state, and returns where they start.
    pub fn state(&mut self, bytes: usize) -> usize {
        self.state_bytes += bytes;
        self.state_bytes - bytes
    }

    pub fn will_multiply(&mut self, w: &Matrix, output: Output, rows_max: usize) {
        self.uses.push(Use::new(w, output, rows_max));
    }

    pub fn norm(&self, norm: &model::Norm, width: usize) -> Result<Norm> {
        Norm::new(self.stream, &norm.gains(width), norm.eps)
    }

    /// For the matrices so far. They are [made](Copies::make) after [`Self::finish`].
    pub fn compact_copies(&mut self, limits: Option<CopyLimits>) -> Result<Option<Copies>> {
        limits.map_or(Ok(None), |limits| Copies::new(self.loader, &mut self.uses, limits))
    }

    /// Copies the weights while the kernels compile, and then gives each matmul its method.
    pub fn finish(self, deterministic: bool) -> Result<(Arc<Gemm>, Scratch)> {
        let Self { loader, stream, placement, scratch, uploads, uses, .. } = self;
        match placement.shares_experts() {
            // NCCL may let other ranks map what they exchange through, for as long as a graph lives.
            true => scratch.allocate_as(stream, Asleep::Resident)?,
            false => scratch.allocate(stream)?,
        }
        Ok((linear::start(loader, stream, uploads, &uses, deterministic)?, scratch))
    }
}

pub fn require_multiple(name: &str, value: usize, unit: usize) -> Result<()> {
    if value.is_multiple_of(unit) {
        return Ok(());
    }
    Err(CudaError::Unsupported(format!(
        "{name} is {value}, and the GPU needs a multiple of {unit}"
    )))
}

/// An RMS norm on the device.
#[derive(Clone)]
pub struct Norm {
    gain: Arc<Buffer>,
    epsilon: f32,
}

impl Norm {
    pub fn new(stream: &Stream, gains: &[f32], epsilon: f32) -> Result<Self> {
        Ok(Self { gain: Arc::new(Buffer::holding(stream, gains)?), epsilon })
    }

    /// As a kernel takes it. Without a norm, values pass unchanged.
    pub fn argument(norm: Option<&Self>) -> norm::Norm {
        norm::Norm {
            gain: norm.map(|norm| norm.gain.address()),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}
