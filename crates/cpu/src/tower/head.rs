//! Turns the states of a tower's patches into rows for the decoder.

use baton_engine::DeviceError;
use baton_model::{HeadStage, Tower};

use crate::{
    Machine,
    layers::{LayerNorm, Norm},
    linear::Matrix,
};

pub(super) struct Head {
    stages: Vec<Stage>,
    hidden: usize,
    patches_per_token: usize,
}

/// As in [`HeadStage`].
enum Stage {
    LayerNorm(LayerNorm),
    Norm(Norm),
    Mean(f32),
    Standardize { bias: Vec<f32>, scale: Vec<f32> },
    Linear(Matrix),
}

impl Head {
    pub fn new(
        machine: &mut Machine,
        stages: &[HeadStage],
        tower: &Tower,
    ) -> Result<Self, DeviceError> {
        let hidden = tower.embedding.outputs();
        let stage = |stage: &HeadStage| {
            Ok(match stage {
                HeadStage::LayerNorm(norm) => Stage::LayerNorm(LayerNorm::new(norm)),
                HeadStage::Norm(norm) => Stage::Norm(Norm::new(norm, hidden)),
                HeadStage::Mean(scale) => Stage::Mean(*scale),
                HeadStage::Standardize { bias, scale } => {
                    Stage::Standardize { bias: bias.to_f32(), scale: scale.to_f32() }
                }
                HeadStage::Linear(linear, None) => Stage::Linear(Matrix::new(machine, linear)?),
                HeadStage::Linear(linear, Some(activation)) => {
                    Stage::Linear(Matrix::activated(machine, linear, *activation)?)
                }
            })
        };
        let stages = stages.iter().map(stage).collect::<Result<_, DeviceError>>()?;
        Ok(Self { stages, hidden, patches_per_token: tower.merge * tower.merge })
    }

    pub fn apply(&self, machine: &mut Machine, mut values: Vec<f32>) -> Vec<f32> {
        let &Self { hidden, patches_per_token, .. } = self;
        for stage in &self.stages {
            match stage {
                Stage::LayerNorm(norm) => norm.apply(machine, &mut values),
                Stage::Norm(norm) => norm.apply(machine, &mut values),
                Stage::Mean(scale) => {
                    let factor = scale / patches_per_token as f32;
                    let means = values.chunks_exact(patches_per_token * hidden).flat_map(|token| {
                        (0..hidden)
                            .map(move |at| token[at..].iter().step_by(hidden).sum::<f32>() * factor)
                    });
                    values = means.collect();
                }
                Stage::Standardize { bias, scale } => {
                    for (value, (bias, scale)) in
                        values.iter_mut().zip(bias.iter().zip(scale).cycle())
                    {
                        *value = (*value - bias) * scale;
                    }
                }
                Stage::Linear(matrix) => {
                    let mut out = Vec::new();
                    matrix.apply(machine, &values, &mut out);
                    values = out;
                }
            }
        }
        values
    }
}
