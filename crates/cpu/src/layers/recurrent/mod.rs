//! Gated DeltaNet and Mamba-2. Every token takes the same steps, whether it is new or replayed, so
//! its bits do not depend on how a sequence is cut into rows.

mod scan;

use baton_core::StateStep;
use baton_engine::DeviceError;
use baton_model::Rule;

use self::scan::Scan;
use super::{Layer, OutputProjection, Pass, Site};
use crate::{Machine, batch::StateRow, linear::Matrix, math, state::StateShape};

pub(super) struct Recurrent {
    state_layer: usize,
    shape: StateShape,
    /// The bytes that the layers before it have in all of this shard's lanes.
    offset: usize,
    /// Gives the convolution's channels.
    qkv: Matrix,
    /// Gives dt, and then any beta. It is apart because it may be stored in another format.
    rates: Matrix,
    gate: Matrix,
    scan: Scan,
    norm: GatedNorm,
    output: OutputProjection,
}

struct GatedNorm {
    /// One for each of a token's values.
    gains: Vec<f32>,
    eps: f32,
    /// The number of values that are normed together.
    group: usize,
    gates_first: bool,
}

impl Recurrent {
    pub fn new(
        machine: &mut Machine,
        whole: &baton_model::Recurrent,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let weights = &whole.part(site.shard);
        let rates = match &weights.rule {
            Rule::Delta { beta } => vec![&weights.dt, beta],
            Rule::Mamba2 { .. } => vec![&weights.dt],
        };
        Ok(Self {
            state_layer: weights.state_layer,
            shape: StateShape::of(weights),
            offset: StateShape::bytes_of_each(site.decoder, site.shard)
                .take(weights.state_layer)
                .sum(),
            qkv: Matrix::stacked(machine, &[&weights.q, &weights.k, &weights.v])?,
            rates: Matrix::stacked(machine, &rates)?,
            gate: Matrix::new(machine, &weights.gate)?,
            scan: Scan::new(weights),
            norm: GatedNorm::new(weights),
            output: OutputProjection::new(machine, &whole.o, whole.columns(), site.shard)?,
        })
    }

    /// Makes `state` the stored matrices, and `inputs` those of the tokens before `row`: the
    /// convolution's history, and then the pending ones.
    fn restore(
        &self,
        pass: &Pass,
        row: &StateRow,
        state: &mut Vec<f32>,
        inputs: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let StateStep { base, read, .. } = &row.step;
        state.clear();
        state.resize(self.shape.matrices + self.shape.history(), 0.0);
        if let Some(pages) = read {
            pass.kv.read_state(pages, self.offset, self.shape, state);
        }
        inputs.clear();
        inputs.extend(state.drain(self.shape.matrices..));
        let kept = pass.kv.pending.get(&(row.slot, self.state_layer)).map_or(&[][..], |x| x);
        let pending = kept.get(..(row.start - base) as usize * self.shape.input_width);
        let gap = || DeviceError(format!("slot {} has skipped some positions", row.slot.0));
        inputs.extend_from_slice(pending.ok_or_else(gap)?);
        Ok(())
    }

    /// Takes `state` through `inputs`, storing it at the boundary that `row` commits, and adds the
    /// heads' outputs for the row's own tokens to `out`.
    fn advance(
        &self,
        pass: &mut Pass,
        row: &StateRow,
        state: &mut [f32],
        inputs: &[f32],
        out: &mut Vec<f32>,
    ) {
        let (StateStep { base, write, .. }, width) = (&row.step, self.shape.input_width);
        let (mut tokens, history) = (pass.scratch.take(), self.shape.history());
        self.scan.prepare(pass.machine, inputs, &mut tokens);
        let committed = write.as_ref().map_or(0, |(boundary, _)| (boundary - base) as usize);
        let replayed = (row.start - base) as usize;
        let (before, after) = tokens.split_at(committed * self.scan.token_width());

        self.scan.run(pass.machine, state, before, replayed, out);
        let inputs = &inputs[committed * width..];
        if let Some((_, pages)) = write {
            pass.kv.write_state(pages, self.offset, self.shape, state, &inputs[..history]);
        }
        self.scan.run(pass.machine, state, after, replayed.saturating_sub(committed), out);
        inputs[history..]
            .clone_into(pass.kv.pending.entry((row.slot, self.state_layer)).or_default());
        pass.scratch.give_back(tokens);
    }
}

impl Layer for Recurrent {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        _residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let mut buffers = [(); 6].map(|()| pass.scratch.take());
        let [qkv, rates, gates, state, inputs, heads] = &mut buffers;
        pass.project(&self.qkv, input, qkv);
        pass.project(&self.rates, input, rates);
        pass.project(&self.gate, input, gates);

        let mut projected = qkv.chunks(self.qkv.outputs()).zip(rates.chunks(self.rates.outputs()));
        heads.clear();
        for row in &pass.batch.states {
            self.restore(pass, row, state, inputs)?;
            for (qkv, rates) in projected.by_ref().take(row.tokens) {
                inputs.extend_from_slice(qkv);
                inputs.extend_from_slice(rates);
            }
            self.advance(pass, row, state, inputs, heads);
        }
        self.norm.apply(pass.machine, heads, gates);
        self.output.run(pass, heads, out)?;
        buffers.into_iter().rev().for_each(|buffer| pass.scratch.give_back(buffer));
        Ok(())
    }
}

impl GatedNorm {
    fn new(layer: &baton_model::Recurrent) -> Self {
        let baton_model::Recurrent { heads, key_heads, value_dim, norm, .. } = layer;
        let (gains, group, gates_first) = match layer.rule {
            Rule::Delta { .. } => (norm.gains(*value_dim).repeat(*heads), *value_dim, false),
            Rule::Mamba2 { .. } => {
                (norm.gains(heads * value_dim), heads / key_heads * value_dim, true)
            }
        };
        Self { gains, eps: norm.eps, group, gates_first }
    }

    fn apply(&self, machine: &mut Machine, values: &mut [f32], gates: &[f32]) {
        let isa = machine.isa;
        machine.pool.for_rows(values, self.group, |index, values| {
            let gains = &self.gains[index * self.group % self.gains.len()..];
            isa.vectorize(
                #[inline(always)]
                || {
                    if !self.gates_first {
                        math::rms_norm(values, gains, self.eps);
                    }
                    for (value, &gate) in values.iter_mut().zip(&gates[index * self.group..]) {
                        *value *= math::silu(gate);
                    }
                    if self.gates_first {
                        math::rms_norm(values, gains, self.eps);
                    }
                },
            );
        });
    }
}
