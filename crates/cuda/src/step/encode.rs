//! Lays a plan out as the words that `step.cuh` reads.

use std::iter;

use baton_core::{PAGE_TOKENS, Row, RowInput, StepPlan, TokenId};
use baton_model::{ImageSight, ImageSlots, StepImages};
use bytemuck::{Pod, Zeroable};

use super::{Limits, Prefixes, Strand, Strands, images::image_tokens};
use crate::{
    CudaError,
    error::Result,
    runtime::{
        Gpu, Pinned,
        kernels::{
            NONE,
            step::{self, AttentionItem, ForkPage, ImageToken, ItemList, NewPages, Step},
        },
    },
};

/// In place of a position or a token that only the slot knows.
const FROM_SLOT: u32 = NONE;

// `step.cuh` and the KV layout are written for this size.
const _: () = assert!(PAGE_TOKENS == 16);

pub const fn words_of<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// Cuts a step's attention into items, for layers of one shape and window.
pub trait ItemPlanner: Send {
    fn plan(&self, strands: &[Strand], prefixes: &Prefixes) -> ItemPlan;

    /// Of one plan.
    fn words_max(&self, strands: usize, tokens: usize) -> usize;
}

/// What an `ItemList` of `step.cuh` points to.
#[derive(Default)]
pub struct ItemPlan {
    /// Those that blocks take, then the sharers of bundles, and then the `folds`.
    pub items: Vec<AttentionItem>,
    pub folds: usize,
    /// Empty if block `i` starts with unit `i`.
    pub first_units: Vec<u32>,
    pub next_units: Vec<u32>,
}

/// The host's memory for one step. It is the device's from the launch until the step has ended.
pub struct StepWords {
    pub(super) encoded: Vec<u32>,
    pub(super) pinned: Pinned,
    /// For images' features, once a step has had any.
    pub(super) features: Option<Pinned>,
}

impl StepWords {
    /// It grows when a step needs more than `words`.
    pub fn new(gpu: &Gpu, words: usize) -> Result<Self> {
        Ok(Self { encoded: Vec::new(), pinned: Pinned::new(gpu, words)?, features: None })
    }
}

/// What a row of logits is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Score(TokenId),
    Next,
    Node,
}

/// One row of a step's logits.
pub struct LogitRow {
    /// An index into the plan's rows.
    pub row: usize,
    /// The step's token that the logits follow.
    pub token: u32,
    pub purpose: Purpose,
}

pub fn logit_rows(plan: &StepPlan) -> impl Iterator<Item = LogitRow> {
    let mut end = 0;
    plan.rows.iter().enumerate().flat_map(move |(index, row)| {
        let first = end;
        end += row.input.num_tokens();
        let scores = (first..).zip(&row.score).map(|(token, &id)| (token, Purpose::Score(id)));
        let (sampled, purpose) = match row.input {
            RowInput::Tree { .. } => (first..end, Purpose::Node),
            _ => (end - u32::from(row.sample)..end, Purpose::Next),
        };
        let all = scores.chain(sampled.map(move |token| (token, purpose)));
        all.map(move |(token, purpose)| LogitRow { row: index, token, purpose })
    })
}

pub struct Encoder {
    pub(super) limits: Limits,
    /// The page tables that a slot has.
    pub(super) groups: usize,
    /// The pages of its recurrent state.
    pub(super) state_pages: usize,
    /// Present if the model takes images.
    pub(super) images: Option<ImageSlots>,
    planners: Vec<Box<dyn ItemPlanner>>,
    prefixes: Prefixes,
}

impl Encoder {
    pub fn new(limits: Limits, groups: usize, planners: Vec<Box<dyn ItemPlanner>>) -> Result<Self> {
        let kinds_max = Step::zeroed().item_lists.len() / 2;
        if planners.len() > kinds_max {
            return Err(CudaError::Unsupported(format!(
                "the model's attention has {} shapes and windows, and the GPU takes {kinds_max}",
                planners.len()
            )));
        }
        Ok(Self {
            limits,
            groups,
            state_pages: 0,
            images: None,
            planners,
            prefixes: Prefixes::new(0, 0),
        })
    }

