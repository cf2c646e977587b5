//! RMS and layer normalization.

use crate::{Machine, math};

pub(crate) struct Norm {
    gains: Vec<f32>,
    eps: f32,
}

impl Norm {
    pub fn new(norm: &baton_model::Norm, width: usize) -> Self {
        Self { gains: norm.gains(width), eps: norm.eps }
    }

    /// Norms each run of the norm's width on its own. To be inlined into `Isa::vectorize`.
    #[inline(always)]
    pub fn apply_inline(&self, values: &mut [f32]) {
        for row in values.chunks_exact_mut(self.gains.len()) {
            math::rms_norm(row, &self.gains, self.eps);
        }
    }

    /// The same, on all threads.
    pub fn apply(&self, machine: &mut Machine, values: &mut [f32]) {
        let isa = machine.isa;
        machine.pool.for_rows(values, self.gains.len(), |_, row| {
            isa.vectorize(
                #[inline(always)]
                || self.apply_inline(row),
            );
        });
    }

    pub fn apply_into(&self, machine: &mut Machine, values: &[f32], out: &mut Vec<f32>) {
        values.clone_into(out);
        self.apply(machine, out);
    }
}

pub(crate) struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    eps: f32,
}

impl LayerNorm {
    pub fn new(norm: &baton_model::LayerNorm) -> Self {
        Self { weight: norm.weight.to_f32(), bias: norm.bias.to_f32(), eps: norm.eps }
    }

    #[inline(always)]
    pub fn apply_to_row(&self, row: &mut [f32]) {
        let mean = math::sum(row, |x| x) / row.len() as f32;
        row.iter_mut().for_each(|x| *x -= mean);
        math::rms_norm(row, &self.weight, self.eps);
        row.iter_mut().zip(&self.bias).for_each(|(x, bias)| *x += bias);
    }

    /// Norms each row, on all threads.
    pub fn apply(&self, machine: &mut Machine, values: &mut [f32]) {
        let isa = machine.isa;
        machine.pool.for_rows(values, self.weight.len(), |_, row| {
            isa.vectorize(
                #[inline(always)]
                || self.apply_to_row(row),
            );
        });
    }
}
