//! The executor of a text encoder. Nothing outlives a step, so it has neither slots nor a cache.

use std::{collections::VecDeque, num::NonZeroUsize, ops::Range, thread};

use baton_core::{
    BatchExecutionDescriptor, CacheKind, PoolingParams, Runner, StepOutput, StepPlan, TokenId,
    TokenMask,
};
use baton_engine::{DeviceError, Executor, ExecutorConfig, ExecutorInfo, PlanLimits};
use baton_model::{EncoderModel, Numbering};

use super::Encoder;
use crate::{
    CpuOptions, Isa, Machine,
    embedding::Table,
    executor::{ARITHMETIC_VERSION, misuse},
    layers::LayerNorm,
    memory::Arena,
    pool::Pool,
    pooler::Pooler,
    scratch::Scratch,
};

pub struct CpuEncoderExecutor {
    info: ExecutorInfo,
    limits: PlanLimits,
    machine: Machine,
    embedding: Embedding,
    encoder: Encoder,
    pooler: Pooler,
    scratch: Scratch,
    in_flight: VecDeque<StepPlan>,
}

/// As in [`baton_model::TextEncoder`].
struct Embedding {
    tokens: Table,
    token_types: Vec<f32>,
    positions: Table,
    numbering: Numbering,
    norm: LayerNorm,
}

impl CpuEncoderExecutor {
    pub fn new(
        model: &EncoderModel,
        config: &ExecutorConfig,
        options: &CpuOptions,
    ) -> Result<Self, DeviceError> {
        let threads = options.threads.or_else(|| thread::available_parallelism().ok());
        let threads = threads.unwrap_or(NonZeroUsize::MIN);
        let pool = Pool::new(threads).map_err(|error| {
            DeviceError(format!("cannot start {threads} threads ({error}); lower --threads"))
        })?;
        let isa = options.isa.unwrap_or_else(Isa::best);
        let mut machine = Machine { isa, pool, weights: Arena::default() };
        let (text, plural) = (&model.encoder, if threads.get() == 1 { "" } else { "s" });
        let limits = PlanLimits::of_encoder(config, text.vocab_size);
        Ok(Self {
            info: ExecutorInfo {
                device: format!("cpu ({}, {threads} thread{plural})", isa.name()),
                numerics: format!("cpu-f32-v{ARITHMETIC_VERSION}"),
                batch_invariant: true,
                runner: Runner::PoolWholePrompt,
                kv_pages: limits.kv_pages,
                groups: vec![CacheKind::Full],
                state_pages: 0,
                ridge_tokens: None,
                reports: Default::default(),
            },
            limits,
            embedding: Embedding {
                tokens: Table::copy_of(&mut machine, &text.tokens)?,
                token_types: text.token_types.to_f32(),
                positions: Table::copy_of(&mut machine, &text.positions)?,
                numbering: text.numbering(),
                norm: LayerNorm::new(&text.norm),
            },
            encoder: Encoder::new(&mut machine, &text.encoder)?,
            pooler: Pooler::new(&mut machine, &model.pooler)?,
            machine,
            scratch: Scratch::default(),
            in_flight: VecDeque::new(),
        })
    }
}

impl Executor for CpuEncoderExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        self.limits.check(plan, descriptor).map_err(misuse)?;
        plan.whole_prompts().map_err(misuse)?;
        self.in_flight.push_back(plan.clone());
        Ok(())
    }

    fn sample(&mut self, _masks: &[TokenMask]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        let plan = self.in_flight.pop_front().ok_or_else(|| misuse("none is in flight"))?;
        let Self { machine, scratch, .. } = self;
        let (mut states, mut inputs) = (scratch.take(), Vec::<Range<usize>>::new());
        states.clear();
        for (tokens, params) in plan.whole_prompts().map_err(misuse)? {
            self.embedding.append(&machine.weights, tokens, params, &mut states);
            let start = inputs.last().map_or(0, |before| before.end);
            inputs.push(start..start + tokens.len());
        }
        self.embedding.norm.apply(machine, &mut states);
        self.encoder.forward(machine, scratch, &mut states, &inputs, |_, _, _| ());
        let rows = self.pooler.outputs(machine, &plan, &states, &inputs);
        scratch.give_back(states);
        Ok(StepOutput { rows })
    }
}

impl Embedding {
    /// Adds a row for each token of one prompt, yet to be normed.
    fn append(
        &self,
        weights: &Arena,
        tokens: &[TokenId],
        params: PoolingParams,
        out: &mut Vec<f32>,
    ) {
        for rows in self.numbering.rows(tokens, params) {
            let [token, kind, position] = rows.map(|row| row as usize);
            let row = self.tokens.row(weights, token);
            let token_type = &self.token_types[kind * row.len()..];
            let terms = token_type.iter().zip(self.positions.row(weights, position));
            out.extend(
                row.iter().zip(terms).map(|(token, (kind, position))| token + kind + position),
            );
        }
    }
}