    pub fn with_state(self, state_pages: usize) -> Self {
        Self { state_pages, ..self }
    }

    pub fn with_images(self, images: Option<ImageSlots>) -> Self {
        Self { images, ..self }
    }

    /// Lets rows read once the pages that they share in the first `full_groups`. Those must be all
    /// the groups that layers without a window read.
    pub fn with_sharing(self, full_groups: usize) -> Self {
        Self { prefixes: Prefixes::new(full_groups, self.limits.slots), ..self }
    }

    /// The step's list of the items of one planner: those of all tokens, or only of those that
    /// logits follow.
    pub fn item_list(planner: usize, for_logits: bool) -> u32 {
        2 * planner as u32 + u32::from(for_logits)
    }

    /// Where a slot's page table for a group starts, among all entries.
    pub(super) fn first_entry(&self, group: usize, slot: usize) -> usize {
        (group * self.limits.slots + slot) * self.limits.table_pages
    }

    /// Of a step in which every slot gets whole tables for that many `groups`.
    pub(super) fn words_max(&self, groups: usize) -> usize {
        let Limits { slots, tokens, logits, table_pages, .. } = self.limits;
        let sight = self.images.as_ref().map(|images| images.tokens.sight);
        let strands = match sight {
            None | Some(ImageSight::Causal) => logits,
            Some(_) => logits.max(tokens),
        };
        let plans: usize = self.planners.iter().map(|each| each.words_max(strands, tokens)).sum();
        words_of::<Step>()
            + 2 * plans
            + slots * (words_of::<step::Row>() + groups * (words_of::<NewPages>() + table_pages))
            + slots * 2 * self.state_pages
            + tokens * 3 // an id, a row and a state
            + sight.map_or(0, |_| tokens * words_of::<ImageToken>())
            + logits * 3 // a token, a parent and a depth
            + self.limits.fork_pages() * words_of::<ForkPage>()
    }

