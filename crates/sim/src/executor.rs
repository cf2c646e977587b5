//! An executor that keeps the fake model's keys and values in real pages, and that panics on a wrong
//! page table or any other breach of the executor contract.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use baton_core::{
    AdapterLimits, AdapterSlot, BatchExecutionDescriptor, BatchMode, PAGE_TOKENS, PageId, Row,
    RowInput, RowOutput, SlotId, StateUpdate, StepOutput, StepPlan, TokenId, TokenMask, TokenTree,
};
use baton_engine::{DeviceError, Executor, ExecutorInfo, PageStore, STEPS_IN_FLIGHT_MAX};

use crate::Setup;
use crate::model::{Sampler, token_offset};
use crate::pages::Pages;
use crate::state::State;
use crate::tables::{Pool, Tables};

/// Runs at the start of each `collect`; it may block, fail or panic as a device might.
pub(crate) type Device = Box<dyn FnMut() -> Result<(), DeviceError> + Send>;

#[derive(Default)]
struct Slot {
    tables: Tables,
    state: State,
    len: u32,
    pending: Option<TokenId>,
    sampler: Option<Sampler>,
    /// The [`token_offset`] of its latest row's adapter.
    offset: TokenId,
}

impl Slot {
    /// Writes every node side by side, as a device does, and then moves the accepted ones.
    fn verify(&mut self, tree: &TokenTree, pool: &mut Pool) -> RowOutput {
        let start = self.len;
        let root =
            (self.tables.context(pool, start), self.sampler.clone().expect("the slot is set up"));
        let attended = root.0;
        let (mut states, mut sampled, mut kvs) = (vec![root; tree.len()], Vec::new(), Vec::new());
        for (node, &token) in tree.tokens().iter().enumerate() {
            let (mut context, mut sampler) = states[tree.parents()[node] as usize].clone();
            if node > 0 {
                sampler.count(token);
            }
            kvs.push(context.feed(token + self.offset));
            self.tables.write(pool, start + node as u32, kvs[node]);
            sampled.push(sampler.clone().sample(context, start + tree.depths()[node] + 1));
            states[node] = (context, sampler);
        }
        let picks: Vec<_> = sampled.iter().map(|token| token.id).collect();
        let (mut tokens, mut routed_experts) = (Vec::new(), Vec::new());
        let path = tree.accept(&picks);
        let accepted: Vec<_> =
            path.iter().map(|&node| tree.tokens()[node as usize] + self.offset).collect();
        self.state.run(pool, attended, &accepted);
        for node in path {
            self.tables.write(pool, self.len, kvs[node as usize]);
            self.len += 1;
            self.pending = Some(picks[node as usize]);
            self.sampler.iter_mut().for_each(|sampler| sampler.count(picks[node as usize]));
            tokens.push(sampled[node as usize].clone());
            routed_experts.extend(states[node as usize].0.experts());
        }
        RowOutput { tokens, picks, routed_experts, ..RowOutput::default() }
    }
}

struct InFlight {
    output: StepOutput,
    /// The pages that each row reads or writes.
    touched: Vec<(SlotId, Vec<PageId>)>,
    adapters: Vec<Option<AdapterSlot>>,
}

