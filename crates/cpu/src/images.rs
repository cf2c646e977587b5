//! What a step's images mean for the decoder: embeddings, positions and who sees whom.

use baton_core::{ImageFeatures, StepPlan, TokenId};
use baton_model::{ImageSight, ImageSlots, Mrope, PlaceholderRun, StepImages, TokenPlace};

/// The default is that of a batch of text.
#[derive(Default)]
pub(crate) struct BatchImages<'a> {
    /// Each placeholder's index in the batch, with its features.
    pub features: Vec<(usize, &'a [f32])>,
    /// The time, row and column of every token, if they are not all its position.
    pub mrope: Option<(Mrope, Vec<[usize; 3]>)>,
    sight: ImageSight,
    /// One for every token, unless the sight is causal.
    places: Vec<TokenPlace>,
}

impl<'a> BatchImages<'a> {
    /// For the `tokens` of `plan` at their `positions`. Placeholders among them become padding.
    pub fn place(
        slots: &mut ImageSlots,
        plan: &'a StepPlan,
        tokens: &mut [TokenId],
        positions: impl Iterator<Item = usize>,
    ) -> Result<Self, &'static str> {
        let StepImages { runs, places } = slots.advance(plan)?;
        if places.is_empty() {
            return Ok(Self::default());
        }
        let mut features = Vec::new();
        for PlaceholderRun { tokens: run, features: all, values } in runs {
            let ImageFeatures::F32(all) = all else { return Err("features are not in float32") };
            tokens[run.clone()].fill(slots.tokens.padding);
            features.extend(run.zip(all[values].chunks_exact(slots.width)));
        }
        let coordinates =
            |(position, place): (usize, &TokenPlace)| place.lags.map(|lag| position - lag as usize);
        let mrope = (slots.tokens.mrope)
            .map(|mrope| (mrope, positions.zip(&places).map(coordinates).collect()));
        Ok(Self { features, mrope, sight: slots.tokens.sight, places })
    }

    /// Replaces the placeholders' rows of `embedded`.
    pub fn embed(&self, embedded: &mut [f32], hidden: usize) {
        for &(token, features) in &self.features {
            embedded[token * hidden..][..hidden]
                .copy_from_slice(&features[features.len() - hidden..]);
        }
    }

    /// Adds what a tower has for the stream that leaves `layer`, if anything.
    pub fn add_after(&self, layer: usize, residual: &mut [f32], hidden: usize) {
        for &(token, features) in &self.features {
            let Some(plane) = features[..features.len() - hidden].chunks(hidden).nth(layer) else {
                return;
            };
            residual[token * hidden..].iter_mut().zip(plane).for_each(|(x, added)| *x += added);
        }
    }

    /// The end of the positions that the batch's `token` sees from `position`, in a layer with or
    /// without a window.
    pub fn visible_end(&self, token: usize, position: usize, has_window: bool) -> usize {
        match self.sight.is_two_way(has_window) {
            true => (self.places[token].image_end as usize).max(position + 1),
            false => position + 1,
        }
    }
}
