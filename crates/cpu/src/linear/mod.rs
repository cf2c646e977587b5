//! A weight matrix in its stored type, rearranged for the product kernel.
//!
//! Outputs are grouped in panels of sixteen, each `[inputs, 16]`, and panels in pairs.

mod dense;
mod quantized;
mod widen;

use std::ops::Range;

use baton_engine::DeviceError;
use baton_model::{Activation, Linear};
use bytemuck::cast_slice;

use self::{dense::DensePanels, quantized::QuantizedPanels};
use crate::{
    Machine,
    adapters::{RowAdapters, Sites},
    math,
    memory::Arena,
    pool::Disjoint,
    simd::{Isa, LANES, Lanes, Rows, Sums},
};

const PAIR_OUTPUTS: usize = 2 * LANES;
/// Rows that meet every weight before the next rows do. They stay in the second-level cache, and
/// are whole tiles on every instruction set.
const BLOCK_ROWS: usize = 96;
/// The fewest multiplications worth handing to another thread.
const TASK_PRODUCTS_MIN: usize = 256 << 10;
/// Below this many rows a product takes as long as reading its weights.
const MEMORY_BOUND_ROWS: usize = 8;

/// What becomes of the sums.
#[derive(Clone, Copy)]
enum Finish {
    /// Multiplied by this.
    Store(f32),
    /// `activation(gate) * up`, where each pair is a panel of each.
    Gate(Activation),
    /// The activation of each, with no gate.
    Activate(Activation),
}

enum Panels {
    Dense(DensePanels),
    Quantized(QuantizedPanels),
}

pub(crate) struct Matrix {
    panels: Panels,
    /// One for each pair of panels; zero where there is no bias.
    biases: Vec<Sums>,
    inputs: usize,
    outputs: usize,
    finish: Finish,
    sites: Sites,
}

/// Which row of which part an output comes from; `None` is padding.
type Source = Option<(usize, usize)>;

impl Matrix {
    pub fn new(machine: &mut Machine, linear: &Linear) -> Result<Self, DeviceError> {
        Self::stacked(machine, &[linear])
    }

    /// Multiplies its outputs by `scale`.
    pub fn scaled(machine: &mut Machine, linear: &Linear, scale: f32) -> Result<Self, DeviceError> {
        Ok(Self { finish: Finish::Store(scale), ..Self::new(machine, linear)? })
    }

    /// Computes `activation(linear(x))`.
    pub fn activated(
        machine: &mut Machine,
        linear: &Linear,
        activation: Activation,
    ) -> Result<Self, DeviceError> {
        Ok(Self { finish: Finish::Activate(activation), ..Self::new(machine, linear)? })
    }

    /// The outputs of `parts`, one after another.
    pub fn stacked(machine: &mut Machine, parts: &[&Linear]) -> Result<Self, DeviceError> {
        let sites = Sites::of(parts);
        let runs: Vec<_> = parts.iter().flat_map(|part| part.runs()).collect();
        let parts = &runs.iter().collect::<Vec<_>>();
        let rows = |(part, linear): (usize, &&Linear)| {
            (0..linear.outputs()).map(move |row| Some((part, row)))
        };
        let mut sources: Vec<_> = parts.iter().enumerate().flat_map(rows).collect();
        let outputs = sources.len();
        sources.resize(outputs.next_multiple_of(PAIR_OUTPUTS), None);
        Self::pack(machine, parts, &sources, outputs, Finish::Store(1.0), sites)
    }

    /// Computes `activation(gate(x)) * up(x)`.
    pub fn gated(
        machine: &mut Machine,
        gate: &Linear,
        up: &Linear,
        activation: Activation,
    ) -> Result<Self, DeviceError> {
        let outputs = gate.outputs();
        let source = |index: usize| {
            let row = index / PAIR_OUTPUTS * LANES + index % LANES;
            (row < outputs).then_some((index / LANES % 2, row))
        };
        let sources: Vec<_> = (0..2 * outputs.next_multiple_of(LANES)).map(source).collect();
        let parts = &[gate, up];
        Self::pack(machine, parts, &sources, outputs, Finish::Gate(activation), Sites::of(parts))
    }