    /// Replaces the contents of `words`. The features of the images are left to the caller.
    pub(super) fn encode<'a>(
        &mut self,
        plan: &'a StepPlan,
        states: &[u32],
        words: &mut Vec<u32>,
    ) -> Result<StepImages<'a>> {
        let images = match &mut self.images {
            Some(slots) => slots.advance(plan).map_err(CudaError::Plan)?,
            None if plan.images.is_empty() => StepImages::default(),
            None => return Err(CudaError::Plan("the model takes no images")),
        };
        self.prefixes.update(&plan.rows);
        let Strands { strands, fork_pages } = Strands::of(&plan.rows).cut_at_images(&images.places);
        words.clear();
        words.resize(words_of::<Step>(), 0);
        let lists = self.append_items(plan, &strands, words);
        let (rows, new_pages) = (encode_rows(plan, words), self.append_new_pages(plan, words));
        let tokens = plan.rows.iter().zip(0..).flat_map(|(row, index)| {
            let ids = match &row.input {
                RowInput::Chunk { tokens, .. } => &tokens[..],
                RowInput::Pending { .. } => &[FROM_SLOT],
                RowInput::Tree { tree, .. } => tree.tokens(),
            };
            ids.iter().flat_map(move |&id| [id, index])
        });
        let header = Step {
            num_rows: rows.len() as u32,
            num_tokens: plan.num_tokens(),
            num_logits: plan.num_logits(),
            rows_at: append_all(words, &rows),
            tokens_at: append(words, tokens),
            logits_at: append(words, logit_rows(plan).map(|logits| logits.token)),
            states_at: append_all(words, states),
            num_forks: fork_pages.len() as u32,
            forks_at: append_all(words, &fork_pages),
            num_new_pages: new_pages.len() as u32,
            new_pages_at: append_all(words, &new_pages),
            images_at: match images.places.is_empty() {
                true => 0,
                false => append_all(words, &image_tokens(&images)),
            },
            ..lists
        };
        if let Some(slots) = &self.images {
            for token in images.runs.iter().flat_map(|run| run.tokens.clone()) {
                words[header.tokens_at as usize + 2 * token] = slots.tokens.padding;
            }
        }
        place(words, 0, header);
        Ok(images)
    }

    /// Returns a header that has only the items' count and lists.
    fn append_items(&self, plan: &StepPlan, strands: &[Strand], words: &mut Vec<u32>) -> Step {
        let for_logits: Option<Vec<_>> = (plan.num_logits() < plan.num_tokens()).then(|| {
            strands.iter().filter_map(|s| s.for_logits(&plan.rows[s.row as usize])).collect()
        });
        let plans = self.planners.iter().map(|planner| {
            let plan = |strands: &[Strand]| planner.plan(strands, &self.prefixes);
            (plan(strands), for_logits.as_deref().map(plan))
        });
        let plans: Vec<_> = plans.collect();
        for (all, for_logits) in &plans {
            iter::once(all).chain(for_logits).for_each(|plan| _ = append_all(words, &plan.items));
        }

        let (mut header, mut num_items) = (Step::zeroed(), 0);
        let mut list = |ItemPlan { items, folds, first_units, next_units }: &ItemPlan| {
            let (first, units) = (num_items, next_units.len() as u32);
            num_items += items.len() as u32;
            let (first_fold, folds) = ((items.len() - folds) as u32, *folds as u32);
            ItemList {
                first,
                units,
                first_units_at: if first_units.is_empty() {
                    0
                } else {
                    append_all(words, first_units)
                },
                next_units_at: append_all(words, next_units),
                first_fold,
                folds,
            }
        };
        for ((all, for_logits), lists) in plans.iter().zip(header.item_lists.chunks_mut(2)) {
            lists[0] = list(all);
            lists[1] = for_logits.as_ref().map_or(lists[0], &mut list);
        }
        Step { num_items, ..header }
    }

    fn append_new_pages(&self, plan: &StepPlan, words: &mut Vec<u32>) -> Vec<NewPages> {
        let mut runs = Vec::new();
        for Row { slot, tables, .. } in &plan.rows {
            for (group, table) in tables.iter().enumerate().filter(|(_, x)| !x.pages.is_empty()) {
                runs.push(NewPages {
                    first_entry: self.first_entry(group, slot.0 as usize) as u32 + table.first,
                    count: table.pages.len() as u32,
                    pages_at: append(words, table.pages.iter().map(|page| page.0)),
                });
            }
        }
        runs
    }
}

/// Appends the nodes of trees, and the pages of states.
fn encode_rows(plan: &StepPlan, words: &mut Vec<u32>) -> Vec<step::Row> {
    let mut end = 0;
    let encode = |row: &Row| {
        let (start, nodes_at) = match &row.input {
            RowInput::Chunk { start, .. } => (*start, 0),
            RowInput::Pending { .. } => (FROM_SLOT, 0),
            RowInput::Tree { start, tree } => {
                let nodes = tree.parents().iter().zip(tree.depths());
                (*start, append(words, nodes.flat_map(|(&parent, &depth)| [parent, depth])))
            }
        };
        let tokens = row.input.num_tokens();
        end += tokens;
        let [read_at, write_at] = [&row.state.read, &row.state.write].map(|pages| {
            pages.as_ref().map_or(0, |pages| append(words, pages.iter().map(|page| page.0)))
        });
        step::Row {
            slot: row.slot.0,
            first_token: end - tokens,
            tokens,
            start,
            nodes_at,
            committed: row.num_committed(),
            read_at,
            write_at,
            ..Zeroable::zeroed()
        }
    };
    plan.rows.iter().map(encode).collect()
}

fn append_all<T: Pod>(words: &mut Vec<u32>, list: &[T]) -> u32 {
    append(words, bytemuck::cast_slice(list).iter().copied())
}

/// Returns where the list starts.
fn append(words: &mut Vec<u32>, list: impl Iterator<Item = u32>) -> u32 {
    let start = words.len() as u32;
    words.extend(list);
    start
}

/// Overwrites the words from `at`.
pub fn place<T: Pod>(words: &mut [u32], at: usize, value: T) {
    words[at..][..words_of::<T>()].copy_from_slice(bytemuck::cast_slice(&[value]));
}
