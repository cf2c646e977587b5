//! A second, smaller decoder that guesses the tokens ahead.

mod input;

use std::slice;

use baton_core::{CacheKind, DraftLimits, DraftPlan, DraftRow, TokenId};
use baton_engine::DeviceError;
use baton_model::DraftModel;

use self::input::StateReader;
use crate::{
    Machine, Sampler,
    batch::{Batch, Sequence},
    decoder::{Activations, Decoder},
    group::Group,
    kv::KvCache,
    page_table::PageTable,
    slots::Slots,
    taps::Taps,
};

pub(crate) struct Drafter {
    /// `None` while they are discarded.
    pub weights: Option<DraftWeights>,
    limits: DraftLimits,
    kv: KvCache,
    /// For each slot.
    page_tables: Vec<PageTable>,
    activations: Activations,
}

/// A drafter's weights, which are loaded before the pools are sized.
pub(crate) struct DraftWeights {
    decoder: Decoder,
    reader: Option<StateReader>,
    target_ids: Option<Vec<TokenId>>,
    limits: DraftLimits,
}

impl DraftWeights {
    pub fn new(
        machine: &mut Machine,
        model: &DraftModel,
        target: &Decoder,
    ) -> Result<Self, DeviceError> {
        let (shared, width) = (target.shared_with(model), target.hidden_size);
        Ok(Self {
            decoder: Decoder::new(machine, &model.decoder, &Group::default(), shared)?,
            reader: model
                .states
                .as_ref()
                .map(|x| StateReader::new(machine, x, width))
                .transpose()?,
            target_ids: model.target_ids.clone(),
            limits: model.limits(),
        })
    }
}

impl Drafter {
    pub fn new(weights: DraftWeights, kv: KvCache, slots: u32) -> Self {
        let page_tables = vec![PageTable::default(); slots as usize];
        let (limits, weights) = (weights.limits, Some(weights));
        Self { weights, limits, kv, page_tables, activations: Activations::default() }
    }

    pub fn limits(&self) -> DraftLimits {
        self.limits
    }

    fn weights(&self) -> &DraftWeights {
        self.weights.as_ref().expect("a draft follows a step, which needs the weights")
    }

    pub fn discard_pages(&mut self) -> Result<(), DeviceError> {
        self.kv.discard()
    }

    /// Those of the last pass.
    pub fn logits(&self) -> &[f32] {
        &self.activations.logits
    }

    pub fn fill_with_nan(&mut self) {
        self.kv.fill_with_nan();
        self.activations.fill_with_nan();
    }

    /// The plan must have passed `PlanLimits::check_drafts`.
    pub fn run(
        &mut self,
        machine: &mut Machine,
        plan: &DraftPlan,
        slots: &Slots,
        taps: &Taps,
    ) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        for row in &plan.rows {
            self.admit(row, slots).map_err(|problem| misuse(row, problem))?;
        }
        let width = self.weights().decoder.hidden_size;
        let mut states = self.weights().reader.as_ref().map_or_else(Vec::new, |reader| {
            let tokens = plan.rows.iter().flat_map(|row| &row.states);
            reader.first_states(machine, taps.gather(tokens, width))
        });

        let mut drafts = vec![Vec::new(); plan.rows.len()];
        for pass in 0..plan.num_passes() {
            self.forward(machine, plan, &drafts, pass, &states)?;
            states.clear();
            let sampling = plan.rows.iter().zip(&mut drafts).filter(|(row, _)| pass < row.drafts);
            for (index, (row, drafts)) in sampling.enumerate() {
                let sampler = slots.get(row.slot).sampler.as_ref().expect("the row was admitted");
                drafts.push(self.sample(sampler, index, row.first_draft_at + pass));
                if let Some(reader) =
                    self.weights().reader.as_ref().filter(|_| pass + 1 < row.drafts)
                {
                    states.extend(&reader.next_states(&self.activations)[index * width..][..width]);
                }
            }
        }
        Ok(drafts)
    }

    /// Takes in the row's pages, and checks what depends on its slot.
    fn admit(&mut self, row: &DraftRow, slots: &Slots) -> Result<(), &'static str> {
        let table = &mut self.page_tables[row.slot.0 as usize];
        if !row.new_pages.is_empty() {
            table.update(row.first_new_page, &row.new_pages);
        }
        table.check_covers(CacheKind::Full, row.start..row.end())?;
        if row.drafts > 0 && slots.get(row.slot).sampler.is_none() {
            return Err("wants drafts but was never set up");
        }
        Ok(())
    }

    /// Leaves logits for each row that samples in this pass.
    fn forward(
        &mut self,
        machine: &mut Machine,
        plan: &DraftPlan,
        drafts: &[Vec<TokenId>],
        pass: u32,
        states: &[f32],
    ) -> Result<(), DeviceError> {
        let Self { weights, kv, page_tables, activations, .. } = self;
        let DraftWeights { decoder, reader, .. } = weights.as_ref().expect("`run` has read them");
        let mut batch = Batch::default();
        for (row, drafts) in plan.rows.iter().zip(drafts) {
            let (start, fed) = match pass as usize {
                0 => (row.start as usize, &row.tokens[..]),
                done if pass < row.drafts => {
                    (row.start as usize + row.tokens.len() + done - 1, &drafts[done - 1..])
                }
                _ => continue,
            };
            let tokens = batch.tokens.len()..batch.tokens.len() + fed.len();
            batch.tokens.extend(fed);
            batch.wanted.extend((pass < row.drafts).then_some(tokens.end - 1));
            let tables = slice::from_ref(&page_tables[row.slot.0 as usize]);
            batch.sequences.push(Sequence { tokens, start, tables });
        }
        let alone = Group::default();
        let Some(reader) = reader else {
            return decoder.forward(machine, &alone, kv, &batch, activations);
        };
        let entry = reader.enter(machine, decoder, &batch, states, activations);
        decoder.forward_from(entry, machine, &alone, kv, &batch, activations)
    }

    /// Chooses from row `index` of the logits.
    fn sample(&self, sampler: &Sampler, index: usize, position: u32) -> TokenId {
        let vocab_size = self.weights().decoder.vocab_size;
        let Some(ids) = &self.weights().target_ids else {
            return sampler.pick(
                &self.logits()[index * vocab_size..][..vocab_size],
                position,
                None,
            );
        };
        // No bias or penalty brings a NaN back.
        let mut logits = vec![f32::NAN; vocab_size];
        for (&id, &logit) in ids.iter().zip(&self.logits()[index * ids.len()..]) {
            logits[id as usize] = logit;
        }
        sampler.pick(&logits, position, None)
    }
}

fn misuse(row: &DraftRow, problem: &str) -> DeviceError {
    DeviceError(format!("the CPU executor refused to draft: slot {} {problem}", row.slot.0))
}