pub(crate) struct FakeExecutor {
    info: ExecutorInfo,
    setup: Setup,
    pool: Pages,
    slots: Vec<Slot>,
    /// The [`token_offset`] of the adapter in each slot.
    adapters: Vec<Option<TokenId>>,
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
                runner: baton_core::Runner::Generate,
                kv_pages: setup.kv_pages,
                groups: setup.groups.clone(),
                state_pages: setup.state_pages,
                ridge_tokens: setup.ridge_tokens,
                reports: baton_engine::Reports {
                    logprobs_modes: false,
                    routing: Some(baton_core::RoutingShape { layers: 1, top_k: 2, experts: 256 }),
                },
            },
            setup: setup.clone(),
            pool: Pages::new(setup),
            slots: (0..setup.scheduler.max_num_seqs).map(|_| Slot::default()).collect(),
            adapters: vec![None; setup.adapter_slots as usize],
            in_flight: VecDeque::new(),
            device,
            plans,
        }
    }

    /// Forgets every slot and step, and what the pages hold.
    pub fn wipe(&mut self) {
        self.pool.wipe();
        self.slots.fill_with(Slot::default);
        self.adapters.fill(None);
        self.in_flight.clear();
    }

    fn check_limits(&self, plan: &StepPlan, descriptor: BatchExecutionDescriptor) {
        let limits = &self.setup.scheduler;
        assert!(self.in_flight.len() < STEPS_IN_FLIGHT_MAX, "too many steps in flight");
        assert!((1..=limits.max_num_batched_tokens).contains(&plan.num_tokens()));
        assert!(plan.num_logits() <= self.setup.logits_max(), "too many logits");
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

    fn update_tables(&mut self, row: &Row) {
        // Only a sequence's first row brings the page in which it starts, or one before that.
        if let (RowInput::Chunk { start, .. }, Some(table)) = (&row.input, row.tables.first())
            && (*start == 0 || table.first * (PAGE_TOKENS as u32) < *start)
        {
            assert!(self.touched().all(|(slot, _)| *slot != row.slot), "a busy slot was reused");
            let tables = Tables::new(&self.setup.groups);
            self.slots[row.slot.0 as usize] = Slot { tables, len: *start, ..Slot::default() };
        }
        let slot = &mut self.slots[row.slot.0 as usize];
        slot.tables.update(slot.len, &row.tables);
        if self.setup.state_pages > 0 {
            slot.state.update(row, slot.len);
        } else {
            assert_eq!(row.state, StateUpdate::default(), "the model has no state");
        }
    }

    fn update_adapters(&mut self, plan: &StepPlan) {
        let unloads = plan.adapters.unloads.iter().map(|slot| (slot, None));
        let loads = plan.adapters.loads.iter().map(|(slot, it)| (slot, Some(token_offset(it))));
        for (slot, offset) in unloads.chain(loads) {
            let is_busy = self.in_flight.iter().any(|step| step.adapters.contains(&Some(*slot)));
            assert!(!is_busy, "{slot:?} is replaced under a step in flight");
            self.adapters[slot.0 as usize] = offset;
        }
        for (at, row) in plan.rows.iter().enumerate() {
            let slot = plan.adapters.rows.get(at).copied().flatten();
            let offset = slot.map(|slot| self.adapters[slot.0 as usize].expect("it was loaded"));
            self.slots[row.slot.0 as usize].offset = offset.unwrap_or(0);
        }
    }

    /// A page that a row writes belongs to it alone, in this step and in those still in flight.
    fn check_writes(&self, row: &Row, step: &[(SlotId, Vec<PageId>)]) {
        let slot = &self.slots[row.slot.0 as usize];
        let written: Vec<_> =
            slot.tables.pages_from(slot.len).chain(slot.state.pages_written()).collect();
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
            RowInput::Tree { start, tree } => {
                assert_eq!((slot.len, slot.pending), (*start, Some(tree.tokens()[0])));
                return slot.verify(tree, &mut self.pool.lock());
            }
        };
        let tokens = Vec::from_iter(tokens.into_iter().map(|token| token + slot.offset));
        let (mut context, mut output) =
            (slot.tables.context(&mut self.pool.lock(), slot.len), RowOutput::default());
        slot.state.run(&mut self.pool.lock(), context, &tokens);
        let mut targets = row.score.iter();
        for (position, &token) in (slot.len..).zip(&tokens) {
            slot.tables.write(&mut self.pool.lock(), position, context.feed(token));
            output.routed_experts.extend(context.experts());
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
        plan.rows.iter().for_each(|row| self.update_tables(row));
        self.update_adapters(plan);
        for (at, slot) in plan.setups.slots.iter().enumerate() {
            let sampler = Sampler::new(&plan.setups, at);
            let earlier = self.slots[slot.0 as usize].sampler.replace(sampler);
            assert!(earlier.is_none(), "{slot:?} was set up twice");
        }
        let table = |row: &Row| {
            let Slot { tables, state, .. } = &self.slots[row.slot.0 as usize];
            (row.slot, tables.pages_from(0).chain(state.pages_touched()).collect())
        };
        let touched: Vec<_> = plan.rows.iter().map(table).collect();
        plan.rows.iter().for_each(|row| self.check_writes(row, &touched));
        let mut output = StepOutput { rows: plan.rows.iter().map(|row| self.run(row)).collect() };
        let unasked =
            output.rows.iter_mut().enumerate().filter(|(at, _)| !plan.routed.contains(at));
        unasked.for_each(|(_, row)| row.routed_experts.clear());
        let adapters = plan.adapters.rows.clone();
        self.in_flight.push_back(InFlight { output, touched, adapters });
        self.plans.send(plan.clone()).ok();
        Ok(())
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        assert!(masks.is_empty(), "the fake model takes no masks");
        Ok(())
    }

    fn adapter_limits(&self) -> Option<AdapterLimits> {
        let slots = self.setup.adapter_slots;
        (slots > 0).then_some(AdapterLimits { slots, max_rank: 1 })
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        Some(Arc::new(self.pool.clone()))
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        (self.device)()?;
        Ok(self.in_flight.pop_front().expect("a step is in flight").output)
    }
}
