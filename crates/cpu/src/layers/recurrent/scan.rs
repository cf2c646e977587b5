//! The convolution and the recurrence, as [`baton_model::Recurrent`] gives them.

use baton_model::{Recurrent, Rule, Tensor};

use crate::{Machine, math, state::StateShape};

/// The fewest updates of a state's values worth handing to another thread.
const TASK_UPDATES_MIN: usize = 64 << 10;

pub(super) struct Scan {
    heads: usize,
    key_heads: usize,
    key_dim: usize,
    value_dim: usize,
    shape: StateShape,
    /// For each tap, a weight for each channel.
    taps: Vec<Vec<f32>>,
    /// One for each channel.
    biases: Vec<f32>,
    dt_biases: Vec<f32>,
    /// `-exp(a_log)` for each head.
    decay_rates: Vec<f32>,
    /// Mamba-2 has one for each head, and the delta rule has none.
    skips: Option<Vec<f32>>,
}

/// What one token brings to one head.
struct HeadInput<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    /// Multiplies what the token writes: beta under the delta rule, and dt in Mamba-2.
    strength: f32,
}

impl Scan {
    pub fn new(layer: &Recurrent) -> Self {
        let &Recurrent { heads, key_heads, key_dim, value_dim, ref convolution, .. } = layer;
        let (weights, taps) = (convolution.weight.to_f32(), convolution.taps());
        let tap = |tap| weights.iter().copied().skip(tap).step_by(taps).collect();
        let no_biases = || vec![0.0; convolution.channels()];
        Self {
            heads,
            key_heads,
            key_dim,
            value_dim,
            shape: StateShape::of(layer),
            taps: (0..taps).map(tap).collect(),
            biases: convolution.bias.as_ref().map_or_else(no_biases, Tensor::to_f32),
            dt_biases: layer.dt_bias.to_f32(),
            decay_rates: layer.a_log.to_f32().into_iter().map(|x| -math::exp(x)).collect(),
            skips: match &layer.rule {
                Rule::Delta { .. } => None,
                Rule::Mamba2 { skip } => Some(skip.to_f32()),
            },
        }
    }

    /// Of a prepared token: q, k and v, then each head's decay, then each head's strength.
    pub fn token_width(&self) -> usize {
        self.biases.len() + 2 * self.heads
    }

    /// Makes `tokens` a prepared token for each row of `inputs` after the convolution's history.
    pub fn prepare(&self, machine: &mut Machine, inputs: &[f32], tokens: &mut Vec<f32>) {
        let (isa, width, channels) = (machine.isa, self.shape.input_width, self.biases.len());
        tokens.resize((inputs.len() / width - self.shape.history_tokens) * self.token_width(), 0.0);
        machine.pool.for_rows(tokens, self.token_width(), |index, token| {
            let window = &inputs[index * width..][..self.shape.history() + width];
            let (qkv, rates) = token.split_at_mut(channels);
            isa.vectorize(
                #[inline(always)]
                || {
                    self.convolve(window, qkv);
                    self.set_rates(&window[self.shape.history() + channels..], rates);
                },
            );
        });
    }

