//! Makes one vector of the final states of a prompt's tokens.

use std::ops::Range;

use baton_core::{RowOutput, StepPlan};
use baton_engine::DeviceError;
use baton_model::{Linear, Pooling};

use crate::{Machine, batch::Batch, linear::Matrix, math};

pub(crate) struct Pooler {
    pooling: Pooling,
    dense: Option<Matrix>,
    classifier: Option<Matrix>,
}

impl Pooler {
    pub fn new(machine: &mut Machine, pooler: &baton_model::Pooler) -> Result<Self, DeviceError> {
        let mut matrix =
            |x: &Option<Linear>| x.as_ref().map(|x| Matrix::new(machine, x)).transpose();
        let (dense, classifier) = (matrix(&pooler.dense)?, matrix(&pooler.classifier)?);
        Ok(Self { pooling: pooler.pooling, dense, classifier })
    }

    /// Asks a decoder for the states that the plan's pooled rows need. Returns where among those
    /// each row's will be.
    pub fn want_states(&self, plan: &StepPlan, batch: &mut Batch) -> Vec<Range<usize>> {
        batch.wants_states = true;
        let mut runs = Vec::new();
        for pooled in &plan.pooled {
            let (Range { start, end }, first) =
                (batch.sequences[pooled.row].tokens.clone(), batch.wanted.len());
            batch.wanted.extend(if self.pooling == Pooling::Last { end - 1 } else { start }..end);
            runs.push(first..batch.wanted.len());
        }
        runs
    }

    /// `runs` divide the rows of `states` among the plan's pooled rows.
    pub fn outputs(
        &self,
        machine: &mut Machine,
        plan: &StepPlan,
        states: &[f32],
        runs: &[Range<usize>],
    ) -> Vec<RowOutput> {
        let mut outputs = vec![RowOutput::default(); plan.rows.len()];
        let Some(last) = runs.last() else { return outputs };
        let width = states.len() / last.end;
        let pool =
            |run: &Range<usize>| self.pool(&states[run.start * width..run.end * width], width);
        let mut vectors: Vec<f32> = runs.iter().flat_map(pool).collect();
        if let Some(dense) = &self.dense {
            dense.apply(machine, &vectors.clone(), &mut vectors);
            vectors.iter_mut().for_each(|x| *x = math::tanh(*x));
        }
        if let Some(classifier) = &self.classifier {
            classifier.apply(machine, &vectors.clone(), &mut vectors);
        }
        for (pooled, vector) in plan.pooled.iter().zip(vectors.chunks(vectors.len() / runs.len())) {
            outputs[pooled.row].pooled = vector.to_vec();
        }
        outputs
    }

    fn pool(&self, states: &[f32], width: usize) -> Vec<f32> {
        let fold = |join: fn(f32, f32) -> f32| {
            let mut vector = states[..width].to_vec();
            for row in states.chunks_exact(width).skip(1) {
                vector.iter_mut().zip(row).for_each(|(value, &x)| *value = join(*value, x));
            }
            vector
        };
        let tokens = (states.len() / width) as f32;
        match self.pooling {
            Pooling::First => states[..width].to_vec(),
            Pooling::Last => states[states.len() - width..].to_vec(),
            Pooling::Mean => fold(|sum, x| sum + x).into_iter().map(|sum| sum / tokens).collect(),
            Pooling::Max => fold(f32::max),
        }
    }
}
