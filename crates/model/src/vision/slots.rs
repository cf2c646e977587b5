//! Places a step's images among its tokens, and keeps what they do to each slot's positions.

use std::ops::Range;

use baton_core::{ImageFeatures, PlacedImage, RowInput, StepPlan, TokenId};

use crate::{ImageSight, ImageTokens};

/// By how much images have held back the positions of each slot's decodes.
pub struct ImageSlots {
    pub tokens: ImageTokens,
    /// Of a placeholder's features.
    pub width: usize,
    lags: Vec<u32>,
}

/// What a step's images mean for the decoder. The default is that of a step of plain text.
#[derive(Default)]
pub struct StepImages<'a> {
    /// In the order of the step.
    pub runs: Vec<PlaceholderRun<'a>>,
    /// One for each token of the step, or none if images change nothing in it.
    pub places: Vec<TokenPlace>,
}

/// Placeholders that follow each other.
pub struct PlaceholderRun<'a> {
    /// In the step.
    pub tokens: Range<usize>,
    pub features: &'a ImageFeatures,
    /// Their part of the features.
    pub values: Range<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenPlace {
    /// How far its time, its row and its column lie behind its position.
    pub lags: [u32; 3],
    /// The position after its image, if the image's tokens see each other. Otherwise zero.
    pub image_end: u32,
}

impl ImageSlots {
    pub fn new(tokens: ImageTokens, hidden_size: usize, slots: usize) -> Self {
        Self { tokens, width: tokens.planes * hidden_size, lags: vec![0; slots] }
    }

    /// Must see every step. Fails if the plan breaks the executor's contract.
    pub fn advance<'a>(&mut self, plan: &'a StepPlan) -> Result<StepImages<'a>, &'static str> {
        let mut step = StepImages::default();
        for (index, row) in plan.rows.iter().enumerate() {
            let (slot, first) = (row.slot.0 as usize, step.places.len());
            let RowInput::Chunk { start, tokens } = &row.input else {
                let place = TokenPlace { lags: [self.lags[slot]; 3], image_end: 0 };
                step.places.resize(first + row.input.num_tokens() as usize, place);
                continue;
            };
            let images = plan.images.iter().find(|x| x.row == index).map_or(&[][..], |x| &x.images);
            let (mut position, end, mut lag) = (*start, row.input.end_max(), 0);
            for image in images {
                self.feed(image, (*start, tokens), first, &mut step.runs)?;
                let until = image.span.end.clamp(position, end);
                step.places.extend((position..until).map(|at| self.place(image, at, lag)));
                (position, lag) = (until, lag + self.lag_behind(image));
            }
            step.places.resize(first + tokens.len(), TokenPlace { lags: [lag; 3], image_end: 0 });
            self.lags[slot] = lag;
        }
        if step.runs.is_empty() && step.places.iter().all(|&place| place == TokenPlace::default()) {
            step.places.clear();
        }
        Ok(step)
    }

    /// Lists the placeholders of `image` in a chunk, whose tokens are the step's from `first`.
    fn feed<'a>(
        &self,
        image: &'a PlacedImage,
        (start, tokens): (u32, &[TokenId]),
        first: usize,
        runs: &mut Vec<PlaceholderRun<'a>>,
    ) -> Result<(), &'static str> {
        let shared = image.span.start.max(start)..image.span.end.min(start + tokens.len() as u32);
        if shared.is_empty() {
            return Ok(());
        }
        if self.tokens.sight != ImageSight::Causal && shared != image.span {
            return Err("a chunk splits an image whose tokens see each other");
        }
        let features = image.features.as_ref().ok_or("an image has no features")?;
        let (mut token, mut value) =
            ((shared.start - start) as usize, image.fed as usize * self.width);
        for run in tokens[token..][..shared.len()].chunk_by(|a, b| a == b) {
            if run[0] == self.tokens.placeholder {
                let values = value..value + run.len() * self.width;
                if values.end > features.num_values() {
                    return Err("an image has too few features");
                }
                value = values.end;
                let tokens = first + token..first + token + run.len();
                runs.push(PlaceholderRun { tokens, features, values });
            }
            token += run.len();
        }
        Ok(())
    }

    /// Of a token in `image` or in the text before it. Earlier images hold both back by `lag`.
    fn place(&self, image: &PlacedImage, position: u32, lag: u32) -> TokenPlace {
        let Some(index) = position.checked_sub(image.span.start) else {
            return TokenPlace { lags: [lag; 3], image_end: 0 };
        };
        let coordinates = match self.tokens.mrope {
            Some(_) => [0, index / self.columns(image), index % self.columns(image)],
            None => [index; 3],
        };
        TokenPlace {
            lags: coordinates.map(|coordinate| lag + index - coordinate),
            image_end: if self.tokens.sight == ImageSight::Causal { 0 } else { image.span.end },
        }
    }

    fn columns(&self, image: &PlacedImage) -> u32 {
        (image.width / self.tokens.side).max(1)
    }

    /// How many fewer positions than tokens an image takes.
    fn lag_behind(&self, image: &PlacedImage) -> u32 {
        let (tokens, columns) = (image.span.end - image.span.start, self.columns(image));
        self.tokens.mrope.map_or(0, |_| tokens.saturating_sub(columns.max(tokens / columns)))
    }
}