    #[inline(always)]
    fn convolve(&self, window: &[f32], qkv: &mut [f32]) {
        qkv.copy_from_slice(&self.biases);
        for (weights, inputs) in self.taps.iter().zip(window.chunks(self.shape.input_width)) {
            for ((sum, weight), &input) in qkv.iter_mut().zip(weights).zip(inputs) {
                *sum = weight.mul_add(input, *sum);
            }
        }
        for value in qkv.iter_mut() {
            *value = math::silu(*value);
        }
        if self.skips.is_none() {
            let query_scale = 1.0 / (self.key_dim as f32).sqrt();
            let queries_and_keys = qkv.chunks_mut(self.key_dim).take(2 * self.key_heads);
            for (index, head) in queries_and_keys.enumerate() {
                let scale = if index < self.key_heads { query_scale } else { 1.0 };
                let scale = scale / (math::sum(head, |x| x * x) + Rule::L2_EPS).sqrt();
                head.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }

    #[inline(always)]
    fn set_rates(&self, projected: &[f32], rates: &mut [f32]) {
        for head in 0..self.heads {
            let dt = math::softplus(projected[head] + self.dt_biases[head]);
            rates[head] = math::exp(self.decay_rates[head] * dt);
            rates[self.heads + head] = match self.skips {
                Some(_) => dt,
                None => math::sigmoid(projected[self.heads + head]),
            };
        }
    }

    /// Takes every head's matrix in `state` through the prepared `tokens`. For each of them but the
    /// first `replayed`, it adds a row of all heads' outputs to `out`.
    pub fn run(
        &self,
        machine: &mut Machine,
        state: &mut [f32],
        tokens: &[f32],
        replayed: usize,
        out: &mut Vec<f32>,
    ) {
        let (isa, count) = (machine.isa, tokens.len() / self.token_width());
        if count == 0 {
            return;
        }
        let (matrix_values, outputs) =
            (self.key_dim * self.value_dim, count.saturating_sub(replayed));
        let mut heads: Vec<_> =
            state.chunks_mut(matrix_values).map(|matrix| (matrix, Vec::new())).collect();
        let grain = TASK_UPDATES_MIN.div_ceil(count * matrix_values);
        machine.pool.for_rows_with_grain(&mut heads, 1, grain, |head, entry| {
            let (matrix, outputs) = &mut entry[0];
            *outputs = isa.vectorize(
                #[inline(always)]
                || self.run_head(head, matrix, tokens, replayed),
            );
        });
        for token in 0..outputs {
            for (_, outputs) in &heads {
                out.extend_from_slice(&outputs[token * self.value_dim..][..self.value_dim]);
            }
        }
    }

    #[inline(always)]
    fn run_head(
        &self,
        head: usize,
        matrix: &mut [f32],
        tokens: &[f32],
        replayed: usize,
    ) -> Vec<f32> {
        let (mut written, mut outputs) = (vec![0.0; self.value_dim], Vec::new());
        let skip = self.skips.as_ref().map(|skips| skips[head]);
        for (index, token) in tokens.chunks(self.token_width()).enumerate() {
            let HeadInput { q, k, v, decay, strength } = self.input_of(head, token);
            // The delta rule writes only what the decayed state lacks of the value.
            written.fill(0.0);
            if skip.is_none() {
                add_read(matrix, k, &mut written);
            }
            for (written, v) in written.iter_mut().zip(v) {
                *written = strength * (v - decay * *written);
            }
            for (row, k) in matrix.chunks_exact_mut(self.value_dim).zip(k) {
                for (value, &written) in row.iter_mut().zip(&written) {
                    *value = k.mul_add(written, decay * *value);
                }
            }
            if index >= replayed {
                let end = outputs.len();
                outputs.extend(v.iter().map(|v| skip.unwrap_or(0.0) * v));
                add_read(matrix, q, &mut outputs[end..]);
            }
        }
        outputs
    }

    #[inline(always)]
    fn input_of<'a>(&self, head: usize, token: &'a [f32]) -> HeadInput<'a> {
        let (queries, rest) = token.split_at(self.key_heads * self.key_dim);
        let (keys, rest) = rest.split_at(queries.len());
        let (values, rates) = rest.split_at(self.heads * self.value_dim);
        let key_start = head / (self.heads / self.key_heads) * self.key_dim;
        HeadInput {
            q: &queries[key_start..][..self.key_dim],
            k: &keys[key_start..][..self.key_dim],
            v: &values[head * self.value_dim..][..self.value_dim],
            decay: rates[head],
            strength: rates[self.heads + head],
        }
    }
}

/// Adds `matrixᵀ key` to `sums`.
#[inline(always)]
fn add_read(matrix: &[f32], key: &[f32], sums: &mut [f32]) {
    for (row, key) in matrix.chunks_exact(sums.len()).zip(key) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum = key.mul_add(value, *sum);
        }
    }
}
