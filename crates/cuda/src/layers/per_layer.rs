//! Per-layer embeddings: each layer gets an input of its own for each token, and gates it.

use baton_model as model;

use super::{Builder, Input, Norm, Op, Pass, residual::Term};
use crate::{
    error::Result,
    linear::{Linear, Matrix, Output},
    runtime::{
        Kernel, Launch, Region, Source,
        kernels::{activation::Activation, per_layer_gate, per_layer_inputs},
    },
};

const THREADS: usize = 128;

pub struct PerLayerInputs {
    width: usize,
    table: Matrix,
    projection: Matrix,
    norm: Norm,
    /// Of the projection, of the table, and of their sum.
    scales: [f32; 3],
    /// `[tokens, layers, width]`.
    inputs: Region,
    kernel: Kernel,
}

impl PerLayerInputs {
    pub fn new(builder: &mut Builder, spec: &model::PerLayerEmbedding) -> Result<Self> {
        builder.require_width("hidden_size_per_layer_input", spec.width)?;
        Ok(Self {
            width: spec.width,
            table: builder.table(&model::Weight::Dense(spec.table.clone()))?,
            projection: builder.projection(&spec.projection)?,
            norm: builder.norm(&spec.norm, spec.width)?,
            scales: [spec.projection_scale, spec.table_scale, spec.scale],
            inputs: builder.rows("per-layer inputs", spec.projection.outputs()),
            kernel: builder.loader.overlapping(Source::new(per_layer_inputs::FILE)),
        })
    }

    /// From the tokens' `embeddings`.
    pub fn run(&self, pass: &Pass, embeddings: &Region) -> Result<()> {
        let (tokens, layers) = (pass.size.tokens, self.projection.n / self.width);
        let (x, inputs) = (embeddings.address(), self.inputs.address());
        pass.gemm.multiply(pass.stream, tokens, x, &self.projection, inputs, Output::Bf16)?;
        let [projection_scale, table_scale, scale] = self.scales;
        let args = per_layer_inputs::Args {
            step: pass.slots.step(),
            table: self.table.address(),
            inputs,
            norm: Norm::argument(Some(&self.norm)),
            tokens: tokens as u32,
            layers: layers as u32,
            width: self.width as u32,
            projection_scale,
            table_scale,
            scale,
        };
        self.kernel.launch(pass.stream, Launch::covering(32 * tokens * layers, THREADS), &args)
    }
}

pub struct PerLayerGate {
    gate: Linear,
    activation: Activation,
    projection: Linear,
    inputs: Region,
    /// The layer's first column in `inputs`, and the length of their rows.
    columns: (usize, usize),
    x: Region,
    gated: Region,
    out: Region,
    kernel: Kernel,
}

impl PerLayerGate {
    pub fn new(
        builder: &mut Builder,
        spec: &model::PerLayerGate,
        inputs: &PerLayerInputs,
        layer: usize,
        input: &mut Input,
        out: Region,
    ) -> Result<Self> {
        let gate = builder.linear(&[&spec.gate])?;
        Ok(Self {
            x: input.rows(builder, gate.matrix.format.input())?,
            gate,
            activation: Activation::gating(spec.activation)
                .expect("a gate has an activation that gates"),
            projection: builder.linear(&[&spec.projection])?,
            inputs: inputs.inputs.clone(),
            columns: (layer * inputs.width, inputs.projection.n),
            gated: builder.rows("activated", inputs.width),
            out,
            kernel: builder.loader.overlapping(Source::new(per_layer_gate::FILE)),
        })
    }
}

impl Op for PerLayerGate {
    fn output(&self) -> Term {
        Term::of_matmul(&self.out, &self.projection)
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (Pass { stream, gemm, .. }, rows, width) = (pass, pass.rows(), self.gate.matrix.n);
        let [x, gated, out] = [&self.x, &self.gated, &self.out].map(Region::address);
        gemm.multiply(stream, rows, x, &self.gate.matrix, gated, Output::Bf16)?;
        let args = per_layer_gate::Args {
            gate: gated,
            bias: self.gate.bias_address(),
            inputs: self.inputs.address().offset(2 * self.columns.0),
            picks: pass.is_narrowed.then(|| pass.slots.step()),
            rows: rows as u32,
            width: width as u32,
            stride: self.columns.1 as u32,
            activation: self.activation,
        };
        self.kernel.launch(stream, Launch::covering(rows * width / 8, THREADS), &args)?;
        gemm.convert_and_multiply(stream, rows, gated, &self.projection.matrix, out)
    }
}
