//! Makes one vector of the final states of each prompt, for encoders and decoders alike.

use std::ops::Range;

use baton_core::{RowOutput, StepOutput, StepPlan};
use baton_engine::STEPS_IN_FLIGHT_MAX;
use baton_model::{self as model, Pooling};

use super::Builder;
use crate::{
    error::Result,
    linear::{Gemm, Join, Linear, Output, room_for},
    runtime::{
        Address, Buffer, Event, Kernel, Launch, Pinned, Region, Source, Stream,
        kernels::{classify, pool_states},
    },
};

/// The columns of one block of `pool_states`, and its threads.
const STRIP: usize = 256;

/// Where a step's final states are, in bf16.
#[derive(Clone, Copy)]
pub enum States {
    OfAllTokens(Address),
    /// Only of the last token of each pooled row.
    OfLastTokens(Address),
}

impl States {
    /// With the states that belong to each of the plan's pooled rows.
    fn of_pooled_rows(self, plan: &StepPlan) -> (Address, Vec<Range<usize>>) {
        match self {
            Self::OfLastTokens(at) => {
                (at, (0..plan.pooled.len()).map(|row| row..row + 1).collect())
            }
            Self::OfAllTokens(at) => {
                let mut starts = vec![0];
                for row in &plan.rows {
                    starts.push(starts[starts.len() - 1] + row.input.num_tokens() as usize);
                }
                (at, plan.pooled.iter().map(|x| starts[x.row]..starts[x.row + 1]).collect())
            }
        }
    }
}

pub struct Pooler {
    pooling: Pooling,
    hidden: usize,
    pool: Kernel,
    classifier: Option<Classifier>,
    flights: Vec<Flight>,
    launched: usize,
    collected: usize,
}

struct Classifier {
    /// With its input, which is the pooled vectors in bf16.
    dense: Option<(Linear, Region)>,
    input: Region,
    weights: Buffer,
    bias: f32,
    kernel: Kernel,
}

/// The host memory of one step, which is the device's from launch until `done`.
struct Flight {
    runs: Pinned,
    vectors: Pinned,
    done: Event,
    /// For each row of the plan, whether it has a vector.
    is_pooled: Vec<bool>,
}

impl Pooler {
    pub fn new(builder: &mut Builder, pooler: &model::Pooler) -> Result<Self> {
        let (gpu, hidden, slots) = (&builder.loader.gpu, builder.hidden, builder.limits.slots);
        let flight = |_| {
            let runs = Pinned::new(gpu, slots * size_of::<pool_states::Run>() / 4)?;
            let (vectors, done) = (Pinned::new(gpu, slots * hidden)?, Event::new(gpu)?);
            Ok(Flight { runs, vectors, done, is_pooled: Vec::new() })
        };
        let classifier = |last| Classifier::new(builder, pooler.dense.as_ref(), last);
        Ok(Self {
            pooling: pooler.pooling,
            hidden,
            flights: (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?,
            classifier: pooler.classifier.as_ref().map(classifier).transpose()?,
            pool: builder.loader.ordered(Source::new(pool_states::FILE)),
            launched: 0,
            collected: 0,
        })
    }

    pub fn launch(
        &mut self,
        (stream, gemm): (&Stream, &Gemm),
        plan: &StepPlan,
        states: States,
    ) -> Result<()> {
        assert!(self.launched - self.collected < STEPS_IN_FLIGHT_MAX, "too many steps in flight");
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        flight.is_pooled = vec![false; plan.rows.len()];
        plan.pooled.iter().for_each(|pooled| flight.is_pooled[pooled.row] = true);
        let (states, runs) = states.of_pooled_rows(plan);
        let runs = Vec::from_iter(runs.into_iter().map(|Range { start, end }| {
            let (first_row, rows) = match self.pooling {
                Pooling::First => (start, 1),
                Pooling::Last => (end - 1, 1),
                Pooling::Mean | Pooling::Max => (start, end - start),
            };
            pool_states::Run { first_row: first_row as u32, rows: rows as u32 }
        }));
        if !runs.is_empty() {
            flight.runs.store(bytemuck::cast_slice(&runs))?;
            let (classifier, out) = (self.classifier.as_ref(), flight.vectors.address());
            let args = pool_states::Args {
                runs: flight.runs.address(),
                states,
                out: classifier.map_or(out, |classifier| classifier.input.address()),
                rounded: classifier.and_then(|x| x.dense.as_ref()).map(|(_, x)| x.address()),
                width: self.hidden as u32,
                takes_maximum: self.pooling == Pooling::Max,
            };
            let blocks = runs.len() * self.hidden.div_ceil(STRIP);
            self.pool.launch(stream, Launch::new(blocks, STRIP), &args)?;
            classifier
                .iter()
                .try_for_each(|x| x.run(stream, gemm, [runs.len(), self.hidden], out))?;
        }
        self.launched += 1;
        flight.done.record(stream)
    }

    /// Waits for the oldest step in flight.
    pub fn collect(&mut self) -> Result<StepOutput> {
        assert!(self.collected < self.launched, "no step is in flight");
        let flight = &self.flights[self.collected % STEPS_IN_FLIGHT_MAX];
        flight.done.wait()?;
        self.collected += 1;
        let width = if self.classifier.is_some() { 1 } else { self.hidden };
        let mut vectors = bytemuck::cast_slice::<_, f32>(flight.vectors.words()).chunks(width);
        let rows = flight.is_pooled.iter().map(|is_pooled| {
            let vector = is_pooled.then(|| vectors.next()).flatten();
            RowOutput { pooled: vector.unwrap_or_default().to_vec(), ..RowOutput::default() }
        });
        Ok(StepOutput { rows: rows.collect() })
    }
}

impl Classifier {
    fn new(
        builder: &mut Builder,
        dense: Option<&model::Linear>,
        last: &model::Linear,
    ) -> Result<Self> {
        let values = room_for(builder.limits.slots) * builder.hidden;
        let rows_max = builder.limits.slots;
        let dense = dense.map(|x| {
            builder
                .with_rows(rows_max, |builder| builder.joined(&[x], (Join::Stacked, Output::F32)))
        });
        let dense = dense.transpose()?;
        Ok(Self {
            dense: dense.map(|x| (x, builder.scratch.activations("pooled", 2 * values))),
            input: builder.scratch.activations("classifier input", 4 * values),
            weights: Buffer::holding(builder.stream, &last.weight.to_f32())?,
            bias: last.bias.as_ref().map_or(0.0, |bias| bias.to_f32()[0]),
            kernel: builder.loader.ordered(Source::new(classify::FILE)),
        })
    }

    fn run(
        &self,
        stream: &Stream,
        gemm: &Gemm,
        [rows, width]: [usize; 2],
        out: Address,
    ) -> Result<()> {
        let x = self.input.address();
        if let Some((dense, pooled)) = &self.dense {
            gemm.multiply(stream, rows, pooled.address(), &dense.matrix, x, Output::F32)?;
        }
        let args = classify::Args {
            x,
            dense_bias: self.dense.as_ref().and_then(|(dense, _)| dense.bias_address()),
            weights: self.weights.address(),
            out,
            bias: self.bias,
            width: width as u32,
            follows_dense: self.dense.is_some(),
        };
        self.kernel.launch(stream, Launch::new(rows, 32), &args)
    }
}
