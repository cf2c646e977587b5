//! Per-layer embeddings: each layer gets an input of its own for each token, and gates it.

use baton_model as model;

use super::{Builder, Input, InputProjection, Norm, Op, Pass, Projection, residual::Term};
use crate::{
    error::Result,
    linear::{Matrix, Output},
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
    gate: InputProjection,
    activation: Activation,
    projection: Projection,
    inputs: Region,
    /// The layer's first column in `inputs`, and the length of their rows.
    columns: (usize, usize),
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
        Ok(Self {
            gate: InputProjection::new(builder, &[&spec.gate], input)?,
            activation: Activation::gating(spec.activation)
                .expect("a gate has an activation that gates"),
            projection: Projection::new(builder, &[&spec.projection])?,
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
        Term::of_matmul(&self.out, &self.projection.linear)
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (stream, rows, width) = (pass.stream, pass.rows(), self.gate.linear.matrix.n);
        let [gated, out] = [&self.gated, &self.out].map(Region::address);
        self.gate.run(pass, gated)?;
        let args = per_layer_gate::Args {
            gate: gated,
            bias: self.gate.linear.bias_address(),
            inputs: self.inputs.address().offset(2 * self.columns.0),
            picks: pass.is_narrowed.then(|| pass.slots.step()),
            rows: rows as u32,
            width: width as u32,
            stride: self.columns.1 as u32,
            activation: self.activation,
        };
        self.kernel.launch(stream, Launch::covering(rows * width / 8, THREADS), &args)?;
        self.projection.run(pass, gated, out)
    }
}
