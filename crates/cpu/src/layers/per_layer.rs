//! Embeddings that give each layer an input of its own, and the gates that read them.

use baton_core::TokenId;
use baton_engine::DeviceError;
use baton_model::Activation;

use super::{Layer, Norm, Pass, Site};
use crate::{Machine, embedding::Table, linear::Matrix, math};

pub(crate) struct PerLayerEmbedding {
    table: Table,
    table_scale: f32,
    projection: Matrix,
    norm: Norm,
    scale: f32,
}

impl PerLayerEmbedding {
    pub fn new(
        machine: &mut Machine,
        weights: &baton_model::PerLayerEmbedding,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            table: Table::copy_of(machine, &weights.table)?,
            table_scale: weights.table_scale,
            projection: Matrix::scaled(machine, &weights.projection, weights.projection_scale)?,
            norm: Norm::new(&weights.norm, weights.width),
            scale: weights.scale,
        })
    }

    /// The values that all layers together get for one token.
    pub fn row_width(&self) -> usize {
        self.projection.outputs()
    }

    /// `embedded` has a row for each of `tokens`, and `out` becomes `[tokens, layers, width]`.
    pub fn apply(
        &self,
        machine: &mut Machine,
        tokens: &[TokenId],
        embedded: &[f32],
        out: &mut Vec<f32>,
    ) {
        self.projection.apply(machine, embedded, out);
        self.norm.apply(machine, out);
        machine.pool.for_rows(out, self.row_width(), |index, row| {
            let stored = self.table.row(&machine.weights, tokens[index] as usize);
            for (value, stored) in row.iter_mut().zip(stored) {
                *value = (*value + stored * self.table_scale) * self.scale;
            }
        });
    }
}

pub(super) struct PerLayerGate {
    gate: Matrix,
    projection: Matrix,
    activation: Activation,
    width: usize,
    layer: usize,
    layers: usize,
}

impl PerLayerGate {
    pub fn new(
        machine: &mut Machine,
        weights: &baton_model::PerLayerGate,
        site: Site,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            gate: Matrix::new(machine, &weights.gate)?,
            projection: Matrix::new(machine, &weights.projection)?,
            activation: weights.activation,
            width: weights.gate.outputs(),
            layer: site.layer,
            layers: site.decoder.num_layers(),
        })
    }
}

impl Layer for PerLayerGate {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        _residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let mut gated = pass.scratch.take();
        pass.project(&self.gate, input, &mut gated);
        let (isa, inputs) = (pass.machine.isa, &**pass.per_layer_inputs);
        pass.machine.pool.for_rows(&mut gated, self.width, |index, row| {
            let inputs = &inputs[(index * self.layers + self.layer) * self.width..];
            isa.vectorize(
                #[inline(always)]
                || math::gate(self.activation, row, inputs),
            );
        });
        pass.project(&self.projection, &gated, out);
        pass.scratch.give_back(gated);
        Ok(())
    }
}