    fn pack(
        machine: &mut Machine,
        parts: &[&Linear],
        sources: &[Source],
        outputs: usize,
        finish: Finish,
        sites: Sites,
    ) -> Result<Self, DeviceError> {
        let inputs = parts[0].inputs();
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let panels = match QuantizedPanels::new(machine, &weights, sources)? {
            Some(panels) => Panels::Quantized(panels),
            None => Panels::Dense(DensePanels::new(machine, &weights, sources)?),
        };
        let stored: Vec<_> = parts.iter().map(|x| x.bias.as_ref().map(|x| x.to_f32())).collect();
        let bias =
            |source: &Source| source.and_then(|(part, row)| Some(stored[part].as_ref()?[row]));
        let biases: Vec<f32> = sources.iter().map(|source| bias(source).unwrap_or(0.0)).collect();
        Ok(Self { panels, biases: cast_slice(&biases).to_vec(), inputs, outputs, finish, sites })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The weights of one output of a matrix that is neither gated nor quantized.
    pub fn row(&self, weights: &Arena, output: usize) -> Vec<f32> {
        let Panels::Dense(panels) = &self.panels else { unreachable!("only floats are tied") };
        panels.row(weights, output)
    }

    /// Multiplies `x`, which is `[rows, inputs]`, into `out`, which becomes `[rows, outputs]`.
    pub fn apply(&self, machine: &mut Machine, x: &[f32], out: &mut Vec<f32>) {
        self.apply_adapted(machine, &RowAdapters::default(), x, out);
    }

    /// The same, with each row's adapter added to its sums.
    pub fn apply_adapted(
        &self,
        machine: &mut Machine,
        adapters: &RowAdapters,
        x: &[f32],
        out: &mut Vec<f32>,
    ) {
        let updates = self.sites.updates(machine, adapters, x, self.inputs);
        let rows = x.len() / self.inputs;
        out.resize(rows * self.outputs, 0.0);
        let out = Disjoint::new(out);
        let items = rows.div_ceil(BLOCK_ROWS) * self.biases.len();
        let item_products = self.inputs * PAIR_OUTPUTS * rows.clamp(MEMORY_BOUND_ROWS, BLOCK_ROWS);
        let (isa, weights) = (machine.isa, &machine.weights);
        machine.pool.run(items, TASK_PRODUCTS_MIN.div_ceil(item_products), |items| {
            self.compute(isa, weights, x, &updates, items, &out);
        });
    }

    /// An item is one block of rows against one pair of panels.
    fn compute(
        &self,
        isa: Isa,
        weights: &Arena,
        x: &[f32],
        updates: &[Vec<f32>],
        items: Range<usize>,
        out: &Disjoint<f32>,
    ) {
        let pair_width = if matches!(self.finish, Finish::Gate(_)) { LANES } else { PAIR_OUTPUTS };
        let mut sums = vec![Sums::default(); BLOCK_ROWS.min(x.len() / self.inputs)];
        for item in items {
            let (first_row, pair) =
                (item / self.biases.len() * BLOCK_ROWS, item % self.biases.len());
            let x = Rows { values: &x[first_row * self.inputs..], stride: self.inputs };
            let sums = &mut sums[..BLOCK_ROWS.min(x.values.len() / self.inputs)];
            let panels = [2 * pair, 2 * pair + 1];
            match &self.panels {
                Panels::Dense(dense) => dense.product(isa, weights, x, panels, sums),
                Panels::Quantized(quantized) => quantized.product(isa, weights, x, panels, sums),
            }

            let column = pair * pair_width;
            let width = pair_width.min(self.outputs - column);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, sums) in (first_row..).zip(sums) {
                        if let Some(update) = updates.get(row).filter(|it| !it.is_empty()) {
                            self.add(update, column..column + width, sums);
                        }
                        // SAFETY: no other item has both these rows and these columns.
                        let out = unsafe { out.part(row * self.outputs + column, width) };
                        self.finish.apply(sums, &self.biases[pair], out);
                    }
                },
            );
        }
    }

    /// `update` has the outputs of the matrix's parts, one part after another.
    #[inline(always)]
    fn add(&self, update: &[f32], columns: Range<usize>, sums: &mut Sums) {
        let add = |sums: &mut [f32], update: &[f32]| {
            sums.iter_mut().zip(&update[columns.clone()]).for_each(|(sum, x)| *sum += x);
        };
        if let Finish::Gate(_) = self.finish {
            add(&mut sums[0], update);
            add(&mut sums[1], &update[self.outputs..]);
        } else {
            add(sums.as_flattened_mut(), update);
        }
    }
}

impl Finish {
    #[inline(always)]
    fn apply(self, sums: &Sums, biases: &Sums, out: &mut [f32]) {
        let mut values = [0.0; PAIR_OUTPUTS];
        for (i, value) in values.iter_mut().enumerate() {
            *value = sums.as_flattened()[i] + biases.as_flattened()[i];
        }
        match self {
            Self::Store(scale) => values.iter_mut().for_each(|value| *value *= scale),
            Self::Gate(activation) => {
                let (gates, ups) = values.split_at_mut(LANES);
                math::gate(activation, gates, ups);
            }
            Self::Activate(activation) => math::gate(activation, &mut values, &[1.0; PAIR_OUTPUTS]),
        }
        out.copy_from_slice(&values[..out.len()]);
    }
}

/// Copies one output's weights, of `SIZE` bytes each, into its lane of a panel.
fn fill_lane<const SIZE: usize>(panel: &mut [u8], lane: usize, weights: &[u8]) {
    let panel: &mut [Lanes<[u8; SIZE]>] = panel.as_chunks_mut().0.as_chunks_mut().0;
    for (lanes, weight) in panel.iter_mut().zip(weights.as_chunks().0) {
        lanes[lane] = *weight;
    }
}
