//! The executor of a text encoder. Nothing outlives a step, so it has neither slots nor a cache.

use std::sync::Arc;

use baton_core::{
    BatchExecutionDescriptor, CacheKind, PoolingParams, Runner, Shard, StepOutput, StepPlan,
    TokenId, TokenMask,
};
use baton_engine::{DeviceError, Executor, ExecutorConfig, ExecutorInfo, PlanLimits};
use baton_model::EncoderModel;

use super::{Blocks, Pass, Sequences, embedding::Embedding};
use crate::{
    CudaOptions,
    error::Result,
    layers::{Builder, Pooler, States},
    linear::Gemm,
    runtime::{Event, Gpu, Region, Stream},
    step::Limits,
};

pub struct CudaEncoderExecutor {
    info: ExecutorInfo,
    limits: PlanLimits,
    stream: Stream,
    sequences: Sequences,
    embedding: Embedding,
    blocks: Blocks,
    pooler: Pooler,
    states: Region,
    gemm: Arc<Gemm>,
    /// Shows whether the device still works while no step does.
    probe: Event,
}

impl CudaEncoderExecutor {
    pub fn new(
        model: &EncoderModel,
        config: &ExecutorConfig,
        options: &CudaOptions,
    ) -> Result<Self> {
        let gpu = Gpu::open(options.ordinal)?;
        let (stream, loader, text) = (Stream::new(&gpu)?, options.loader(&gpu), &model.encoder);
        let (limits, hidden) = (Limits::of(config, text.vocab_size), text.tokens.shape()[1]);
        let mut builder = Builder::new(&loader, &stream, limits, hidden);
        let blocks = Blocks::new(&mut builder, &text.encoder)?;
        let embedding = Embedding::new(&mut builder, text)?;
        let pooler = Pooler::new(&mut builder, &model.pooler)?;
        let states = builder.rows("states", hidden);
        let (gemm, _) = builder.finish(options.deterministic)?;

        let plan_limits = PlanLimits::of_encoder(config, text.vocab_size);
        Ok(Self {
            info: ExecutorInfo {
                device: format!("cuda:{} ({})", options.ordinal, gpu.name()?),
                numerics: options.numerics(&gpu, &limits, "bf16", Shard::default())?,
                batch_invariant: options.deterministic,
                runner: Runner::PoolWholePrompt,
                kv_pages: plan_limits.kv_pages,
                groups: vec![CacheKind::Full],
                state_pages: 0,
                ridge_tokens: None,
                reports: Default::default(),
            },
            limits: plan_limits,
            sequences: Sequences::new(&gpu, limits.tokens, limits.slots)?,
            probe: Event::new(&gpu)?,
            stream,
            embedding,
            blocks,
            pooler,
            states,
            gemm,
        })
    }

    fn launch(&mut self, plan: &StepPlan, prompts: &[(&[TokenId], PoolingParams)]) -> Result<()> {
        let Self { stream, gemm, sequences, .. } = self;
        let states = self.states.address();
        stream.gpu().bind()?;
        sequences.send(stream, &Vec::from_iter(prompts.iter().map(|(tokens, _)| tokens.len())))?;
        self.embedding.run(stream, prompts, states)?;
        self.blocks.run(&Pass { stream, gemm, sequences }, states)?;
        self.pooler.launch((stream, gemm), plan, States::OfAllTokens(states))
    }
}

impl Executor for CudaEncoderExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let refusal = |why| DeviceError(format!("the step cannot run as {descriptor:?}: {why}"));
        self.limits.check(plan, descriptor).map_err(refusal)?;
        Ok(self.launch(plan, &plan.whole_prompts().map_err(refusal)?)?)
    }

    fn sample(&mut self, _masks: &[TokenMask]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        Ok(self.pooler.collect()?)
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        self.probe.record(&self.stream)?;
        Ok(self.stream.is_idle().map(drop)?)
    }
}
