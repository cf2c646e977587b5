//! Turns the states of a tower's patches into rows for the decoder.

use baton_model::HeadStage;

use super::rows::{SPARE, STATES};
use crate::{
    encoder::{Dense, Pass, RowNorm},
    error::Result,
    layers::Builder,
    linear::room_for,
    runtime::{Address, Buffer, Kernel, Launch, Region, Source, kernels::pool_patches},
};

pub struct Head {
    states: Region,
    hidden: usize,
    /// Each with its output.
    stages: Vec<(Stage, Region)>,
}

enum Stage {
    Norm(RowNorm),
    Pool(Pool),
    Dense(Dense),
}

/// A mean, a standardization, or both in one: Gemma 4's means are too large to round in between.
struct Pool {
    count: usize,
    width: usize,
    factor: f32,
    /// The bias and the scale.
    standard: Option<[Buffer; 2]>,
    kernel: Kernel,
}

impl Stage {
    /// How many values it reads for each row, and how many it writes.
    fn widths(&self) -> [usize; 2] {
        match self {
            Self::Norm(norm) => [norm.width; 2],
            Self::Pool(pool) => [pool.count * pool.width, pool.width],
            Self::Dense(dense) => [dense.inputs(), dense.outputs()],
        }
    }
}

impl Head {
    pub fn new(
        builder: &mut Builder,
        specs: &[HeadStage],
        patches_per_token: usize,
    ) -> Result<Self> {
        let (hidden, rows_max) = (builder.hidden, builder.limits.tokens);
        let kernel = builder.loader.overlapping(Source::new(pool_patches::FILE));
        let pool = |count, factor, standard| {
            Stage::Pool(Pool { count, width: hidden, factor, standard, kernel: kernel.clone() })
        };
        let mut stages: Vec<(Stage, Region)> = Vec::new();
        let (mut input, mut values_max) = (STATES, rows_max * hidden);
        for spec in specs {
            let stage = match spec {
                HeadStage::LayerNorm(norm) => Stage::Norm(RowNorm::layer(builder, norm)?),
                HeadStage::Norm(norm) => Stage::Norm(RowNorm::rms(builder, norm, hidden)?),
                HeadStage::Mean(scale) => {
                    pool(patches_per_token, scale / patches_per_token as f32, None)
                }
                HeadStage::Standardize { bias, scale } => {
                    let [bias, scale] =
                        [bias, scale].map(|x| Buffer::holding(builder.stream, &x.to_f32()));
                    let own = Some([bias?, scale?]);
                    if let Some((Stage::Pool(Pool { standard: standard @ None, .. }), _)) =
                        stages.last_mut()
                    {
                        *standard = own;
                        continue;
                    }
                    pool(1, 1.0, own)
                }
                HeadStage::Linear(linear, activation) => {
                    let dense = |builder: &mut Builder| Dense::new(builder, linear, *activation);
                    Stage::Dense(builder.with_rows(values_max / linear.inputs(), dense)?)
                }
            };
            let ([reads, writes], output) = (stage.widths(), SPARE[stages.len() % 2]);
            let rows = values_max / reads;
            builder.scratch.activations(input, 2 * room_for(rows) * reads);
            stages.push((stage, builder.scratch.activations(output, 2 * room_for(rows) * writes)));
            (input, values_max) = (output, rows * writes);
        }
        Ok(Self { states: builder.rows(STATES, hidden), hidden, stages })
    }

    /// Leaves the states as they are, and returns where the tokens' rows are.
    pub fn run(&self, pass: &Pass) -> Result<Address> {
        let (mut x, mut values) = (self.states.address(), pass.sequences.rows() * self.hidden);
        for (stage, out) in &self.stages {
            let ([reads, writes], out) = (stage.widths(), out.address());
            let rows = values / reads;
            match stage {
                Stage::Norm(norm) => norm.run(pass.stream, rows, x, out)?,
                Stage::Pool(pool) => pool.run(pass, rows, x, out)?,
                Stage::Dense(dense) => dense.run(pass, rows, x, out)?,
            }
            (x, values) = (out, rows * writes);
        }
        Ok(x)
    }
}

impl Pool {
    fn run(&self, pass: &Pass, rows: usize, x: Address, out: Address) -> Result<()> {
        let launch = Launch::covering(rows * self.width / 8, 256);
        let [bias, scale] = [0, 1].map(|index| Some(self.standard.as_ref()?[index].address()));
        let [rows, count, width] = [rows, self.count, self.width].map(|size| size as u32);
        let args =
            pool_patches::Args { x, bias, scale, out, rows, count, width, factor: self.factor };
        self.kernel.launch(pass.stream, launch, &args)
    }
}
