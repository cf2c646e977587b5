//! The executor: `forward` and `sample` queue a step, and `collect` computes it.

use std::{collections::VecDeque, num::NonZeroUsize, thread};

use baton_core::{
    BatchExecutionDescriptor, PageId, Placement, RowOutput, StepOutput, StepPlan, TokenMask,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, HostCollective, Meeting,
    STEPS_IN_FLIGHT_MAX,
};
use baton_model::{DType, Model};

use crate::{
    Isa, KvDType, Machine,
    decoder::{Activations, Decoder},
    group::Group,
    kv::KvCache,
    limits::Limits,
    memory::Arena,
    pool::Pool,
    slots::Slots,
};

/// Goes up with any change to the bits of a result.
const ARITHMETIC_VERSION: u32 = 1;
/// The fewest logits worth handing to another thread.
const TASK_LOGITS_MIN: usize = 8 << 10;

#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    /// Unset, one for each core that the process may use.
    pub threads: Option<NonZeroUsize>,
    pub kv_dtype: KvDType,
    /// Unset, the fastest.
    pub isa: Option<Isa>,
    pub placement: Placement,
}

pub struct CpuExecutor {
    info: ExecutorInfo,
    limits: Limits,
    machine: Machine,
    group: Group,
    decoder: Decoder,
    kv: KvCache,
    activations: Activations,
    slots: Slots,
    /// After `forward` and before `sample`.
    launching: Option<StepPlan>,
    in_flight: VecDeque<(StepPlan, Vec<TokenMask>)>,
}

impl CpuExecutor {
    pub fn new(
        model: &Model,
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
        let decoder = Decoder::new(&mut machine, model, options.placement)?;
        // After the weights, so that it is sized from the memory that they leave.
        let kv = KvCache::new(&model.spec, config, options.kv_dtype)?;
        let plural = if threads.get() == 1 { "" } else { "s" };
        let kv_dtype = DType::from(options.kv_dtype).name();
        Ok(Self {
            info: ExecutorInfo {
                device: format!("cpu ({}, {threads} thread{plural})", isa.name()),
                numerics: format!("cpu-f32-kv-{kv_dtype}-v{ARITHMETIC_VERSION}"),
                batch_invariant: true,
                kv_pages: kv.pages,
            },
            limits: Limits {
                config: config.clone(),
                vocab_size: model.spec.vocab_size,
                kv_pages: kv.pages,
                grouped: options.placement.is_grouped(),
            },
            machine,
            group: Group { placement: options.placement, exchange: None },
            decoder,
            kv,
            activations: Activations::default(),
            slots: Slots::new(config.max_num_seqs),
            launching: None,
            in_flight: VecDeque::new(),
        })
    }

    /// A KV page as it is stored.
    pub fn page_bytes(&self, page: PageId) -> &[u8] {
        self.kv.page_bytes(page)
    }

    /// Fills every KV page and all scratch memory with NaN, so that a test sees any stray read.
    pub fn poison(&mut self) {
        self.kv.fill_with_nan();
        self.activations.fill_with_nan();
    }

    /// Scores and samples from the logits of the forward pass.
    fn outputs(&mut self, plan: &StepPlan, masks: &[TokenMask]) -> Vec<RowOutput> {
        let vocab_size = self.decoder.spec.vocab_size;
        let mut logits = self.activations.logits.chunks_exact(vocab_size);
        let inputs: Vec<Vec<_>> = plan
            .rows
            .iter()
            .map(|x| logits.by_ref().take(x.num_logits() as usize).collect())
            .collect();
        let mut outputs = vec![RowOutput::default(); plan.rows.len()];
        let grain = TASK_LOGITS_MIN.div_ceil(vocab_size);
        self.machine.pool.for_rows_with_grain(&mut outputs, 1, grain, |index, output| {
            let (row, logits) = (&plan.rows[index], &inputs[index]);
            let slot = self.slots.get(row.slot);
            let Some(sampler) = &slot.sampler else { return };
            let mask = masks.iter().find(|mask| mask.row == index).map(|mask| &mask.allowed[..]);
            let (scored, sampled) = logits.split_at(row.score.len());
            output[0] = RowOutput {
                scores: scored
                    .iter()
                    .zip(&row.score)
                    .map(|(x, &id)| sampler.score(x, id))
                    .collect(),
                tokens: sampled.iter().map(|x| sampler.sample(x, slot.len, mask)).collect(),
            };
        });
        outputs
    }
}

impl Executor for CpuExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        if self.launching.is_some() {
            return Err(misuse("the step before it was never sampled"));
        }
        if self.in_flight.len() == STEPS_IN_FLIGHT_MAX {
            return Err(misuse("too many steps are in flight"));
        }
        let checked = self.limits.check(plan, descriptor);
        checked.map_err(|problem| misuse(&format!("{problem} ({descriptor:?})")))?;
        self.launching = Some(plan.clone());
        Ok(())
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let plan = self.launching.take().ok_or_else(|| misuse("it has no forward pass"))?;
        if !masks.iter().all(|mask| plan.rows.get(mask.row).is_some_and(|row| row.sample)) {
            return Err(misuse("a mask belongs to no sampling row"));
        }
        self.in_flight.push_back((plan, masks.to_vec()));
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        let (plan, masks) =
            self.in_flight.pop_front().ok_or_else(|| misuse("none is in flight"))?;
        let batch = self.slots.advance(&plan).map_err(|problem| misuse(&problem))?;
        let Self { machine, group, kv, activations, .. } = self;
        self.decoder.forward(machine, group, kv, &batch, activations)?;
        let rows = self.outputs(&plan, &masks);
        for (row, output) in plan.rows.iter().zip(&rows) {
            let slot = self.slots.get_mut(row.slot);
            slot.pending = output.tokens.last().map(|token| token.id);
            if let Some((sampler, token)) = slot.sampler.as_mut().zip(slot.pending) {
                sampler.accept(token);
            }
        }
        Ok(StepOutput { rows })
    }

    fn placement(&self) -> Placement {
        self.group.placement
    }

    fn join(&mut self, meeting: &Meeting) -> Result<Box<dyn Collective>, DeviceError> {
        let exchange = meeting.exchange.clone();
        self.group.exchange = Some(exchange.clone());
        self.machine.pool.pulse = meeting.pulse.clone();
        Ok(Box::new(HostCollective { exchange, ranks: self.group.placement.size }))
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.group.exchange = None;
        self.launching = None;
        self.in_flight.clear();
        Ok(())
    }
}

fn misuse(problem: &str) -> DeviceError {
    DeviceError(format!("the CPU executor refused a step: {problem}"))
}
