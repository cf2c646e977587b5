//! LoRA adapters: the slots that hold them, and what they add to a matrix's outputs.
//!
//! Each row's update is computed on its own, and each of its outputs is a sum in a fixed order. So
//! its bits depend neither on the other rows nor on which outputs a shard has.

use baton_core::{AdapterLimits, AdapterWeights, LowRank, StepPlan};
use baton_model::{Linear, Origin, Stride};

use crate::{Machine, math};

/// The fewest values of rows, inputs and outputs together, worth handing to another thread.
const TASK_VALUES_MIN: usize = 4 << 10;

/// A slot shares the values of its adapter with the worker, so it takes next to no memory. It has
/// its own map of them, so that the scheduler can tell when the worker has dropped the adapter.
pub(crate) struct AdapterSlots(Vec<Option<AdapterWeights>>);

/// The adapter of each row of some activations. It is empty if no row has one.
#[derive(Clone, Default)]
pub(crate) struct RowAdapters<'a>(Vec<Option<&'a AdapterWeights>>);

/// The parts of a matrix: how many outputs each has, and where adapters would know them from.
pub(crate) struct Sites(Vec<(usize, Option<Origin>)>);

impl AdapterSlots {
    pub fn new(limits: Option<AdapterLimits>) -> Self {
        Self(vec![None; limits.map_or(0, |limits| limits.slots as usize)])
    }

    pub fn clear(&mut self) {
        self.0.fill(None);
    }

    /// Takes in the plan's loads, and returns the adapters of its tokens.
    pub fn advance(&mut self, plan: &StepPlan) -> Result<RowAdapters<'_>, &'static str> {
        plan.adapters.unloads.iter().for_each(|slot| self.0[slot.0 as usize] = None);
        for (slot, weights) in &plan.adapters.loads {
            self.0[slot.0 as usize] = Some(AdapterWeights::clone(weights));
        }
        let mut tokens = Vec::new();
        for (row, slot) in plan.rows.iter().zip(&plan.adapters.rows) {
            let held = slot.map(|slot| self.0[slot.0 as usize].as_ref());
            let weights = held.map(|it| it.ok_or("an adapter's slot is empty")).transpose()?;
            tokens.resize(tokens.len() + row.input.num_tokens() as usize, weights);
        }
        Ok(RowAdapters(tokens))
    }
}

impl RowAdapters<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        if self.is_empty() {
            return Self::default();
        }
        Self(rows.into_iter().map(|row| self.0[row]).collect())
    }
}

impl Sites {
    pub fn of(parts: &[&Linear]) -> Self {
        Self(parts.iter().map(|part| (part.outputs(), part.origin.clone())).collect())
    }

    /// What each row of `x` adds to the outputs of all parts, or nothing if its adapter leaves them alone.
    pub fn updates(
        &self,
        machine: &mut Machine,
        adapters: &RowAdapters,
        x: &[f32],
        inputs: usize,
    ) -> Vec<Vec<f32>> {
        if adapters.is_empty() {
            return Vec::new();
        }
        assert_eq!(adapters.0.len() * inputs, x.len(), "each row has its adapter");
        let (isa, outputs) = (machine.isa, self.0.iter().map(|(outputs, _)| outputs).sum());
        let mut updates = vec![Vec::new(); adapters.0.len()];
        let grain = TASK_VALUES_MIN.div_ceil(inputs + outputs);
        machine.pool.for_rows_with_grain(&mut updates, 1, grain, |row, update| {
            let Some(adapter) = adapters.0[row] else { return };
            let (x, update, mut end) = (&x[row * inputs..][..inputs], &mut update[0], 0);
            for (width, origin) in &self.0 {
                end += width;
                let Some(origin) = origin else { continue };
                let Some(weights) = adapter.0.get(&origin.module) else { continue };
                update.resize(outputs, 0.0);
                let out = &mut update[end - width..end];
                isa.vectorize(
                    #[inline(always)]
                    || add_update(weights, origin, x, out),
                );
            }
        });
        updates
    }
}

#[inline(always)]
fn add_update(weights: &LowRank, origin: &Origin, x: &[f32], out: &mut [f32]) {
    let [outputs, inputs] = origin.shape;
    for (a, b) in weights.a.chunks_exact(inputs).zip(weights.b.chunks_exact(outputs)) {
        if origin.is_transposed {
            let factor = math::dot(&b[origin.strides[0].first..][..x.len()], x) * weights.scale;
            out.iter_mut().zip(a).for_each(|(out, a)| *out += factor * a);
            continue;
        }
        let (factor, mut end) = (math::dot(a, x) * weights.scale, 0);
        for &Stride { first, step, len } in &origin.strides {
            end += len;
            let out = out[end - len..end].iter_mut();
            if step == 1 {
                out.zip(&b[first..]).for_each(|(out, b)| *out += factor * b);
            } else {
                out.zip(b[first..].iter().step_by(step)).for_each(|(out, b)| *out += factor * b);
            }
        }
    }
}
