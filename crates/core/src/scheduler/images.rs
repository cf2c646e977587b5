//! Sequences with images.
//!
//! Such a sequence takes its slot and pages as any other does, but gets no row until it has the
//! features of every image that the prefix cache did not cover. So features are held only for
//! tokens that have pages, which take more memory than they do.

use super::DecodeFirstScheduler;
use super::budget::Budget;
use super::sequence::{Phase, Sequence};
use crate::{CacheKey, Image, ImageFeatures, PlacedImage, RowImages, SlotId, StepPlan};

impl DecodeFirstScheduler {
    /// The images that running sequences wait for, those of the most senior first.
    pub fn awaited_images(&self) -> impl Iterator<Item = (CacheKey, &Image)> {
        self.slots.iter().flat_map(|(_, sequence)| {
            let Sequence { request, .. } = sequence;
            sequence.missing_images().map(|index| (request.cache_key, &request.images[index]))
        })
    }

    /// Gives each awaited image the features that `find` has for it.
    pub fn supply_images(
        &mut self,
        mut find: impl FnMut(CacheKey, &Image) -> Option<ImageFeatures>,
    ) {
        for rank in 0..self.slots.order().len() {
            let slot = self.slots.order()[rank];
            let sequence = &mut self.slots[slot];
            for index in Vec::from_iter(sequence.missing_images()) {
                let request = &sequence.request;
                sequence.features[index] = find(request.cache_key, &request.images[index]);
            }
        }
    }

    /// A share of the budget may never be large enough for an image that cannot be split. So in each
    /// step, the one that has waited longest goes before the shares are dealt. Returns its cost.
    pub(super) fn launch_uncut_image(&mut self, plan: &mut StepPlan) -> Option<(SlotId, Budget)> {
        let ready = self.slots.iter().filter_map(|(slot, sequence)| {
            let tokens = sequence.uncut_tokens_ahead()?;
            let has_pages = sequence.tables.capacity() >= sequence.launched + tokens;
            let is_ready = has_pages && !sequence.is_loading() && !sequence.awaits_images();
            is_ready.then_some((sequence.served_at, slot, tokens))
        });
        let (_, slot, tokens) = ready.min_by_key(|&(served_at, ..)| served_at)?;
        let budget = Budget { tokens, long_tokens: tokens, logits: 1 };
        let cost = self.slots[slot].launch_chunk(slot, budget, &self.pool, plan);
        self.slots[slot].served_at = self.steps;
        self.prefill_tokens += u64::from(cost.tokens);
        Some((slot, cost))
    }
}

impl Sequence {
    fn missing_images(&self) -> impl Iterator<Item = usize> {
        (0..self.features.len()).filter(|&index| {
            self.phase == Phase::Prefill
                && self.features[index].is_none()
                && self.request.images[index].span.end > self.launched
        })
    }

    pub fn awaits_images(&self) -> bool {
        self.missing_images().next().is_some()
    }

    /// The length of the run that cannot be split, if its next token starts one.
    pub fn uncut_tokens_ahead(&self) -> Option<u32> {
        let span = self.tables.uncut.iter().find(|span| span.start == self.launched)?;
        (self.phase == Phase::Prefill).then_some(span.end - span.start)
    }

    /// Adds the images for the plan's next row, a chunk that ends at `end`.
    pub(super) fn launch_images(&mut self, end: u32, plan: &mut StepPlan) {
        if self.features.is_empty() {
            return;
        }
        let (start, tokens) = (self.launched, &self.request.tokens);
        let place = |(image, held): (&Image, &mut Option<ImageFeatures>)| {
            let span = image.span.clone();
            let width = image.tiles.as_ref().and_then(|x| x.last()).map_or(0, |tile| tile.width);
            if span.end <= start || end <= span.start {
                return PlacedImage { span, width, fed: 0, features: None };
            }
            let before = &tokens[span.start as usize..start.max(span.start) as usize];
            let fed = before.iter().filter(|&&token| token == before[0]).count() as u32;
            let features = if span.end <= end { held.take() } else { held.clone() };
            PlacedImage { span, width, fed, features }
        };
        let images = self.request.images.iter().zip(&mut self.features).map(place).collect();
        plan.images.push(RowImages { row: plan.rows.len(), images });
    }
}
