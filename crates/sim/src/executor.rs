//! An executor that keeps the fake model's keys and values in real pages, so that a wrong page table
//! changes its output, and that panics on any breach of the executor contract.

use std::collections::VecDeque;
use std::sync::mpsc;

use baton_core::{
    BatchExecutionDescriptor, BatchMode, PAGE_TOKENS, PageId, Row, RowInput, RowOutput, SlotId,
    StepOutput, StepPlan, TokenId, TokenMask,
};
use baton_engine::{DeviceError, Executor, ExecutorInfo, STEPS_IN_FLIGHT_MAX};

use crate::Setup;
use crate::model::{Context, Sampler};

/// Runs at the start of each `collect`; it may block, fail or panic as a device might.
pub(crate) type Device = Box<dyn FnMut() -> Result<(), DeviceError> + Send>;

#[derive(Default)]
struct Slot {
    pages: Vec<PageId>,
    len: u32,
    pending: Option<TokenId>,
    sampler: Option<Sampler>,
}

struct InFlight {
    output: StepOutput,
    /// The page table of each row.
    touched: Vec<(SlotId, Vec<PageId>)>,
}

pub(crate) struct FakeExecutor {
    info: ExecutorInfo,
    setup: Setup,
    pool: Vec<[u64; PAGE_TOKENS]>,
    slots: Vec<Slot>,
    in_flight: VecDeque<InFlight>,
    device: Device,
    plans: mpsc::Sender<StepPlan>,
}

impl FakeExecutor {
    /// Sends each plan to `plans`, if anything listens.
    pub fn new(setup: &Setup, device: Device, plans: mpsc::Sender<StepPlan>) -> Self {
        Self {
            info: ExecutorInfo {
                device: "fake".into(),
                numerics: "fake-v1".into(),
                batch_invariant: true,
                kv_pages: setup.kv_pages,
            },
            setup: setup.clone(),
            pool: vec![[u64::MAX; PAGE_TOKENS]; setup.kv_pages as usize],
            slots: (0..setup.scheduler.max_num_seqs).map(|_| Slot::default()).collect(),
            in_flight: VecDeque::new(),
            device,
            plans,
        }
    }

    fn check_limits(&self, plan: &StepPlan, descriptor: BatchExecutionDescriptor) {
        let limits = &self.setup.scheduler;
        assert!(self.in_flight.len() < STEPS_IN_FLIGHT_MAX, "too many steps in flight");
        assert!((1..=limits.max_num_batched_tokens).contains(&plan.num_tokens()));
        assert!(plan.num_logits() <= limits.max_num_seqs, "too many logits");
        assert!(descriptor.fits(plan.shape()), "{descriptor:?} is too small");
        assert!(descriptor.mode == BatchMode::Eager || self.setup.capture().contains(&descriptor));
        for (at, row) in plan.rows.iter().enumerate() {
            assert!(plan.rows[..at].iter().all(|other| other.slot != row.slot), "two rows a slot");
            assert!(
                row.input.num_tokens() >= row.num_logits().max(1),
                "{row:?} has too few tokens"
            );
            assert!(row.input.end_max() <= limits.max_model_len, "{row:?} is beyond the context");
        }
    }

    fn touched(&self) -> impl Iterator<Item = &(SlotId, Vec<PageId>)> {
        self.in_flight.iter().flat_map(|step| &step.touched)
    }

    fn extend_page_table(&mut self, row: &Row) {
        if row.first_new_page == 0 {
            assert!(self.touched().all(|(slot, _)| *slot != row.slot), "a busy slot was reused");
            let RowInput::Chunk { start, .. } = row.input else { panic!("nothing is pending") };
            self.slots[row.slot.0 as usize] = Slot { len: start, ..Slot::default() };
        }
        let slot = &mut self.slots[row.slot.0 as usize];
        assert_eq!(slot.pages.len(), row.first_new_page as usize, "a gap in the page table");
        slot.pages.extend(&row.new_pages);
    }

    /// A page that a row writes belongs to it alone, in this step and in those still in flight.
    fn check_writes(&self, row: &Row, step: &[(SlotId, Vec<PageId>)]) {
        let slot = &self.slots[row.slot.0 as usize];
        let written = &slot.pages[slot.len as usize / PAGE_TOKENS..];
        for (other, pages) in self.touched().chain(step).filter(|(other, _)| *other != row.slot) {
            let shared = written.iter().find(|page| pages.contains(page));
            assert_eq!(shared, None, "{:?} writes a page that {other:?} uses", row.slot);
        }
    }

    fn run(&mut self, row: &Row) -> RowOutput {
        let slot = &mut self.slots[row.slot.0 as usize];
        let tokens = match &row.input {
            RowInput::Chunk { start, tokens } => {
                assert_eq!(*start, slot.len, "a chunk starts where its sequence ends");
                tokens.clone()
            }
            RowInput::Pending { position_max } => {
                assert!(slot.len <= *position_max);
                vec![slot.pending.take().expect("the slot has sampled")]
            }
        };
        let cell =
            |at: u32| (slot.pages[at as usize / PAGE_TOKENS].0 as usize, at as usize % PAGE_TOKENS);
        let (mut context, mut output) = (Context::default(), RowOutput::default());
        (0..slot.len).map(cell).for_each(|(page, at)| context.attend(self.pool[page][at]));
        let mut targets = row.score.iter();
        for (position, &token) in (slot.len..).zip(&tokens) {
            let (page, at) = cell(position);
            self.pool[page][at] = context.feed(token);
            output.scores.extend(targets.next().map(|&target| context.score(target)));
        }
        slot.len += tokens.len() as u32;
        assert!(row.num_logits() == 0 || slot.sampler.is_some(), "the slot was never set up");
        if let Some(sampler) = slot.sampler.as_mut().filter(|_| row.sample) {
            let token = sampler.sample(context, slot.len);
            slot.pending = Some(token.id);
            output.tokens.push(token);
        }
        output
    }
}

impl Executor for FakeExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        self.check_limits(plan, descriptor);
        plan.rows.iter().for_each(|row| self.extend_page_table(row));
        for (at, slot) in plan.setups.slots.iter().enumerate() {
            let sampler = Sampler::new(&plan.setups, at);
            let earlier = self.slots[slot.0 as usize].sampler.replace(sampler);
            assert!(earlier.is_none(), "{slot:?} was set up twice");
        }
        let table = |row: &Row| (row.slot, self.slots[row.slot.0 as usize].pages.clone());
        let touched: Vec<_> = plan.rows.iter().map(table).collect();
        plan.rows.iter().for_each(|row| self.check_writes(row, &touched));
        let output = StepOutput { rows: plan.rows.iter().map(|row| self.run(row)).collect() };
        self.in_flight.push_back(InFlight { output, touched });
        self.plans.send(plan.clone()).ok();
        Ok(())
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        assert!(masks.is_empty(), "the fake model takes no masks");
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        (self.device)()?;
        Ok(self.in_flight.pop_front().expect("a step is in flight").output)
    }
}
